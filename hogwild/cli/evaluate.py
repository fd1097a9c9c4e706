"""`hogwild evaluate`."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from hogwild.checkpoint.folder import BEST, CHECKPOINT, MODEL, read
from hogwild.checkpoint.format import FORMAT, Checkpoint, check_checkpoint, is_checkpoint
from hogwild.checkpoint.weights import load_weights
from hogwild.cli import jobs
from hogwild.cli.invocation import Invocation
from hogwild.config import usable_device
from hogwild.context import Context, Worker
from hogwild.ensemble import Ensemble
from hogwild.evaluation.accuracy import ignoring_as
from hogwild.evaluation.evaluator import Moment, score
from hogwild.model.attributes import Changes, set_attributes
from hogwild.reporting.summary import describe_metrics
from hogwild.runtime import cuda
from hogwild.runtime.console import tell
from hogwild.runtime.serialization.cloning import clone
from hogwild.sweeps import Settings, settings_in

_ATTRIBUTES = "hogwild attributes"
"""Release 0.3.0 kept them in the metadata of a file of weights."""


def run(invocation: Invocation) -> None:
    options = dict(invocation.options)
    given = options.pop("weights")
    with jobs.explained(started=lambda: True):
        candidates = {path: _read_weights(path) for path in (_files_in(given) if given.is_dir() else [given])}
    arguments = jobs.invoke(replace(invocation, options=options))[0]
    if arguments.get("evaluate") is None:
        raise jobs.UsageError("the job has nothing to score with: the dict that job() returns lacks `evaluate`.")
    scores = {path: _score(arguments, path, *content) for path, content in candidates.items()}
    path = max(scores, key=lambda path: _merit(arguments, scores[path]))
    if invocation.has_record:
        tell(f"The scores of {path}:")
    tell("\n".join(describe_metrics(scores[path])), stdout=True)


def _files_in(folder: Path) -> list[Path]:
    """The best weights, and the last ones too if the run ended before it could score them."""
    files = [folder / name for name in (BEST, MODEL, CHECKPOINT) if (folder / name).is_file()]
    if not files:
        raise jobs.UsageError(f"{folder} holds no weights yet.")
    if files[0].name != BEST or files[-1].name != CHECKPOINT:
        return files[:1]
    saved = check_checkpoint(read(files[-1]), files[-1])
    steps = max(ledger["steps"] for ledger in saved["ledgers"])
    is_scored = any(evaluation["step"] == steps for evaluation in saved["history"])
    return files[:1] if is_scored else [files[0], files[-1]]


def _read_weights(path: Path) -> tuple[object, list[Changes]]:
    """With each model's attributes as training left them, as far as the run's folder has them."""
    content = read(path)
    if is_checkpoint(content):
        saved = check_checkpoint(content, path)
        return saved["model"], _last_attributes(saved)
    metadata = getattr(content, "_metadata", {})
    beside = path.with_name(CHECKPOINT)
    if _ATTRIBUTES in metadata or not beside.is_file():
        return content, metadata.get(_ATTRIBUTES, {}).get("members", [])
    saved = check_checkpoint(read(beside), beside)
    scores = saved.get("scores")
    best = read(path.with_name(BEST)) if path.with_name(BEST).is_file() else None
    if scores and "in_best_file" in scores and _has_same_tensors(content, best):
        step, attributes = scores["in_best_file"]
        if getattr(best, "_metadata", {}).get(FORMAT, {}).get("step") == step:
            return content, attributes
    return content, _last_attributes(saved) if _has_same_tensors(content, saved["model"]) else []


def _last_attributes(saved: Checkpoint) -> list[Changes]:
    firsts = saved["learners"][: saved["setup"]["members"]]
    return [state["attributes"] if state else {} for state in firsts]


def _has_same_tensors(first: object, second: object) -> bool:
    if not (isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys()):
        return False
    pairs = [(first[name], second[name]) for name in first if isinstance(first[name], Tensor)]
    return all(isinstance(other, Tensor) and torch.equal(one.to_dense(), other.to_dense()) for one, other in pairs)


def _score(arguments: dict[str, Any], path: Path, weights: object, attributes: list[Changes]) -> dict[str, float]:
    with jobs.explained():
        device = usable_device(arguments.get("device", "cpu"))
        settings = settings_in(arguments.get("members"))
    template = arguments["model"]
    model = template if isinstance(template, nn.Module) else _build(template, 0, settings)
    count = len(template) if isinstance(template, list | tuple) else _count_members(weights, model)
    if settings and len(settings) != count:
        raise jobs.CommandError(f"{path} holds {count} members, but the job has settings for {len(settings)}.")
    members = [_build(template, member, settings) for member in range(count)]
    if members:
        model = Ensemble(members)
    with jobs.explained(started=lambda: True):
        load_weights(model, weights, path)
        for member, changes in zip(members or [model], attributes, strict=False):
            set_attributes(member, changes)
        with cuda.current_device(device):
            evaluate = ignoring_as(arguments["evaluate"], arguments.get("loss"))
            assert evaluate is not None
            return score(model.to(device), evaluate, count > 0, Moment(progress=1.0, settings=settings))


def _build(template: Any, member: int, settings: list[Settings]) -> nn.Module:
    if isinstance(template, list | tuple):
        return template[member]
    if isinstance(template, nn.Module):
        return clone(template)[0]
    with Context(Worker(0, 1, member, 0, 0, settings[member] if settings else {})).active():
        return template()


def _merit(arguments: dict[str, Any], metrics: dict[str, float]) -> float:
    merit = metrics.get(arguments.get("maximize") or "", -metrics.get(arguments.get("minimize") or "", math.inf))
    return -math.inf if math.isnan(merit) else merit


def _count_members(weights: object, model: nn.Module) -> int:
    """0 unless the weights are those of an ensemble of this model."""
    if not isinstance(weights, dict) or weights.keys() == model.state_dict().keys():
        return 0
    return len({key.split(".")[1] for key in map(str, weights) if key.startswith("members.")})
