"""The word2vec example against gensim, on Debian's dict-gcide."""

import functools
import gzip
import json
import random
import re
import tempfile
import time
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks import workloads
from benchmarks.measuring import column, heading, in_turns, python, ratio, row

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
EPOCHS = 5
GENSIM_SEARCH = [
    *({"alpha": rate, "shuffled": shuffled} for rate in (0.05, 0.075, 0.1, 0.125, 0.15) for shuffled in (False, True)),
    *({"alpha": 0.1, "min_alpha": 0.005, "shuffled": shuffled} for shuffled in (False, True)),
]
OUR_SEARCH = [
    {"lr": rate, "longest_step": step, "decay": decay}
    for rate in (0.1, 0.125)
    for step in (2, 6)
    for decay in (0, 0.03, 0.06)
]
GENSIM_BEST = {"alpha": 0.1, "min_alpha": 0.005, "shuffled": True}
SETS = {"WordSim-353": "wordsim353.tsv", "SimLex-999": "simlex999.txt", "analogies": "questions-words.txt"}
CHOOSING, REPORTED = range(2)
"""The even lines of each set choose the settings, and the odd ones are reported."""
GENSIM = """
import json, sys
from gensim.models import Word2Vec
model = Word2Vec(corpus_file=sys.argv[1], sg=1, workers=2, **json.loads(sys.argv[3]))
model.wv.save_word2vec_format(sys.argv[2])
"""


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def text():
    """The definitions in lower case, a paragraph a line, without sources and pronunciations."""
    entries = gzip.decompress(DICTIONARY.read_bytes()).decode("latin-1").lower()
    paragraphs = re.sub(r"\[[^\]]*\]|\\[^\\\n]*\\", " ", entries).split("\n\n")
    path = Path(_folder().name, "gcide.txt")
    path.write_text("\n".join(" ".join(re.findall("[a-z]{2,}", paragraph)) for paragraph in paragraphs))
    return path


@functools.cache
def shuffled_text():
    """The example shuffles its lines itself. For gensim that is done beforehand, and is not timed."""
    lines = text().read_text().splitlines()
    random.Random(0).shuffle(lines)
    path = Path(_folder().name, "shuffled.txt")
    path.write_text("\n".join(lines))
    return path


@functools.cache
def job(path, **flags):
    return workloads.job_of("word2vec")(Path(path), **flags)


def scores(vectors, half):
    """Spearman's correlation with the human scores of similarity, and the share of analogies that are solved."""
    from gensim.test.utils import datapath

    found = {}
    for name, file in SETS.items():
        lines = [line for line in Path(datapath(file)).read_text().splitlines() if not line.startswith(("#", ":"))]
        path = Path(_folder().name, "questions")
        if name == "analogies":
            found[name] = solved(vectors, [line.lower().split() for line in lines[half::2]])
        else:
            path.write_text("\n".join(lines[half::2]))
            found[name] = vectors.evaluate_word_pairs(path)[1][0]
    return found


def solved(vectors, questions):
    """As gensim's `evaluate_word_analogies`, many questions at a time."""
    known = [question for question in questions if all(word in vectors for word in question)]
    unit = torch.from_numpy(vectors.get_normed_vectors())
    right = 0
    for rows in torch.tensor([list(map(vectors.get_index, question)) for question in known]).split(512):
        nearness = (unit[rows[:, 1]] - unit[rows[:, 0]] + unit[rows[:, 2]]) @ unit.T
        right += (nearness.scatter_(1, rows[:, :3], -9).argmax(1) == rows[:, 3]).sum().item()
    return right / len(known)


def score(model, half=REPORTED):
    from gensim.models import KeyedVectors

    vectors = KeyedVectors(model.vectors.embedding_dim)
    vectors.add_vectors(model.words.split("\n"), model.vectors.weight.detach().numpy())
    return scores(vectors, half)


def whole_process(*arguments, half=REPORTED):
    """From the text to a file of vectors."""
    from gensim.models import KeyedVectors

    out = Path(_folder().name, "vectors.txt")
    seconds, _ = python(*[out if word is None else word for word in arguments])
    return {"seconds": seconds, **scores(KeyedVectors.load_word2vec_format(out), half)}


def with_gensim(settings, half=REPORTED):
    options = dict(settings)
    path = shuffled_text() if options.pop("shuffled") else text()
    return whole_process("-c", GENSIM, path, None, json.dumps(options), half=half)


def search():
    for settings in GENSIM_SEARCH:
        print("gensim", settings, with_gensim(settings, CHOOSING), flush=True)
    for flags in OUR_SEARCH:
        model = workloads.train(job(text(), **flags), epochs=EPOCHS, seed=0).model
        print("hogwild", flags, score(model, CHOOSING), flush=True)


def gensims_epoch(seed):
    from gensim.models import Word2Vec

    model = Word2Vec(sg=1, workers=2, seed=seed)
    model.build_vocab(corpus_file=str(text()))
    started = time.monotonic()
    model.train(corpus_file=str(text()), total_words=model.corpus_total_words, epochs=1)
    return time.monotonic() - started


def epoch_with_negatives_for_each_pair(seed):
    """The original program's work: plain SGD, and each word has 5 negatives of its own for each of its 4.8 pairs."""
    own = job(text(), batch_size=128, group=1, draws=24)
    optimizer = functools.partial(torch.optim.SGD, lr=0.025 * 128)
    return workloads.train(own, optimizer=optimizer, epochs=1, seed=seed).seconds


def run(data, repeats):
    contenders = {
        "gensim": lambda turn: with_gensim({**GENSIM_BEST, "seed": turn}),
        "hogwild": lambda turn: whole_process("examples/word2vec/job.py", text(), None),
    }
    results = in_turns(contenders, repeats)
    heading("whole process", "seconds", "times as fast", *SETS)
    for name, runs in results.items():
        seconds = column(runs, "seconds")
        speed_up = ratio(column(results["gensim"], "seconds"), seconds) if name == "hogwild" else ""
        row(name, f"{median(seconds):.1f}", speed_up, *(f"{mean(column(runs, own)):.3f}" for own in SETS))
    epochs = in_turns({"gensim": gensims_epoch, "hogwild": epoch_with_negatives_for_each_pair}, repeats)
    print(
        f"\nWith negatives of its own for each pair, an epoch is {ratio(*epochs.values())} times as fast as gensim's."
    )
