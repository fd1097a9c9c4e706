"""Estimators for scikit-learn, which train through `hogwild.train`."""

import importlib.util

if importlib.util.find_spec("sklearn") is None:
    raise ModuleNotFoundError('hogwild.sklearn needs the extra: pip install ".[sklearn]" in hogwild\'s folder.')

from hogwild.sklearn.classifier import Classifier
from hogwild.sklearn.regressor import Regressor

__all__ = ["Classifier", "Regressor"]
