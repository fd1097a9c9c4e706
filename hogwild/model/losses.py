"""The two forms of `loss`, and the checks on what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

Loss = Callable[[Any, Any], Any]
_ELEMENTWISE = (
    nn.MSELoss,
    nn.L1Loss,
    nn.SmoothL1Loss,
    nn.HuberLoss,
    nn.BCELoss,
    nn.BCEWithLogitsLoss,
    nn.PoissonNLLLoss,
    nn.SoftMarginLoss,
    nn.KLDivLoss,
)


class Supervised:
    """Applies a loss module to `(model(x), y)`."""

    def __init__(self, criterion: nn.Module) -> None:
        self.criterion = criterion

    def __call__(self, model: nn.Module, batch: Any) -> Tensor:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            kind = f"{len(batch)} parts" if isinstance(batch, tuple | list) else f"a {type(batch).__name__}"
            raise TypeError(
                f"{type(self.criterion).__name__} needs batches of (inputs, targets), but got {kind}. "
                "For other batches pass a function loss(model, batch)."
            )
        output = model(batch[0])
        target = batch[1]
        if type(self.criterion) in _ELEMENTWISE and isinstance(output, Tensor) and isinstance(target, Tensor):
            target = self._shaped_like(output, target)
        return self.criterion(output, target)

    def _shaped_like(self, output: Tensor, target: Tensor) -> Tensor:
        """Torch would broadcast a row of targets against a column of outputs, and teach the model only their mean."""
        if target.shape == output.shape:
            return target
        if [size for size in target.shape if size != 1] == [size for size in output.shape if size != 1]:
            return target.reshape(output.shape)
        raise ValueError(
            f"{type(self.criterion).__name__} compares each output with one target, but the outputs have shape "
            f"{tuple(output.shape)} and the targets {tuple(target.shape)}. Give them one shape."
        )


def loss_of(loss: Any) -> Loss:
    if isinstance(loss, type) and issubclass(loss, nn.Module):
        raise TypeError(f"`loss` is a class. Pass an instance: {loss.__name__}().")
    if isinstance(loss, nn.Module):
        if getattr(loss, "reduction", None) == "none":
            raise ValueError("`loss` must return a scalar, but has reduction='none'. Use 'mean' or 'sum'.")
        takes_model = next(iter(inspect.signature(loss.forward).parameters), None) == "model"
        return loss if takes_model else Supervised(loss)
    if getattr(loss, "__module__", None) == "torch.nn.functional":
        raise TypeError(
            f"`loss` is called as loss(model, batch). Pass a loss module, or "
            f"lambda model, batch: {loss.__name__}(model(batch[0]), batch[1])."
        )
    if not callable(loss):
        raise TypeError(f"`loss` must be a loss module or a function loss(model, batch), not {loss!r}.")
    return loss


def split(value: Any) -> tuple[Tensor | None, Mapping[str, Any]]:
    """What a loss function returned, as the loss to train on and the values to log. No loss means no update."""
    if not isinstance(value, Mapping):
        return None if value is None else scalar(value), {}
    if "loss" not in value:
        raise TypeError(f"`loss` returned a dict without the key 'loss', which is trained on. It has {list(value)}.")
    scalars = {name: part for name, part in value.items() if name != "loss" and is_number(part)}
    return None if value["loss"] is None else scalar(value["loss"]), scalars


def is_number(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() == 1
    return isinstance(value, int | float | np.number | np.bool_) or (isinstance(value, np.ndarray) and value.size == 1)


def as_floats(values: Mapping[str, Any]) -> list[tuple[str, float]]:
    wrong = [name for name, value in values.items() if not is_number(value)]
    if wrong:
        raise TypeError(f"only single numbers can be logged, but {wrong[0]!r} is {values[wrong[0]]!r:.80}.")
    return [(str(name), float(value.item() if hasattr(value, "item") else value)) for name, value in values.items()]


def scalar(value: Any) -> Tensor:
    if not isinstance(value, Tensor) or value.numel() != 1:
        found = f"one of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise TypeError(f"`loss` must return a scalar tensor, but returned {found}. Use .mean(), and no .item().")
    return value
