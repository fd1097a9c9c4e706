"""The textbook recipe: share_memory(), spawn, and in each of two processes a DataLoader over all of MNIST.

python -m benchmarks.textbook TORCHVISION_ROOT
"""

import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

sys.path.insert(0, str(Path(__file__).parents[1] / "examples" / "mnist"))
from job import Net  # noqa: E402


def mnist(root, train):
    return datasets.MNIST(
        root, train, transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.1307, 0.3081)])
    )


def one_pass(rank, model, dataset):
    torch.manual_seed(1 + rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.5)
    for images, labels in DataLoader(dataset, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        torch.nn.functional.nll_loss(model(images), labels).backward()
        optimizer.step()


if __name__ == "__main__":
    torch.manual_seed(1)
    net = Net().share_memory()
    torch.multiprocessing.spawn(one_pass, (net, mnist(sys.argv[1], train=True)), nprocs=2)
    with torch.no_grad():
        tests = DataLoader(mnist(sys.argv[1], train=False), batch_size=1000)
        correct = sum(int((net.eval()(images).argmax(1) == labels).sum()) for images, labels in tests)
    print("accuracy", correct / len(tests.dataset))
