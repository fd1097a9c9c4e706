"""Finds, downloads and reads MNIST's four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")
MEAN, DEVIATION = 0.1307, 0.3081


def load_mnist(folder: Path) -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """The training and the test set, each as normalised images and labels."""
    folder = folder.expanduser()
    if folder.is_file():
        raise NotADirectoryError(f"--data-dir must be a folder, but {folder} is a file.")
    if missing := [name for name in NAMES if find(folder, name) is None]:
        download(folder, missing)
    paths = [find(folder, name) for name in NAMES]
    return read_set(*paths[:2]), read_set(*paths[2:])


def find(folder: Path, name: str) -> Path | None:
    for place in (folder, folder / "raw", folder / "MNIST" / "raw"):
        for path in sorted(place.glob("*")):
            # Some unpackers write train-images.idx3-ubyte.
            if not path.is_dir() and path.name.lower().removesuffix(".gz").replace(".", "-") == name:
                return path
    return None


def download(folder: Path, missing: list[str]) -> None:
    lack = f"{folder} lacks {', '.join(missing)}"
    try:
        from torchvision.datasets import MNIST
    except (ImportError, RuntimeError) as error:  # the latter where it was built for another torch
        raise FileNotFoundError(
            f'{lack}, and the download needs torchvision ({error}). Run pip install ".[mnist]", '
            "or point --data-dir at the four files."
        ) from error
    try:
        MNIST(str(folder), download=True)
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(
            f"{lack}, and the download failed ({' '.join(str(error).split())[:200]}). Check the network, "
            "or point --data-dir at the four files."
        ) from error


def read_set(images_path: Path, labels_path: Path) -> tuple[Tensor, Tensor]:
    images, labels = read_idx(images_path, (28, 28)), read_idx(labels_path, ())
    if len(images) != len(labels):
        raise ValueError(
            f"{images_path} has {len(images)} images, but {labels_path} {len(labels)} labels. Fetch both again."
        )
    if labels.max(initial=0) > 9:
        raise ValueError(f"{labels_path} is damaged: it has labels above 9. Delete it, and it is downloaded again.")
    return normalised(images), torch.from_numpy(labels.astype(np.int64))


def normalised(images: np.ndarray) -> Tensor:
    """From images with values from 0 to 255 to what the network takes."""
    pixels = images.astype(np.float32)
    pixels -= 255 * MEAN
    pixels /= 255 * DEVIATION
    return torch.from_numpy(pixels).unsqueeze(1)


def read_idx(path: Path, item_shape: tuple[int, ...]) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
        header = struct.Struct(f">{2 + len(item_shape)}I")
        magic, count, *shape = header.unpack_from(content)
        if magic != 0x801 + len(item_shape) or tuple(shape) != item_shape:
            raise ValueError("its header is not that of this MNIST file")
        if len(content) != (expected := header.size + count * math.prod(item_shape)):
            raise ValueError(f"it has {len(content):,} bytes in place of {expected:,}")
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}. Delete it, and it is downloaded again.") from error
    return np.frombuffer(content, np.uint8, offset=header.size).reshape(count, *item_shape)
