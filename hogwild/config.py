"""The arguments of `train` besides model, data and loss, and the checks on them."""

import importlib.util
import math
import numbers
import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch

_MOST = {"workers": 2048, "threads": 2048, "members": 20_000}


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
    eval_every: float | None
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
    keep_warm: bool

    def __post_init__(self) -> None:
        self._check_numbers()
        self._check_functions()
        self._check_combinations()
        self.device = usable_device(self.device)
        if self.compile and self.device.type != "cpu":
            raise ValueError("the step is compiled for the CPU only. On a GPU, leave `compile` out.")
        if self.epochs is None and self.steps is None and self.seconds is None:
            self.epochs = 1

    def _check_numbers(self) -> None:
        least = {"workers": 0, "threads": 1, "members": 1, "batch_size": 1, "epochs": 1, "steps": 1, "restarts": 0}
        for name, lowest in {**least, "seed": -math.inf}.items():
            value = getattr(self, name)
            if value is None and name not in ("threads", "batch_size", "restarts"):
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Integral):
                raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
            if int(value) < lowest:
                raise ValueError(f"`{name}` must be at least {lowest}, not {value}.")
            if int(value) > (most := _MOST.get(name, math.inf)):
                raise ValueError(f"`{name}` must be at most {most:,}, not {value:,}.")
            setattr(self, name, int(value))
        for name in ("seconds", "clip_grad_norm", "eval_every", "average_every"):
            if (value := getattr(self, name)) is None:
                continue
            if isinstance(value, bool) or not isinstance(value, numbers.Real):
                raise TypeError(f"`{name}` must be a number, not {value!r}.")
            if not (float(value) > 0 or (value == 0 and name.endswith("_every"))):
                raise ValueError(f"`{name}` must be above 0, not {value}.")
            setattr(self, name, float(value))
        for name in ("shuffle", "stabilize", "tune", "resume", "tensorboard", "progress", "keep_warm"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"`{name}` must be True or False, not {getattr(self, name)!r}.")

        if self.compile not in (None, True, False):
            raise TypeError(f"`compile` must be True, False or None, not {self.compile!r}.")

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
        }
        for name, argument in calls.items():
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"`{name}` must be a function {name}({argument}), not {value!r:.80}.")

    def _check_combinations(self) -> None:
        if self.maximize is not None and self.minimize is not None:
            raise ValueError("give `maximize` or `minimize`, not both.")
        for name in ("maximize", "minimize"):
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"`{name}` must be the name of a metric, not {getattr(self, name)!r}.")
        for name in ("maximize", "minimize", "callback", "eval_every"):
            if getattr(self, name) is not None and self.evaluate is None:
                raise ValueError(f"`{name}` needs evaluations, so pass `evaluate` too.")
        if not isinstance(self.run_dir, str | os.PathLike | None) or self.run_dir == "":
            raise TypeError(f"`run_dir` must be the path of a folder, not {self.run_dir!r}.")
        for name in ("resume", "tensorboard"):
            if getattr(self, name) and self.run_dir is None:
                raise ValueError(f"`{name}` needs `run_dir` (--run-dir), the run's folder.")
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ModuleNotFoundError(
                '`tensorboard` needs the extra: pip install ".[tensorboard]" in hogwild\'s folder.'
            )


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
