"""Ready-made evaluations leave out ignored labels, and take models and losses that need autograd."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from toys import train

import hogwild


class Tagger(nn.Embedding):
    def forward(self, words):
        return super().forward(words).transpose(1, 2)


def sentences(padding):
    """The first batch is all padding, the second nearly so, and the third has wrong labels."""
    words = torch.randint(1, 5, (700, 12))
    labels = words.clone()
    labels[:256] = padding
    labels[256:512, 1:] = padding
    labels[512:, 6:] = 1 + words[512:, 6:] % 4
    return words, labels


def tagger():
    return Tagger.from_pretrained(4 * torch.eye(5), freeze=False)


@pytest.mark.parametrize("padding", [-100, 0])
def test_accuracy_counts_only_the_labels_that_the_loss_does(padding):
    data = sentences(padding)
    expected = (256 + 188 * 6) / (256 + 188 * 12)
    loss = nn.CrossEntropyLoss(ignore_index=padding)
    result = train(tagger(), data, loss, workers=0, evaluate=hogwild.accuracy(data))
    assert result.history[-1].metrics["accuracy"] == expected
    assert hogwild.accuracy(data, ignore_index=padding)(tagger())["accuracy"] == expected


def by_hand(model, batch):
    losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return losses.sum() / (batch[1] >= 0).sum()


def with_more_terms(model, batch):
    scores = model(batch[0])
    weighted = functional.nll_loss(scores.log_softmax(1), batch[1], torch.arange(5.0))
    return 0.5 * weighted - scores.square().mean() / 7 + model.weight.abs().sum()


@pytest.mark.parametrize(
    "loss", [lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]), by_hand, with_more_terms]
)
def test_validation_loss_is_what_the_function_gives_for_the_whole_set(loss):
    data = sentences(-100)
    assert hogwild.validation_loss(data, loss)(tagger())["val_loss"] == pytest.approx(loss(tagger(), data).item(), 1e-5)


class Slopes(nn.Sequential):
    def forward(self, inputs):
        inputs = inputs.clone().requires_grad_()
        return torch.autograd.grad(super().forward(inputs).sum(), inputs, create_graph=True)[0]


def test_a_model_that_takes_derivatives_is_evaluated():
    def evaluate(model):
        return {
            "own": model(data[0]).sum(),
            **hogwild.accuracy(data)(model),
            **hogwild.validation_loss(data, loss)(model),
        }

    data, loss = (torch.randn(64, 3), torch.randint(3, (64,))), nn.CrossEntropyLoss()
    result = train(Slopes(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1)), data, loss, workers=0, evaluate=evaluate)
    outputs = result.model(data[0])
    expected = {
        "own": outputs.sum(),
        "accuracy": (outputs.argmax(1) == data[1]).double().mean(),
        "val_loss": loss(outputs, data[1]),
    }
    assert result.history[-1].metrics == pytest.approx({name: own.item() for name, own in expected.items()}, 1e-5)
