"""`accuracy`, a ready-made `evaluate` function."""

import copy
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from hogwild.evaluation.autograd import without_autograd_if_possible
from hogwild.evaluation.held_out import batches_of, held_out

_TORCHS_IGNORED = -100


def accuracy(data: Any, *, ignore_index: int | None = None) -> Callable[[nn.Module], dict[str, float]]:
    """An `evaluate` function for a classifier: `{"accuracy": the share of labels that it gets right}`.

    `data` holds (inputs, labels), in any form that `train` takes. The model gives a score for each class, or for two
    classes one logit or the probability of the second. Labels equal to `ignore_index` do not count. By default
    that is the index of the loss module that `train` is given, or else -100.
    """
    return Accuracy(data, ignore_index)


def ignoring_as(evaluate: Callable | None, loss: object) -> Callable | None:
    """The same function. If it is `accuracy`, it leaves out the labels that a loss module ignores."""
    ignored = getattr(loss, "ignore_index", None)
    if not isinstance(evaluate, Accuracy) or evaluate.ignore_index is not None or not isinstance(ignored, int):
        return evaluate
    adapted = copy.copy(evaluate)
    adapted.ignore_index = ignored
    return adapted


class Accuracy:
    ignore_index: int | None = None  # pickles of earlier releases lack it

    def __init__(self, data: Any, ignore_index: int | None) -> None:
        self._source = held_out(data)
        self.ignore_index = ignore_index

    def __call__(self, model: nn.Module) -> dict[str, float]:
        return self.score(model, operator.call)

    def score(self, model: nn.Module, forward: Callable[[nn.Module, Any], Tensor]) -> dict[str, float]:
        hits: list[Tensor] = []
        single_scores: list[Tensor] = []
        single_labels: list[Tensor] = []
        for batch, _ in batches_of(self._source, model, is_supervised=True):
            if not isinstance(batch, tuple | list) or len(batch) != 2:
                raise TypeError("accuracy() needs samples of (input, label). For others write evaluate(model).")
            inputs, labels = batch
            scores = without_autograd_if_possible(partial(forward, model, inputs)).detach()
            counts = labels.flatten().double() != (_TORCHS_IGNORED if self.ignore_index is None else self.ignore_index)
            if scores.numel() == labels.numel() == len(labels):
                single_scores.append(scores.flatten()[counts])
                single_labels.append(labels.flatten()[counts])
            elif scores.dim() >= 2 and labels.numel() * scores.shape[1] == scores.numel():
                counts &= labels.flatten() >= 0  # no class has a negative number, so that too marks padding
                hits.append((scores.argmax(1).flatten() == labels.flatten())[counts])
            else:
                raise ValueError(
                    f"accuracy() needs a score for each class and a class number for each sample, but got "
                    f"shapes {tuple(scores.shape)} and {tuple(labels.shape)}. For others write evaluate(model)."
                )
        if any(map(len, single_scores)):
            hits.append(_binary_hits(torch.cat(single_scores), torch.cat(single_labels), model, inputs))
        total = sum(map(len, hits))
        if not total:
            raise ValueError("the data of accuracy() is empty, or all its labels are ignored.")
        return {"accuracy": sum(int(batch_hits.sum()) for batch_hits in hits) / total}


def _binary_hits(scores: Tensor, labels: Tensor, model: nn.Module, inputs: Any) -> Tensor:
    found = set(labels.unique().tolist())
    if not (found <= {0, 1} or found <= {-1, 1}):
        raise ValueError(
            f"the model gives one score, so accuracy() needs labels of 0 and 1, not {max(found, key=abs)}. "
            "For more classes, give the model a score for each class."
        )
    threshold = 0.0
    if scores.min() >= 0 and scores.max() <= 1:
        watch = _SigmoidWatch()
        with watch:
            without_autograd_if_possible(partial(model, inputs))
        threshold = 0.5 if watch.has_seen_one else 0.0
    return (scores > threshold) == (labels > 0)


class _SigmoidWatch(TorchFunctionMode):
    """Tells probabilities from logits that happen to lie between 0 and 1."""

    has_seen_one = False

    def __torch_function__(self, function: Callable, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "").removeprefix("special_").rstrip("_")
        self.has_seen_one |= name in ("sigmoid", "hardsigmoid", "expit", "softmax", "exp")
        return function(*args, **(kwargs or {}))
