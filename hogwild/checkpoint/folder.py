"""A run's folder, and files in it that are whole or absent."""

import fcntl
import json
import os
import pickle
import zipfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hogwild.checkpoint.format import FORMAT, VERSION, Checkpoint, check_checkpoint
from hogwild.checkpoint.record import RECORD, Record, read_command
from hogwild.checkpoint.weights import refuse_other_model, weights_of
from hogwild.results import Evaluation

CHECKPOINT, MODEL, BEST, METRICS = "checkpoint.pt", "model.pt", "best.pt", "metrics.jsonl"


class RunFolder:
    """Locked while it is open. The lock dies with its process, so a killed run leaves none."""

    def __init__(self, path: str | os.PathLike, resume: bool) -> None:
        self.path = Path(path).expanduser().absolute()  # a callback may change the working folder
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"`run_dir` must be a folder, but {path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        self._descriptor, self._resumes = os.open(self.path, os.O_RDONLY), resume
        try:
            self._claim(resume)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a fork of the caller shares the descriptor
        os.close(self._descriptor)

    def read_checkpoint(self) -> Checkpoint | None:
        path = self.path / CHECKPOINT
        return check_checkpoint(read(path), path) if path.exists() else None

    def write_checkpoint(self, content: Checkpoint) -> None:
        self._write(CHECKPOINT, {"format": FORMAT, "version": VERSION, **content})

    def write_record(self, record: Record) -> None:
        """A script that resumes a command's run keeps the command. A full disk shows when the weights are saved."""
        partial = self.path / f".{RECORD}.partial"
        with suppress(ValueError):
            record = {**record, "command": record["command"] or (read_command(self.path) if self._resumes else None)}
        with suppress(OSError):
            partial.write_text(json.dumps(record, indent=2) + "\n")
            partial.replace(self.path / RECORD)
        partial.unlink(missing_ok=True)

    def write_model(self, model: nn.Module) -> None:
        self._write(MODEL, weights_of(model))

    def write_best(self, snapshot: nn.Module, evaluation: Evaluation) -> None:
        # Inside the file, so that no kill can part the weights from their score. load_state_dict ignores it.
        weights = weights_of(snapshot)
        vars(weights)["_metadata"][FORMAT] = asdict(evaluation)
        self._write(BEST, weights)

    def read_best_evaluation(self) -> Evaluation | None:
        path = self.path / BEST
        fields = getattr(read(path), "_metadata", {}).get(FORMAT) if path.exists() else None
        return Evaluation(**fields) if fields else None

    def refuse_foreign_best(self, model: nn.Module, has_checkpoint: bool) -> None:
        """A run keeps `best.pt` until it does better, so the file must be from an earlier attempt at this run."""
        path, metrics = self.path / BEST, self.path / METRICS
        if not _holds_something(path):
            return
        refuse_other_model(model, read(path), path)
        best = self.read_best_evaluation()
        logged = best and metrics.exists() and f'"seconds": {best.seconds!r}'.encode() in metrics.read_bytes()
        if not (has_checkpoint or logged):
            raise FileExistsError(f"{path} is from another run. Move it away, or choose another `run_dir`.")

    def _claim(self, resume: bool) -> None:
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileExistsError(
                f"{self.path} is in use by another run. Wait for it, or choose another `run_dir`."
            ) from None
        if not os.access(self.path, os.W_OK):
            raise PermissionError(f"{self.path} is not writable. Choose another `run_dir`.")
        held = [name for name in (CHECKPOINT, MODEL, BEST, METRICS) if _holds_something(self.path / name)]
        if held and not resume:
            raise FileExistsError(
                f"{self.path} already holds a run ({', '.join(held)}). Continue it with resume=True (--resume), "
                "choose another `run_dir`, or delete the folder."
            )
        if MODEL in held and not (self.path / CHECKPOINT).exists():
            raise FileNotFoundError(
                f"{self.path} has no {CHECKPOINT} to resume from, and starting again would overwrite its {MODEL}. "
                "Choose another `run_dir`."
            )
        for name in (CHECKPOINT, MODEL, BEST):
            (self.path / f".{name}.partial").unlink(missing_ok=True)

    def _write(self, name: str, content: object) -> None:
        partial, checksums = self.path / f".{name}.partial", torch.serialization.get_crc32_options()
        try:
            torch.serialization.set_crc32_options(True)
            with partial.open("wb") as file:
                torch.save(content, file)
                file.flush()
                os.fsync(file.fileno())
            # Found now, not when the run is resumed and it is too late.
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(partial) if name == CHECKPOINT else []
            if unsafe:
                raise TypeError(
                    f"{name} could not be opened again: the state of the model or optimizer holds "
                    f"{', '.join(unsafe)}. Keep it to tensors and plain values, or allow these with "
                    "torch.serialization.add_safe_globals."
                )
            partial.replace(self.path / name)
            os.fsync(self._descriptor)
        except (OSError, RuntimeError) as error:  # torch's writer reports a full disk as RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"could not write {self.path / name}: {cause}. Is the disk full? The earlier file is intact."
            ) from error
        finally:
            torch.serialization.set_crc32_options(checksums)
            partial.unlink(missing_ok=True)


def read(path: Path) -> Any:
    """Maps the file, so a large model is not held twice."""
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load checks no checksum
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("a checksum is wrong")
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (FileNotFoundError, PermissionError, IsADirectoryError):
        raise
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} holds more than tensors and plain values, so it is not hogwild's. It is left as it is."
        ) from error
    except Exception as error:
        raise ValueError(
            f"{path} is damaged, or was not written by torch.save ({error}). It is left as it is; restore a copy."
        ) from error


def _holds_something(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
