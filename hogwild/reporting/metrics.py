"""`metrics.jsonl`, and the same figures for TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from hogwild.checkpoint.folder import METRICS
from hogwild.runtime.console import tell


class MetricsLog:
    def __init__(self, folder: Path, keep_bytes: int, tensorboard_from: int | None) -> None:
        """Drops the lines after `keep_bytes`, whose steps were lost with a killed run and are trained again."""
        self._path = folder / METRICS
        with self._path.open("ab") as file:
            self.size = file.truncate(min(keep_bytes, file.tell()))
        self._events, self._has_failed = None, False
        if tensorboard_from is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._events = SummaryWriter(str(folder), purge_step=tensorboard_from + 1 if tensorboard_from else None)

    def write(self, line: dict[str, Any]) -> None:
        """A line that cannot be written is left out, since training matters more."""
        try:
            self._write(line)
        except Exception as error:
            if not self._has_failed:
                tell(f"\nhogwild: some metrics could not be written to {self._path.parent}: {error}. Training goes on.")
            self._has_failed = True

    def _write(self, line: dict[str, Any]) -> None:
        with self._path.open("ab") as file:
            if self._has_failed:
                file.truncate(min(self.size, file.tell()))  # a full disk may have left half a line
            file.write(json.dumps(_strict(line)).encode() + b"\n")
            file.flush()
            self.size = file.tell()
        if self._events is not None:
            logged = {f"train/{name}": value for name, value in line.get("train", {}).items()}
            scalars = (
                line["metrics"]
                if "metrics" in line
                else {key: line[key] for key in ("train_loss", "staleness")} | logged
            )
            for name, value in scalars.items():
                if value is not None:
                    self._events.add_scalar(name, value, line["step"])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines in order of steps. A last line that is still being written, or was cut off, is left out."""
    path = folder / METRICS if folder.is_dir() else folder
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no {METRICS}. Give the folder that was a run's `run_dir`.")
    texts = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    lines = []
    for number, text in enumerate(texts, 1):
        try:
            line = json.loads(text)
            lines.append({**line, "step": int(line["step"]), "samples": line["samples"], "seconds": line["seconds"]})
        except (ValueError, KeyError, TypeError):
            if text.strip() and number < len(texts):
                raise ValueError(f"line {number} of {path} is not a line of hogwild's metrics: {text[:60]!r}") from None
    return sorted(lines, key=lambda line: line["step"])


def is_members(metric: str) -> bool:
    """Whether it is one member's, as `member2/accuracy` is."""
    owner, slash, _ = metric.partition("/")
    return bool(slash) and owner.startswith("member") and owner[6:].isdigit()


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
