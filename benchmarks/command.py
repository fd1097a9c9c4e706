"""The MNIST command as a whole process, against the textbook recipe. Needs torchvision."""

import gzip
import tempfile
from pathlib import Path
from statistics import mean, median

from benchmarks import baselines, workloads
from benchmarks.measuring import column, heading, in_turns, python, ratio, row


def timed(*arguments, env=None):
    seconds, output = python(*arguments, env=env)
    return {"seconds": seconds, "accuracy": float(output.split()[-1])}


def run(data, repeats):
    ours = ["-m", "hogwild", "train", "examples/mnist", "--data-dir", data / "mnist", "--epochs", 2, "--workers", 2]
    ours.append("--no-run-dir")
    with tempfile.TemporaryDirectory() as root:
        (raw := Path(root, "MNIST", "raw")).mkdir(parents=True)
        for path in (data / "mnist").glob("*-ubyte*"):
            content = path.read_bytes()
            (raw / path.name.removesuffix(".gz")).write_bytes(
                gzip.decompress(content) if path.suffix == ".gz" else content
            )
        contenders = {
            "hogwild": lambda turn: timed(*ours, "--seed", 1 + turn),
            "textbook recipe, one thread": lambda turn: timed(
                "-m", "benchmarks.textbook", root, env={"OMP_NUM_THREADS": "1"}
            ),
        }
        results = in_turns(contenders, repeats)
        heading("120,000 samples, whole process", "seconds", "hogwild is faster by", "test accuracy")
        our_seconds = column(results["hogwild"], "seconds")
        for name, runs in results.items():
            seconds, accuracies = column(runs, "seconds"), column(runs, "accuracy")
            faster = "" if name == "hogwild" else ratio(seconds, our_seconds)
            row(name, f"{median(seconds):.1f}", faster, f"{mean(accuracies):.2%} (lowest {min(accuracies):.2%})")
        job = workloads.cnn(data)
        serial = [
            workloads.score(job, baselines.job_loop(job, 1876, 2, 1 + turn)[1])["accuracy"] for turn in range(repeats)
        ]
        row("serial loop", "", "", f"{mean(serial):.2%} (lowest {min(serial):.2%})")
        once = timed("-m", "benchmarks.textbook", root)
        faster = f"{once['seconds'] / median(our_seconds):.1f}"
        row("textbook recipe, default threads, one run", f"{once['seconds']:.1f}", faster, f"{once['accuracy']:.2%}")
