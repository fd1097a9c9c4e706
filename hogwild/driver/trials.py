"""Refuses an Optuna trial that only a copy of the user's code would change, so that its study would never know."""

import sys
from collections.abc import Mapping
from itertools import islice
from types import FunctionType
from typing import Any

from hogwild.config import TrainConfig
from hogwild.runtime.serialization import functions, reachable, usercode

_LONGEST = 1000
_MOST_OBJECTS = 100_000
_CHANGING_METHODS = ("suggest_", "report", "should_prune", "set_user_attr", "set_system_attr")


def refuse_copied_trials(arguments: Mapping[str, Any], config: TrainConfig) -> None:
    optuna = sys.modules.get("optuna")
    if optuna is None:
        return
    copied = dict(arguments)
    if config.mode != "independent" and config.workers == 0:
        copied = {"evaluate": arguments["evaluate"]}  # it is copied together with the model
    if isinstance(copied.get("model"), FunctionType):  # it runs in this process
        del copied["model"]
    for name, argument in copied.items():
        if _changes_a_trial(argument, optuna):
            raise ValueError(
                f"`{name}` changes an Optuna trial, but runs on a copy of it, so the study would not learn of that. "
                "Call trial.suggest_*() before train(), and trial.report() and should_prune() in `callback`."
            )


def _changes_a_trial(argument: object, optuna: Any) -> bool:
    """A trial whose study is in a database or a file reaches it from any process."""
    trials = []

    def is_trial(value: object) -> bool:
        if isinstance(value, optuna.Trial):
            trials.append(value)
        return isinstance(value, optuna.Trial | optuna.Study)

    nodes = list(islice(reachable.walk({"": argument}, _LONGEST, is_trial), _MOST_OBJECTS))
    if not any(isinstance(trial.storage, optuna.storages.InMemoryStorage) for trial in trials):
        return False
    used = [node.value for node in nodes if isinstance(node.value, FunctionType)]
    users = [function.__code__ for function in used if usercode.is_users_file(function.__code__.co_filename)]
    names = [name for code in users for name in functions.all_names(code)]
    names += [function.__name__ for function in used]  # as with a method of the trial in a partial
    return any(name.startswith(_CHANGING_METHODS) for name in names)
