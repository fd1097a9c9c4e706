"""Why a speed-up is not used."""

from types import FrameType

from hogwild.runtime.serialization import usercode


class Refusal(Exception):
    """Its text is for the user. One that is not `final` is tried again at the next check, or at step `retry_at`."""

    def __init__(self, reason: str, final: bool = True, retry_at: int | None = None) -> None:
        super().__init__(reason)
        self.final = final and retry_at is None
        self.retry_at = retry_at


def users_line(frame: FrameType | None) -> str:
    """The innermost line of the user's own code, from this frame outwards."""
    while frame and not usercode.is_users_file(frame.f_code.co_filename):
        frame = frame.f_back
    return f" at {frame.f_code.co_filename}, line {frame.f_lineno}" if frame else ""
