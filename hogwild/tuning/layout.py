"""Runs convolutions channels-last where that is faster, without the model noticing."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hogwild.model import losses
from hogwild.runtime import internals
from hogwild.scheduling.counters import Counter, CounterView
from hogwild.scheduling.placement import Placement
from hogwild.tuning import convolution, pooling
from hogwild.worker.step import EagerStep
from hogwild.worker.task import Task, WorkerConfig
from hogwild.worker.update import Updater

USUAL, CHANNELS_LAST, OWN_KERNELS = range(3)
TRIAL_STEPS = 12
_WORTHWHILE = 0.9
_MARK = "_hogwild_channels_last"

# Their results, random draws included, do not depend on the layout, and none returns a view.
_INDIFFERENT_NAMES = (
    "relu relu_ relu6 leaky_relu elu gelu silu mish hardswish hardtanh tanh sigmoid max_pool2d avg_pool2d "
    "adaptive_avg_pool2d batch_norm dropout2d add add_ __add__ __iadd__ mul __mul__ __rmul__ size dim"
)
_INDIFFERENT = {
    getattr(owner, name)
    for owner in (torch, functional, Tensor)
    for name in _INDIFFERENT_NAMES.split()
    if hasattr(owner, name)
} | {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")}


class ChannelsLast(TorchFunctionMode):
    """Any other operation, `view` above all, first gets its tensors back in the usual layout."""

    def __init__(self, own_kernels: bool = False) -> None:
        super().__init__()
        self._own_kernels = own_kernels

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.conv2d and args and _is_usual_image(args[0]):
            convolve = convolution.convolve if self._own_kernels and not kwargs else function
            return _marked(convolve(args[0].to(memory_format=torch.channels_last), *args[1:], **kwargs))
        if function in _INDIFFERENT and args and hasattr(args[0], _MARK) and "out" not in kwargs:
            pools = self._own_kernels and function is functional.max_pool2d
            return _marked((pooling.max_pool if pools else function)(*args, **kwargs))
        _restore([args, list(kwargs.values())])
        return function(*args, **kwargs)


def _is_usual_image(value: Any) -> bool:
    return type(value) is Tensor and value.dim() == 4 and (hasattr(value, _MARK) or value.is_contiguous())


def _marked(result: Any) -> Any:
    for part in result if isinstance(result, tuple) else [result]:
        if isinstance(part, Tensor):
            setattr(part, _MARK, True)
    return result


def _restore(values: Any) -> None:
    for value in values:
        if isinstance(value, tuple | list):
            _restore(value)
        elif isinstance(value, Tensor) and vars(value).pop(_MARK, False):
            # In place, not as a copy: a write through a later view must reach this very tensor.
            value.data = value.data.contiguous()


class _Observer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[Any] = set()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        self.seen.add(function)
        return function(*args, **(kwargs or {}))


def can_tune(model: nn.Module) -> bool:
    modules = list(model.modules())
    return (
        not torch.are_deterministic_algorithms_enabled()  # a clock's choice would differ between runs
        and any(isinstance(module, nn.Conv2d) for module in modules)
        and all(parameter.is_cpu for parameter in model.parameters())
        and not any(map(internals.is_compiled, modules))
    )


def kernel_modules(model: nn.Module) -> tuple[str, ...]:
    return (convolution.KERNEL_MODULE, pooling.KERNEL_MODULE) if can_tune(model) and convolution.may_help(model) else ()


class LayoutStep(EagerStep):
    """Times real steps in each way, so that tuning costs no extra step and draws no random number."""

    def __init__(
        self, task: Task, updater: Updater, config: WorkerConfig, placement: Placement, counters: CounterView
    ) -> None:
        super().__init__(task, updater, config, placement, counters)
        self.choice: int | None = None if config.tune and can_tune(task.model) else USUAL
        own_kernels = self.choice is None and convolution.may_help(task.model)
        self._ways = [USUAL, CHANNELS_LAST, OWN_KERNELS if own_kernels else CHANNELS_LAST]
        self.trials: list[float] = []

    def backward(self, batch: Any) -> float:
        loss = self._timed_backward(lambda: losses.scalar(self.task.loss(self.task.model, batch)))
        self.counters.row[Counter.CHANNELS_LAST] = bool(self.choice)
        return loss.item()

    def _timed_backward(self, forward: Callable[[], Tensor]) -> Tensor:
        if self.choice is not None:
            return _backward(forward, self.choice)
        started = time.thread_time()
        if self.trials:
            loss = _backward(forward, self._ways[len(self.trials) % 3])
        else:
            with _Observer() as observer:
                loss = forward()
            # The user's own backward code would meet gradients in the other layout, unprotected.
            if Tensor.register_hook in observer.seen or _has_custom_backward(loss) or _has_tangent(observer.seen):
                self.choice = USUAL
            loss.backward()
        self.trials.append(time.thread_time() - started)
        if len(self.trials) == TRIAL_STEPS:
            seconds = [min(self.trials[place::3]) for place in range(3)]
            seconds[0] *= _WORTHWHILE
            self.choice = self._ways[seconds.index(min(seconds))]
        return loss


def _backward(forward: Callable[[], Tensor], way: int) -> Tensor:
    with nullcontext() if way == USUAL else ChannelsLast(way == OWN_KERNELS):
        loss = forward()
    loss.backward()
    return loss


def _has_tangent(functions: set[Any]) -> bool:
    return any(getattr(function, "__name__", "") == "_make_dual" for function in functions)


def _has_custom_backward(loss: Tensor) -> bool:
    pending: list[Any] = [loss.grad_fn]
    seen = set()
    while pending:
        node = pending.pop()
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            return True
        if node is not None and node not in seen:
            seen.add(node)
            pending.extend(parent for parent, _ in node.next_functions)
    return False
