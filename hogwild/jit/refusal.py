"""Why a speed-up is not used."""

import sys
from collections.abc import Sequence
from types import FrameType
from typing import NoReturn

from hogwild.runtime.serialization import usercode

_MOST_CAUSES = 8


class SlowStepWarning(UserWarning):
    """A step runs much more slowly than it could. The text names each cause and its cure."""

    __module__ = "hogwild"


class Refusal(Exception):
    """Its text is for the user. One that is not `final` is tried again later."""

    def __init__(self, *causes: str, final: bool = True) -> None:
        super().__init__("; ".join(causes))
        self.causes = causes
        self.final = final


class Abort(BaseException):
    """Ends a rehearsal before it does what could not be undone. `except Exception` in the user's code lets it pass."""


class Causes:
    """A rehearsal goes on where it safely can, so that the user hears of all causes at once."""

    def __init__(self) -> None:
        self.found: list[str] = []
        self.is_aborted = False

    def note(self, what: str, cure: str = "", with_line: bool = True) -> None:
        cause = what + (users_line(sys._getframe()) if with_line else "") + (f" ({cure})" if cure else "")
        if cause not in self.found and len(self.found) < _MOST_CAUSES:
            self.found.append(cause)

    def abort(self, what: str, cure: str = "", with_line: bool = True) -> NoReturn:
        if not self.is_aborted:
            self.note(what, cure, with_line)
        self.is_aborted = True
        raise Abort


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, from this frame outwards to the start of a rehearsal."""
    while frame and not usercode.is_users_file(frame.f_code.co_filename):
        frame = None if frame.f_code.co_name == "_call_in_sandbox" else frame.f_back
    return f" at {frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""


def reason_of(error: Exception) -> str:
    headline = str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, Refusal):
        return headline
    if isinstance(error, ImportError) or (isinstance(error, AttributeError) and "torch" in headline):
        return f"it needs something that this version of torch or llvmlite lacks ({headline[:400]})"
    return f"it raised {type(error).__name__}: {headline[:400]}"


def explained(name: str, causes: Sequence[str]) -> str:
    return f"{name} is not replayed, and so runs several times more slowly than it could:" + "".join(
        f"\n- {cause}" for cause in causes
    )
