"""Printing that cannot end a run, and leaves nothing behind."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import cast

STREAM_ERRORS = (OSError, ValueError, AttributeError)
"""Of a pipe whose reader has gone, a closed file, an encoding that lacks a letter, or no stream at all."""


def printable(name: str) -> str:
    """A user's name, with its line breaks and escape sequences spelled out so that a terminal does not obey them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in name)


def tell(text: str, stdout: bool = False) -> None:
    stream = sys.stdout if stdout else sys.stderr
    with suppress(*STREAM_ERRORS):
        encoding = getattr(stream, "encoding", None) or "utf-8"
        text = "\n".join(map(printable, text.expandtabs().split("\n")))
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n")
        stream.flush()


@contextmanager
def without_warnings() -> Iterator[None]:
    """After `warnings.catch_warnings`, Python would show again each warning that it shows only once."""
    filters = cast(list, warnings.filters)
    ignored = ("ignore", None, Warning, None, 0)
    filters.insert(0, ignored)
    try:
        yield
    finally:
        with suppress(ValueError):  # the block has reset the filters
            filters.remove(ignored)
