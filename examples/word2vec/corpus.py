"""Reads a text of any size in pieces, and cuts it into batches for skip-gram."""

import codecs
import itertools
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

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


class Corpus:
    def __init__(self, path: Path, min_count: int, subsample: float) -> None:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder. Join its files into one, and pass that.")
        if not path.is_file():
            raise FileNotFoundError(f"{path} does not exist. Pass --text a UTF-8 file with spaces between its words.")
        counts: Counter[bytes] = Counter()
        for piece in pieces(path):
            counts.update(piece.split())
        common = [(word, count) for word, count in counts.most_common() if count >= min_count]
        if len(common) < 2:
            raise ValueError(f"{path} has fewer than two words that occur {min_count} times. Lower --min-count.")
        self.path, self.words = path, [word for word, _ in common]
        frequencies = np.array([count for _, count in common], np.float64)
        self.size = int(frequencies.sum())
        ratio = (subsample or 1) * self.size / frequencies
        self.keep = np.minimum(1, np.sqrt(ratio) + ratio)
        self.kept = int(self.keep @ frequencies)
        # Each word fills a share of this table that is its count to the power of 3/4.
        shares = np.cumsum(frequencies**0.75) / (frequencies**0.75).sum()
        self.noise = np.searchsorted(shares, np.linspace(0, 1, 20 * len(common), endpoint=False)).astype(np.int32)

        self._files: dict[tuple[int, int], tuple[BinaryIO, list[int]]] = {}

    def __getstate__(self) -> dict:
        return {**vars(self), "_files": {}}

    def numbered(self, worker: hogwild.Worker, draws: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each piece of the worker's part: the words that subsampling keeps, and the line of each."""
        for words in self._numbers(worker.rank, worker.count):
            kept = np.flatnonzero((words >= 0) & (draws.random(len(words), np.float32) < self.keep[words]))
            yield words[kept].astype(np.int64), np.cumsum(words == LINE_END)[kept]

    def _numbers(self, rank: int, count: int) -> Iterator[np.ndarray]:
        """Looking words up costs a third of an epoch, so later epochs read the numbers from a temporary file."""
        if (rank, count) in self._files:
            file, sizes = self._files[rank, count]
            for start, end in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
                yield np.frombuffer(os.pread(file.fileno(), end - start, start), np.int32)
            return
        file = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, and goes with the process)
        sizes = []
        numbers = dict(zip(self.words, itertools.count())) | {LINE_MARK: LINE_END}
        for piece in pieces(self.path, rank, count):
            tokens = piece.replace(b"\n", b" %s " % LINE_MARK).split()
            words = np.fromiter(map(numbers.get, tokens, itertools.repeat(UNKNOWN)), np.int32, len(tokens))
            sizes.append(file.write(words))
            yield words
        file.flush()
        self._files[rank, count] = file, sizes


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
