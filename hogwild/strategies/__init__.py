"""The modes of `train`. A new mode is a `Strategy` in a file of its own, and a line here."""

from hogwild.config import TrainConfig
from hogwild.strategies.base import Strategy
from hogwild.strategies.independent import Independent
from hogwild.strategies.shared import Shared
from hogwild.strategies.sync import Sync

STRATEGIES: dict[str, type[Strategy]] = {"shared": Shared, "independent": Independent, "sync": Sync}


def strategy_for(config: TrainConfig) -> Strategy:
    if not isinstance(config.mode, str) or config.mode not in STRATEGIES:
        raise ValueError(f"`mode` must be one of {', '.join(STRATEGIES)}, not {config.mode!r}.")
    return STRATEGIES[config.mode](config)
