"""A run's folder, and files in it that are whole or absent."""

import fcntl
import itertools
import os
import pickle
import sys
import zipfile
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hogwild.checkpoint.atomic import partial_of, replacing
from hogwild.checkpoint.format import FORMAT, VERSION, Checkpoint, check_checkpoint
from hogwild.checkpoint.record import RunRecord
from hogwild.checkpoint.weights import refuse_other_model, weights_of
from hogwild.results import Evaluation
from hogwild.runtime.console import tell

CHECKPOINT = "checkpoint.pt"
MODEL = "model.pt"
BEST = "best.pt"
METRICS = "metrics.jsonl"


class RunFolder:
    """Locked while it is open. The lock dies with its process, so a killed run leaves none."""

    def __init__(self, path: str | os.PathLike, resume: bool) -> None:
        self.name = os.fspath(path)
        """As the user knows it."""
        self._path = Path(path).expanduser().absolute()  # a callback may change the working folder
        if self._path.exists() and not self._path.is_dir():
            raise NotADirectoryError(f"`run_dir` must be a folder, but {path} is a file.")
        self._path.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self._path, os.O_RDONLY)
        self._resumes = resume
        self._record: RunRecord | None = None
        try:
            self._claim(resume)
        except BaseException:
            self.close()
            raise

    @property
    def path(self) -> Path:
        """Where it is now. If it was moved or deleted, another run may have taken its name."""
        with suppress(OSError):
            if os.path.samestat(self._path.stat(), os.fstat(self._descriptor)):
                return self._path
        self._follow()
        return self._path

    def file(self, name: str) -> Path:
        return self.path / name

    def close(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_UN)  # a fork of the caller shares the descriptor
        os.close(self._descriptor)

    def read_checkpoint(self) -> Checkpoint | None:
        path = self.file(CHECKPOINT)
        return check_checkpoint(read(path), path) if path.exists() else None

    def write_checkpoint(self, content: Checkpoint) -> None:
        self._write(CHECKPOINT, {"format": FORMAT, "version": VERSION, **content})

    def write_record(self, record: RunRecord) -> None:
        """A full disk shows when the weights are saved."""
        self._record = record
        with suppress(OSError):
            record.write(self.path.resolve(), self._resumes)

    def write_model(self, model: nn.Module) -> None:
        self._write(MODEL, weights_of(model))

    def write_best(self, weights: dict[str, Any], evaluation: Evaluation) -> None:
        # Inside the file, so that no kill can part the weights from their score. load_state_dict ignores it.
        vars(weights)["_metadata"][FORMAT] = asdict(evaluation)
        self._write(BEST, weights)

    def read_best_evaluation(self) -> Evaluation | None:
        path = self.path / BEST
        fields = getattr(read(path), "_metadata", {}).get(FORMAT) if path.exists() else None
        return Evaluation(**fields) if fields else None

    def refuse_foreign_best(self, model: nn.Module, has_checkpoint: bool) -> None:
        """A run keeps `best.pt` until it does better, so the file must be from an earlier attempt at this run."""
        path = self.path / BEST
        metrics = self.path / METRICS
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
        if self.file(METRICS).is_symlink():
            raise FileExistsError(f"{self.file(METRICS)} is a link, and a run would cut what it leads to. Delete it.")
        for name in (CHECKPOINT, MODEL, BEST):
            partial_of(self.file(name)).unlink(missing_ok=True)

    def _follow(self) -> None:
        moved = _path_of(self._descriptor)
        is_deleted = not (moved.is_dir() and os.path.samestat(moved.stat(), os.fstat(self._descriptor)))
        if is_deleted:
            moved = new_folder(self._path)
            descriptor = os.open(moved, os.O_RDONLY)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.close()
            self._descriptor = descriptor
        tell(f"\nhogwild: {self.name} was {'deleted' if is_deleted else 'moved'}, so this run now saves in {moved}.")
        self._path = moved
        self.name = str(moved)
        if is_deleted and self._record:
            self.write_record(self._record)

    def _write(self, name: str, content: object) -> None:
        checksums = torch.serialization.get_crc32_options()
        try:
            torch.serialization.set_crc32_options(True)
            with replacing(self.file(name)) as file:
                torch.save(content, file)
                if name == CHECKPOINT:
                    file.flush()
                    _refuse_unsafe_objects(file.name)
            os.fsync(self._descriptor)
        except (OSError, RuntimeError) as error:  # torch's writer reports a full disk as RuntimeError
            cause = error.__context__ if isinstance(error.__context__, OSError) else error
            raise OSError(
                f"could not write {self.path / name}: {cause}. Is the disk full? The earlier file is intact."
            ) from error
        finally:
            torch.serialization.set_crc32_options(checksums)


def new_folder(path: Path) -> Path:
    """Creates it under this name, or with a number after it. No two processes get the same one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        candidate = path if number == 1 else path.with_name(f"{path.name}-{number}")
        with suppress(FileExistsError):
            candidate.mkdir()
            break
    return candidate


def _refuse_unsafe_objects(path: str) -> None:
    """Found now, not when the run is resumed and it is too late."""
    unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if unsafe:
        raise TypeError(
            f"{CHECKPOINT} could not be opened again: the state of the model or optimizer holds {', '.join(unsafe)}. "
            "Keep it to tensors and plain values, or allow these with torch.serialization.add_safe_globals."
        )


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


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin":
        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    return Path(f"/proc/self/fd/{descriptor}").resolve()
