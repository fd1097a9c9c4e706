"""Torch's own list of its layers, with its samples for each. A replayed step trains them as the eager step does."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

import hogwild

with torch.random.fork_rng():
    from torch.testing._internal.common_modules import module_db

NEED_POSITIVE_INPUTS = ("nn.KLDivLoss", "nn.LPPool1d")


def has_entries(argument):
    return not isinstance(argument, torch.Tensor) or argument.numel() > 0


class Scaled(nn.Module):
    """Puts a weight before the layer, so that its backward pass counts even if it has no weights of its own."""

    def __init__(self, layer, given):
        super().__init__()
        self.layer = layer
        self.scale = nn.Parameter(torch.ones(()))
        leaves, self.structure = tree_flatten((given.args, given.kwargs))
        self.constants = [None if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
        self.places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def forward(self, tensors):
        leaves = list(self.constants)
        for place, tensor in zip(self.places, tensors, strict=True):
            leaves[place] = tensor
        if tensors[0].is_floating_point():
            leaves[self.places[0]] = tensors[0] * self.scale.cos()
        args, kwargs = tree_unflatten(leaves, self.structure)
        outputs = tree_flatten(self.layer(*args, **kwargs))[0]
        return sum(output.sin().sum() for output in outputs if output is not None and output.is_floating_point())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", module_db, ids=lambda info: info.name)
def test_it_is_replayed(info):
    samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=False, training=True)
    sample = next(sample for sample in samples if all(map(has_entries, sample.forward_input.args)))
    layer = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).float()
    given = sample.forward_input
    tensors = [leaf for leaf in tree_flatten((given.args, given.kwargs))[0] if isinstance(leaf, torch.Tensor)]
    if info.name in NEED_POSITIVE_INPUTS:
        tensors = [tensor.nan_to_num().abs() for tensor in tensors]
    with torch.no_grad():
        layer(*copy.deepcopy(given.args), **given.kwargs)  # a lazy layer makes its weights
    batches = [
        [tensor * 0.9**step if tensor.is_floating_point() else tensor for tensor in tensors] for step in range(4)
    ]

    def run(wrap):
        torch.manual_seed(0)
        model = Scaled(copy.deepcopy(layer), given)
        optimizer = torch.optim.SGD(model.parameters(), 1e-4)

        @wrap
        def step(batch):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()

        for batch in batches:
            step([tensor.clone() for tensor in batch])
        return model.state_dict(), step

    ours, step = run(hogwild.jit(strict=True))
    torch.testing.assert_close(ours, run(lambda step: step)[0], rtol=1e-4, atol=1e-4, equal_nan=True)
    assert step.replayed_share == 0.75
