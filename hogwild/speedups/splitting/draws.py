"""Makes torch's random draws the same for every sample, so that a batch and its parts can be compared."""

from typing import Any

import torch
from torch import Tensor

from hogwild.runtime.dispatch import DispatchMode

_UNAFFECTED = ("attention", "rnn", "lstm", "gru")


class ConstantDraws(DispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = operation.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded not in operation.tags or any(part in name for part in _UNAFFECTED):
            return operation(*args, **kwargs)
        if name == "native_dropout":
            return operation(args[0], 0.0, True)
        if name == "rrelu_with_noise":
            args[1].fill_(1).masked_fill_(args[0] < 0, 0.25)
            return args[0] * args[1]
        drawn: Tensor = operation(*args, **kwargs)
        if name == "randperm":  # it mixes the samples of a batch, which must show
            return drawn.copy_(torch.arange(len(drawn) - 1, -1, -1, device="cpu"))
        if name == "multinomial":
            return drawn.copy_(args[0].argmax(-1, keepdim=True).expand_as(drawn))
        if name == "normal" and isinstance(args[0], Tensor):
            return drawn.copy_(args[0] + 0.5 * args[1])
        if name.startswith("bernoulli"):
            return drawn.fill_(1)
        if name.startswith("randint"):  # its upper bound, which may be the number of samples
            bounds = [argument for argument in args if type(argument) is int]
            return drawn.fill_(bounds[-1] - 1)
        return drawn.fill_(0.75 if drawn.is_floating_point() else 0)
