"""The examples, on small generated files in the real formats."""

import gzip
import importlib
import os
import random
import re
import runpy
import struct
import sys
import threading
import types

import numpy as np
import pytest
import torch
from toys import REPOSITORY, Program, metrics_lines

import hogwild
from hogwild.cli import main

EXAMPLES = REPOSITORY / "examples"


def example_module(folder, name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / folder)
    return importlib.import_module(name)


def write_mnist(folder, suffix=".gz"):
    folder.mkdir(parents=True, exist_ok=True)
    for prefix, count in (("train", 640), ("t10k", 100)):
        labels, images = torch.arange(count) % 10, torch.zeros(count, 28, 28, dtype=torch.uint8)
        images[torch.arange(count), 2 * labels + 4] = 255
        files = {
            "images-idx3": struct.pack(">4I", 0x803, count, 28, 28) + images.numpy().tobytes(),
            "labels-idx1": struct.pack(">2I", 0x801, count) + bytes(labels.tolist()),
        }
        for name, content in files.items():
            (folder / f"{prefix}-{name}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)


def train_example(name, data_dir, flags):
    return main(["train", str(EXAMPLES / name), "--data-dir", str(data_dir), *flags.split()])


def test_mnist_learns_with_the_old_examples_flags(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_mnist(tmp_path / "MNIST/raw", suffix="")
    flags = "--num-processes 3 --batch-size 32 --test-batch-size 7 --epochs 8 --lr 0.03 --momentum 0.6"
    flags += " --seed 2 --save_model"
    assert train_example("mnist", tmp_path, flags) == 0
    (run_dir,) = (tmp_path / "runs").iterdir()
    last = metrics_lines(run_dir)[-1]
    assert last["step"] == 160 and last["metrics"]["accuracy"] > 0.7
    assert re.search("3 workers.*, replayed step", capsys.readouterr().out)
    assert torch.cuda.is_available() or train_example("mnist", tmp_path, "--cuda") == 2


def test_mnist_as_an_ensemble(tmp_path, capsys):
    write_mnist(tmp_path)
    assert train_example("mnist", tmp_path, "--dry-run --ensemble --members 4") == 0
    output = capsys.readouterr().out
    assert "10 steps" in output and re.search(r"\n +3 +0\.\d+ +10  ", output) and "ensemble: accuracy" in output


@pytest.mark.parametrize(
    "harm", [lambda content: content[:-20], lambda content: b"<html>", lambda content: gzip.compress(b"x" * 99)]
)
def test_a_damaged_mnist_file_is_named(harm, tmp_path, capsys):
    write_mnist(tmp_path)
    path = tmp_path / "t10k-images-idx3-ubyte.gz"
    path.write_bytes(harm(path.read_bytes()))
    assert train_example("mnist", tmp_path, "") == 1
    assert f"{path} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("works", [True, False])
def test_missing_mnist_files_are_downloaded(works, tmp_path, monkeypatch, capsys):
    def download(root, download):
        if not works:
            raise RuntimeError("Error downloading train-images-idx3-ubyte.gz")
        write_mnist(tmp_path / "MNIST/raw")

    monkeypatch.setitem(sys.modules, "torchvision", types.ModuleType("torchvision"))
    monkeypatch.setitem(sys.modules, "torchvision.datasets", types.SimpleNamespace(MNIST=download))
    assert train_example("mnist", tmp_path, "--dry-run") == (0 if works else 1)
    assert works or "the download failed" in capsys.readouterr().err


def ratings_text():
    draw = random.Random(0)
    pairs = [(draw.randrange(30), draw.randrange(40)) for _ in range(3000)]
    rows = [f"{user},{item * 1000},{2.5 + user % 2 + (user + item) % 2},9" for user, item in pairs]
    return "\n".join(["userId,movieId,rating,timestamp", *rows]) + "\n"


def test_ratings_learns(tmp_path):
    (tmp_path / "ratings.csv").write_text(ratings_text())
    assert train_example("ratings", tmp_path, f"--batch-size 128 --factors 8 --run-dir {tmp_path}/run") == 0
    assert metrics_lines(tmp_path / "run")[-1]["metrics"]["rmse"] < 0.3


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "sep=;\n" + text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").upper(),
        lambda text: "My ratings,,,\n\n" + text.replace("\n", ",\n,,,\n").replace("userId", "User ID"),
        lambda text: "\n".join(", ".join(f'"{cell}"' for cell in line.split(",")[::-1]) for line in text.split()),
    ],
)
def test_ratings_as_a_spreadsheet_saves_them(save, tmp_path, monkeypatch):
    read = example_module("ratings", "ratings_file", monkeypatch).read_ratings
    (tmp_path / "clean.csv").write_text(ratings_text())
    (tmp_path / "saved.csv").write_bytes(save(ratings_text()).encode())
    torch.testing.assert_close(read(tmp_path / "saved.csv")[:3], read(tmp_path / "clean.csv")[:3])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ratings_text().encode("utf-16"), "not UTF-8"),
        (ratings_text().partition("\n")[2].encode(), "no heading"),
        (ratings_text().encode() + b"1,2,n/a,9", "line 3002 needs"),
        (ratings_text().replace(".", ",").encode(), "decimal comma"),
    ],
    ids=["utf-16", "no heading", "text", "comma"],
)
def test_a_ratings_file_that_cannot_be_read(content, message, tmp_path, capsys):
    (tmp_path / "ratings.csv").write_bytes(content)
    assert train_example("ratings", tmp_path, "") == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize("mode", ["shared", "sync"])
