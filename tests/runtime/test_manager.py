"""Children and their calls, without any training."""

import os
import time

import psutil
import pytest
import torch
from toys import wait_until

from hogwild import WorkerError
from hogwild.runtime import memory
from hogwild.runtime.process.manager import ProcessManager
from hogwild.runtime.process.service import Constructor, Request, Service


class Adder(Service):
    def __init__(self, total):
        self.total = total

    def add(self, amount, times=1):
        self.total += amount * times
        return os.getpid()

    def count_to(self, end):
        while self.total < end:
            self.total += 1
            yield

    def echo(self, value):
        return value

    def sleep(self):
        time.sleep(1000)


@pytest.fixture(params=["process", "inline"])
def started(request):
    [total] = memory.shared_zeros([((), torch.int64)])
    with ProcessManager(1, []) as manager:
        constructor = Constructor(Adder, total)
        if request.param == "inline":
            child = manager.start_inline("the adder", 4, constructor.build())
        else:
            child = manager.start("the adder", 4, constructor.pack())
        manager.wait([child])
        yield manager, child, total


def test_a_call_gets_its_reply_and_writes_shared_memory(started):
    manager, child, total = started
    future = child.call(Request(Adder.add, 2, times=3))
    assert child.busy and not future.done
    manager.wait([child])
    assert total == 6 and future.value == getattr(child, "pid", os.getpid())
    child.call(Request(Adder.count_to, 50))
    manager.wait([child])
    assert total == 50


@pytest.mark.parametrize("length", [0, 15_900, 16_100, 9_000_000])
def test_messages_of_any_length(length, started):
    manager, child, _ = started
    text = os.urandom(length)
    future = child.call(Request(Adder.echo, text))
    manager.wait([child])
    assert future.value == text


def test_an_exception_names_the_child_and_the_block_ends_a_busy_one():
    with ProcessManager(1, []) as manager:
        failing, sleeping = (manager.start(f"adder {rank}", rank, Constructor(Adder, 0).pack()) for rank in (0, 1))
        manager.wait([failing, sleeping])
        sleeping.call(Request(Adder.sleep))
        future = failing.call(Request(Adder.add, None))
        with pytest.raises(WorkerError, match="adder 0 failed with TypeError"):
            manager.wait([failing])
        assert not future.done and wait_until(lambda: "in sleep" in sleeping.stack())
    assert not psutil.pid_exists(sleeping.pid)
