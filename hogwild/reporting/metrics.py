"""`metrics.jsonl`, and the same figures for TensorBoard."""

import json
import math
from pathlib import Path
from typing import Any

from hogwild.checkpoint.folder import METRICS, RunFolder
from hogwild.runtime.console import printable, tell

_OWN_TAGS = ("train_loss", "staleness")
_LARGEST_BYTES = 1 << 30
_LONGEST_LINE = 1 << 24


class MetricsLog:
    def __init__(self, folder: RunFolder, keep_bytes: int, tensorboard_from: int | None) -> None:
        """Drops the lines after `keep_bytes`, whose steps were lost with a killed run and are trained again."""
        self._folder = folder
        with folder.file(METRICS).open("ab+") as file:
            end = min(keep_bytes, file.tell())
            start = file.seek(max(0, end - _LONGEST_LINE))
            self.size = file.truncate(start + file.read(end - start).rfind(b"\n") + 1)  # a copy may have broken off
        self._events = None
        self._has_failed = False
        if tensorboard_from is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._events = SummaryWriter(
                str(folder.path), purge_step=tensorboard_from + 1 if tensorboard_from else None
            )

    def write(self, line: dict[str, Any]) -> None:
        """A line that cannot be written is left out, since training matters more."""
        try:
            self._write(line)
        except Exception as error:
            if not self._has_failed:
                tell(f"\nhogwild: some metrics could not be written to {self._folder.name}: {error}. Training goes on.")
            self._has_failed = True

    def _write(self, line: dict[str, Any]) -> None:
        with self._folder.file(METRICS).open("ab") as file:
            if self._has_failed:
                file.truncate(min(self.size, file.tell()))  # a full disk may have left half a line
            file.write(json.dumps(_strict(line)).encode() + b"\n")
            file.flush()
            self.size = file.tell()
        if self._events is not None:
            scalars = {f"train/{name}": value for name, value in line.get("train", {}).items()}
            scalars |= {name: line[name] for name in _OWN_TAGS if name in line}
            for name, value in line.get("metrics", {}).items():
                is_taken = name in _OWN_TAGS or name.startswith(("train/", "evaluation/"))
                scalars[f"evaluation/{name}" if is_taken else name] = value
            for name, value in scalars.items():
                if value is not None:
                    self._events.add_scalar(printable(name), value, line["step"])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()


def read_metrics(folder: Path) -> list[dict[str, Any]]:
    """The lines in order of steps. A last line that is still being written, or was cut off, is left out."""
    path = folder / METRICS if folder.is_dir() else folder
    if not path.is_file():
        raise FileNotFoundError(f"{folder} holds no {METRICS}. Give the folder that was a run's `run_dir`.")
    if path.stat().st_size > _LARGEST_BYTES:
        raise ValueError(f"{path} has over {_LARGEST_BYTES >> 30} GB, which is too much to draw. Keep fewer lines.")
    lines = []
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), 1):
            if len(text) > _LONGEST_LINE:
                raise ValueError(f"line {number} of {path} has over {_LONGEST_LINE >> 20} MB. Delete it.")
            try:
                lines.append(_parse(text))
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                if text.strip() and text.endswith("\n"):
                    raise ValueError(
                        f"line {number} of {path} is not a line of hogwild's metrics: {text[:60]!r}. Delete it."
                    ) from None
    return sorted(lines, key=lambda line: line["step"])


def _parse(text: str) -> dict[str, Any]:
    line = json.loads(text)
    for value in [line.get("train_loss"), *line.get("metrics", {}).values(), *line.get("train", {}).values()]:
        if value is not None:
            math.isfinite(value)  # it raises for all but numbers
    if not all(math.isfinite(line[key]) for key in ("step", "samples", "seconds")):
        raise ValueError(text)
    return {**line, "step": int(line["step"])}


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity; they become null."""
    if isinstance(value, dict):
        return {key: _strict(part) for key, part in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value
