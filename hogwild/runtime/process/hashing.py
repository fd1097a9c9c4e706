"""Each interpreter hashes text in its own way, so a hashed feature would mean something else in a child."""

import builtins
import sys

from hogwild.runtime.serialization import usercode

_PROBE = "any text"


def fingerprint() -> int:
    return hash(_PROBE)


def refuse_hash_of_text(callers_fingerprint: int) -> None:
    """From now on in this process, if the user's code calls `hash` on text for more than a dict's or set's own use."""
    if fingerprint() == callers_fingerprint:
        return
    real_hash = builtins.hash

    def checked_hash(value: object, /) -> int:
        code = sys._getframe(1).f_code
        if _holds_text(value) and code.co_name != "__hash__" and usercode.is_users_file(code.co_filename):
            raise RuntimeError(
                f"{code.co_qualname} calls hash() on text, which gives other numbers in each process, so the model "
                "would be useless in yours. Use zlib.crc32(text.encode()), or set PYTHONHASHSEED before Python starts."
            )
        return real_hash(value)

    builtins.hash = checked_hash


def _holds_text(value: object) -> bool:
    if isinstance(value, tuple | frozenset):
        return any(map(_holds_text, value))
    return isinstance(value, str | bytes)
