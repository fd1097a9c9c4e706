"""What a competent user would write without this library."""

import gc
import itertools
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F


def batches(data, size, seed=0, rank=0, count=1):
    """Endless. With `count` ranks each gets its own part of every epoch, and all get as many batches."""
    for epoch in itertools.count():
        order = torch.randperm(len(data[0]), generator=torch.Generator().manual_seed(seed * 1000 + epoch))
        for rows in order[: len(order) // count * count][rank::count].split(size):
            yield [column.index_select(0, rows) for column in data]


def plain_loop(model, optimizer, loss, stream, steps, threads, warm_up=5):
    """Samples a second. The first steps are left out, which favours the baseline."""
    torch.set_num_threads(threads)
    samples = 0
    for step, batch in enumerate(itertools.islice(stream, steps)):
        if step == warm_up:
            started, samples = time.monotonic(), 0
        optimizer.zero_grad()
        (loss(model(batch[0]), batch[1]) if isinstance(loss, nn.Module) else loss(model, batch)).backward()
        optimizer.step()
        samples += len(batch[0]) if isinstance(batch[0], torch.Tensor) else len(batch)
    return samples / (time.monotonic() - started)


def job_loop(job, steps, threads, seed=0, optimizer=None):
    """The rate and the model of a plain loop over a job with tensor data."""
    torch.manual_seed(seed)
    model = job["model"]()
    built = (optimizer or job["optimizer"])(list(model.parameters()))
    if "batches" in job:
        stream = itertools.cycle(job["batches"])
    else:
        stream = batches(job["data"], job.get("batch_size", 64), seed)
    return plain_loop(model, built, job["loss"], stream, steps, threads), model


def hand_tuned_cnn(job, steps):
    """Channels-last, which needs `view` rewritten, and a fused optimizer."""
    model = job["model"]().to(memory_format=torch.channels_last)

    def loss(net, batch):
        maps = F.relu(F.max_pool2d(net.conv1(batch[0].to(memory_format=torch.channels_last)), 2))
        maps = F.relu(F.max_pool2d(net.conv2_drop(net.conv2(maps)), 2))
        return F.cross_entropy(net.fc2(F.dropout(F.relu(net.fc1(maps.reshape(-1, 320))))), batch[1])

    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5, fused=True)
    return plain_loop(model, optimizer, loss, batches(job["data"], 64), steps, threads=2)


class Scored(nn.Module):
    def __init__(self, model, loss):
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch):
        return (
            self.loss(self.model(batch[0]), batch[1])
            if isinstance(self.loss, nn.Module)
            else self.loss(self.model, batch)
        )


def data_parallel(job, stream_of, steps, seed=0):
    """Under torchrun: the rate of all ranks together, and the model. `stream_of(rank, count)` gives the batches."""
    dist.init_process_group("gloo")
    torch.manual_seed(seed * 100 + dist.get_rank())
    model = job["model"]()
    wrapped = nn.parallel.DistributedDataParallel(Scored(model, job["loss"]))
    stream = stream_of(dist.get_rank(), dist.get_world_size())
    optimizer = job["optimizer"](list(model.parameters()))
    rate = torch.tensor(plain_loop(wrapped, optimizer, lambda net, batch: net(batch), stream, steps, threads=1))
    dist.all_reduce(rate)
    del wrapped  # it would keep gloo's threads alive, which can abort the interpreter as it exits
    gc.collect()
    dist.destroy_process_group()
    return rate.item(), model