def test_trees_learn(mode, tmp_path):
    trees = "(4 (2 It) (4 (2 is) (4 GOOD)))\r\n\n(0 (0 (2 so) (0 bad)) (2 8\u00a01/2))\n(2 fine)\n"
    for name in ("train", "dev", "test"):
        (tmp_path / f"{name}.txt").write_text(trees * 20, encoding="utf-8")
    assert train_example("trees", tmp_path, f"--mode {mode} --batch-size 5 --run-dir {tmp_path}/run") == 0
    assert metrics_lines(tmp_path / "run")[-1]["metrics"] == {"dev_accuracy": 1, "test_accuracy": 1}


@pytest.mark.parametrize("line", ["(2 (2 a) (2 b)", "(7 a)", "(2 (2 a) (2 b) (2 c))", "Trees", "(2 a) (2 b)", "(2 a))"])
def test_a_bad_tree_is_named(line, tmp_path, monkeypatch):
    (tmp_path / "train.txt").write_text(f"(2 a)\n{line}\n")
    with pytest.raises(ValueError, match="line 2 of"):
        example_module("trees", "treebank", monkeypatch).read_trees(tmp_path / "train.txt")


@pytest.mark.parametrize(("name", "separator"), [("ratings.dat", "::"), ("u.data", "\t")])
def test_the_older_layouts_of_movielens(name, separator, tmp_path, monkeypatch):
    read = example_module("ratings", "ratings_file", monkeypatch).read_ratings
    (tmp_path / "clean.csv").write_text(ratings_text())
    (tmp_path / name).write_text(ratings_text().partition("\n")[2].replace(",", separator))
    torch.testing.assert_close(read(tmp_path)[:3], read(tmp_path / "clean.csv")[:3])


def two_topics():
    draw = random.Random(0)
    topics = [[f"{topic}{number}" for number in range(20)] for topic in ("caf\u00e9", "%s")]
    return "\ufeff" + "".join(" ".join(draw.choices(topics[line % 2], k=12)) + "\r\n" for line in range(3000))


@pytest.mark.parametrize("count", [1, 3, 7])
def test_word2vec_workers_read_each_word_once(count, tmp_path, monkeypatch):
    corpus = example_module("word2vec", "corpus", monkeypatch)
    monkeypatch.setattr(corpus, "PIECE_BYTES", 997)
    (path := tmp_path / "text").write_bytes(two_topics().encode())
    whole = corpus.Corpus(path, 1, 0)
    batches = [
        each for rank in range(count) for each in corpus.Batches(whole, 32, 2, (4, 3), hogwild.Worker(rank, count))
    ]
    read = [whole.words[word].decode() for reach, _, words, _ in batches for word in words[2:-2][reach > 0]]
    in_text = two_topics()[1:].split()
    assert sorted(read) == sorted(in_text) and read != in_text


@pytest.mark.parametrize(("space", "line_end"), [(" ", "\r"), ("\u00a0", "\n"), ("\u3000", "\r\n"), ("\t", "\n\n")])
def test_word2vec_reads_other_spaces_and_line_ends(space, line_end, tmp_path, monkeypatch):
    corpus = example_module("word2vec", "corpus", monkeypatch)
    (path := tmp_path / "text").write_bytes(f"a{space}b{line_end}c{space}a{line_end}".encode())
    whole = corpus.Corpus(path, 1, 0)
    [(words, lines)] = whole.numbered(hogwild.Worker(0, 1), corpus.np.random.default_rng(0))
    read = [whole.words[word] for word in words]
    assert sorted([read[:2], read[2:]]) == [[b"a", b"b"], [b"c", b"a"]]
    assert lines[0] == lines[1] != lines[2] == lines[3]


def test_word2vec_writes_vectors_that_tell_topics_apart(tmp_path, monkeypatch):
    (tmp_path / "text").write_bytes(two_topics().encode())
    Program(EXAMPLES / "word2vec/job.py", "text", "out", "--size", 8, "--no-compile", cwd=tmp_path).finish()
    heading, *lines = (tmp_path / "out").read_text(encoding="utf-8").splitlines()
    rows = sorted(line.split(" ") for line in lines)
    vectors = torch.nn.functional.normalize(torch.tensor([list(map(float, row[1:])) for row in rows]))
    assert heading == "40 8" and rows[0][0] == "%s0"
    assert (vectors[:20] @ vectors[:20].t()).mean() > (vectors[:20] @ vectors[20:].t()).mean() + 0.3


