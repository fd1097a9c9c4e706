"""Says which argument of `train` was meant by one that it lacks."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")
_CURES = {
    "lr learning_rate momentum weight_decay": "optimizer=lambda params: torch.optim.AdamW(params, lr=1e-3)",
    "validation validation_data val val_data val_loader valid valid_data eval_data test_data": (
        "evaluate=hogwild.validation_loss(data, loss), or evaluate=hogwild.accuracy(data)"
    ),
    "criterion loss_fn": "`loss`",
    "collate_fn": "`collate`",
    "early_stopping": "`patience`",
    "max_epochs max_iter n_epochs num_epochs": "`epochs`",
    "n_jobs num_processes num_workers": "`workers`",
    "random_state": "`seed`",
    "verbose": "`progress`",
}


def cure_for(name: str, known: Collection[str]) -> str:
    """A sentence, or nothing."""
    cures = [cure for names, cure in _CURES.items() if name in names.split()]
    cures += [f"`{near}`" for near in difflib.get_close_matches(name, known, 1)]
    return f" Pass {cures[0]}." if cures else ""


def refuse_unknown(function: Callable, names: Collection[str]) -> None:
    known = inspect.signature(function).parameters
    for name in names:
        if name not in known:
            raise TypeError(f"{function.__name__}() has no argument {name!r}.{cure_for(name, known)}")


def naming_what_was_meant(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        refuse_unknown(function, kwargs)
        return function(*args, **kwargs)

    checked.__kwdefaults__ = function.__kwdefaults__  # type: ignore[attr-defined]
    return checked
