"""The compiled glance misses no change that the plain one sees."""

import collections
import random

import pytest

from hogwild.jit.check.compiled_glance import CompiledGlance
from hogwild.jit.check.glance import Glance
from hogwild.jit.check.slots import Slot

KINDS = [list, dict, collections.OrderedDict, lambda items: collections.defaultdict(list, items)]


def change(container, draw):
    keys = list(container) if isinstance(container, dict) else range(len(container))
    how = draw.choice(["replace", "remove", "move", "add"]) if keys else "add"
    key = draw.choice(keys) if keys else None
    if how == "replace":
        container[key] = object()
    elif how == "remove":
        del container[key]
    elif isinstance(container, list):
        container.append(container.pop(key) if how == "move" else object())
    elif how == "add":
        container[f"new {draw.random()}"] = object()
    elif isinstance(container, collections.OrderedDict):
        container.move_to_end(key)
    else:
        container[draw.choice([key, "renamed"])] = container.pop(key)


@pytest.mark.parametrize("seed", range(5))
def test_it_sees_each_change_and_no_other(seed):
    draw = random.Random(seed)
    changes = 0
    for _ in range(200):
        sizes = [draw.choice([0, 1, 3, 30]) for _ in KINDS]
        sized = [kind((f"key {i}", object()) for i in range(size)) for kind, size in zip(KINDS, sizes, strict=True)]
        keyed = [table for table in sized[1:] if draw.random() < 0.3]
        whole = [container for container in sized if draw.random() < 0.3]
        slots = [Slot(table, f"key {i}") for table in sized[1:] for i in range(4) if draw.random() < 0.5]
        slots += [Slot(sized[0], i) for i in range(sizes[0]) if draw.random() < 0.2]
        plain, compiled = (kind(sized, keyed, whole, slots) for kind in (Glance, CompiledGlance))
        assert compiled._differs and compiled.sees_same_objects()
        change(draw.choice(sized), draw)
        if not plain.sees_same_objects():
            changes += 1
            assert not compiled.sees_same_objects()
    assert changes > 100


def test_an_entry_that_is_not_watched_may_change():
    table = {"watched": object(), "count": 0}
    glance = CompiledGlance([table], [table], [], [Slot(table, "watched")])
    table["count"] += 1
    assert glance.sees_same_objects()
