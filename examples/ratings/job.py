"""Matrix factorisation with biases on MovieLens."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from ratings_file import Ratings, read_ratings
from torch import Tensor, nn

import hogwild

BIAS_LR = 0.2


class Factorisation(nn.Module):
    """It saves its ids with its weights. When it loads those of another file, each id keeps the row that it had."""

    def __init__(self, user_ids: list[str], item_ids: list[str], factors: int, mean: float, scale: float) -> None:
        super().__init__()
        self.user_factors = table(len(user_ids), factors, 0.01)
        self.item_factors = table(len(item_ids), factors, 0.01)
        self.user_bias = table(len(user_ids), 1, 0)
        self.item_bias = table(len(item_ids), 1, 0)
        self.register_buffer("mean", torch.tensor(mean))
        self.scale = scale
        self.users = Rows(user_ids)
        self.items = Rows(item_ids)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        users = self.users(users)
        items = self.items(items)
        taste = (self.user_factors(users) * self.item_factors(items)).sum(1)
        deviation = taste + (self.user_bias(users) + self.item_bias(items)).squeeze(1)
        return (deviation if self.scale == 1 else deviation * self.scale) + self.mean

    def get_extra_state(self) -> dict[str, Any]:
        return {"users": self.users.ids, "items": self.items.ids, "scale": self.scale}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.scale = state["scale"]
        self.users.keep(state["users"], [self.user_factors, self.user_bias])
        self.items.keep(state["items"], [self.item_factors, self.item_bias])


class Rows(nn.Module):
    """From the numbers that this file gives its ids to the rows of the tables."""

    def __init__(self, ids: list[str]) -> None:
        super().__init__()
        self.in_file = "\0".join(ids)
        self.ids = self.in_file
        """In the order of the rows."""
        self.register_buffer("rows", None, persistent=False)

    def forward(self, numbers: Tensor) -> Tensor:
        return numbers if self.rows is None else self.rows[numbers]

    def keep(self, old_ids: str, tables: list[nn.Embedding]) -> None:
        """The old ids come first, even those that this file lacks."""
        if old_ids == self.ids:
            return
        in_file = self.in_file.split("\0")
        row_of = {name: row for row, name in enumerate(dict.fromkeys(old_ids.split("\0") + in_file))}
        self.ids = "\0".join(row_of)
        self.rows = torch.tensor([row_of[name] for name in in_file])
        for embedding in tables:
            missing = len(row_of) - embedding.num_embeddings
            if missing > 0:  # rows are added at the front, where the old weights will replace them
                embedding.weight.data = nn.functional.pad(embedding.weight.data, (0, 0, missing, 0))
                embedding.num_embeddings = len(row_of)


def table(rows: int, width: int, spread: float) -> nn.Embedding:
    return nn.Embedding(rows, width, sparse=True, _weight=spread * torch.randn(rows, width))


def squared_error(model: Factorisation, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    users, items, stars = batch
    error = nn.functional.mse_loss(model(users, items), stars)
    return error if model.scale == 1 else error / model.scale**2


def hold_out_fifth(ratings: Ratings) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """The split has a seed of its own, so that runs with different seeds score on the same ratings."""
    order = torch.randperm(len(ratings.stars), generator=torch.Generator().manual_seed(0))
    held, kept = order.tensor_split([len(order) // 5])
    return tuple(column[kept] for column in ratings[:3]), tuple(column[held] for column in ratings[:3])


def job(
    data_dir: Path = Path("data/ml-latest-small"),
    factors: int = 100,
    lr: float = 0.06,
    decay: float = 0.5,
    batch_size: int = 2048,
) -> dict[str, Any]:
    """Matrix factorisation with biases, scored by RMSE on a held-out fifth.

    Args:
        data_dir: A folder that holds ratings.csv, ratings.dat or u.data, or the file itself.
        factors: Numbers for each user and item.
        lr: RowAdagrad's learning rate for the factors.
        decay: Pulls a row towards 0 once for each batch that names it.
        batch_size: Ratings in a batch.
    """
    ratings = read_ratings(data_dir)
    train, test = hold_out_fifth(ratings)
    test_users, test_items, test_stars = test
    stars = train[2]
    lowest = float(stars.min())
    highest = float(stars.max())
    # The learning rates suit five stars. Ratings with another spread are learned in units of that spread.
    spread = float(stars.std())
    scale = 1.0 if 0.5 < spread < 2 or spread == 0 else spread

    def evaluate(model: nn.Module) -> dict[str, float]:
        predicted = model(test_users, test_items).clamp(lowest, highest)
        return {"rmse": float((predicted - test_stars).square().mean().sqrt())}

    def optimizer(params: list[nn.Parameter]) -> torch.optim.Optimizer:
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": BIAS_LR}]
        return hogwild.optim.RowAdagrad(groups, lr=lr, weight_decay=decay / batch_size)

    return {
        "model": partial(Factorisation, ratings.user_ids, ratings.item_ids, factors, float(stars.mean()), scale),
        "data": train,
        "loss": squared_error,
        "optimizer": optimizer,
        "batch_size": batch_size,
        "epochs": 10,
        "evaluate": evaluate,
        "minimize": "rmse",
    }
