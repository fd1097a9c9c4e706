"""The exception that tells of a failed child."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hogwild.results import Result


class WorkerError(RuntimeError):
    """A child process failed. The text holds its traceback.

    `rank` is None for the evaluator. `exitcode` is minus the signal's number if a signal killed the
    child, and None if it is unknown or the child lives on, as a pool's worker does after an exception.
    """

    result: "Result | None" = None
    """The finished ensemble, if all that went wrong is that some of its members diverged."""

    def __init__(self, message: str, rank: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode


class MemberDivergedError(WorkerError, FloatingPointError):
    """With workers=0 a diverging model raises FloatingPointError, and with processes WorkerError. This is both."""
