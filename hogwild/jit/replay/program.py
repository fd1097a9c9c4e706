"""A plan, bound to memory: a list of calls that take no arguments."""

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hogwild.jit.capture.graph import Call, Effect, Operation, Variable, View
from hogwild.jit.codegen import twister
from hogwild.jit.codegen.calls import Address
from hogwild.jit.codegen.llvm.engine import Kernel
from hogwild.jit.codegen.plan import Generated, Plan
from hogwild.jit.codegen.statements import Draw
from hogwild.jit.codegen.threads import in_sequence, with_torchs_threads
from hogwild.jit.replay import calls
from hogwild.jit.replay.memory import Layout, Memory
from hogwild.runtime import dispatch, nested

Step = Generated | Operation | Call
Instead = Callable[[Call], Callable]
"""For a trial: the function that takes the place of a call's own."""


class Program:
    def __init__(
        self, plan: Plan, layout: Layout, outside: Mapping[int, UntypedStorage], instead: Instead | None = None
    ) -> None:
        graph = plan.graph
        self.memory = Memory(plan, layout, outside)
        self.values: list[Any] = [None] * graph.variables
        self.inputs = [None if view is None else self.memory.tensor(view) for view in graph.inputs]
        self._loads = [
            (index, tensor, tensor.data_ptr(), tensor.nbytes)
            for index, tensor in enumerate(self.inputs)
            if tensor is not None
        ]
        self._is_sorted = False
        self._strided: list[tuple[int, Tensor]] = []
        self._instead = instead
        self._lends_threads = plan.has_large_torch_kernels
        self.calls: list[calls.Call] = []
        self.effects: list[calls.Call] = []
        """An error from one of these is the eager call's own."""
        self.postponable: list[calls.Call] = []
        for is_effect, group in itertools.groupby(plan.steps, _is_visible_effect):
            steps = list(group)
            if is_effect:
                bound = [self._bind_call(step) for step in steps if isinstance(step, Call)]
                self.calls += bound
                self.effects += bound
                self.postponable += [call for call, step in zip(bound, steps, strict=True) if _can_wait(step)]
            else:
                self.calls += self._bind_stretch(steps)

    def load(self, leaves: Sequence[Any]) -> None:
        self.values[: len(leaves)] = leaves
        if not self._is_sorted:  # all calls of one kind have the same strides
            self._is_sorted = True
            self._strided = [  # a conjugate's bytes are not its values, so complex ones count too
                (index, tensor)
                for index, tensor, *_ in self._loads
                if leaves[index].stride() != tensor.stride() or tensor.is_complex()
            ]
            self._loads = [load for load in self._loads if load[0] not in dict(self._strided)]
        for index, _, address, size in self._loads:
            ctypes.memmove(address, leaves[index].data_ptr(), size)
        for index, tensor in self._strided:
            tensor.copy_(leaves[index].detach())

    def _bind_stretch(self, steps: Sequence[Step]) -> list[calls.Call]:
        """Neighbouring generated kernels take one call from Python together."""
        bound: list[calls.Call] = []
        for is_generated, group in itertools.groupby(steps, lambda step: isinstance(step, Generated)):
            if is_generated:
                bound.append(self._bind_generated([step for step in group if isinstance(step, Generated)]))
                continue
            for step in group:
                if isinstance(step, Operation):
                    args, kwargs, results = nested.substitute(
                        (step.args, step.kwargs, step.results), View, self.memory.tensor
                    )
                    bound.append(calls.bind(step.kernel, args, kwargs, results, partial(bound.__setitem__, len(bound))))
                elif isinstance(step, Call):
                    bound.append(self._bind_call(step))
        calls_torch = any(isinstance(step, Operation) or (isinstance(step, Call) and step.writes) for step in steps)
        if not calls_torch:
            return bound
        together = partial(_past_autograd, bound)
        return [partial(with_torchs_threads, together) if self._lends_threads else together]

    def _bind_generated(self, steps: Sequence[Generated]) -> calls.Call:
        draws = any(isinstance(step.statement, Draw) for step in steps)
        state = torch.empty(twister.STATE_BYTES, dtype=torch.uint8, device="cpu") if draws else None

        def placed(argument: Address | Kernel) -> float:
            if isinstance(argument, Kernel):
                return argument.address
            if state is not None and argument is twister.STATE:
                return state.data_ptr()
            return self.memory.address(argument.buffer) + argument.offset

        bound = []
        for call in [call for step in steps for call in step.calls]:
            arguments = [placed(part) if isinstance(part, (Address, Kernel)) else part for part in call.arguments]
            bound.append((call.kernel, arguments, call.tasks, call.most_threads))
        kernels = in_sequence(bound)
        return partial(_checked, kernels) if state is None else partial(_drawing, kernels, state)

    def _bind_call(self, call: Call) -> calls.Call:
        function = self._instead(call) if self._instead else call.function
        args = list(nested.substitute(call.args, View, self.memory.tensor))
        variables = [
            (position, operand.index) for position, operand in enumerate(call.args) if type(operand) is Variable
        ]
        values = self.values
        if call.result is None and not variables:
            return partial(function, *args)
        result = call.result.index if call.result else None

        def run() -> None:
            for position, index in variables:
                args[position] = values[index]
            returned = function(*args)
            if result is not None:
                values[result] = returned

        return run


def _is_visible_effect(step: Step) -> bool:
    return isinstance(step, Call) and isinstance(step.function, Effect) and not step.function.is_internal


def _can_wait(step: Step) -> bool:
    return isinstance(step, Call) and isinstance(step.function, Effect) and step.function.can_wait


def _past_autograd(bound: Sequence[calls.Call]) -> None:
    with dispatch.kernels_only():
        for call in bound:
            call()


def _checked(kernels: Callable[[], float]) -> None:
    if kernels():
        raise IndexError("a value is out of range")


def _drawing(kernels: Callable[[], float], state: Tensor) -> None:
    state.copy_(torch.default_generator.get_state())
    _checked(kernels)
    torch.default_generator.set_state(state)
