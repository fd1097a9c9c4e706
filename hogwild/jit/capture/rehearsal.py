"""A rehearsal calls the user's function and then leaves everything as it was.

Kernels run in a sandbox. Python's state is saved as the code names it. Steps of optimizers and schedulers are left out.
"""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hogwild.jit import seams
from hogwild.jit.arguments import Arguments, settings
from hogwild.jit.capture import stand_ins
from hogwild.jit.capture.generators import Draws
from hogwild.jit.capture.numbers import Number, is_scalar
from hogwild.jit.capture.proxies import Proxies
from hogwild.jit.capture.recorder import SandboxMode, Unwatched
from hogwild.jit.capture.saved_tensor import SavedTensor
from hogwild.jit.capture.shadows import Shadows
from hogwild.jit.capture.subject import FunctionError, Learned, Outcome, Subject
from hogwild.jit.check.reads import Reads
from hogwild.jit.check.sandbox import Sandbox, Start
from hogwild.jit.check.side_effects import CallWatch, is_trusted
from hogwild.jit.check.slots import Slot
from hogwild.jit.check.snapshot import Snapshot
from hogwild.jit.refusal import Abort, Causes, Refusal
from hogwild.jit.update.plain import is_opaque
from hogwild.runtime import dispatch, internals, nested, randomness
from hogwild.runtime.console import without_warnings
from hogwild.runtime.serialization.reachable import Node

_OUTSIDE = "do that outside the step"


