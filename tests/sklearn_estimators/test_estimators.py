"""`hogwild.sklearn`, by scikit-learn's own checks and inside its tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks
from torch import nn
from toys import Program, script

import hogwild
from hogwild.sklearn import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
QUICK = {"max_iter": 15, "learning_rate_init": 0.02, "random_state": 0}
DRAWS = np.random.default_rng(0)
X = DRAWS.normal(size=(400, 4))
Y = np.array(["ant", "bee", "cat"])[X[:, :3].argmax(1)]
ROUNDING = "weights and repeated rows round differently in float32, and the check allows 1e-7"


@parametrize_with_checks(
    [Classifier(max_iter=12, learning_rate_init=0.03), Regressor(max_iter=20, learning_rate_init=0.01)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": ROUNDING for kind in ("dense", "sparse")
    },
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("weights", [None, DRAWS.integers(4, size=400)])
@pytest.mark.parametrize(
    ("ours", "theirs", "y"),
    [
        (Classifier, MLPClassifier, Y),
        (Classifier, MLPClassifier, Y == "bee"),
        (Classifier, MLPClassifier, (X[:, :2] > 0).astype(int)),
        (Regressor, MLPRegressor, X[:, :2] ** 2),
    ],
)
def test_from_the_same_weights_it_learns_what_scikit_learns_mlp_does(ours, theirs, y, weights, monkeypatch):
    settings = {
        "hidden_layer_sizes": (8, 5),
        "alpha": 3.0,
        "batch_size": 400,
        "learning_rate_init": 0.01,
        "max_iter": 40,
    }
    start = ours(**settings | {"learning_rate_init": 1e-30, "max_iter": 1}, random_state=0).fit(X, y).module_
    layers = iter(
        [(layer.weight.detach().double().numpy().T, layer.bias.detach().double().numpy()) for layer in start[::2]]
    )
    monkeypatch.setattr(theirs, "_init_coef", lambda *_: next(layers))
    fitted = [kind(**settings, tol=0, random_state=0).fit(X, y, sample_weight=weights) for kind in (ours, theirs)]
    method = "predict_proba" if ours is Classifier else "predict"
    np.testing.assert_allclose(*(getattr(estimator, method)(X) for estimator in fitted), atol=2e-3)


class Embedding(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.table = nn.Embedding(3, 4, sparse=True)
        self.head = nn.Sequential(nn.BatchNorm1d(features + 3), nn.Linear(features + 3, outputs))

    def forward(self, rows):
        return self.head(torch.cat([self.table(rows[:, 0].long()), rows[:, 1:]], 1))


@pytest.mark.parametrize(("encoder", "module"), [(OneHotEncoder(), None), (OrdinalEncoder(), Embedding)])
def test_a_frame_with_text_in_a_pipeline(encoder, module):
    frame = pd.DataFrame({"kind": Y, "size": 1000 * X[:, 3]})
    columns = ColumnTransformer(
        [("text", encoder, ["kind"]), ("numbers", StandardScaler(), ["size"])], sparse_threshold=1
    )
    pipeline = make_pipeline(columns, Classifier(module=module, batch_size=199, **QUICK))  # the last batch has one row
    assert cross_val_score(pipeline, frame, np.char.upper(Y), cv=2).min() > 0.9


@pytest.mark.parametrize("module", [None, nn.Linear])
def test_a_sparse_matrix_that_is_too_large_to_be_dense_gives_the_same(module, monkeypatch):
    expected = Classifier(module=module, early_stopping=True, **QUICK).fit(X, Y).predict_proba(X)
    monkeypatch.setattr("hogwild.sklearn.base._MOST_VALUES_MADE_DENSE", 0)
    fitted = Classifier(module=module, early_stopping=True, **QUICK).fit(sparse.csc_matrix(X), Y)
    np.testing.assert_allclose(fitted.predict_proba(sparse.coo_array(X)), expected, atol=1e-3)


def test_a_search_in_processes_is_pickled_and_predicts_in_a_fresh_one(tmp_path):
    search = """
        import pickle, numpy as np, torch
        from sklearn.model_selection import GridSearchCV
        from hogwild.sklearn import Classifier

        class Net(torch.nn.Linear):
            pass

        x = np.random.default_rng(0).normal(size=(200, 3))
        estimator = Classifier(module=lambda features, outputs: Net(features, outputs), max_iter=20)
        search = GridSearchCV(estimator, {"learning_rate_init": [1e-6, 0.1]}, cv=2, n_jobs=2).fit(x, x[:, 0] > 0)
        assert search.best_params_ == {"learning_rate_init": 0.1} and search.best_score_ > 0.9
        pickle.dump((search, x, search.predict_proba(x)), open("search.pickle", "wb"))
    """
    Program(script(tmp_path, search), cwd=tmp_path).finish()
    search, x, expected = pickle.loads((tmp_path / "search.pickle").read_bytes())
    assert np.array_equal(search.predict_proba(x), expected)
    assert search.best_estimator_.module_ is search.best_estimator_.result_.model


def test_it_stops_when_the_loss_stands_still_and_warns_if_it_does_not():
    fitted = Classifier(tol=1, n_iter_no_change=3).fit(X, Y)
    assert fitted.n_iter_ == len(fitted.loss_curve_) == 5 and fitted.result_.steps == 10
    with pytest.warns(ConvergenceWarning):
        assert Classifier(max_iter=2, batch_size=100).fit(X, Y).result_.steps == 8


def test_early_stopping_leaves_the_best_weights():
    options = {"early_stopping": True, "validation_fraction": 0.25, "n_iter_no_change": 2, "learning_rate_init": 0.05}
    fitted = Regressor(**options, random_state=0).fit(X, X[:, 0] + DRAWS.normal(size=400))
    best = int(np.argmax(fitted.validation_scores_))
    assert best < fitted.n_iter_ - 1 < 50 and fitted.result_.best is not None
    assert fitted.result_.best.samples == 300 * (best + 1) and not fitted.module_.training


def test_class_weights():
    rare = X[:, 0] + DRAWS.normal(size=400) > 1.8
    shares = [
        Classifier(class_weight=own, **QUICK).fit(X, rare).predict(X).mean() for own in (None, "balanced", {True: 200})
    ]
    assert shares[0] + 0.05 < shares[1] < shares[2] - 0.05


def test_workers_an_ensemble_and_train_options(tmp_path, capsys):
    options = {"n_jobs": 2, "n_estimators": 3, "early_stopping": True, "verbose": True}
    fitted = Classifier(**QUICK, **options, train_options={"run_dir": tmp_path}).fit(X, Y)
    assert isinstance(fitted.module_, hogwild.Ensemble) and len(fitted.module_) == 3 and fitted.score(X, Y) > 0.9
    assert "2 workers" in capsys.readouterr().out and (tmp_path / "best.pt").exists()
    assert Classifier(**QUICK, n_jobs=-1, train_options={"callback": lambda _: True}).fit(X, Y).n_iter_ == 1


def test_without_n_jobs_no_process_starts(monkeypatch):
    monkeypatch.setattr("hogwild.runtime.process.manager.ProcessManager.warm_up", lambda *_: pytest.fail("it started"))
    assert Regressor(**QUICK).fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_iter": 0}, "'max_iter' parameter"),
        ({"hidden_layer_sizes": (4, 0)}, "hidden_layer_sizes must be"),
        ({"module": lambda features, outputs: nn.Linear(features, 2)}, "gives 2 outputs, but `y` needs 3"),
        ({"module": lambda features, outputs: nn.Linear(9, outputs), "n_jobs": 2}, "cannot be multiplied"),
        ({"learning_rate_init": 1e30}, "not finite"),
        ({"train_options": {"loss": None}}, "cannot hold 'loss'"),
        ({"train_options": {"lr": 1}}, "Pass optimizer="),
    ],
)
def test_a_failed_fit_names_its_cause_and_leaves_nothing(settings, words):
    estimator = Classifier(max_iter=2).set_params(**settings)
    with pytest.raises((ValueError, TypeError, hogwild.WorkerError), match=words):
        estimator.fit(X, Y)
    with pytest.raises(NotFittedError):
        estimator.predict(X)
