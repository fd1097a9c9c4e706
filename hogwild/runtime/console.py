"""Printing that cannot end a run."""

import sys
from contextlib import suppress

STREAM_ERRORS = (OSError, ValueError, AttributeError)
"""Of a pipe whose reader has gone, a closed file, an encoding that lacks a letter, or no stream at all."""


def tell(text: str, stdout: bool = False) -> None:
    stream = sys.stdout if stdout else sys.stderr
    with suppress(*STREAM_ERRORS):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()
