"""Optimizers for dense and sparse gradients. Under `train` in shared mode all workers share their state."""

from hogwild.optim.rules import Adagrad, Adam, RMSprop, RowAdagrad

__all__ = ["Adagrad", "Adam", "RMSprop", "RowAdagrad"]
