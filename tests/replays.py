"""A function's replay with no check before it, so that a test can compare it with torch on values of its own."""

import torch

from hogwild.jit.arguments import Traits
from hogwild.jit.capture.capture import Capture
from hogwild.jit.capture.graph import Operation
from hogwild.jit.capture.subject import Subject
from hogwild.jit.check.sandbox import Start
from hogwild.jit.codegen.plan import Generated
from hogwild.jit.recording import Recording, keys_of
from hogwild.runtime import nested


def with_gradients(function):
    """It gives the function's values, and the gradient of each floating-point argument."""

    def results(*tensors):
        leaves = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        values = nested.instances(function(*leaves), torch.Tensor)
        tracked = [value for value in values if value.requires_grad]
        if tracked:
            seeds = [torch.tensor([(index % 7) - 2.5 for index in range(7)]).to(value.dtype) for value in tracked]
            seeds = [
                seed.repeat(-(-value.numel() // 7))[: value.numel()].view(value.shape)
                for seed, value in zip(seeds, tracked, strict=True)
            ]
            wanted = [leaf for leaf in leaves if leaf.requires_grad]
            values += [
                found for found in torch.autograd.grad(tracked, wanted, seeds, allow_unused=True) if found is not None
            ]
        return [value.detach() for value in values]

    return results


class Unchecked:
    def __init__(self, function, *tensors):
        traits = Traits()
        capture = Capture(Subject(function, traits, {}), traits.arguments_of(tensors, {}), Start())
        capture.run()
        self.kernels = [step.kernel for step in capture.graph.steps if isinstance(step, Operation)]
        self.recording = Recording(capture, keys_of(capture, ""), lambda: None)
        steps = self.recording.plan.steps
        self.left_to_torch = {step.name for step in steps if isinstance(step, Operation)}
        self.statements = [step.statement for step in steps if isinstance(step, Generated)]

    def __call__(self, *tensors):
        block = self.recording.program.memory._block
        block.bytes[: self.recording._layout.size] = 255  # NaN, wherever a kernel reads what none has written
        return self.recording.replay(tensors)
