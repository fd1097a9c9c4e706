"""The step that is eager until compiled code is there and has matched it, and whenever that code's guards fail."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from hogwild.data import batches
from hogwild.data.columns import Columns
from hogwild.data.sources import IndexedSource
from hogwild.tuning.chooser import Refusal, SpeedUp
from hogwild.tuning.compiled import CANNOT_COMPILE, timing
from hogwild.tuning.compiled.cost import StepCost
from hogwild.tuning.observation import Observation
from hogwild.tuning.trial import Sandbox
from hogwild.worker.step import EagerStep, Outcome, Step, clock

if TYPE_CHECKING:  # they load Numba, which most short runs never need
    from hogwild.tuning.compiled.program import Program, Programs
    from hogwild.tuning.compiled.runner import Runner

TOO_SHORT = "the run is too short to gain from it"
_WOULD_PAY = f"{TOO_SHORT}. If you run it often, compile=True will pay, since the code is cached"
_UNFINISHED = "the run ended before the compiler did"
_MOST_SHAPES = 4
_MOST_GRAPHS = 6
_STACK_GAIN = 2
_POLL_SECONDS = 0.05


class CompiledStep(Step):
    """In its record, `shapes` are those of the batches to compile for, and a `reason` holds until `next_check`."""

    def __init__(self, eager: EagerStep, record: SpeedUp, programs: Callable[[], "Programs"]) -> None:
        self._eager, self._record, self._programs = eager, record, programs
        config, source, placement = eager.config, eager.task.source, eager.placement
        self._repeats = len(placement.model_slots) == 1 and bool(config.epochs or config.steps)
        self._timing: timing.Timing = timing.AtOnce()
        if not config.compile:
            fixed = timing.AtFixedStep(eager.context, placement.in_worker)
            self._timing = fixed if self._repeats else timing.ByTimeLeft(eager.context, config.may_stop_early)
            record.reason, record.next_check = TOO_SHORT, timing.FIRST_LOOK + eager.steps * (not self._repeats)
        # The step at which an ensemble switches depends on its workers, and a member's draws must not.
        self._own_masks = bool(config.compile) or placement.members == 1
        self._full = min(source.batch_size, source.size) if isinstance(source, IndexedSource) else 0
        self._only_our_code = (
            isinstance(source.load, Columns) and source.load.is_dense and not (config.schedule or eager.task.scheduler)
        )
        self._has_bags = any(isinstance(each, nn.EmbeddingBag) and each.sparse for each in eager.task.model.modules())
        self._cost: StepCost | None = None
        self._runners: dict[Program, Runner] = {}
        self._unchanged: Runner | None = None
        self._awaited: Program | None = None
        self._traced: set[Program] = set()
        self._is_short = self._has_run = False
        self._next_poll = 0.0

    def resume(self, fresh: SpeedUp) -> None:
        """After its record was loaded. The call may have another `compile` now, and the machine a compiler."""
        record, record.final = self._record, False
        if not self._repeats or (self._eager.config.compile and record.reason):
            record.next_check, record.shapes, record.reason = fresh.next_check, [], fresh.reason

    def prepare(self, seen: Observation) -> None:
        """For a member of a stack, which is several times as fast as eager steps and so gains later: compile if due."""
        from hogwild.tuning.compiled.check import refuse_what_a_graph_would_miss

        steps = self._eager.steps
        if self._record.final or self._record.shapes or steps < timing.FIRST_LOOK:
            return
        try:
            self._cost = self._cost or self._count(seen)
            if not self._timing.next_look(self._cost, steps // _STACK_GAIN):
                refuse_what_a_graph_would_miss(self._eager, seen)
                self._adopt(seen)
        except Exception as error:
            self._refuse(error)

    def load(self, item: Any) -> tuple[Any, int]:
        batch, samples = self._eager.load(item)
        self._is_short = samples < self._full
        return batch, samples

    def is_ready(self) -> bool:
        if self._awaited is None or not self._timing.waits or self._eager.steps < self._record.next_check:
            return True
        try:
            return self._poll(self._awaited)
        except Refusal as refusal:
            self._refuse(refusal)
            return True

    def begin_turn(self) -> None:
        self._unchanged = None

    def __call__(self, batch: Any, rate_scale: float) -> Outcome:
        record, steps = self._record, self._eager.steps
        due = steps >= record.next_check
        if (runner := self._unchanged) and not (due or self._is_short):
            runner.replace_batch(batch if type(batch) in (tuple, list) else batches.leaves(batch))
            return self._run(runner, batch, rate_scale)
        self._unchanged = None
        if record.final or self._is_short or (record.reason and not due):
            return self._eager(batch, rate_scale)
        if not record.shapes:
            if self._cost and (later := self._timing.next_look(self._cost, steps)):
                record.next_check = later
                return self._eager(batch, rate_scale)
            return self._observed(self._adopt, batch, rate_scale)
        if due:
            self._runners.clear()
        self._eager.keep_shared()
        matched = self._match(batch)
        if matched and (runner := self._runners.get(matched[0])) and runner.accept(matched[1]):
            return self._run(runner, batch, rate_scale)
        if matched and matched[0] is self._awaited and not self._timing.waits and not self._may_be_compiled(matched[0]):
            return self._eager(batch, rate_scale)
        if matched or self._shape(batch) in record.shapes:
            return self._observed(self._check, batch, rate_scale)
        if due and len(record.shapes) < _MOST_SHAPES and self._has_run:  # the shape that a check meets is a common one
            return self._observed(self._adopt, batch, rate_scale)
        return self._eager(batch, rate_scale)

    def _run(self, runner: "Runner", batch: Any, rate_scale: float) -> Outcome:
        # Nothing that the guards watch can change while none of the user's code runs.
        self._unchanged = runner if self._only_our_code else None
        if runner.program.reads_position:
            self._programs().set_position(self._eager.context)
        if outcome := runner(rate_scale):
            return outcome
        self._unchanged = None
        return self._eager(batch, rate_scale)

    def _observed(self, action: Callable[[Observation], "Program | None"], batch: Any, rate_scale: float) -> Outcome:
        """Begin an eager step, and let `action` learn from it. If that returns a program, the step is its to take."""
        from hogwild.tuning.compiled.check import refuse_what_a_graph_would_miss

        seen, program = Observation(self._eager, batch), None
        try:
            if seen.loss is not None:
                refuse_what_a_graph_would_miss(self._eager, seen)
                program = action(seen)
        except Exception as error:
            self._refuse(error)
        # Undone, so that the result is the same wherever the checks fall, as they do elsewhere after a resume.
        if program and seen.undo() and (matched := self._match(batch := seen.batch())):
            self._runners[program].accept(matched[1])
            return self._run(self._runners[program], batch, rate_scale)
        return self._eager.finish(seen.loss, rate_scale)

    def _adopt(self, seen: Observation) -> None:
        """Have this kind of batch compiled, if that pays."""
        record, steps, is_first = self._record, self._eager.steps, not self._record.shapes
        cost = self._cost = self._cost or self._count(seen)
        if not self._eager.config.compile and is_first:
            if reason := cost.why_no_gain():
                raise Refusal(reason)
            record.reason = _WOULD_PAY
            if later := self._timing.next_look(cost, steps):
                record.next_check = later
                return
        program, pays = self._trace(seen), self._timing.compiling_pays(cost)
        if not (self._timing.waits or pays or program.library.load()):
            record.schedule_next(steps)
            return
        record.shapes.append(self._shape(seen.batch()))
        record.next_check, self._awaited = self._timing.start(cost, steps), program
        if is_first:
            record.reason = _UNFINISHED if pays and not self._timing.waits else record.reason
        if pays:
            self._poll(program)

    def _check(self, seen: Observation) -> "Program | None":
        from hogwild.tuning.compiled import check
        from hogwild.tuning.compiled.runner import Runner

        eager, record, program = self._eager, self._record, self._trace(seen)
        while not self._poll(program):  # after a resume, or a change that the guards have seen
            if not self._timing.waits or eager.context.must_stop():
                return None
            time.sleep(_POLL_SECONDS)
        self._programs().set_position(eager.context)
        check.compare_gradients(eager, seen, program, lambda batch: (self._match(batch) or ((), ()))[1])
        check.compare_updates(eager)
        inputs = (self._match(batch := seen.batch()) or ((), ()))[1]
        self._runners[program] = Runner(eager, program, inputs, batch, self._own_masks)
        record.reason, self._has_run = None, True
        record.schedule_next(eager.steps)
        return program

    def _count(self, seen: Observation) -> StepCost:
        def step() -> dict[str, Tensor]:
            batch = seen.batch()
            with cost:
                EagerStep.backward(self._eager, batch)
            return {}

        cost = StepCost()
        Sandbox({"": self._eager.task.model}, leaves=seen.leaves).experiment(step, gradients=False)(0)
        return cost

    def _trace(self, seen: Observation) -> "Program":
        task, worker = self._eager.task, self._eager.context.worker
        matched = self._match(seen.batch())
        if not matched and len(self._traced) >= _MOST_GRAPHS:
            raise Refusal("something that the step reads keeps changing, and each change needs a new graph")
        program = (matched or self._programs().add(task.loss, task.model, self._dense(seen.batch()), worker))[0]
        self._traced.add(program)
        return program

    def _match(self, batch: Any) -> "tuple[Program, tuple] | None":
        batch = self._dense(batch)
        return self._programs().match(self._eager.task.loss, self._eager.task.model, batch, self._eager.context.worker)

    def _dense(self, batch: Any) -> Any:
        return batches.with_csr_parts(batch) if self._has_bags else batch

    def _poll(self, program: "Program") -> bool:
        self._awaited = None if program.library.poll() else program
        return self._awaited is None

    def _may_be_compiled(self, program: "Program") -> bool:
        if clock() < self._next_poll:
            return False
        self._next_poll = clock() + _POLL_SECONDS
        try:
            return self._poll(program)
        except Refusal:
            return True  # the check meets it again, and notes it

    def _shape(self, batch: Any) -> str:
        if not self._has_bags:
            return repr(batches.signature(batch))
        tensors = [each for each in batches.leaves(self._dense(batch)) if isinstance(each, Tensor) and each.dim()]
        return repr((min(map(len, tensors), default=0), [(each.shape[1:], each.dtype) for each in tensors]))

    def _refuse(self, error: Exception) -> None:
        record, steps, self._awaited = self._record, self._eager.steps, None
        record.refuse(error)
        record.schedule_next(steps)
        if steps == 0 and not record.final:  # a first step often fills a cache
            record.next_check = 1
        elif self._eager.config.compile and not self._has_run:
            raise ValueError(f"{CANNOT_COMPILE} {record.reason}. Change that, or leave `compile` out.") from error