def test_a3c_learns_and_stops_when_it_is_solved():
    result = hogwild.train(**runpy.run_path(str(EXAMPLES / "a3c/job.py"))["job"](solved=40), seed=0)
    best = max(each.train.get("episode_return", 0) for each in result.history)
    assert result.stopped == "callback" and best >= 40  # random play lasts 22 moves


def test_a_warm_start_of_the_ratings_keeps_each_ids_row(tmp_path, monkeypatch):
    job = example_module("ratings", "job", monkeypatch).job
    heading, *rows = ratings_text().split()
    (tmp_path / "monday.csv").write_text("\n".join([heading, *rows]))
    (tmp_path / "tuesday.csv").write_text("\n".join([heading, "new,new,3,0", *rows[:20:-1]]))
    quiet = {"workers": 1, "progress": False}
    old = hogwild.train(**job(tmp_path / "monday.csv") | quiet, run_dir=tmp_path / "monday").model
    options = quiet | {"warm_start": tmp_path / "monday", "run_dir": tmp_path / "tuesday", "resume": True}
    for steps in (1, 2):
        new = hogwild.train(**job(tmp_path / "tuesday.csv") | options, steps=steps, schedule=lambda _: 0).model
    assert new.users.ids == old.users.ids + "\0new" and new.users(torch.tensor(0)) == len(old.user_bias.weight)
    assert torch.equal(new.user_factors.weight[:-1], old.user_factors.weight)


@pytest.mark.parametrize(
    ("rows", "message"),
    [('1,1,4,"open\n2,2,3,x\n', "line 2 opens a quotation"), ("1," * 60_000, "line 2 .* over")],
    ids=["quote", "long"],
)
def test_ratings_that_would_be_misread_are_refused(rows, message, tmp_path, monkeypatch):
    (tmp_path / "ratings.csv").write_text("user,item,rating,review\n" + rows)
    with pytest.raises(ValueError, match=message):
        example_module("ratings", "ratings_file", monkeypatch).read_ratings(tmp_path)


def test_mnist_classifies_a_new_image_whatever_its_size_and_colours(tmp_path, monkeypatch, capsys):
    from PIL import Image, ImageOps

    monkeypatch.delitem(sys.modules, "job", raising=False)
    classify = example_module("mnist", "classify", monkeypatch)
    monkeypatch.delitem(sys.modules, "job")
    pixels = torch.zeros(2, 28, 28, dtype=torch.uint8)
    pixels[0, 4:24, 12:16] = pixels[1, 4:8, 6:22] = 255
    data = classify.normalised(pixels.numpy()).repeat(32, 1, 1, 1), torch.tensor([1, 7]).repeat(32)
    options = {"mode": "independent", "members": 2, "workers": 0, "steps": 25, "progress": False, "run_dir": tmp_path}
    hogwild.train(classify.Net, data, torch.nn.NLLLoss(), **options)
    Image.fromarray(pixels[0].numpy()).save(tmp_path / "one.png")
    ImageOps.invert(Image.fromarray(pixels[1].numpy())).resize((200, 200)).convert("RGB").save(tmp_path / "seven.jpg")
    classify.main(tmp_path / "model.pt", [tmp_path / "one.png", tmp_path / "seven.jpg"])
    assert re.findall(r": (\d) \(", capsys.readouterr().out) == ["1", "7"]


def piped(path, text):
    os.mkfifo(path)
    threading.Thread(target=path.write_text, args=(text,), daemon=True).start()
    return path


def test_the_examples_read_pipes(tmp_path, monkeypatch):
    corpus = example_module("word2vec", "corpus", monkeypatch).Corpus(piped(tmp_path / "text", two_topics()), 1, 0)
    assert sum(len(words) for words, _ in corpus.numbered(hogwild.Worker(0, 1), np.random.default_rng(0))) == 36_000
    read = example_module("ratings", "ratings_file", monkeypatch).read_ratings
    assert len(read(piped(tmp_path / "ratings", ratings_text())).stars) == len(ratings_text().splitlines()) - 1


def test_word2vec_refuses_a_text_without_neighbours(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("\n".join(two_topics().split()))
    with pytest.raises(ValueError, match="no word has a neighbour"):
        example_module("word2vec", "corpus", monkeypatch).Corpus(tmp_path / "text", 1, 0)


def test_a_no_break_space_in_a_name_is_a_space(tmp_path, monkeypatch):
    names = ["Ann Lee", "Ann\u00a0Lee", "Ann\u202fLee", "Ann \u200bLee", "Bo"]
    (tmp_path / "ratings.csv").write_text("user,item,rating\n" + "".join(f"{name},1,4\n" for name in names))
    assert example_module("ratings", "ratings_file", monkeypatch).read_ratings(tmp_path).user_ids == ["Ann Lee", "Bo"]
