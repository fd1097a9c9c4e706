"""Reads a text of any size in pieces, and cuts it into batches for skip-gram."""

import codecs
import itertools
import math
import os
import re
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import hogwild

PIECE_BYTES = 1 << 18
UNKNOWN, LINE_END = -1, -2
LINE_MARK = b"\xff"  # no UTF-8 text holds this byte
LONGEST_WORD = 100_000
UNICODE_SPACE = re.compile(r"[^\S\x00-\x7f]")
SPACE = re.compile(b"|".join([rb"\s", *(chr(code).encode() for code in range(0x80, 0x3001) if chr(code).isspace())]))


def pieces(path: Path, rank: int = 0, count: int = 1) -> Iterator[bytes]:
    """One of `count` parts of the file. A word belongs to the part in which it begins."""
    size = path.stat().st_size
    start, end = size * rank // count, size * (rank + 1) // count
    with path.open("rb") as file:

        def rest_of_word() -> bytes:
            """Up to and with the next white space of any kind."""
            position = file.tell()
            ahead = file.read(LONGEST_WORD)
            space = SPACE.search(ahead)
            if not space and len(ahead) == LONGEST_WORD:
                raise ValueError(
                    f"{path} has no space in the {LONGEST_WORD:,} bytes from byte {position:,} on. "
                    "Put spaces between its words."
                )
            rest = ahead[: space.end()] if space else ahead
            file.seek(position + len(rest))
            return rest

        if start:
            file.seek(start - 1)
            rest_of_word()
        elif file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        while file.tell() < end:
            position = file.tell()
            piece = file.read(min(PIECE_BYTES, end - position) - 1) + rest_of_word()
            try:
                yield with_plain_spaces(piece)
            except UnicodeDecodeError as error:
                raise ValueError(
                    f"{path} is not UTF-8 text at byte {position + error.start:,}. Unpack it, or save it as UTF-8."
                ) from None


def with_plain_spaces(piece: bytes) -> bytes:
    """`bytes.split` knows ASCII alone, and would take words around a no-break space for one."""
    piece = piece.replace(b"\r", b"\n")
    return piece if piece.isascii() else UNICODE_SPACE.sub(" ", piece.decode()).encode()


def has_neighbours(path: Path, known: set[bytes]) -> bool:
    lines = (line for piece in pieces(path) for line in piece.split(b"\n"))
    return any(sum(word in known for word in line.split()) > 1 for line in lines)


