"""What `checkpoint.pt` holds. Files that users have stored use these keys, so none may be renamed.

A key that is `NotRequired` is absent from the files of earlier releases.
"""

from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from torch import Tensor

from hogwild.runtime import randomness

FORMAT = "hogwild checkpoint"
VERSION = 1
SharedState = dict[str, dict[str, Tensor]]
"""The state of `hogwild.optim` that all workers share, by parameter name."""


class Setup(TypedDict):
    """What a run that resumes must have in common with the one that saved."""

    mode: str
    data: str
    optimizer: str | None
    members: int


class SchedulerState(TypedDict):
    steps: int
    samples: int
    holes: Tensor
    """The numbers of the batches below `frontier` that have not been trained."""
    frontier: int
    positions: list[list[int]]
    """For iterable data, each learner's epoch and how many batches of it are done."""
    epoch_samples: NotRequired[list[int]]
    """How many samples those batches held."""


class SpeedUpState(TypedDict):
    next_check: int
    shapes: list[str]
    reason: str | None
    final: bool


class LearnerState(TypedDict):
    optimizers: list[dict[str, Any] | None]
    random: randomness.State | None
    attributes: dict[str, Any]
    speed_ups: NotRequired[dict[str, SpeedUpState]]


class Checkpoint(TypedDict):
    setup: Setup
    seed: int
    model: dict[str, Any]
    ledgers: list[SchedulerState]
    """One for each model."""
    learners: list[LearnerState | None]
    shared_state: SharedState
    seconds: float
    history: list[dict[str, Any]]
    metrics_bytes: int


def is_checkpoint(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("format"), str) and content["format"] == FORMAT


def check_checkpoint(content: Any, path: Path) -> Checkpoint:
    if not is_checkpoint(content):
        raise ValueError(f"{path} is not a hogwild checkpoint. It is left as it is; choose another `run_dir`.")
    if content.get("version") != VERSION:
        raise ValueError(
            f"{path} has format version {content.get('version')}, newer than the {VERSION} that this hogwild reads. "
            "Upgrade hogwild."
        )
    if missing := Checkpoint.__required_keys__ - content.keys():
        raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}. It is left as it is.")
    return cast(Checkpoint, content)
