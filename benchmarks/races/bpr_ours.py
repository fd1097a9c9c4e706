"""bpr_ours.py FOLDER SETTINGS PART: Bayesian personalised ranking, in PyTorch."""

import json
import sys

import numpy as np
import torch
from recall import recall
from torch import nn
from torch.nn import functional as F

import hogwild

BATCH_SIZE = 1024
GROUP = 32

pairs = np.load(f"{sys.argv[1]}/pairs.npz")
settings = json.loads(sys.argv[2])
tables = {
    name: nn.Embedding(size, 64, sparse=True)
    for name, size in zip(("files", "words"), pairs["sizes"].tolist(), strict=True)
}
model = nn.ModuleDict(tables)
for weight in model.parameters():
    nn.init.normal_(weight, std=0.001)
train = pairs["train"]
# Each word fills a share of this table that is a power of its count.
shares = np.cumsum(np.bincount(train[1]) ** settings["power"])
noise = torch.from_numpy(np.searchsorted(shares, np.linspace(0, shares[-1], 20 * len(shares), endpoint=False)))


def loss(model, batch):
    """A group of pairs shares one draw of other words."""
    users = model.files(batch[0]).unflatten(0, (-1, GROUP))
    liked = model.words(batch[1]).unflatten(0, (-1, GROUP))
    others = model.words(noise[torch.randint(len(noise), (len(users), settings["draws"]))])
    return F.softplus(users @ others.mT - (users * liked).sum(2, keepdim=True)).mean()


hogwild.train(
    model,
    tuple(train),
    loss,
    optimizer=lambda params: hogwild.optim.RowAdagrad(params, 0.2, weight_decay=0.005 / BATCH_SIZE),
    schedule=lambda progress: 1 - progress,
    epochs=settings["epochs"],
    batch_size=BATCH_SIZE,
    drop_last=True,
    progress=False,
)
print(recall(model.files.weight.detach().numpy(), model.words.weight.detach().numpy(), pairs, sys.argv[3]))
