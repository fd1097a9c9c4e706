"""The word2vec example against gensim, on Debian's dict-gcide."""

import functools
import gzip
import re
import tempfile
import time
from pathlib import Path
from statistics import median

from torch.nn import functional as F

from benchmarks import workloads
from benchmarks.measuring import column, fresh_seconds, in_turns, peer_table, python

DICTIONARY = Path("/usr/share/dictd/gcide.dict.dz")
EPOCHS = 5
GENSIM = {"alpha": 0.075}
SOONER = {"epochs": 5, "window": 10, "subsample": 1e-4, "adds_contexts": True}


@functools.cache
def _folder():
    return tempfile.TemporaryDirectory()


@functools.cache
def text():
    """The definitions in lower case, a paragraph a line, without sources and pronunciations."""
    entries = gzip.decompress(DICTIONARY.read_bytes()).decode("latin-1").lower()
    paragraphs = re.sub(r"\[[^\]]*\]|\\[^\\\n]*\\", " ", entries).split("\n\n")
    path = Path(_folder().name, "gcide.txt")
    path.write_text("\n".join(" ".join(re.findall("[a-z]{2,}", each)) for each in paragraphs))
    return path


@functools.cache
def job(path, **flags):
    return workloads.job_of("word2vec")(Path(path), **flags)


def similarity(vectors):
    """Spearman's correlation with the human scores of WordSim-353."""
    from gensim.test.utils import datapath

    return vectors.evaluate_word_pairs(datapath("wordsim353.tsv"))[1][0]


def score(model):
    from gensim.models import KeyedVectors

    vectors = KeyedVectors(model.vectors.embedding_dim)
    vectors.add_vectors(model.words.split("\n"), model.vectors.weight.detach().numpy())
    return similarity(vectors)


def with_gensim(path, seed, epochs=EPOCHS, out=None, **settings):
    """From `corpus_file`, which is its fastest input."""
    from gensim.models import Word2Vec

    model = Word2Vec(sg=1, vector_size=100, window=5, negative=5, workers=2, seed=seed, **GENSIM | settings)
    model.build_vocab(corpus_file=str(path))
    started = time.monotonic()
    model.train(corpus_file=str(path), total_words=model.corpus_total_words, epochs=epochs)
    seconds = time.monotonic() - started
    return model.wv.save_word2vec_format(out) if out else {"seconds": seconds, "score": similarity(model.wv)}


def with_hogwild(path, seed, epochs=EPOCHS, loss=None, adds_contexts=False, **flags):
    own = job(path, **flags)
    result = workloads.train(own, compile=True, epochs=epochs, seed=seed, loss=loss or own["loss"])
    if adds_contexts:
        result.model.vectors.weight.data += result.model.contexts.weight.data
    return {"seconds": result.seconds, "score": score(result.model)}


def loss_with_negatives_for_each_pair(model, batch):
    """The original program's work: a word with n pairs meets 5 n negatives, and the batch brings 6 pairs' worth."""
    reach, negatives, words, lines = batch
    count, window = len(reach), (len(words) - len(reach)) // 2
    middle = slice(window, window + count)
    vectors, contexts = model.vectors(words[middle]), model.contexts(words)
    loss, pairs = 0, 0
    for distance in (*range(-window, 0), *range(1, window + 1)):
        near = slice(window + distance, window + distance + count)
        is_pair = (reach >= abs(distance)) & (lines[near] == lines[middle])
        loss, pairs = loss + is_pair * F.softplus(-(vectors * contexts[near]).sum(1)), pairs + is_pair
    noise = F.softplus((vectors[:, None] * model.contexts(negatives)).sum(2)).mean(1)
    return (loss + 5 * pairs * noise).mean()


def run(data, repeats):
    path = text()
    contenders = {
        "gensim": lambda turn: with_gensim(path, turn),
        "hogwild, the example": lambda turn: with_hogwild(path, turn),
        "hogwild, other settings": lambda turn: with_hogwild(path, turn, **SOONER),
    }
    peer_table(results := in_turns(contenders, repeats), "skip-gram", "WordSim-353")
    seconds = EPOCHS * with_hogwild(path, 0, 1, loss_with_negatives_for_each_pair, negatives=30)["seconds"]
    share = median(column(results["gensim"], "seconds")) / seconds
    print(f"\nWith negatives of its own for each pair, one epoch runs at {share:.2f} times gensim's speed.")
    out = Path(_folder().name, "vectors.txt")
    ours, theirs = python("examples/word2vec/job.py", path, out)[0], fresh_seconds(with_gensim, path, 0, EPOCHS, out)
    print(f"\nWhole processes, from the text to a file of vectors: hogwild {ours:.0f} s, gensim {theirs:.0f} s.")
