"""Reads the Stanford Sentiment Treebank's bracketed trees, such as `(3 (2 It) (4 works))`."""

import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

# Only ASCII white space separates: a few of the treebank's words hold a no-break space.
TOKEN = re.compile(r"[()]|[^() \t\r\n]+")
CLASSES = 5
LONGEST_LINE = 100_000
DEEPEST_TREE = 1000


class Tree(NamedTuple):
    """Nodes are numbered words first, then phrases from the bottom up, so the root is last."""

    words: list
    phrases: list[tuple[int, int]]
    """The two children of each phrase."""
    labels: list[int]


def read_trees(path: Path) -> list[Tree]:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} does not exist. Unpack the treebank's trainDevTestTrees_PTB.zip, and pass --data-dir."
        )
    trees = []
    for number, line in enumerate(read_lines(path), 1):
        if len(line) > LONGEST_LINE:
            raise ValueError(f"line {number} of {path} has over {LONGEST_LINE:,} characters. Put one tree on a line.")
        depths = accumulate((letter == "(") - (letter == ")") for letter in line)
        if line.count("(") > DEEPEST_TREE and max(depths) > DEEPEST_TREE:
            raise ValueError(f"the tree on line {number} of {path} is over {DEEPEST_TREE:,} levels deep. Delete it.")
        try:
            trees += [parse(line)] if line.strip() else []
        except (ValueError, IndexError):
            raise ValueError(
                f"line {number} of {path} is not one binary tree with labels 0 to 4, as in (3 (2 It) (4 works)): "
                f"{line[:50]!r}. Correct or delete it."
            ) from None
    if not trees:
        raise ValueError(f"{path} holds no tree.")
    return trees


def read_lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for line in iter(lambda: file.readline(LONGEST_LINE + 2), ""):
                yield line.removesuffix("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None


def parse(line: str) -> Tree:
    tokens = TOKEN.findall(line)
    word_count = (tokens.count("(") + 1) // 2
    words, phrases, word_labels, phrase_labels = [], [], [], []
    open_nodes: list[list] = [[]]
    for token in tokens:
        if token == "(":
            open_nodes.append([])
        elif token != ")":
            open_nodes[-1].append(token)
        else:
            label, *children = open_nodes.pop()
            if label not in map(str, range(CLASSES)) or list(map(type, children)) not in ([str], [int, int]):
                raise ValueError(line)
            if len(children) == 1:
                open_nodes[-1].append(len(words))
                words.append(children[0].lower())
                word_labels.append(int(label))
            else:
                open_nodes[-1].append(word_count + len(phrases))
                phrases.append(tuple(children))
                phrase_labels.append(int(label))
    if open_nodes != [[len(words) + len(phrases) - 1]]:
        raise ValueError(line)
    return Tree(words, phrases, word_labels + phrase_labels)
