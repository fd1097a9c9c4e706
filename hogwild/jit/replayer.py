"""Decides for each call of a function: replay it, record it, check it, or leave it to the caller to run eagerly."""

import warnings
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from hogwild.jit import exclusion
from hogwild.jit.arguments import Arguments, Traits, digest
from hogwild.jit.capture.capture import Capture
from hogwild.jit.capture.graph import Miss
from hogwild.jit.capture.subject import FunctionError, Learned, Subject
from hogwild.jit.check.comparison import Mismatch
from hogwild.jit.check.sandbox import Start
from hogwild.jit.check.slots import Slot
from hogwild.jit.recording import Failure, Recording, keys_of
from hogwild.jit.refusal import Refusal, reason_of
from hogwild.jit.replay.memory import release_block
from hogwild.jit.schedule import MOST_RECORDINGS, Schedule, SpeedUpState, check_after
from hogwild.runtime.process.imports import collector_paused
from hogwild.runtime.serialization.reachable import Node

NOT_REPLAYED = object()
_MOST_REHEARSALS = 8
_MOST_DYNAMIC_SLOTS = 4096
_LEAVES_FOR_A_CALL = 256
"""Sorting a call with so many arguments wastes about as much as taking a small call back."""
_MANY_KINDS = "the shapes or plain values of its arguments seldom repeat (pad them to a few shapes)"


@dataclass
class _Kind:
    """The recordings for one kind of call, by each of their keys."""

    latest: Recording
    by_key: dict[str, Recording] = field(default_factory=dict)


