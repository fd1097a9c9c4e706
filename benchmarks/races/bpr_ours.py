"""bpr_ours.py FOLDER SETTINGS: Bayesian personalised ranking, in PyTorch."""

import json
import sys

import numpy as np
import torch
from recall import recall
from torch import nn
from torch.nn import functional as F

import hogwild

pairs = np.load(f"{sys.argv[1]}/pairs.npz")
settings = json.loads(sys.argv[2])
tables = {
    name: nn.Embedding(size, 64, sparse=True)
    for name, size in zip(("files", "words"), pairs["sizes"].tolist(), strict=True)
}
model = nn.ModuleDict(tables)
for weight in model.parameters():
    nn.init.normal_(weight, std=0.01)


def loss(model, batch):
    users = model.files(batch[0])
    liked = model.words(batch[1])
    others = model.words(torch.randint_like(batch[1], model.words.num_embeddings))
    penalty = (users.square() + liked.square() + others.square()).sum(1)
    return (F.softplus((users * (others - liked)).sum(1)) + 0.005 * penalty).mean()


hogwild.train(
    model,
    tuple(pairs["train"]),
    loss,
    optimizer=lambda params: hogwild.optim.RowAdagrad(params, settings["lr"]),
    schedule=lambda progress: 1 - progress,
    epochs=settings["epochs"],
    batch_size=1024,
    progress=False,
)
print(recall(model.files.weight.detach().numpy(), model.words.weight.detach().numpy(), pairs))