class Corpus:
    def __init__(self, path: Path, min_count: int, subsample: float) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Join its files into one, and pass that.")
        if not path.exists():
            raise FileNotFoundError(f"{path} does not exist. Pass --text a UTF-8 file with spaces between its words.")
        name = path
        if not path.is_file() or str(path).startswith(("/dev/stdin", "/dev/fd/", "/proc/self/")):
            path = self._copy_of(path)
        counts: Counter[bytes] = Counter()
        for piece in pieces(path):
            counts.update(piece.split())
        common = [(word, count) for word, count in counts.most_common() if count >= min_count]
        if len(common) < 2:
            raise ValueError(f"{name} has fewer than two words that occur {min_count} times. Lower --min-count.")
        if not has_neighbours(path, {word for word, _ in common}):
            raise ValueError(
                f"{name} has no line with two words that occur {min_count} times, so no word has a neighbour to learn "
                "from. Put a sentence or a paragraph on each line."
            )
        self.path, self.words = path, [word for word, _ in common]
        frequencies = np.array([count for _, count in common], np.float64)
        self.size = int(frequencies.sum())
        ratio = (subsample or 1) * self.size / frequencies
        self.keep = np.minimum(1, np.sqrt(ratio) + ratio)
        self.kept = int(self.keep @ frequencies)
        # Each word fills a share of this table that is its count to the power of 3/4.
        shares = np.cumsum(frequencies**0.75) / (frequencies**0.75).sum()
        self.noise = np.searchsorted(shares, np.linspace(0, 1, 20 * len(common), endpoint=False)).astype(np.int32)
        self._numbered: NumberedPieces | None = None

    def _copy_of(self, pipe: Path) -> Path:
        """A pipe can be read only once, and a name such as /dev/stdin means something else in each worker."""
        descriptor, copy = tempfile.mkstemp(".txt")
        weakref.finalize(self, os.unlink, copy)
        with pipe.open("rb") as source, open(descriptor, "wb") as target:
            shutil.copyfileobj(source, target)
        return Path(copy)

    def __getstate__(self) -> dict:
        return {**vars(self), "_numbered": None}

    def numbered(self, worker: hogwild.Worker, draws: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each of the worker's pieces: the words that subsampling keeps, and the line of each.

        Pieces and lines are shuffled, since neighbouring lines share rare words, whose steps would add up in a batch.
        """
        self._numbered = self._numbered or NumberedPieces(self.path, self.words)
        count = worker.count * math.ceil(self.path.stat().st_size / PIECE_BYTES / worker.count)
        own = np.arange(worker.rank, count, worker.count)
        for piece in draws.permutation(own).tolist():
            words = self._numbered.read(piece, count)
            lines = np.cumsum(words == LINE_END)
            kept = np.flatnonzero((words >= 0) & (draws.random(len(words), np.float32) < self.keep[words]))
            places = draws.integers(1 << 16, size=lines.max(initial=0) + 1, dtype=np.uint16)  # these sort fastest
            kept = kept[np.argsort(places[lines[kept]], kind="stable")]
            yield words[kept].astype(np.int64), lines[kept]


class NumberedPieces:
    """Looking words up costs a third of an epoch, so later epochs read the numbers from a temporary file."""

    def __init__(self, path: Path, words: list[bytes]) -> None:
        self._path = path
        self._numbers = dict(zip(words, itertools.count())) | {LINE_MARK: LINE_END}
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, and goes with the process)
        self._places: dict[tuple[int, int], tuple[int, int]] = {}

    def read(self, piece: int, count: int) -> np.ndarray:
        if (piece, count) in self._places:
            start, size = self._places[piece, count]
            return np.frombuffer(os.pread(self._file.fileno(), size, start), np.int32)
        tokens = b"".join(pieces(self._path, piece, count)).replace(b"\n", b" %s " % LINE_MARK).split()
        words = np.fromiter(map(self._numbers.get, tokens, itertools.repeat(UNKNOWN)), np.int32, len(tokens))
        self._places[piece, count] = self._file.tell(), self._file.write(words)
        self._file.flush()
        return words


class Batches:
    """One worker's epoch, as batches of (reach, negatives, words, lines). The last two are a window longer each way."""

    def __init__(
        self, corpus: Corpus, size: int, window: int, negatives: tuple[int, int], worker: hogwild.Worker
    ) -> None:
        """`negatives` is their shape: the groups in a batch, and the draws for each."""
        self.corpus = corpus
        self.size = size
        self.window = window
        self.negatives = negatives
        self.worker = worker

    def __len__(self) -> int:
        """As expected after subsampling. Only the schedule and the bar use it."""
        return max(1, self.corpus.kept // self.worker.count // self.size)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        draws = np.random.default_rng(self.worker.seed)
        size = self.size
        window = self.window
        noise = self.corpus.noise
        for words, lines in self.corpus.numbered(self.worker, draws):
            count = -(-len(words) // size)
            margins = window, count * size - len(words) + window
            reach = draws.integers(1, window + 1, count * size) * (np.arange(count * size) < len(words))
            negatives = noise[draws.integers(len(noise), size=(count, *self.negatives))].astype(np.int64)
            columns = [torch.from_numpy(reach).view(count, size), torch.from_numpy(negatives)]
            for column in (np.pad(words, margins), np.pad(lines, margins, constant_values=-1)) if count else ():
                columns.append(torch.from_numpy(column).unfold(0, size + 2 * window, size))
            yield from zip(*columns, strict=True)
