"""Matrix factorisation with biases on MovieLens."""

from pathlib import Path
from typing import Any

import torch
from ratings_file import Ratings, read_ratings
from torch import Tensor, nn

import hogwild

BIAS_LR = 0.2


class Factorisation(nn.Module):
    def __init__(self, users: int, items: int, factors: int, mean: float) -> None:
        super().__init__()
        self.user_factors = nn.Embedding(users, factors, sparse=True)
        self.item_factors = nn.Embedding(items, factors, sparse=True)
        self.user_bias = nn.Embedding(users, 1, sparse=True)
        self.item_bias = nn.Embedding(items, 1, sparse=True)
        self.register_buffer("mean", torch.tensor(mean))
        for table in (self.user_factors, self.item_factors):
            nn.init.normal_(table.weight, std=0.01)
        for table in (self.user_bias, self.item_bias):
            nn.init.zeros_(table.weight)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        taste = (self.user_factors(users) * self.item_factors(items)).sum(1)
        return taste + (self.user_bias(users) + self.item_bias(items)).squeeze(1) + self.mean


def squared_error(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    users, items, stars = batch
    return nn.functional.mse_loss(model(users, items), stars)


def hold_out_fifth(ratings: Ratings) -> tuple[Ratings, Ratings]:
    """The split has a seed of its own, so that runs with different seeds score on the same ratings."""
    order = torch.randperm(len(ratings.stars), generator=torch.Generator().manual_seed(0))
    held, kept = order[: len(order) // 5], order[len(order) // 5 :]
    return Ratings(*(column[kept] for column in ratings)), Ratings(*(column[held] for column in ratings))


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
    sizes = int(ratings.users.max()) + 1, int(ratings.items.max()) + 1
    mean, lowest, highest = float(train.stars.mean()), float(train.stars.min()), float(train.stars.max())

    def evaluate(model: nn.Module) -> dict[str, float]:
        predicted = model(test.users, test.items).clamp(lowest, highest)
        return {"rmse": float((predicted - test.stars).square().mean().sqrt())}

    def optimizer(params: list[nn.Parameter]) -> torch.optim.Optimizer:
        groups = [{"params": params[:2]}, {"params": params[2:], "lr": BIAS_LR}]
        return hogwild.optim.RowAdagrad(groups, lr=lr, weight_decay=decay / batch_size)

    return {
        "model": lambda: Factorisation(*sizes, factors, mean),
        "data": train,
        "loss": squared_error,
        "optimizer": optimizer,
        "batch_size": batch_size,
        "epochs": 10,
        "evaluate": evaluate,
        "minimize": "rmse",
    }
