"""`hogwild evaluate`."""

from pathlib import Path
from typing import Any

from torch import nn

from hogwild.checkpoint.folder import read
from hogwild.checkpoint.format import check_checkpoint, is_checkpoint
from hogwild.checkpoint.weights import load_weights
from hogwild.cli import jobs
from hogwild.config import usable_device
from hogwild.ensemble import Ensemble
from hogwild.evaluation.evaluator import score
from hogwild.reporting.reporter import describe_metrics
from hogwild.runtime.serialization.cloning import clone


def run(job: Path | str, flags: list[str], options: dict[str, Any]) -> None:
    path = options.pop("weights")
    with jobs.explained(started=lambda: True):
        weights = read(path)
        if is_checkpoint(weights):
            weights = check_checkpoint(weights, path)["model"]
    arguments = jobs.call(job, flags, options)
    if arguments.get("evaluate") is None:
        raise jobs.UsageError("the job has nothing to score with: the dict that job() returns lacks `evaluate`.")
    with jobs.explained():
        device = usable_device(arguments.get("device", "cpu"))
    template = arguments["model"]
    model = template if isinstance(template, nn.Module) else template()
    if members := _count_members(weights, model):
        model = Ensemble(clone(template)[0] if template is model else template() for _ in range(members))
    with jobs.explained(started=lambda: True):
        load_weights(model, weights, path)
        metrics = score(model.to(device), arguments["evaluate"], with_members=members > 0)
    print("\n".join(describe_metrics(metrics)))


def _count_members(weights: object, model: nn.Module) -> int:
    """0 unless the weights are those of an ensemble of this model."""
    if not isinstance(weights, dict) or weights.keys() == model.state_dict().keys():
        return 0
    return len({key.split(".")[1] for key in map(str, weights) if key.startswith("members.")})
