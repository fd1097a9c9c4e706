"""Starts a new run from the weights and optimizer state of an earlier one, whose tables may have grown since."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from hogwild.checkpoint import folder
from hogwild.checkpoint.format import Checkpoint, LearnerState, check_checkpoint, is_checkpoint, without_weights
from hogwild.checkpoint.weights import load_extra_state, refuse_other_model
from hogwild.config import TrainConfig
from hogwild.distributed.cluster import Nodes
from hogwild.driver import resuming


def refuse_same_folder(config: TrainConfig) -> None:
    if (
        config.warm_start
        and config.run_dir
        and _file(config).parent.resolve() == Path(config.run_dir).expanduser().resolve()
    ):
        raise ValueError("`warm_start` is never changed, so the new run needs another `run_dir`.")


def read(config: TrainConfig, nodes: Nodes) -> Checkpoint | None:
    """Only the leader needs the file, and only it gets the weights."""
    earlier = None
    if config.warm_start is not None and nodes.rank == 0:
        path = _file(config)
        if not path.is_file():
            raise FileNotFoundError(
                f"`warm_start` must be a run's folder or its {folder.CHECKPOINT}, but {path} is absent."
            )
        content = folder.read(path)
        if not is_checkpoint(content):
            raise ValueError(
                f"{path} has no optimizer state. Give `warm_start` the run's folder or its {folder.CHECKPOINT}."
            )
        earlier = check_checkpoint(content, path)
    told = nodes.from_leader(without_weights({**earlier, "scores": None}) if earlier else None)
    return earlier or told


def load(
    earlier: Checkpoint, model: nn.Module, members: Sequence[nn.Module], config: TrainConfig, nodes: Nodes
) -> Checkpoint:
    """Loads the weights, and returns the checkpoint with only the state that a new run takes over."""
    for name, value in (("mode", config.mode), ("members", len(members))):
        resuming.refuse_change(earlier, name, value, config.warm_start, warm=True)
    rows = _load_weights(model, earlier["model"], _file(config)) if nodes.rank == 0 else {}
    grown = nodes.from_leader(
        [
            {name: rows[parameter] for name, parameter in member.named_parameters() if parameter in rows}
            for member in members
        ]
    )

    def carried(slot: int, state: LearnerState) -> LearnerState:
        # The old rates may have decayed, so the groups keep the settings that the new call gives them.
        optimizers = [
            saved and {**saved, "param_groups": [{} for _ in saved["param_groups"]]} for saved in state["optimizers"]
        ]
        member_rows = grown[slot if len(members) > 1 else 0]
        return {"optimizers": optimizers, "random": None, "attributes": {}, "grown": member_rows}

    return {
        **earlier,
        "learners": [learner and carried(slot, learner) for slot, learner in enumerate(earlier["learners"])],
    }


def _load_weights(model: nn.Module, weights: dict, path: Path) -> dict[Tensor, int]:
    """Returns the earlier number of rows of each table that has grown."""
    load_extra_state(model, weights)
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)}
    rows = {}
    current = model.state_dict(keep_vars=True)
    grown = {
        name: old
        for name, old in weights.items()
        if isinstance(old, Tensor) and isinstance(current.get(name), Tensor) and current[name] in tables
        if (old.shape[1:], old.dtype) == (current[name].shape[1:], current[name].dtype)
        if len(old) < len(current[name])
    }
    whole = weights.copy()
    vars(whole).update(vars(weights))  # the versions of the layers
    whole.update({name: current[name].detach() for name in grown})
    model.load_state_dict(refuse_other_model(model, whole, path), strict=False)
    with torch.no_grad():
        for name, old in grown.items():
            current[name][: len(old)] = old
            rows[current[name]] = len(old)
    return rows


def _file(config: TrainConfig) -> Path:
    path = Path(config.warm_start or "").expanduser()
    return path / folder.CHECKPOINT if path.is_dir() else path
