"""`partial_fit`: a plain loop under `jit`, since a call may be far too short to pay for a run of `train`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from hogwild.context import Context, Worker
from hogwild.data.sources import IndexedSource
from hogwild.estimation.objectives import SHORT_BATCH_LOSS, WeightedLoss, penalty_of
from hogwild.estimation.recipe import Recipe
from hogwild.jit.function import JitFunction
from hogwild.runtime.randomness import PrivateRNG, derive_seed


class _Step:
    def __init__(self, model: nn.Module, optimizer: torch.optim.Optimizer, loss: WeightedLoss) -> None:
        self.model = model
        self.optimizer = optimizer
        self.loss = loss

    def __call__(self, batch: Sequence[Tensor]) -> float:
        """The batch's loss without the penalty."""
        self.optimizer.zero_grad()
        returned = self.loss(self.model, batch)
        total = returned["loss"] if isinstance(returned, dict) else returned
        number = (returned[SHORT_BATCH_LOSS] if isinstance(returned, dict) else returned).item()
        if not total.isfinite():
            raise ValueError("Training gave numbers that are not finite, so scale the data.")
        total.backward()
        self.optimizer.step()
        return number


class IncrementalLearner:
    """One network with its optimizer, whose state lasts from call to call."""

    def __init__(self, recipe: Recipe, optimizer: Callable | None, loss: WeightedLoss, seed: int, member: int) -> None:
        self._seed = derive_seed(seed, "member", member)
        self._epochs = 0
        self._has_own_optimizer = optimizer is not None
        with PrivateRNG(self._seed).active(), Context(Worker(0, 1, member, 0, self._seed)).active():
            self.model = recipe.model()
            self._step = _Step(self.model, (optimizer or recipe.optimizer)(list(self.model.parameters())), loss)
        self._replayed = JitFunction(self._step)

    def train_epoch(self, source: IndexedSource, loss: WeightedLoss, rate: float, outputs: int) -> float:
        """Returns its loss, as `loss_curve_` has it. A regressor's is the mean over its `outputs`."""
        step = self._step
        vars(step.loss).update(batch_size=loss.batch_size, decay=loss.decay)
        if not self._has_own_optimizer:
            step.optimizer.param_groups[0]["weight_decay"] = loss.decay
            for group in step.optimizer.param_groups:
                group["lr"] = rate
        order = source.order(self._seed, 0, self._epochs, 0, source.size)
        self._epochs += 1
        total = 0.0
        self.model.train()
        try:
            with PrivateRNG(derive_seed(self._seed, self._epochs)).active(), torch.enable_grad():
                for index in range(source.length):
                    rows = order[index * source.batch_size : (index + 1) * source.batch_size]
                    batch = source.load(rows)
                    total += len(rows) * (step if batch[0].is_sparse_csr else self._replayed)(batch)
        finally:
            self.model.eval()
        with torch.no_grad():
            penalty = loss.decay * float(penalty_of(self.model)) * source.length * source.batch_size
        return (total / outputs + penalty) / source.size
