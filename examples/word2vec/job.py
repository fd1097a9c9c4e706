"""Skip-gram with negative sampling: a text file in, word vectors out."""

import math
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch
from corpus import Batches, Corpus
from torch import Tensor, nn
from torch.nn import functional as F

import hogwild


class SkipGram(nn.Module):
    """It saves its words with its weights. When it loads those of another text, each word keeps its row."""

    def __init__(self, words: str, size: int) -> None:
        """`words` has one on each line, in the order in which the text numbers them."""
        super().__init__()
        self.in_text = words
        self.words = words
        """In the order of the rows."""
        self.register_buffer("rows", None, persistent=False)
        self.vectors = nn.Embedding(words.count("\n") + 1, size, sparse=True)
        self.contexts = nn.Embedding(words.count("\n") + 1, size, sparse=True)
        nn.init.uniform_(self.vectors.weight, -0.5 / size, 0.5 / size)
        nn.init.zeros_(self.contexts.weight)

    def rows_of(self, numbers: Tensor) -> Tensor:
        return numbers if self.rows is None else self.rows[numbers]

    def get_extra_state(self) -> str:
        return self.words

    def set_extra_state(self, old_words: str) -> None:
        """The old words come first, even those that this text lacks."""
        if old_words == self.words:
            return
        in_text = self.in_text.split("\n")
        row_of = {word: row for row, word in enumerate(dict.fromkeys(old_words.split("\n") + in_text))}
        self.words = "\n".join(row_of)
        self.rows = torch.tensor([row_of[word] for word in in_text])
        for table in (self.vectors, self.contexts):
            missing = len(row_of) - table.num_embeddings
            if missing > 0:  # rows are added at the front, where the old weights will replace them
                table.weight.data = F.pad(table.weight.data, (0, 0, missing, 0))
                table.num_embeddings = len(row_of)


def skip_gram_loss(negatives_for_a_pair: int, model: SkipGram, batch: tuple[Tensor, ...]) -> Tensor:
    """Each word predicts those within its reach on the same line. A group of words shares one draw of negatives."""
    reach, negatives, words, lines = batch
    words = model.rows_of(words)
    count = len(reach)
    window = (len(words) - count) // 2
    middle = slice(window, window + count)
    vectors = model.vectors(words[middle])
    contexts = model.contexts(words)
    loss = pairs = 0
    for distance in (*range(-window, 0), *range(1, window + 1)):
        near = slice(window + distance, window + distance + count)
        is_pair = (reach >= abs(distance)) & (lines[near] == lines[middle])
        loss = loss + is_pair * F.softplus(-(vectors * contexts[near]).sum(1))
        pairs = pairs + is_pair
    groups = vectors.unflatten(0, (len(negatives), -1))
    noise = F.softplus(groups @ model.contexts(model.rows_of(negatives)).mT).mean(2).flatten()
    return (loss + negatives_for_a_pair * pairs * noise).mean()


def job(
    text: Path = Path("data/text.txt"),
    size: int = 100,
    window: int = 5,
    negatives: int = 5,
    min_count: int = 5,
    subsample: float = 1e-3,
    lr: float = 0.125,
    batch_size: int = 512,
    group: int = 16,
    draws: int = 48,
    decay: float = 0.03,
    longest_step: float = 6.0,
) -> dict[str, Any]:
    """Skip-gram word vectors.

    Args:
        text: A UTF-8 file with spaces between its words. No window crosses the end of a line.
        size: Numbers in a word's vector.
        window: The furthest that a word's context reaches to each side.
        negatives: Random words that each pair of words is told apart from.
        min_count: Rarer words are left out.
        subsample: Words that are more frequent than this share are often skipped. 0 skips none.
        lr: The first learning rate for one pair of words, as in the original program. It falls to 0.
        batch_size: Words in a batch.
        group: Neighbouring words that share their negatives. It is cut down to a divisor of the batch size.
        draws: Negatives that are drawn for a group. They are weighted to count as `negatives` for each pair.
        decay: Weight decay for the vectors that a batch uses.
        longest_step: Adagrad's own rate. With a lower one, frequent words slow down sooner.
    """
    if min(size, window, negatives, batch_size, group, draws, lr, longest_step) <= 0:
        raise ValueError(
            "--size, --window, --negatives, --batch-size, --group, --draws, --lr and --longest-step must be above 0."
        )
    corpus = Corpus(text, min_count, subsample)

    def optimizer(params: list[nn.Parameter]) -> hogwild.optim.RowAdagrad:
        """With this `eps` a row starts with the steps of plain SGD at `lr`, and slows down as its gradients add up."""
        eps = longest_step / (lr * batch_size)
        return hogwild.optim.RowAdagrad(params, longest_step, weight_decay=decay / batch_size, eps=eps)

    return {
        "model": partial(SkipGram, b"\n".join(corpus.words).decode(), size),
        "data": partial(Batches, corpus, batch_size, window, (batch_size // math.gcd(batch_size, group), draws)),
        "loss": partial(skip_gram_loss, negatives),
        "optimizer": optimizer,
        "schedule": lambda progress: max(1 - progress, 1e-4),
        "epochs": 5,
    }


def write_vectors(model: SkipGram, path: Path) -> None:
    """In word2vec's text format."""
    words, vectors = model.words.split("\n"), model.vectors.weight.detach()
    line = "%s" + " %.5g" * vectors.shape[1] + "\n"
    path = path.resolve() if path.is_file() else path  # a link stays one
    is_stream = path.exists() and not path.is_file()
    partial_file = path.with_name(f".{path.name}.{os.getpid()}.partial")  # a kill must not leave half a file
    try:
        with (path if is_stream else partial_file).open("w", encoding="utf-8") as file:
            file.write(f"{len(words)} {vectors.shape[1]}\n")
            file.writelines(line % (word, *vector.tolist()) for word, vector in zip(words, vectors, strict=True))
            file.flush()
            if not is_stream:
                os.fsync(file.fileno())
                partial_file.replace(path)
    finally:
        partial_file.unlink(missing_ok=True)


def main(text: Path, out: Path, /, epochs: int = 5, size: int = 100, min_count: int = 5, compile: bool = True) -> None:
    """Train word vectors on TEXT, and write them to OUT. With --no-compile, the step always runs as Python."""
    is_writable = os.access(out if out.exists() and not out.is_file() else out.resolve().parent, os.W_OK)
    if not is_writable or out.is_dir() or (out.is_file() and text.exists() and out.samefile(text)):
        raise SystemExit(f"the vectors cannot be written to {out}. Name a new file in a folder that exists.")
    try:
        arguments = job(text, size, min_count=min_count)
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    try:
        result = hogwild.train(**arguments | {"epochs": epochs, "compile": None if compile else False})
    except (OSError, ValueError) as error:
        raise SystemExit(error) from None
    if os.environ.get("RANK", "0") == "0":
        try:
            write_vectors(result.model, out)
        except OSError as error:
            raise SystemExit(f"the vectors could not be written: {error}. {out} is as it was.") from None


if __name__ == "__main__":
    import tyro

    tyro.cli(main)
