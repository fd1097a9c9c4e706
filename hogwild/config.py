"""The arguments of `train` besides model, data and loss, and the checks on them."""

import importlib.util
import math
import numbers
import os
import platform
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch

from hogwild.runtime.process.limits import MOST_WORKERS
from hogwild.sweeps import MOST_MEMBERS, Settings, settings_in

_MOST = {
    "workers": MOST_WORKERS,
    "threads": 2048,
    "members": MOST_MEMBERS,
    "batch_size": 10**9,
    "epochs": 10**12,
    "steps": 10**15,
}
_LARGEST_NUMBER = 1e18


_COUNTED = re.compile(r"(\d[\d,_]{0,24})?\s*(epoch|step)s?", re.IGNORECASE)


@dataclass(frozen=True)
class Span:
    """A number of steps or of epochs."""

    count: int
    in_epochs: bool


@dataclass
class TrainConfig:
    optimizer: Callable | None
    mode: str
    workers: int | None
    threads: int
    members: int | None
    batch_size: int
    shuffle: bool
    collate: Callable | None
    epochs: int | None
    steps: int | None
    seconds: float | None
    schedule: Callable[[float], float] | None
    clip_grad_norm: float | None
    stabilize: bool
    tune: bool
    evaluate: Callable | None
    eval_every: float | str | None
    maximize: str | None
    minimize: str | None
    callback: Callable | None
    run_dir: str | os.PathLike | None
    resume: bool
    restarts: int
    average_every: float | None
    tensorboard: bool
    seed: int | None
    device: torch.device
    progress: bool
    compile: bool | None
    """True also stands for "replay"."""
    keep_warm: bool
    step: Callable | None
    scheduler: Callable | None
    scheduler_every: str | None
    patience: int | None
    drop_last: bool
    subsets: Sequence | None
    warm_start: str | os.PathLike | None
    given: frozenset[str]
    """The options that the user did not leave out, as far as that can be told."""
    settings: list[Settings] = field(init=False)
    """Each member's, if `members` was a list of them. It is their number from then on."""
    most_cpus: int = field(init=False)
    """With `threads` left out: how many CPUs may go to threads. `threads` itself is 1 from then on."""

    def settings_of(self, member: int) -> Settings:
        return self.settings[member] if self.settings else {}

    @property
    def metric(self) -> str | None:
        return self.maximize if self.minimize is None else self.minimize

    @property
    def saves(self) -> bool:
        return self.run_dir is not None

    @property
    def has_own_step(self) -> bool:
        return self.step is not None

    @property
    def may_stop_early(self) -> bool:
        return self.callback is not None or self.patience is not None

    @property
    def evaluates(self) -> bool:
        return any(option is not None for option in (self.evaluate, self.callback, self.eval_every))

    @property
    def eval_span(self) -> Span | None:
        """`eval_every`, unless it is in seconds."""
        if not isinstance(self.eval_every, str):
            return None
        found = _COUNTED.fullmatch(self.eval_every.strip())
        count = int(re.sub("[,_]", "", found[1] or "1")) if found else 0
        if not found or not 0 < count <= _MOST["steps"]:
            raise ValueError(
                f'`eval_every` must be seconds, "epoch", "5 epochs" or "500 steps", not {self.eval_every!r}.'
            )
        return Span(count, found[2].lower() == "epoch")

    def choose_eval_points(self, has_epochs: bool) -> None:
        """Where scores decide what is trained, evaluations must not depend on the speed of the machine."""
        name = "patience" if self.patience else "scheduler" if self.scheduler_every == "evaluation" else None
        if name and self.eval_every is None and (has_epochs or self.epochs):
            self.eval_every = "epoch"
        if name and not self.eval_span and (self.patience or self.eval_every is None):
            raise ValueError(
                f"`{name}` counts evaluations, so they must go by the work and not by the clock. "
                'Pass eval_every="epoch" or eval_every="500 steps".'
            )

    def __post_init__(self) -> None:
        self.settings = settings_in(self.members)
        if self.settings:
            self.members = len(self.settings)
        self.most_cpus = torch.get_num_threads() if self.threads is None else 0
        self.threads = 1 if self.threads is None else self.threads
        self.check_numbers()
        self._check_functions()
        self._check_combinations()
        self._check_loop()
        self.device = usable_device(self.device)
        if self.compile and self.device.type != "cpu":
            raise ValueError("the step is replayed on the CPU only. On a GPU, leave `compile` out.")
        if self.epochs is None and self.steps is None and self.seconds is None:
            self.epochs = 1

    def check_numbers(self) -> None:
        least = {"workers": 0, "threads": 1, "members": 1, "batch_size": 1, "epochs": 1, "steps": 1, "restarts": 0}
        for name, lowest in {**least, "patience": 1, "seed": -math.inf}.items():
            value = getattr(self, name)
            if value is None and name not in ("threads", "batch_size", "restarts"):
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
            if int(value) < lowest:
                raise ValueError(f"`{name}` must be at least {lowest}, not {value}.")
            most = _MOST.get(name, math.inf)
            if int(value) > most:
                raise ValueError(f"`{name}` must be at most {most:,}, not {value:,}.")
            setattr(self, name, int(value))
        for name in ("seconds", "clip_grad_norm", "eval_every", "average_every"):
            value = getattr(self, name)
            if value is None or (name == "eval_every" and self.eval_span):
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"`{name}` must be a number, not {value!r}.")
            if value != math.inf and not value <= _LARGEST_NUMBER:
                raise ValueError(f"`{name}` must be a number of at most {_LARGEST_NUMBER:g}.")
            if not (float(value) > 0 or (value == 0 and name.endswith("_every"))):
                raise ValueError(f"`{name}` must be above 0, not {value}.")
            setattr(self, name, float(value))
        for name in ("shuffle", "stabilize", "tune", "resume", "tensorboard", "progress", "keep_warm", "drop_last"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")
        if self.compile not in (True, False, "replay", None):
            raise TypeError(f'`compile` must be True, False, "replay" or None, not {self.compile!r}.')
        self.compile = None if self.compile is None else bool(self.compile)

    def _check_functions(self) -> None:
        if isinstance(self.optimizer, torch.optim.Optimizer):
            raise TypeError(
                "`optimizer` must be a function, since each worker builds its own: "
                f"lambda params: torch.optim.{type(self.optimizer).__name__}(params, lr=...)."
            )
        calls = {
            "optimizer": "params",
            "collate": "samples",
            "schedule": "progress",
            "evaluate": "model",
            "callback": "evaluation",
            "step": "model, batch, optimizer",
            "scheduler": "optimizer",
        }
        for name, argument in calls.items():
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise TypeError(f"`{name}` must be a function {name}({argument}), not {value!r:.80}.")

    def _check_combinations(self) -> None:
        if self.maximize is not None and self.minimize is not None:
            raise ValueError("give `maximize` or `minimize`, not both.")
        for name in ("maximize", "minimize"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"`{name}` must be the name of a metric, not {getattr(self, name)!r}.")
        for name in ("maximize", "minimize"):
            if getattr(self, name) is not None and self.evaluate is None:
                raise ValueError(f"`{name}` needs evaluations, so pass `evaluate` too.")
        for name in ("run_dir", "warm_start"):
            path = getattr(self, name)
            if not isinstance(path, str | os.PathLike | None) or path == "":
                raise TypeError(f"`{name}` must be the path of a folder, not {path!r:.80}.")
        for name in ("resume", "tensorboard"):
            if getattr(self, name) and self.run_dir is None:
                raise ValueError(f"`{name}` needs `run_dir` (--run-dir), the run's folder.")
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError(
                '`tensorboard` needs the extra: pip install ".[tensorboard]" in hogwild\'s folder.'
            )

    def _check_loop(self) -> None:
        if self.scheduler is not None and self.scheduler_every not in ("step", "epoch", "evaluation"):
            raise ValueError(
                f'`scheduler` needs `scheduler_every`: "step", "epoch" or "evaluation", not {self.scheduler_every!r}.'
            )
        if self.scheduler is None and self.scheduler_every is not None:
            raise ValueError("`scheduler_every` needs `scheduler`, a function that builds one from the optimizer.")
        if self.scheduler_every == "evaluation" and not self.evaluates:
            raise ValueError('scheduler_every="evaluation" needs evaluations, so pass `evaluate` or `eval_every`.')
        if self.patience is not None and self.metric is None:
            raise ValueError("`patience` needs the metric to watch, so pass `evaluate` and `maximize` or `minimize`.")


def usable_device(name: str | torch.device) -> torch.device:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ValueError(f"`device` must be 'cpu' or a CUDA device such as 'cuda:0', not {name!r}.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ValueError(f"tensors on device {name!r} cannot be shared between processes. Use 'cpu' or 'cuda'.")
    if sys.platform == "win32" or "microsoft" in platform.release().lower():
        raise ValueError("under Windows and WSL, shared CUDA tensors arrive as zeros. Use device='cpu'.")
    if not torch.cuda.is_available() or (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device {name!r} was asked for, but torch finds {torch.cuda.device_count()} CUDA devices. "
            "Use device='cpu', or a machine with a GPU and a CUDA build of torch."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
