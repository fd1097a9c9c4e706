"""What the form of the data costs."""

import json
import tempfile
from pathlib import Path
from statistics import median

import pandas as pd
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, get_worker_info

from benchmarks import workloads
from benchmarks.measuring import heading, in_turns, ratio, row


class Shards(IterableDataset):
    """Files of JSON lines, of which each worker takes its own. Parsing them costs more than training does."""

    def __init__(self, paths):
        self.paths = paths

    def __iter__(self):
        info = get_worker_info()
        for path in self.paths[info.id :: info.num_workers] if info else self.paths:
            with path.open() as lines:
                for record in map(json.loads, lines):
                    yield torch.tensor(record["x"]).view(-1, 20).mean(0), record["y"]


def run(data, repeats):
    job = workloads.small_mlp()
    x, y = job["data"]
    forms = {
        "tuple of tensors": (x, y),
        "pandas": (pd.DataFrame(x.numpy()), pd.Series(y.numpy())),
        "`DataLoader` over a `Subset`": DataLoader(Subset(TensorDataset(x, y), range(len(x))), 64, shuffle=True),
    }
    contenders = {
        name: lambda turn, own=own: workloads.rate(job, data=own, compile=True, seconds=1)
        for name, own in forms.items()
    }
    rates = in_turns(contenders, 2 * repeats + 1)
    heading("MLP 20-64-64-2", "samples/s", "against the tuple")
    for name, values in rates.items():
        row(name, f"{median(values):,.0f}", ratio(values, rates["tuple of tensors"]) * ("tuple" not in name))
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{shard}.jsonl") for shard in range(8)]
        for path in paths:
            path.write_text((json.dumps({"x": x[:20].flatten().tolist(), "y": 1}) + "\n") * 3000)
        contenders = {n: lambda turn, n=n: workloads.rate(job, data=Shards(paths), workers=n, epochs=1) for n in (1, 2)}
        rates = in_turns(contenders, 2 * repeats - 1)
    print(f"\nOn a stream that splits itself, two workers are {ratio(rates[2], rates[1])} times as fast as one.")
