"""What `checkpoint.pt` holds. Files that users have stored use these keys, so none may be renamed.

A key that is `NotRequired` is absent from the files of earlier releases.
"""

from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

from torch import Tensor

from hogwild.jit.schedule import SpeedUpState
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
    computed_order: NotRequired[bool]
    """Whether each place in an epoch's order is computed by itself, as for several learners on much data."""
    settings: NotRequired[list[object]]
    """Each member's, with a digest in place of each text. Release 0.3.0 stored the text, or "(withheld)"."""
    checksum: NotRequired[int | None]
    """Of an estimator's data and parameters."""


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


class CursorState(TypedDict, total=False):
    length: int | None
    """The batches in an epoch of a stream, once one has ended."""
    first_item: list[int] | None
    """Checksums, which tell whether a stream gives the same again."""


class LearnerState(TypedDict):
    optimizers: list[dict[str, Any] | None]
    random: randomness.State | None
    attributes: dict[str, Any]
    outside: NotRequired[dict[tuple[str, int | str], Any]]
    """Tensors that the user's functions keep beside the model. Both are as `model.encoding` writes them."""
    gradients: NotRequired[dict[str, Tensor]]
    """What the user's own step has left in `.grad`, where it may be adding up several batches."""
    speed_ups: NotRequired[dict[str, SpeedUpState]]
    cursor: NotRequired[CursorState]
    grown: NotRequired[dict[str, int]]
    """Only in a warm start: the earlier number of rows of each table that has more now."""


class BestState(TypedDict):
    step: int
    score: float
    weights: dict[str, Any]
    evaluation: NotRequired[dict[str, Any]]
    attributes: NotRequired[dict[str, Any]]


class ScoresState(TypedDict):
    goal: str
    values: list[list[float]]
    """For each model, its metric at each evaluation."""
    best: dict[int, BestState]
    in_best_file: NotRequired[tuple[int, list[dict[str, Any]]]]
    """The step of `best.pt`, and what training had changed by then in each model besides its weights."""


class UnscoredState(TypedDict):
    """A snapshot from a fixed point, which had no score yet when the run stopped at a later step."""

    weights: dict[str, Any]
    evaluation: dict[str, Any]
    moment: dict[str, Any]
    steps: list[int]
    """For each model."""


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
    logged: NotRequired[dict[str, tuple[float, int]]]
    """The sum and number of each value since the last evaluation."""
    scores: NotRequired[ScoresState | None]
    unscored: NotRequired[UnscoredState | None]


def without_weights(content: Checkpoint) -> Checkpoint:
    """What the leader tells the other nodes."""
    return {**content, "model": {}, "unscored": None}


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
    missing = Checkpoint.__required_keys__ - content.keys()
    if missing:
        raise ValueError(f"{path} is damaged: it lacks {', '.join(sorted(missing))}. It is left as it is.")
    return cast(Checkpoint, content)
