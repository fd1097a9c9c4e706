"""The estimators stop where scikit-learn's do and score as well, and each parameter takes effect or is refused."""

import gc
import pickle
import signal
import weakref

import numpy as np
import pytest
import torch
from scipy import sparse
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier, MLPRegressor
from torch import nn

from hogwild.sklearn import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = np.random.default_rng(0).normal(size=(1500, 6))
AMOUNTS = X[:, 0] + np.abs(X[:, 1]) - 0.5 * X[:, 2]
QUICK = {"max_iter": 15, "learning_rate_init": 0.02, "random_state": 0}


@pytest.mark.parametrize(("ours", "theirs"), [(Classifier, MLPClassifier), (Regressor, MLPRegressor)])
@pytest.mark.parametrize(
    ("rows", "scale", "alpha"),
    [(30, 1, 1e-4), (200, 1, 3), (201, 1, 1e-4), (230, 0.1, 0.1), (401, 10, 1e-4), (450, 1, 1), (400, 1e11, 1e-4)],
)
def test_over_sizes_scales_and_penalties_it_stops_and_scores_as_scikit_learn_does(ours, theirs, rows, scale, alpha):
    y = AMOUNTS > 0.8 if ours is Classifier else scale * AMOUNTS
    settings = {"hidden_layer_sizes": (32,), "alpha": alpha, "learning_rate_init": 0.01, "max_iter": 150}
    found, expected = (
        [kind(**settings, random_state=seed).fit(scale * X[:rows], y[:rows]) for seed in range(3)]
        for kind in (ours, theirs)
    )
    scores = [np.mean([fit.score(scale * X[500:], y[500:]) for fit in fits]) for fits in (found, expected)]
    epochs = [np.mean([fit.n_iter_ for fit in fits]) for fits in (found, expected)]
    assert scores[0] > scores[1] - 0.06 and 1 / 3 < epochs[0] / epochs[1] < 3


@pytest.mark.parametrize("rows", [200, 201, 450])
def test_the_loss_of_an_epoch_is_scikit_learns(rows):
    y = np.stack([AMOUNTS, X[:, 3]], 1)[:rows]
    settings = {"alpha": 5.0, "learning_rate_init": 1e-12, "max_iter": 1}
    ours = Regressor(8, **settings).fit(X[:rows], y)
    theirs = MLPRegressor(hidden_layer_sizes=8, warm_start=True, **settings).fit(X[:rows], y)
    theirs.coefs_ = [layer.weight.detach().double().numpy().T for layer in ours.module_[::2]]
    theirs.intercepts_ = [layer.bias.detach().double().numpy() for layer in ours.module_[::2]]
    assert ours.loss_ == pytest.approx(theirs.fit(X[:rows], y).loss_, 1e-4)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("alpha", {"alpha": 1.0, "train_options": {"optimizer": torch.optim.AdamW}}),
        ("max_iter", {"max_iter": 3, "train_options": {"epochs": 2}}),
        ("hidden_layer_sizes", {"hidden_layer_sizes": (4, 4), "module": nn.Linear}),
        ("module__bias", {"module__bias": False}),
    ],
)
def test_a_parameter_without_effect_is_refused(name, settings):
    with pytest.raises(ValueError, match=f"`{name}`"):
        Regressor(**settings).fit(X, AMOUNTS)


def test_a_modules_own_arguments_are_parameters():
    estimator = clone(Regressor(module=nn.Linear, max_iter=1).set_params(module__bias=False))
    assert pickle.loads(pickle.dumps(estimator)).fit(X, AMOUNTS).module_.bias is None


def test_a_folder_resumes_only_the_same_fit(tmp_path):
    estimator = Regressor(**QUICK, train_options={"run_dir": tmp_path, "resume": True}).fit(X[:300], AMOUNTS[:300])
    assert estimator.set_params(max_iter=17).fit(X[:300], AMOUNTS[:300]).n_iter_ == 17
    with pytest.raises(ValueError, match="a fit on other data or with other parameters"):
        estimator.fit(X[300:600], AMOUNTS[300:600])


@pytest.mark.parametrize(("ending", "outputs"), [(nn.Softmax(1), 2), (nn.Sigmoid(), 1), (nn.LogSoftmax(1), 2)])
def test_a_module_that_gives_probabilities_is_not_squashed_again(ending, outputs):
    def probabilities(*last):
        estimator = Classifier(module=lambda features, _: nn.Sequential(nn.Linear(features, outputs), *last), **QUICK)
        return estimator.fit(X, AMOUNTS > 0.8).predict_proba(X)

    np.testing.assert_allclose(probabilities(ending), probabilities(), atol=1e-3)


def test_a_module_that_takes_derivatives_predicts():
    class Slope(nn.Linear):
        def forward(self, rows):
            rows = rows.clone().requires_grad_()
            return torch.autograd.grad(super().forward(rows).square().sum(), rows, create_graph=True)[0][:, :1]

    assert Regressor(module=Slope, early_stopping=True, **QUICK).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9


def test_ctrl_c_keeps_the_fit():
    def interrupt(evaluation):
        if evaluation.step == 80:
            signal.raise_signal(signal.SIGINT)

    estimator = Regressor(**QUICK, train_options={"callback": interrupt})
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(X, AMOUNTS)
    assert estimator.score(X, AMOUNTS) > 0.9 and estimator.n_iter_ >= 10


def test_a_diverged_ensemble_says_so():
    with pytest.raises(ValueError, match="not finite"):
        Regressor(n_estimators=2, **QUICK | {"learning_rate_init": 1e30}).fit(X, AMOUNTS)


def test_a_sparse_matrix_is_predicted_without_being_made_dense(monkeypatch):
    rows = sparse.random(300, 50, 0.05, "csr", random_state=0)
    estimator = Classifier((8, 4), n_estimators=2, **QUICK).fit(rows, AMOUNTS[:300] > 0.8)
    expected = estimator.predict_proba(rows.toarray())
    monkeypatch.setattr(type(rows), "toarray", pytest.fail)
    np.testing.assert_allclose(estimator.predict_proba(rows), expected)


def test_a_fit_lets_go_of_its_data():
    rows = X.astype(np.float32)
    reference = weakref.ref(rows)
    Regressor(**QUICK).fit(X, AMOUNTS)  # an import would keep the frames of the first fit
    gc.disable()
    try:
        Regressor(**QUICK).fit(rows, AMOUNTS)
        del rows
        assert reference() is None
    finally:
        gc.enable()
