"""What the shared optimizers have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hogwild.jit.update import rows

Layout = dict[str, tuple[tuple[int, ...], torch.dtype, float]]


class SharedOptimizer(torch.optim.Optimizer):
    """A sparse gradient updates only its rows: no other row's weights or state move or decay."""

    kernel: str
    """The name of this rule in both `kernels` and `reference`."""
    _writer: int | None = None

    def __init__(self, params: Any, **defaults: Any) -> None:
        for name, value in defaults.items():
            if name == "max_norm" and value is not None and not value > 0:
                raise ValueError(f"`max_norm` must be above 0 or None, not {value}.")
            if name not in ("betas", "max_norm") and not value >= 0:
                raise ValueError(f"`{name}` must be at least 0, not {value}.")
        super().__init__(params, defaults)

    def accumulators(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, tuple[tuple[int, ...], float]]:
        """The shape and first value of each state tensor, in the order in which the kernel takes them."""
        raise NotImplementedError

    def settings(self, group: dict[str, Any], rate: float, step: float, sparse: bool) -> tuple[float, ...]:
        """The kernel's numbers for this step."""
        raise NotImplementedError

    def state_layout(self, parameter: Tensor, group: dict[str, Any]) -> Layout:
        accumulators = self.accumulators(parameter, group)
        return {key: (shape, parameter.dtype, value) for key, (shape, value) in accumulators.items()}

    def use_shared_state(self, states: dict[Tensor, dict[str, Tensor]], writer: int) -> None:
        """Use shared state. Its `step` has a counter for each writer, since a common one would lose counts."""
        self._writer = writer
        for parameter, state in states.items():
            self.state[parameter] = dict(state)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group, self.state[parameter])
        return loss

    def _update(self, parameter: Tensor, group: dict[str, Any], state: dict[str, Tensor]) -> None:
        gradient = parameter.grad
        table = self.table_of(parameter, group, state)
        assert gradient is not None
        settings = self.next_settings(table, group, group["lr"], gradient.is_sparse)
        table.update(self.kernel, gradient, settings, group.get("max_norm"))  # older pickles have no such key

    def next_settings(self, table: rows.Table, group: dict[str, Any], rate: float, sparse: bool) -> tuple[float, ...]:
        """Count a step, and return the kernel's numbers for it."""
        table.counters[self._writer if self._writer and len(table.counters) > 1 else 0] += 1
        return self.settings(group, rate, sum(table.counters), sparse)

    def table_of(self, parameter: Tensor, group: dict[str, Any], state: dict[str, Tensor]) -> rows.Table:
        """Creates the state if there is none."""
        accumulators = self.accumulators(parameter, group)
        for key, (shape, value) in accumulators.items():
            if key not in state:
                state[key] = parameter.detach().new_full(shape, value)
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.float64, device="cpu")
        tensors = [parameter, state["step"], *[state[key] for key in accumulators]]
        tables = vars(self).setdefault("_tables", {})  # not in __init__: an unpickled optimizer skips that
        table = tables.get(parameter)
        if table is None or not table.is_over(tensors):
            _refuse_misfit(parameter, state, accumulators)
            table = tables[parameter] = rows.Table(tensors)
        return table


def _refuse_misfit(
    parameter: Tensor, state: dict[str, Tensor], accumulators: dict[str, tuple[tuple[int, ...], float]]
) -> None:
    """The kernels trust these sizes."""
    for key, (shape, _) in accumulators.items():
        if state[key].shape != shape:
            raise ValueError(
                f"the optimizer's `{key}` has shape {tuple(state[key].shape)}, but its parameter of shape "
                f"{tuple(parameter.shape)} needs {shape}. If a table has grown, build a new optimizer, or use "
                "`warm_start`."
            )
