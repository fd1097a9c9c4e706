"""`validation_loss` and `accuracy`."""

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from toys import Recursive, blobs, classify, in_order, mlp, size, train

import hogwild

INPUTS, LABELS = DATA = blobs(601)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*DATA, strict=True)


FORMS = {
    "columns": DATA,
    "pandas": (pd.DataFrame(INPUTS.double().numpy()), pd.Series(LABELS.numpy())),
    "list": list(zip(*DATA, strict=True)),
    "loader": DataLoader(TensorDataset(*DATA), 100, shuffle=True),
    "stream": Stream(),
    "function": lambda worker: in_order(DATA, 250),
}
LOSSES = {
    "module": nn.CrossEntropyLoss(),
    "summing module": nn.CrossEntropyLoss(reduction="sum"),
    "function": classify,
    "summing function": lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], reduction="sum"),
    "dict": lambda model, batch: {"loss": classify(model, batch), "other": 1},
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("form", FORMS)
def test_it_is_the_mean_over_samples(form, loss):
    model = mlp()
    assert hogwild.validation_loss(FORMS[form], LOSSES[loss])(model) == pytest.approx(
        {"val_loss": classify(model, DATA).item()}
    )


def test_class_weights_and_ignored_labels_count_as_in_one_batch():
    model = mlp()
    criterion = nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 1.0]), ignore_index=0)
    labels = torch.cat([torch.zeros(256, dtype=torch.int64), LABELS[256:].sort().values])
    found = hogwild.validation_loss((INPUTS, labels), criterion)(model)
    assert found["val_loss"] == pytest.approx(criterion(model(INPUTS), labels).item())


def test_samples_that_are_not_batched_and_skipped_batches():
    model = Recursive()
    samples = [[1, 2], [3], [4, 5, 6]]
    evaluate = hogwild.validation_loss(
        samples, lambda model, batch: sum(size(model, own) for own in batch), collate=list
    )
    assert evaluate(model)["val_loss"] == pytest.approx(sum(size(model, own).item() for own in samples) / 3)
    with pytest.raises(ValueError, match="skipped all"):
        hogwild.validation_loss(DATA, lambda model, batch: None)(model)


def test_endless_data_is_refused():
    def endless(worker):
        while True:
            yield DATA

    with pytest.raises(ValueError, match="never ends"):
        hogwild.validation_loss(endless, classify)(mlp())


def test_a_loss_that_needs_a_members_layers_scores_only_the_members():
    def loss(model, batch):
        return classify(model, batch) + model.bias.square().sum()

    evaluate = hogwild.validation_loss(DATA, loss)
    result = train(lambda: nn.Linear(6, 3), loss=loss, mode="independent", evaluate=evaluate, minimize="val_loss")
    expected = {f"member{place}/val_loss": loss(member, DATA).item() for place, member in enumerate(result.model)}
    assert result.history[-1].metrics == pytest.approx(expected)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Flatten(0), nn.Sigmoid()])
@pytest.mark.parametrize("labels", [LABELS > 0, (LABELS > 0).float()[:, None], (LABELS > 0) * 2 - 1])
def test_accuracy_of_one_logit_or_probability(ending, labels):
    linear = nn.Linear(6, 1)
    expected = ((linear(INPUTS)[:, 0] > 0) == (LABELS > 0)).float().mean().item()
    assert hogwild.accuracy((INPUTS, labels))(nn.Sequential(linear, ending))["accuracy"] == pytest.approx(expected)


def test_small_logits_are_not_taken_for_probabilities_and_more_classes_are_refused():
    assert hogwild.accuracy((torch.tensor([0.1, 0.9]), torch.ones(2)))(nn.Identity()) == {"accuracy": 1}
    with pytest.raises(ValueError, match="labels of 0 and 1, not 2"):
        hogwild.accuracy(DATA)(nn.Linear(6, 1))


@pytest.mark.parametrize(
    ("name", "cure"), [("lr", "optimizer="), ("validation", "evaluate=hogwild.validation_loss"), ("epoch", "`epochs`")]
)
def test_a_misnamed_argument_names_the_one_to_use(name, cure):
    with pytest.raises(TypeError, match=f"no argument '{name}'. Pass {cure}"):
        train(mlp, **{name: 1})


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"workers": 1}, {"workers": 0, "mode": "independent", "members": 2}]
)
def test_batch_norm_on_a_last_batch_of_one_names_drop_last(options):
    with pytest.raises((ValueError, hogwild.WorkerError), match="drop_last=True"):
        train(lambda: mlp(nn.BatchNorm1d(16)), blobs(65), **options)
