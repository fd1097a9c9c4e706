"""What compiling and starting cost a whole process, with an empty cache and with a filled one."""

import tempfile
import time
from statistics import median

import hogwild
from benchmarks import workloads
from benchmarks.measuring import fresh, heading, python, row

EAGER_SECONDS = (5, 15, 30, 60, 300)


def train_small_mlp(steps, compiled):
    result = workloads.train(workloads.small_mlp(), steps=steps, compile=compiled)
    return result.steps / result.seconds


def whole_process(steps, compiled, cache):
    code = f"from benchmarks.compiling import train_small_mlp; train_small_mlp({steps}, {compiled})"
    return python("-c", code, env={"TORCHINDUCTOR_CACHE_DIR": cache})[0]


def repeated_calls(keep_warm):
    """The median seconds of a later `train` of two steps, and of entering a `Pool` and calling it."""
    job, trains, pools = workloads.small_mlp(), [], []
    for _ in range(4):
        started = time.monotonic()
        workloads.train(job, steps=2, keep_warm=keep_warm)
        trains.append((entered := time.monotonic()) - started)
        with hogwild.Pool(job["model"](), workers=2) as pool:
            pool.backward(lambda model, sample: model(sample).sum(), job["data"][0][:2])
            pools.append(time.monotonic() - entered)
    return median(trains[1:]), median(pools[1:])


def run(data, repeats):
    """One run each, since a round takes a quarter of an hour."""
    rate = fresh(train_small_mlp, 10_000, False)
    heading("steps", "`compile=False`, seconds", "default, cold", "default, warm", "`compile=True`, warm")
    with tempfile.TemporaryDirectory() as warm:
        first = whole_process(100, True, warm)
        for seconds in EAGER_SECONDS:
            steps = int(round(seconds * rate, -3))
            with tempfile.TemporaryDirectory() as cold:
                cases = (False, cold), (None, cold), (None, warm), (True, warm)
                row(f"{steps:,}", *(f"{whole_process(steps, *case):.1f}" for case in cases))
    print(f"\nWith `compile=True` and an empty cache, a process of 100 steps takes {first:.0f} s.")
    heading("a later call in one process", "`train` of two steps, seconds", "`Pool` to its first answer")
    for keep_warm in (False, True):
        row(f"`keep_warm={keep_warm}`", *(f"{each:.2f}" for each in fresh(repeated_calls, keep_warm)))
