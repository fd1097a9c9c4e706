"""Keeps keys and passwords out of `run.json`, since run folders are passed around."""

import math
import os
import re
from collections.abc import Mapping, Sequence

_SECRET_NAME = re.compile(r"(^|[\W_])(\w*(password|passwd|passphrase|secret|credential)s?|pwd|dsn|auth)($|[\W_])")
_KEY_NAME = re.compile(r"((^|[\W_])(key|token|pat|cookie)|(api|access|auth)(key|token))s?$")
_IN_URL = re.compile(r"://[^/\s]*@|[?&][\w-]*(key|token|secret|sig|signature|password)=", re.IGNORECASE)
_SHORTEST_KEY = 8


def is_credential(name: str, value: object) -> bool:
    """By its name, by its form, or because the environment holds it as one."""
    if not isinstance(value, str) or not value:
        return False
    if _has_secret_name(name, value) or _IN_URL.search(value):
        return True
    secrets = (secret for variable, secret in os.environ.items() if _has_secret_name(variable, secret))
    return any(len(secret) >= _SHORTEST_KEY and secret in value for secret in secrets if not os.path.isabs(secret))


def public_values(values: Mapping[str, object], defaults: Mapping[str, object]) -> dict[str, object]:
    """A default that came from the environment is left out whatever its name, and is read from there again."""
    environment = {text for text in os.environ.values() if len(text) >= _SHORTEST_KEY}
    return {
        name: value
        for name, value in values.items()
        if not is_credential(name, value) and not (value in environment and defaults.get(name) == value)
    }


def public_settings(value: object, name: str = "") -> object:
    """As JSON can hold them, with a mark in place of each credential."""
    if isinstance(value, dict):
        return {key: public_settings(part, key) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [public_settings(part, name) for part in value]
    if isinstance(value, float) and math.isinf(value):
        return str(value)
    return "(withheld)" if is_credential(name, value) else value


def public_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words without the flags that hold a credential, and those flags' names."""
    groups: list[list[str]] = []
    for word in words:
        if word.startswith("--") or not groups:
            groups.append([])
        groups[-1].append(word)
    public: list[str] = []
    withheld: list[str] = []
    for first, *rest in groups:
        flag, _, attached = first.partition("=")
        if any(is_credential(flag, value) for value in [attached, *rest]):
            withheld.append(flag)
        else:
            public += [first, *rest]
    return public, withheld


def _has_secret_name(name: str, value: str) -> bool:
    """A short key or token is a word, as in `--sort-key date` or `--pad-token <pad>`."""
    name = name.lower()
    return name != "pwd" and bool(_SECRET_NAME.search(name) or (_KEY_NAME.search(name) and len(value) >= _SHORTEST_KEY))