class Replayer:
    def __init__(
        self,
        function: Callable,
        schedule: Schedule,
        roots: Mapping[str, Any] | None = None,
        poll: Callable[[], object] = lambda: None,
        warn: Callable[[str], None] = warnings.warn,
    ) -> None:
        """`roots` are as in `Subject`. `poll` is called while code is generated, and may raise a BaseException."""
        self.schedule = schedule
        self.causes: Sequence[str] = ()
        """Why the last call that was not replayed was not."""
        self.has_given_up = False
        """Whether no call is replayed for now, because of the `causes`."""
        self.latest: Recording | None = None
        """The one that has served the last call."""
        self.operations = 0
        """How many kernels the last rehearsal saw."""
        self._traits = Traits()
        self._subject = Subject(function, self._traits, roots or {})
        self._poll = poll
        self._warn = warn
        self._kinds: dict[Hashable, _Kind] = {}
        self._outlines: set[str] = set()
        self._has_rehearsed = False
        self._refusals = 0
        self._was_refused = False

    def __call__(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """The function's result, or NOT_REPLAYED with nothing changed."""
        schedule = self.schedule
        schedule.calls += 1
        self.latest = None
        if schedule.calls <= schedule.closed_until:
            return NOT_REPLAYED
        try:
            arguments = self._traits.arguments_of(args, kwargs, is_new_call=True)
        except (Refusal, RecursionError) as error:
            self._refuse(None, error)
            return NOT_REPLAYED
        result = self._replay(arguments)
        if type(result) is _Unserved:
            with collector_paused():  # each full collection would walk over all of torch's objects
                result = self._record_and_replay(args, kwargs, arguments, result)
        if result is NOT_REPLAYED:
            release_block()
            if schedule.has_lost_patience:
                self._give_up()
        return result

    @property
    def is_only_new(self) -> bool:
        """Whether the causes are no more than that some calls were among the first of their kind."""
        schedule = self.schedule
        eager = schedule.calls - schedule.replayed - schedule.first_call
        return not self._was_refused and eager <= max(8, schedule.calls // 10)

    def count_replay(self) -> None:
        self.schedule.replayed += 1
        self.schedule.idle = self._refusals = 0
        self.has_given_up = False

    def state_dict(self) -> SpeedUpState:
        return self.schedule.state_dict("; ".join(self.causes) or None)

    def load_state_dict(self, state: SpeedUpState) -> None:
        """A resumed run chooses as it would have without the stop, but checks again before it trusts."""
        if "calls" in state:  # release 0.3.0 counted other things
            self.schedule.load_state_dict(state)
            self.causes = [state["reason"]] if state["reason"] else []
            self.has_given_up = bool(self.causes) and self.schedule.calls < self.schedule.closed_until

    def _replay(self, arguments: Arguments) -> Any:
        """Each miss leads to the recording that has gone the other way there, if there is one."""
        kind = self._kinds.get(arguments.kind)
        recording = kind.latest if kind else None
        unserved = _Unserved(None, _MANY_KINDS)
        tried = 0
        while kind and recording and tried < MOST_RECORDINGS:
            tried += 1
            changes = recording.changes()
            if changes:
                self._follow(changes)
                return _Unserved(None, f"`{changes[0].name}` keeps changing (pass it as an argument)")
            if not recording.fits(arguments.tensors):
                self.causes = ["an argument shares its memory with a tensor that the step changes (clone it)"]
                self.schedule.idle += 1
                return NOT_REPLAYED
            try:
                if (recording.needs_check or self.schedule.calls > self.schedule.next_check) and not self._check(
                    recording, arguments
                ):
                    return NOT_REPLAYED if self.causes else _Unserved(None, "")
                result = recording.replay(arguments.leaves)
            except Miss as miss:
                key = digest(recording.keys[miss.guard], miss.outcome)
                what = f"Python needs a value that keeps changing{recording.lines[miss.guard]}"
                unserved = _Unserved(key, f"{what} (compute with tensors, as with torch.where)")
                recording = kind.by_key.get(key)
            except Failure as failure:
                self.causes = [f"a kernel rejected the values of a call: {reason_of(failure.__cause__)}"]  # type: ignore[arg-type]
                self.schedule.idle += 4
                return NOT_REPLAYED
            else:
                kind.latest = self.latest = recording
                self.count_replay()
                return result
        return unserved

    def _check(self, recording: Recording, arguments: Arguments) -> bool:
        """False if it is no longer to be used."""
        schedule = self.schedule
        try:
            with exclusion.threads.alone(), collector_paused():
                recording.check(arguments)
        except (Miss, Failure):
            raise
        except Learned:
            self._kinds.clear()
            self.causes = ()
            return False
        except FunctionError as error:
            raise Failure from error.__cause__
        except Exception as error:
            if isinstance(error, Mismatch) and recording.needs_check and recording.plan.uses_winograd:
                schedule.allows_winograd = False  # it gives no exact zeros, on which a ReLU's gradient may depend
                self._kinds.clear()
                self.causes = ()
                return False
            if isinstance(error, Mismatch) and recording.checked_at:
                self._warn(
                    f"a check has found that the replay is wrong: {error}. Calls {recording.checked_at:,} to "
                    f"{schedule.calls - 1:,} of the step may have been affected. From here on it runs eagerly."
                )
            self._kinds.clear()
            self._refuse(recording.keys[0], error)
            return False
        # Only other values can show that one was frozen into it.
        recording.needs_check = not recording.checked_at and recording.outline not in self._outlines
        if recording.checked_at:
            self._outlines.add(recording.outline)
        recording.checked_at = schedule.calls
        if schedule.calls > schedule.next_check:
            schedule.next_check = check_after(schedule.calls)
        return True

    def _follow(self, changes: Sequence[Slot | Node]) -> None:
        """From now on a replay reads for itself what has changed."""
        self._kinds.clear()
        traits = self._traits
        for change in changes:
            if isinstance(change, Slot) and len(traits.dynamic) < _MOST_DYNAMIC_SLOTS:
                is_sparse = isinstance(change.holder, Tensor) and getattr(change.get(), "is_sparse", False)
                if not is_sparse and not str(change.key).startswith("__"):
                    traits.logs.discard(change)
                    traits.dynamic[change] = None
            elif isinstance(change, Node) and isinstance(change.value, list | deque):
                traits.growing[id(change.value)] = change.value

    def _record_and_replay(
        self, args: tuple, kwargs: dict[str, Any], arguments: Arguments, unserved: "_Unserved"
    ) -> Any:
        schedule = self.schedule
        key = unserved.key
        capture = None
        try:
            # The first rehearsal tells which lengths do not matter, and finds the causes early.
            is_due = not self._has_rehearsed and schedule.calls > schedule.first_call
            if is_due and schedule.knows_form_of(self._traits.key_of(arguments)):
                capture = self._rehearse(args, kwargs)
                arguments = self._traits.arguments_of(args, kwargs)
            key = key or self._traits.key_of(arguments)
            if not schedule.wants(key, was_costly=unserved.key is not None):
                if not self._has_rehearsed:  # later the leaves include those of the slots
                    schedule.idle += (len(arguments.tensors) + len(arguments.numbers)) // _LEAVES_FOR_A_CALL
                if schedule.calls > schedule.first_call and not self._refusals:
                    self.causes = [unserved.cause] if unserved.cause else self.causes
                return NOT_REPLAYED
            capture = capture or self._rehearse(args, kwargs)
            arguments = self._traits.arguments_of(args, kwargs)
            keys = keys_of(capture, self._traits.key_of(arguments))
            unknown = schedule.first_unknown(keys)
            if unknown and not schedule.first_unknown([key]) and not schedule.wants(unknown, was_costly=True):
                return NOT_REPLAYED  # after a resume or a change, the call has gone a way that is still rare
            recording = Recording(capture, keys, self._poll, schedule.allows_winograd)
        except Exception as error:
            self._refuse(key, error)
            return NOT_REPLAYED
        finally:
            if capture:
                capture.release()
        schedule.admit(keys, key)
        kind = self._kinds.setdefault(arguments.kind, _Kind(recording))
        kind.latest = recording
        kind.by_key |= dict.fromkeys(keys, recording)
        self.causes = ()
        result = self._replay(arguments)
        return NOT_REPLAYED if type(result) is _Unserved else result

    def _rehearse(self, args: tuple, kwargs: dict[str, Any]) -> Capture:
        traits = self._traits
        first_error: FunctionError | None = None
        self._has_rehearsed = True
        release_block()
        for _ in range(_MOST_REHEARSALS):
            self._poll()
            capture = Capture(self._subject, traits.arguments_of(args, kwargs), Start())
            try:
                with exclusion.threads.alone():
                    capture.run()
            except Learned:
                self._kinds.clear()
                continue
            except FunctionError as error:
                if first_error or not traits.uses_numbers:
                    traits.uses_numbers |= first_error is not None
                    raise
                first_error = error  # it may have failed on a stand-in
                traits.uses_numbers = False
                continue
            finally:
                self.operations = capture.mode.count
            if not capture.watch.has_imported:  # or the walk has not seen that module
                traits.ragged = traits.ragged if self._kinds else capture.ragged
                return capture
        raise Refusal("each call changes other parts of Python's state")

    def _refuse(self, key: str | None, error: Exception) -> None:
        self.causes = error.causes if isinstance(error, Refusal) else [reason_of(error)]
        self._refusals += 1
        self._was_refused = self._was_refused or bool(self._kinds) or self._refusals > 1
        if key:
            self.schedule.postpone(key)
        is_broken = isinstance(error, Mismatch) or not isinstance(error, Refusal | RecursionError)
        if is_broken or (not self._kinds and self._refusals >= self.schedule.refusals_to_close):
            self._give_up(for_good=is_broken)
        self.schedule.idle += 1

    def _give_up(self, for_good: bool = False) -> None:
        self.schedule.close(for_good)
        self.has_given_up = True
        if for_good:
            self._kinds.clear()


@dataclass(slots=True)
class _Unserved:
    key: str | None
    """None if there is no recording for the call's kind."""
    cause: str
