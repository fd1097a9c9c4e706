"""Moving tensors into shared memory and to other processes, without any training."""

import os

import numpy as np
import pytest
import torch

from hogwild.runtime import shared_storages
from hogwild.runtime.serialization.payload import pack

MEGABYTE = 1 << 20


@pytest.mark.parametrize("size", [1, 8 * MEGABYTE - 1, 8 * MEGABYTE, 8 * MEGABYTE + 1, 25 * MEGABYTE + 13])
def test_every_byte_survives_a_move_and_so_do_its_neighbours(size):
    tensors = [torch.randint(1, 256, (each,), dtype=torch.uint8) for each in (100, size, 100)]
    expected = [each.clone() for each in tensors]
    moved = shared_storages.share(each.untyped_storage() for each in tensors)
    assert all(map(torch.equal, tensors, expected))
    for received, right in zip(pack(tensors).open(), expected, strict=True):
        received[-1] = right[-1] = 0
    shared_storages.unshare(moved)
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.parametrize("size", [3, 1000, 3 * MEGABYTE])
def test_what_is_not_shared_arrives_as_a_private_copy_with_its_views(size):
    tensor, array = torch.arange(float(size)), np.arange(size)
    whole, view, same_array = pack((tensor, tensor[1::2], array)).open()
    assert torch.equal(whole, tensor) and np.array_equal(same_array, array)
    whole[1] = same_array[1] = -1
    assert (view[0], tensor[1], array[1]) == (-1, 1, 1)


def travelling_bytes(value):
    return sum(os.fstat(file.number).st_blocks * 512 for file in pack(value).files)


SERIES = np.arange(200_000.0)
VIEWS = {
    "sliding windows": np.lib.stride_tricks.sliding_window_view(SERIES, 100),
    "broadcast": np.broadcast_to(SERIES, (50, len(SERIES))),
    "reversed": SERIES[::-1],
    "transposed": SERIES.reshape(400, 500).T,
    "one column": SERIES.reshape(400, 500)[:, 3],
    "many slices": [SERIES[start : start + 20_000] for start in range(0, 100_000, 1000)],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_not_expanded(name):
    assert np.array_equal(pack(VIEWS[name]).open(), VIEWS[name])
    assert travelling_bytes(VIEWS[name]) < (10_000 if name == "one column" else 1.1 * SERIES.nbytes)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_part_of_a_mapped_file_is_not_copied(mode, tmp_path):
    np.save(tmp_path / "series.npy", SERIES)
    mapped = np.load(tmp_path / "series.npy", mmap_mode=mode)
    parts = [mapped[1000::2], np.asarray(mapped)[:-5], *([torch.from_numpy(mapped[7:])] if mode != "r" else [])]
    assert all(map(np.array_equal, pack(parts).open(), parts)) and travelling_bytes(parts) == 0
