"""MNIST with the network and defaults of PyTorch's mnist_hogwild example."""

from pathlib import Path
from typing import Any

import torch
from mnist_files import load_mnist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

import hogwild


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(1, 10, kernel_size=5)
        self.conv2 = nn.Conv2d(10, 20, kernel_size=5)
        self.conv2_drop = nn.Dropout2d()
        self.fc1 = nn.Linear(320, 50)
        self.fc2 = nn.Linear(50, 10)

    def forward(self, images: Tensor) -> Tensor:
        maps = F.relu(F.max_pool2d(self.conv1(images), 2))
        maps = F.relu(F.max_pool2d(self.conv2_drop(self.conv2(maps)), 2))
        hidden = F.relu(self.fc1(maps.view(-1, 320)))
        return F.log_softmax(self.fc2(F.dropout(hidden, training=self.training)), dim=1)


def job(
    data_dir: Path = Path("data"),
    lr: float = 0.01,
    momentum: float = 0.5,
    test_batch_size: int | None = None,
    num_processes: int | None = None,
    cuda: bool = False,
    save_model: bool = False,
    dry_run: bool = False,
) -> dict[str, Any]:
    """A small convolutional network on MNIST.

    Args:
        data_dir: A folder of the four IDX files, gzipped or not, or a torchvision root. Missing files are downloaded.
        lr: SGD's learning rate.
        momentum: SGD's momentum.
        test_batch_size: Images that are scored at once. It does not change the score.
        num_processes: The same as --workers.
        cuda: The same as --device cuda.
        save_model: Has no effect, since the command always saves.
        dry_run: Take a few steps only.
    """
    if test_batch_size is not None and test_batch_size < 1:
        raise ValueError(f"--test-batch-size must be at least 1, not {test_batch_size}.")
    train_set, test_set = load_mnist(data_dir)
    if test_batch_size:
        rows = BatchSampler(range(len(test_set[0])), test_batch_size, drop_last=False)
        test_set = DataLoader(TensorDataset(*test_set), batch_size=None, sampler=rows)
    return {
        "model": Net,
        "data": train_set,
        "loss": nn.NLLLoss(),
        "optimizer": lambda params: torch.optim.SGD(params, lr=lr, momentum=momentum),
        "epochs": 10,
        "steps": 10 if dry_run else None,
        "workers": num_processes,
        "seed": 1,
        "device": "cuda" if cuda else "cpu",
        "evaluate": hogwild.accuracy(test_set),
        "maximize": "accuracy",
    }
