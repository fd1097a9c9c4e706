"""`activation`, `dropout`, `shuffle`, `warm_start`, `partial_fit` and a validation set of the user's own."""

import copy
import pickle

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.neural_network import MLPClassifier, MLPRegressor
from torch import nn

from hogwild.sklearn import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(600, 5))
AMOUNTS = X[:, 0] + np.abs(X[:, 1])
NAMES = np.array(["ant", "bee", "cat"])[X[:, :3].argmax(1)]
QUICK = {"max_iter": 5, "learning_rate_init": 0.02, "random_state": 0}


def give_weights(ours, theirs):
    layers = [layer for layer in ours.module_ if isinstance(layer, nn.Linear)]
    theirs.coefs_ = [layer.weight.detach().double().numpy().T.copy() for layer in layers]
    theirs.intercepts_ = [layer.bias.detach().double().numpy().copy() for layer in layers]


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
def test_a_warm_start_in_order_takes_scikit_learns_steps(activation):
    settings = {"hidden_layer_sizes": (8, 6), "activation": activation, "shuffle": False, "warm_start": True, **QUICK}
    ours, theirs = (kind(**settings).fit(X, NAMES) for kind in (Classifier, MLPClassifier))
    give_weights(ours, theirs)
    np.testing.assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-6)
    np.testing.assert_allclose(ours.fit(X, NAMES).predict_proba(X), theirs.fit(X, NAMES).predict_proba(X), atol=0.02)
    assert len(ours.loss_curve_) == len(theirs.loss_curve_) == 10
    with pytest.raises(ValueError, match="same classes"):
        ours.fit(X, NAMES == "ant")
    with pytest.raises(ValueError, match="same `hidden_layer_sizes`"):
        ours.set_params(hidden_layer_sizes=3).fit(X, NAMES)
    assert ours.predict(X).shape == NAMES.shape


def test_shuffling_changes_the_result():
    first, second = (Regressor(shuffle=shuffle, **QUICK).fit(X, AMOUNTS).predict(X) for shuffle in (True, False))
    assert not np.allclose(first, second, atol=1e-3)


def test_dropout_acts_in_training_only_and_repeats():
    plain, first, second = (Regressor(dropout=share, **QUICK).fit(X, AMOUNTS) for share in (0, 0.7, 0.7))
    assert first.loss_ > 1.5 * plain.loss_ and np.array_equal(first.predict(X), second.predict(X))
    np.testing.assert_allclose(first.predict(X), first.module_(torch.tensor(X).float())[:, 0].detach(), atol=1e-5)


def test_partial_fit_is_replayed_and_takes_scikit_learns_steps_across_a_pickle(ran):
    settings = {"hidden_layer_sizes": (8,), "alpha": 0.5, "shuffle": False, "learning_rate_init": 1e-12}
    ours, theirs = (kind(**settings).fit(X[:200], AMOUNTS[:200]) for kind in (Regressor, MLPRegressor))
    give_weights(ours, theirs)
    del theirs._optimizer
    ran.clear()
    for estimator in (ours, theirs):
        estimator.set_params(learning_rate_init=0.01)
    for call in range(8):
        ours = pickle.loads(pickle.dumps(ours)) if call == 4 else ours
        rows = slice(450 if call % 2 else 600)
        for estimator in (ours, theirs):
            estimator.partial_fit(X[rows], AMOUNTS[rows])
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=2e-3)
    assert ours.loss_ == pytest.approx(theirs.loss_, 0.02) and ran["replayed step"] >= 12


@pytest.mark.parametrize(
    "settings", [{}, {"n_estimators": 2}, {"module": nn.Linear}, {"dropout": 0.1, "class_weight": {"ant": 2}}]
)
def test_partial_fit_learns_classes_that_come_later(settings):
    estimator = Classifier(learning_rate_init=0.03, batch_size=32, random_state=0, **settings)
    with pytest.raises(ValueError, match="classes must be passed"):
        estimator.partial_fit(X, NAMES)
    estimator.partial_fit(X[NAMES == "bee"][:9], NAMES[NAMES == "bee"][:9], classes=["cat", "bee", "ant"])
    twin = copy.deepcopy(estimator)
    for _ in range(3):
        estimator.partial_fit(X, NAMES)
        twin.partial_fit(X, NAMES)
    assert estimator.score(X, NAMES) > 0.9 and len(estimator.loss_curve_) == 4
    np.testing.assert_allclose(estimator.predict_proba(X), twin.predict_proba(X), atol=1e-3)
    with pytest.raises(ValueError, match="dog"):
        estimator.partial_fit(X[:1], ["dog"])


def test_partial_fit_keeps_a_large_sparse_matrix_sparse(monkeypatch):
    settings = {"hidden_layer_sizes": 4, "random_state": 0}
    dense = Regressor(**settings).partial_fit(X, AMOUNTS)
    monkeypatch.setattr("hogwild.sklearn.base._MOST_VALUES_MADE_DENSE", 0)
    found = Regressor(**settings).partial_fit(sparse.csr_array(X), AMOUNTS)
    np.testing.assert_allclose(found.predict(X), dense.predict(X), atol=1e-5)


@pytest.mark.parametrize("settings", [{"early_stopping": True}, {"train_options": {"epochs": 2}}])
def test_what_partial_fit_cannot_follow_is_refused(settings):
    with pytest.raises(ValueError, match="partial_fit"):
        Regressor(**settings).partial_fit(X, AMOUNTS)


@pytest.mark.parametrize(("kind", "y"), [(Classifier, NAMES), (Regressor, AMOUNTS)])
def test_a_given_validation_set_decides_and_all_other_rows_train(kind, y):
    validation = {"X_val": X[500:], "y_val": y[500:], "sample_weight_val": np.arange(100)}
    estimator = kind(early_stopping=True, **QUICK).fit(X[:500], y[:500], **validation)
    assert estimator.result_.samples == 5 * 500
    assert max(estimator.validation_scores_) == pytest.approx(estimator.score(*validation.values()))
    with pytest.raises(ValueError, match="early_stopping is False"):
        kind().fit(X, y, **validation)
    with pytest.raises(ValueError, match="both X_val and y_val"):
        kind(early_stopping=True).fit(X, y, X_val=X)


def test_an_estimator_pickled_without_the_new_parameters_goes_on():
    estimator = Regressor(**QUICK).fit(X, AMOUNTS)
    for name in ("activation", "dropout", "shuffle", "warm_start"):
        delattr(estimator, name)
    loaded = pickle.loads(pickle.dumps(estimator))
    assert loaded.get_params()["activation"] == "relu" and loaded.partial_fit(X, AMOUNTS).score(X, AMOUNTS) > 0.5
