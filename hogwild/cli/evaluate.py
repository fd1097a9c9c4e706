"""`hogwild evaluate`."""

from dataclasses import replace

from torch import nn

from hogwild.checkpoint.folder import read
from hogwild.checkpoint.format import check_checkpoint, is_checkpoint
from hogwild.checkpoint.weights import load_weights
from hogwild.cli import jobs
from hogwild.cli.invocation import Invocation
from hogwild.config import usable_device
from hogwild.context import Context, Worker
from hogwild.ensemble import Ensemble
from hogwild.evaluation.evaluator import Moment, score
from hogwild.reporting.summary import describe_metrics
from hogwild.runtime.console import tell
from hogwild.runtime.serialization.cloning import clone


def run(invocation: Invocation) -> None:
    options = dict(invocation.options)
    path = options.pop("weights")
    with jobs.explained(started=lambda: True):
        weights = read(path)
        if is_checkpoint(weights):
            weights = check_checkpoint(weights, path)["model"]
    arguments = jobs.invoke(replace(invocation, options=options))[0]
    if arguments.get("evaluate") is None:
        raise jobs.UsageError("the job has nothing to score with: the dict that job() returns lacks `evaluate`.")
    with jobs.explained():
        device = usable_device(arguments.get("device", "cpu"))
    template = arguments["model"]

    def build(member: int) -> nn.Module:
        with Context(Worker(0, 1, member)).active():
            return (
                template[member]
                if isinstance(template, list | tuple)
                else clone(template)[0]
                if isinstance(template, nn.Module)
                else template()
            )

    model = template if isinstance(template, nn.Module) else build(0)
    if members := len(template) if isinstance(template, list | tuple) else _count_members(weights, model):
        model = Ensemble(map(build, range(members)))
    with jobs.explained(started=lambda: True):
        load_weights(model, weights, path)
        metrics = score(model.to(device), arguments["evaluate"], members > 0, Moment(progress=1.0))
    if invocation.has_record:
        tell(f"The scores of {path}:")
    print("\n".join(describe_metrics(metrics)))


def _count_members(weights: object, model: nn.Module) -> int:
    """0 unless the weights are those of an ensemble of this model."""
    if not isinstance(weights, dict) or weights.keys() == model.state_dict().keys():
        return 0
    return len({key.split(".")[1] for key in map(str, weights) if key.startswith("members.")})
