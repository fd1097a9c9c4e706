"""Estimates what a step costs and what compiling it would, by counting. No clock is read, so the choice repeats."""

from typing import Any

from torch import Tensor
from torch.utils.flop_counter import flop_registry

from hogwild.runtime.internals import TorchDispatchMode

# Fitted on one x86-64 core. Only their ratios matter to a run that repeats.
_SECONDS_AN_OPERATION = 3e-6
_SECONDS_A_FLOP = 1 / 60e9
_SECONDS_A_VALUE = 0.5e-9
_MOST_OPERATIONS = 5000


class StepCost(TorchDispatchMode):
    """Counts what runs inside its block."""

    def __init__(self) -> None:
        super().__init__()
        self.operations = self._values = self._flops = self._convolution_flops = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        self.operations += 1
        if count := flop_registry.get(function.overloadpacket):
            flops = count(*args, **(kwargs or {}), out_val=result)
            self._flops += flops
            self._convolution_flops += flops * ("conv" in function.__name__)
        elif isinstance(result, Tensor) and not (function.is_view or result.is_sparse):
            self._values += result.numel()
        return result

    @property
    def _overhead(self) -> float:
        return 100e-6 + self.operations * _SECONDS_AN_OPERATION

    @property
    def eager_seconds(self) -> float:
        return self._overhead + self._values * _SECONDS_A_VALUE + self._flops * _SECONDS_A_FLOP

    @property
    def tracing_seconds(self) -> float:
        return 1.5 + 0.006 * self.operations

    @property
    def compiling_seconds(self) -> float:
        return 22 + 0.03 * self.operations

    def why_no_gain(self) -> str | None:
        if self.operations > _MOST_OPERATIONS:
            return f"its {self.operations:,} operations would take too long to compile"
        if self._convolution_flops * _SECONDS_A_FLOP > self._overhead:
            return "most of its time goes into convolutions, which compiling does not speed up"
        if self._flops * _SECONDS_A_FLOP > 0.75 * self.eager_seconds:
            return "most of its time goes into matrix products, which compiling does not speed up"
        return None
