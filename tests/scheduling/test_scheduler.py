"""Batches are assigned ahead of time, and none is lost or repeated."""

import random

import pytest

from hogwild.scheduling.counters import Counter, SharedCounters
from hogwild.scheduling.scheduler import BatchScheduler


@pytest.mark.parametrize("seed", range(30))
def test_any_series_of_assignments_trains_each_batch_once(seed):
    draw = random.Random(seed)
    length, epochs = draw.randint(1, 40), draw.randint(1, 3)
    limit = draw.choice([None, draw.randint(1, 100)])
    trained, state = [], None
    while True:
        slots = draw.randint(1, 5)
        counters = SharedCounters(bytearray(SharedCounters.size(slots)))
        scheduler = BatchScheduler(counters, range(slots), length, epochs, limit)
        if state:
            scheduler.load_state_dict(state)
        if scheduler.finished():
            break
        for _ in range(draw.randint(1, 3)):
            for slot, assignment in scheduler.assign().items():
                for steps in range(assignment.start, draw.randint(assignment.start, assignment.end)):
                    trained.append(assignment.batch_number(steps))
                    counters.row(slot)[Counter.STEPS] += 1
        state = scheduler.state_dict()
    assert len(trained) == len(set(trained)) == min(length * epochs, limit or 999)
    assert max(trained) < length * epochs
