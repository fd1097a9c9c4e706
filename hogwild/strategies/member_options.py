"""A member's setting that has the name of an option of `train` takes effect, or is refused."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import fields
from types import CodeType, FunctionType
from typing import Any

from hogwild.config import TrainConfig
from hogwild.data.sources import IndexedSource, Source
from hogwild.runtime.serialization import reachable, usercode

_BATCHING = ("batch_size", "shuffle", "drop_last")
_FOR_A_MEMBER = (*_BATCHING, "clip_grad_norm")
_OPTIONS = {"model", "data", "loss"} | {field.name for field in fields(TrainConfig) if field.init} - {"given"}
_LONGEST_SEARCHED = 1000


def batching_of(config: TrainConfig, member: int) -> dict[str, Any]:
    settings = config.settings_of(member)
    return {name: settings[name] for name in _BATCHING if name in settings}


def check(config: TrainConfig, source: Source, arguments: Mapping[str, Any]) -> None:
    """`arguments` hold the user's code. A setting that it names is its own, whatever else has that name."""
    applied = _FOR_A_MEMBER if isinstance(source, IndexedSource) else ("clip_grad_norm",)
    idle = {name for settings in config.settings for name in settings if name in _OPTIONS and name not in applied}
    for name in sorted(idle.difference(_names_in(arguments)) if idle else ()):
        why = "`data` makes its own batches" if name in _BATCHING else "all members share that option"
        raise ValueError(
            f"the setting {name!r} in `members` would have no effect, since {why}. Pass it to train() itself, or "
            f"read it in your own code, as hogwild.current_worker().settings[{name!r}]."
        )
    for member, settings in enumerate(config.settings):
        options = {name: settings[name] for name in applied if name in settings}
        if options:
            changed = copy.copy(config)
            vars(changed).update(options)
            try:
                changed.check_numbers()
            except (TypeError, ValueError) as error:
                raise type(error)(f"in `members[{member}]`, {error}") from None


def _names_in(arguments: Mapping[str, Any]) -> Iterator[str]:
    """As texts, or as parameters for `**settings`."""
    for node in reachable.walk(arguments, _LONGEST_SEARCHED):
        if isinstance(node.value, FunctionType) and not node.is_hogwilds:
            yield from _names_of(node.value.__code__)
        elif isinstance(node.value, type) and not usercode.is_users_class(node.value):
            code = getattr(vars(node.value).get("__init__"), "__code__", None)
            yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
        elif type(node.value) in (tuple, list, set, frozenset):
            yield from (item for item in node.value if type(item) is str)


def _names_of(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_of(constant)
        parts = constant if isinstance(constant, tuple | frozenset) else [constant]
        yield from (part for part in parts if isinstance(part, str))
    yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
