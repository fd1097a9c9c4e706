"""The exception that tells of a failed child."""


class WorkerError(RuntimeError):
    """A child process failed. The text holds its traceback.

    `rank` is None for the evaluator. `exitcode` is minus the signal's number if a signal killed the
    child, and None if it is unknown or the child lives on, as a pool's worker does after an exception.
    """

    def __init__(self, message: str, rank: int | None = None, exitcode: int | None = None) -> None:
        super().__init__(message)
        self.rank = rank
        self.exitcode = exitcode
