"""Data from the C files of the Linux kernel: which folder a paragraph is from, and which words a file has."""

import collections
import random
import string
import tarfile
import zlib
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
SHARES = {"race": [0, 1, 2, 3, 5, 6, 7, 8, 9, 10, 11], "search": [4]}
"""Of every twelve files."""
_WORDS_ONLY = bytes(ord(chr(code).lower()) if chr(code) in string.ascii_letters else ord(" ") for code in range(256))
_SHORTEST_PARAGRAPH = 8
_RAREST_WORD = 5


def read():
    """For each part: each file's label, and the words of its paragraphs."""
    parts = collections.defaultdict(list)
    with tarfile.open(min(Path("/usr/src").glob("linux-source-*.tar.xz")), "r|xz") as archive:
        for member in archive:
            path = member.name.partition("/")[2]
            label = next((place for place, folder in enumerate(FOLDERS) if path.startswith(f"{folder}/")), None)
            part = next((name for name, share in SHARES.items() if zlib.crc32(path.encode()) % 12 in share), None)
            if member.isfile() and path.endswith(".c") and label is not None and part:
                paragraphs = archive.extractfile(member).read().split(b"\n\n")
                parts[part].append((label, [paragraph.translate(_WORDS_ONLY).split() for paragraph in paragraphs]))
    return parts


def write(folder):
    for part, files in read().items():
        (folder / part).mkdir(parents=True)
        _write_paragraphs(folder / part / "train.txt", [file for place, file in enumerate(files) if place % 20])
        _write_paragraphs(folder / part / "test.txt", files[::20])
        _write_pairs(folder / part / "pairs.npz", files)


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
    np.savez(path, train=pairs[~is_held].T.copy(), test=pairs[is_held].T.copy(), sizes=[len(files), len(items)])
