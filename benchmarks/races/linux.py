"""Data from the C files of the Linux kernel: which folder a paragraph is from, and which words a file has."""

import collections
import random
import string
import tarfile
from pathlib import Path

import numpy as np

FOLDERS = [
    "arch",
    "drivers/gpu",
    "drivers/media",
    "drivers/net",
    "drivers/scsi",
    "drivers",
    "fs",
    "kernel",
    "net",
    "sound",
]
_WORDS_ONLY = bytes(ord(chr(code).lower()) if chr(code) in string.ascii_letters else ord(" ") for code in range(256))
_SHORTEST_PARAGRAPH = 8
_RAREST_WORD = 5


def read():
    """Each file's label, and the words of its paragraphs."""
    files = []
    with tarfile.open(min(Path("/usr/src").glob("linux-source-*.tar.xz")), "r|xz") as archive:
        for member in archive:
            path = member.name.partition("/")[2]
            label = next((place for place, folder in enumerate(FOLDERS) if path.startswith(f"{folder}/")), None)
            if member.isfile() and path.endswith(".c") and label is not None:
                paragraphs = archive.extractfile(member).read().split(b"\n\n")
                files.append((label, [paragraph.translate(_WORDS_ONLY).split() for paragraph in paragraphs]))
    return files


def write(folder):
    """Settings are chosen on the part `valid`, and `test` is reported."""
    files = read()
    _write_paragraphs(folder / "train.txt", [file for place, file in enumerate(files) if place % 20 > 1])
    _write_paragraphs(folder / "test.txt", files[::20])
    _write_paragraphs(folder / "valid.txt", files[1::20])
    _write_pairs(folder / "pairs.npz", files)


def _write_paragraphs(path, files):
    lines = [
        b"__label__%d %s\n" % (label, b" ".join(words))
        for label, paragraphs in files
        for words in paragraphs
        if len(words) >= _SHORTEST_PARAGRAPH
    ]
    random.Random(0).shuffle(lines)
    path.write_bytes(b"".join(lines))


def _write_pairs(path, files):
    """A file is a user, and the words in it are the items that it likes. A fifth of the pairs are held out."""
    liked = [sorted({word for words in paragraphs for word in words}) for _, paragraphs in files]
    counts = collections.Counter(word for words in liked for word in words)
    items = {word: item for item, word in enumerate(word for word, count in counts.items() if count >= _RAREST_WORD)}
    pairs = np.array([(user, items[word]) for user, words in enumerate(liked) for word in words if word in items])
    is_held = np.random.default_rng(0).random(len(pairs)) < 0.2
    np.savez(path, train=pairs[~is_held].T.copy(), held=pairs[is_held].T.copy(), sizes=[len(files), len(items)])