class Rehearsal:
    def __init__(self, subject: Subject, arguments: Arguments, start: Start, is_precise: bool = False) -> None:
        self.subject = subject
        self.arguments = arguments
        self.causes = Causes()
        self.sandbox = Sandbox(start, self.causes, is_precise)
        self.mode = SandboxMode(self.sandbox, self.causes)
        self.reads = Reads(self, self.causes)
        self.draws = Draws()
        self.draws.add(torch.default_generator, "")
        self.drawn: dict[str, Any] = {}
        self.inputs: list[Tensor] = []
        self.saved_tensors: list[SavedTensor] = []
        self.placed: dict[Slot, Any] = {}
        """Each slot that a replay reads for itself, with the value that the function finds there."""
        self.settings: set[Slot] = set()
        """Those of them that belong to an optimizer or a scheduler."""
        self.logs: list[tuple[Slot, type]] = []
        self.updates = 0
        self.watch = CallWatch(self._on_code, self._on_call)
        self._traits = subject.traits
        self._shadows = Shadows(self.reads, self.causes, self.convert)
        self._tables_of_settings: dict[int, Any] = {}
        self._proxies = Proxies(self._traits, self.reads, self.causes, self.later)
        self._calls: list[tuple[Callable, tuple]] = []
        self._data = {id(value) for value in (*arguments.tensors, *arguments.containers)}
        self._names: dict[int, str] = {}
        self._has_learned = False

    def run(self) -> None:
        """Raises Refusal or Learned."""
        if torch.is_anomaly_enabled():
            raise Refusal("anomaly detection is on")
        outer = settings()
        error: BaseException | None = None
        try:
            self._call_in_sandbox()
        except (Abort, Exception) as raised:
            error = raised
        finally:
            self._put_back(outer)
        if isinstance(error, TypeError) and not (self._traits.uses_numbers and Number.__name__ in str(error)):
            self._proxies.learn_all_used()  # C code takes no proxy
        if self._has_learned or self._proxies.has_learned:
            raise Learned
        if isinstance(error, Refusal):
            raise error
        if isinstance(error, Exception) and not self.causes.is_aborted:
            raise FunctionError(*self.causes.found or [f"the step raised {error!r:.200}"]) from error
        if self.causes.found:
            raise Refusal(*self.causes.found)

    def release(self) -> None:
        """Its parts refer to each other, and would hold the user's tensors until Python's next full collection."""
        vars(self).clear()

    # What differs between a recording and a reference.

    def number(self, index: int, value: Any) -> Any:
        """What the function gets for a number among its arguments."""
        return value

    def setting(self, slot: Slot, value: Any) -> Any:
        return value

    def stand_in_for(self, slot: Slot, value: Any) -> Any:
        """For a function or a generator. None leaves it alone."""
        return None

    def convert(self, kind: type, *args: Any, **kwargs: Any) -> Any:
        """For `float(...)` and `int(...)`."""
        return kind(*args, **kwargs)

    def modes(self) -> list[AbstractContextManager]:
        return [self.mode]

    def on_update(self, optimizers: Sequence[Optimizer], apply: Callable | None, loss: Any) -> None:
        raise NotImplementedError

    def on_scheduler(self, scheduler: LRScheduler, args: tuple) -> None:
        raise NotImplementedError

    def on_outcome(self, outcome: Outcome) -> None:
        raise NotImplementedError

    # The seams.

    def later(self, function: Callable[..., object], *values: Any) -> None:
        self._calls.append((function, values))

    def update(self, optimizers: Sequence[Optimizer], apply: Callable | None, loss: Any = None) -> None:
        with Unwatched():
            self.reads.add_roots(Node(optimizer, None, "optimizer") for optimizer in optimizers)
            self.reads.add_names(["param_groups", "step", *internals.OPTIMIZER_HOOKS])
        self.updates += 1
        self.on_update(optimizers, apply, loss)

    # The walk's questions.

    def takes_over(self, slot: Slot, value: Any) -> bool:
        if slot in self._traits.dynamic or slot in self._shadows:
            return slot in self._traits.dynamic
        is_numbers = type(value) in (list, tuple) and value and all(type(part) in nested.NUMBER_TYPES for part in value)
        if id(slot.holder) in self._tables_of_settings and (type(value) in nested.NUMBER_TYPES or is_numbers):
            self.settings.add(slot)
            self.place(slot, self.setting(slot, value))
            return True
        if self._proxies.may_go_unused(slot, value):
            self.logs.append((slot, type(value)))
            self._shadows.add(slot, self._proxies.for_unused(slot, value))
            return True
        guarded = self._proxies.guarded(slot.node(value))
        if guarded is not value:
            self._shadows.add(slot, guarded)
            return False
        generator = value if isinstance(value, stand_ins.PYTHON_GENERATORS) else stand_ins.generator_behind(value)
        if generator is not None:
            self.draws.add(generator, f"the state of `{slot.name}`")
            self.reads.reached.setdefault(id(value), slot.node(value))
        stand_in = self.stand_in_for(slot, value)
        if stand_in is not None:
            self._shadows.add(slot, stand_in)
        return False

    def may_enter(self, node: Node) -> bool:
        value = node.value
        if id(value) in self._data:  # an argument that the function also reaches by itself
            self._traits.keep(value)
            self._has_learned = True
        if not self._proxies.may_enter(node):
            return False
        if stand_ins.is_lock(value):
            self.causes.abort(f"the step can reach `{node.name}`, which it shares with other threads", _OUTSIDE, False)
        if isinstance(value, randomness.Generator):
            self.draws.add(value, f"the state of `{node.name}`")
            return False
        if type(value).__name__ == "JitFunction":
            self.reads.add_roots([Node(value.__wrapped__, node, "")])
            return False
        if isinstance(value, Tensor):
            self._save_tensor(node)
        elif isinstance(value, Optimizer | LRScheduler):
            self._leave_out_step(value)
        return True

    def place(self, slot: Slot, value: Any) -> None:
        self.placed[slot] = value
        slot.set(value)

    def learn_dynamic(self, slot: Slot) -> None:
        self._traits.dynamic[slot] = None
        self._has_learned = True

    def name_of(self, tensor: Tensor) -> str:
        """No two tensors get the same."""
        if id(tensor) not in self._names:
            node = self.reads.reached.get(id(tensor))
            name = f"`{node.name}`" if node else "a tensor"
            self._names[id(tensor)] = name + f" ({len(self._names) + 1})" * (name in self._names.values())
        return self._names[id(tensor)]

    def _call_in_sandbox(self) -> None:
        arguments = self.arguments
        self.inputs = list(map(self._copy_of, arguments.tensors))
        numbers = [self.number(index, value) for index, value in enumerate(arguments.numbers)]
        containers: list[Any] = []
        leaves = iter(self.inputs), iter(arguments.objects), iter(numbers)
        args, kwargs, *values = [nested.rebuild(form, *leaves, containers) for form in arguments.form]
        tables = [(index, False, value) for index, value in enumerate(containers) if isinstance(value, list | dict)]
        tables += [(index, True, vars(value)) for index, value in enumerate(containers) if hasattr(value, "__dict__")]
        given = Snapshot(Node(table, None, "an argument") for _, _, table in tables)
        roots = self.subject.roots or {"the step": self.subject.function}
        self.reads.add_roots(Node(value, None, name) for name, value in roots.items())
        self.reads.add_roots(Node(value, None, type(value).__name__.lower()) for value in arguments.objects)
        self.reads.add_roots(Node(table, None, "a global hook") for table in internals.global_hooks().values())
        for slot, value in zip(arguments.slots, values, strict=True):
            if isinstance(slot.holder, Tensor):
                self.reads.add_roots([slot.parent] if slot.parent else [])
            self._shadows.save(slot)
            self.place(slot, value)
        with ExitStack() as stack:
            stack.enter_context(without_warnings())  # an eager call has given them
            for mode in self.modes():
                stack.enter_context(mode)
            seams.this_thread.rehearsal = self  # type: ignore[assignment]
            stack.callback(setattr, seams.this_thread, "rehearsal", None)
            with self.watch.active():
                result = self.subject.function(*args, **dict(kwargs))
            with Unwatched():
                outcome = Outcome(result, self._assigned_slots(), calls=self._calls)
                outcome.items = self._assigned_items(given, {id(table): (index, kind) for index, kind, table in tables})
                self._note_tensors(outcome)
            if not (self.causes.found or self._has_learned or self._proxies.has_learned):
                self.on_outcome(outcome)

    def _copy_of(self, tensor: Tensor) -> Tensor:
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad and tensor.is_leaf)
        self.sandbox.adopt(copy)
        return copy

    def _assigned_slots(self) -> dict[Slot, Any]:
        for change in self.reads.before.changes():
            if isinstance(change, Node):
                self._note_other_change(change)
            elif change not in self.placed and not self._shadows.explains(change):
                if change.key != "__warningregistry__":
                    self.learn_dynamic(change)
        slots = [slot for slot in self.placed if not isinstance(slot.holder, Tensor) or slot.key != "grad"]
        return {slot: slot.get() for slot in slots if slot.get() is not self.placed[slot]}

    def _note_other_change(self, node: Node) -> None:
        slot = self.reads.slot_of(node)
        if isinstance(node.value, list | deque) and slot and id(node.value) not in self._traits.used:
            self._traits.logs.add(slot)
            self._has_learned = True
        else:
            self.causes.note(
                f"a step changes `{node.name}`", "return the value, and change that outside the step", False
            )

    def _assigned_items(self, given: Snapshot, homes: dict[int, tuple[int, bool]]) -> dict[tuple[int, bool, Any], Any]:
        changes = given.changes()
        if not all(isinstance(change, Slot) for change in changes):
            self.causes.note("the step changes the length of a list among its arguments", "return the values", False)
        return {(*homes[id(slot.holder)], slot.key): slot.get() for slot in changes if isinstance(slot, Slot)}

    def _note_tensors(self, outcome: Outcome) -> None:
        for saved in self.saved_tensors:
            tensor = saved.node.value
            if saved.has_new_memory:
                if not any(".data" in cause for cause in self.causes.found):
                    self.causes.note(f"the step gives `{saved.node.name}` new memory", "change it in place", False)
            if saved.has_new_hooks:
                self.causes.note(f"the step adds a hook to `{saved.node.name}`", _OUTSIDE, False)
            if tensor.requires_grad != saved.requires_grad:
                outcome.slots[Slot(tensor, "requires_grad", saved.node)] = tensor.requires_grad
            if tensor.is_leaf and tensor.grad is not self.placed.get(Slot(tensor, "grad"), saved.gradient):
                outcome.gradients.append((saved.node, tensor.grad))

    def _put_back(self, outer: tuple) -> None:
        with Unwatched():
            self.reads.before.restore()
            self._shadows.restore()
            for saved in self.saved_tensors:
                saved.restore()
            if not (self.sandbox.has_drawn or self.watch.sets_generator):
                self.draws.forget(torch.default_generator)
            self.drawn = self.draws.undo()
            self.sandbox.restore_generators()
        if settings() != outer:
            torch.set_grad_enabled(outer[0])
            torch.set_default_dtype(outer[3])
            self.causes.note("the step changes one of torch's global settings", _OUTSIDE, False)

    def _save_tensor(self, node: Node) -> None:
        tensor = node.value
        if internals.has_values(tensor) and not tensor.is_inference():
            self.saved_tensors.append(SavedTensor(node))
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                self.sandbox.start.weights[dispatch.storage_id(tensor)] = tensor.dtype
            if tensor.grad_fn and tensor._base is None and dispatch.can_run_backward(tensor):
                self.causes.abort(f"`{node.name}` is a part of a graph outside the step", "detach it", False)

    def _leave_out_step(self, owner: Optimizer | LRScheduler) -> None:
        step: Callable
        if isinstance(owner, Optimizer):
            self._tables_of_settings.update((id(group), group) for group in owner.param_groups)
            if not is_opaque(owner):
                return
            step = functools.partial(self._step_optimizer, owner)
        else:
            self._tables_of_settings[id(vars(owner))] = owner
            if not is_trusted(type(owner).step.__module__) or "step" in vars(owner):
                return
            step = functools.partial(self._step_scheduler, owner)
        self._shadows.add_after_walk(Slot(vars(owner), "step"), stand_ins.in_this_thread(step, owner.step))

    def _step_optimizer(self, optimizer: Optimizer, closure: Callable | None = None) -> None:
        if closure is not None:
            self.causes.abort("an optimizer's step takes a closure")
        self.update([optimizer], None)

    def _step_scheduler(self, scheduler: LRScheduler, *args: Any, **kwargs: Any) -> None:
        if len(args) + len(kwargs) > 1 or not all(is_scalar(value) or isinstance(value, Tensor) for value in args):
            self.causes.abort("a scheduler's step takes more than one number")
        values = [*args, *kwargs.values()]
        self.on_scheduler(
            scheduler, tuple(self.number_of(value) if isinstance(value, Tensor) else value for value in values)
        )

    def number_of(self, tensor: Tensor) -> Any:
        with Unwatched():
            return self.sandbox.current(tensor).item()

    def live(self, read: Callable[[], Any]) -> Any:
        with Unwatched():
            return self.sandbox.start.live(read)

    def _on_code(self, frame: FrameType) -> bool:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(("hogwild.jit.", "hogwild.runtime.")):
            return False
        if module == "torch.random" and frame.f_code.co_name in ("manual_seed", "seed"):
            self.causes.abort("the step seeds torch's generator", _OUTSIDE)
        if internals.enters_compiled_code(frame.f_code):
            self.causes.abort("the step calls code under torch.compile", "pass the model or function as it was")
        if module == "torch.serialization":
            self.causes.abort("the step saves or loads a file", _OUTSIDE)
        with dispatch.without_function_modes(), dispatch.without_dispatch_modes():
            wants_each_call = self.reads.enter(frame)
            if not is_trusted(module):
                self._shadows.add_builtins(frame)
            self._shadows.note_end_of_walk()
        return wants_each_call

    def _on_call(self, what: str, has_effect: bool) -> None:
        (self.causes.abort if has_effect else self.causes.note)(what, _OUTSIDE)
