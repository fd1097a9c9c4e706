"""Users' pickles name the modules in which earlier releases kept these classes."""

from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

_MOVED: dict[str, dict[str, str]] = {
    "hogwild.records": {"Evaluation": "results.Evaluation", "Result": "results.Result", "Worker": "context.Worker"},
    "hogwild.runtime.errors": {"WorkerError": "errors.WorkerError"},
    "hogwild.modes": {},
    "hogwild.modes.ensemble": {"Ensemble": "ensemble.Ensemble"},
    "hogwild.modes.evaluator": {"_Accuracy": "evaluation.accuracy.Accuracy"},
    "hogwild.parts": {},
    "hogwild.parts.data": {
        "Numbered": "data.sources.IndexedSource",
        "Columns": "data.columns.Columns",
        "Samples": "data.sources.Samples",
    },
}


class OldModuleFinder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=not _MOVED[name]) if name in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        for old_name, new_path in _MOVED[module.__name__].items():
            home, _, name = new_path.rpartition(".")
            setattr(module, old_name, getattr(import_module(f"hogwild.{home}"), name))
