"""Checks that a checkpoint fits the run that resumes it, and maps its state onto today's workers."""

import itertools
from collections.abc import Iterable

import torch

from hogwild.checkpoint.format import Checkpoint, LearnerState, SharedState
from hogwild.checkpoint.record import digest_of, with_text_as
from hogwild.checkpoint.weights import plain
from hogwild.runtime import memory
from hogwild.scheduling.placement import PlacementPlan
from hogwild.sweeps import Settings
from hogwild.worker.optimizers import StateLayout

CURE = "Go back to that, or load its weights into the model and choose another `run_dir`."


def cannot(warm: bool) -> str:
    return "cannot be a `warm_start`" if warm else "cannot be resumed"


def refuse_change(saved: Checkpoint | None, name: str, value: object, where: object, warm: bool = False) -> None:
    before = saved and {**saved["setup"], "seed": saved["seed"]}[name]
    if saved and value is not None and value != before:
        raise ValueError(
            f"the run in {where} {cannot(warm)} with other `{name}`: it had {before}, and this call has {value}. "
            + CURE
        )


def refuse_other_settings(saved: Checkpoint | None, settings: list[Settings], where: object) -> None:
    if saved is None:
        return
    pairs: Iterable[tuple[object, object]] = itertools.zip_longest(
        saved["setup"].get("settings", []), settings, fillvalue={}
    )
    for member, (before, now) in enumerate(pairs):
        if not _is_same_setting(before, with_text_as(str, now)):
            raise ValueError(
                f"the run in {where} cannot be resumed with other settings in `members`: member {member} had "
                f"{before!r:.300}, and this call has {with_text_as(digest_of, now)!r:.300}. {CURE}"
            )


def _is_same_setting(saved: object, value: object) -> bool:
    if isinstance(saved, dict) and isinstance(value, dict):
        return saved.keys() == value.keys() and all(_is_same_setting(saved[name], value[name]) for name in saved)
    if isinstance(saved, list) and isinstance(value, list):
        return len(saved) == len(value) and all(map(_is_same_setting, saved, value))
    return saved in (digest_of(value), value, "(withheld)") if isinstance(value, str) else saved == value


def refuse_other_fit(saved: Checkpoint | None, checksum: int | None, where: object) -> None:
    before = saved["setup"].get("checksum") if saved else None
    if None not in (before, checksum) and before != checksum:
        raise ValueError(
            f"{where} holds a fit on other data or with other parameters, whose weights this one must not start from. "
            "Give each fit a `run_dir` of its own. In a search or a cross-validation, leave it out."
        )


def learner_states(saved: Checkpoint, plan: PlacementPlan) -> dict[int, LearnerState]:
    """With another number of workers, each takes the optimizer state of an old one and draws afresh."""
    old = saved["learners"]
    slots = range(len(plan.owners))
    if len(old) == len(slots):
        return {slot: state for slot, state in enumerate(old) if state}
    known = [state for state in old if state]
    return {slot: {**known[slot % len(known)], "random": None} for slot in slots if known}


def state_to_share(saved: Checkpoint, layout: StateLayout) -> SharedState:
    """A layer that was frozen when the saved run began had private state, which all workers share from now on."""
    found = dict(saved["shared_state"])
    for learner in filter(None, saved["learners"]):
        for optimizer in filter(None, learner["optimizers"]):
            for index, name in enumerate(optimizer.get("names", ())):
                if name in layout and index in optimizer["state"]:
                    found.setdefault(name, optimizer["state"][index])
    return found


def allocate_shared_state(layout: StateLayout, writers: int, device: torch.device, saved: SharedState) -> SharedState:
    """One copy for all workers of a node. The caller owns it, so that it outlives any of them."""
    entries = [(name, key, *entry) for name, state in layout.items() for key, entry in state.items()]
    counters = memory.shared_zeros([((writers,), torch.float64)] * len(layout))
    if device.type == "cpu":
        tensors = memory.shared_zeros([(shape, dtype) for _, _, shape, dtype, _ in entries])
    else:
        tensors = [torch.zeros(shape, dtype=dtype, device=device) for _, _, shape, dtype, _ in entries]
    shared = {name: {"step": counter} for name, counter in zip(layout, counters, strict=True)}
    for (name, key, _, _, first_value), tensor in zip(entries, tensors, strict=True):
        shared[name][key] = tensor
        if first_value:
            tensor.fill_(first_value)
        old = saved.get(name, {}).get(key)
        if old is not None:
            (tensor[: len(old)] if old.dim() else tensor).copy_(old)  # in a warm start a table may have grown
    for name in shared.keys() & saved.keys():
        shared[name]["step"][0] = saved[name]["step"]
    return shared


def saved_form(shared: SharedState | None) -> SharedState:
    return {name: plain({**state, "step": state["step"].sum()}) for name, state in (shared or {}).items()}
