"""`hogwild train`."""

from pathlib import Path
from typing import Any

from hogwild import trainer
from hogwild.cli import jobs


def run(job: Path | str, flags: list[str], options: dict[str, Any]) -> None:
    arguments = jobs.call(job, flags, options)
    with jobs.explained():
        training = trainer.prepare(arguments)
    with jobs.explained(lambda: training.counters is not None):
        training.run()
