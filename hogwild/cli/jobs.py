"""Finds a job, and calls it with its flags."""

import functools
import importlib.util
import inspect
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hogwild.checkpoint.record import PLAIN_TYPES, Command
from hogwild.cli import flags as cli_flags
from hogwild.cli.invocation import Invocation
from hogwild.misnamed import cure_for

_MODULE_NAME = "hogwild_job"
_PACKAGE = str(Path(__file__).parents[1]) + os.sep


class UsageError(Exception):
    """The command was wrong; nothing ran."""


class CommandError(Exception):
    """A failure whose message says all, so that a traceback would only bury it."""


def find(name: str) -> Path | str:
    """The job's file, or its module's name. Nothing is imported but the packages above a module."""
    path = Path(name).expanduser()
    file = path / "job.py" if path.is_dir() else path
    if file.is_file():
        if file.suffix != ".py":
            raise UsageError(f"{name} is not a Python file. A job is a .py file that defines job(...).")
        return file.absolute()
    if os.getcwd() not in sys.path:  # as `python -m` does, so that the console script finds the same modules
        sys.path.insert(0, os.getcwd())
    try:
        spec = importlib.util.find_spec(name) if all(map(str.isidentifier, name.split("."))) else None
    except ModuleNotFoundError:
        spec = None
    if spec is None or spec.origin is None:
        raise UsageError(f"no job at {name}: it is not a Python file, a folder that holds job.py, or a module.")
    return name


def call(job: Path | str, flags: list[str], options: dict[str, Any]) -> dict[str, Any]:
    return invoke(Invocation(job, flags, options))[0]


def invoke(invocation: Invocation) -> tuple[dict[str, Any], Command]:
    """The arguments of `train`: the job's, overridden by the options. The job gets any option that it names."""
    from hogwild.runtime.randomness import seed_all
    from hogwild.trainer import train

    seed_all(invocation.seed)  # before its top level runs, where a seed of its own overrules this one
    function = _load(invocation.job)
    parameters = inspect.signature(function).parameters
    flags = invocation.flags
    options = invocation.options
    for word in flags:
        meant = cli_flags.nearest(word, parameters)
        if meant:
            raise UsageError(f"there is no flag {word.partition('=')[0]}. Did you mean {meant}?")
    taken = {name: value for name, value in options.items() if name in parameters}
    recorded = {name: value for name, value in invocation.recorded_values.items() if name in parameters}
    values = _parse(function, invocation.recorded_flags + flags, recorded, taken, str(invocation.job))
    if invocation.typed_in != Path.cwd():
        flags = _anchor_paths(values, flags, invocation.typed_in)
    seed = options.get("seed", values.arguments.get("seed"))
    if isinstance(seed, int):
        seed_all(seed)  # the job builds the model, before train() could seed it
    command = _command_of(invocation, flags, values)
    try:
        arguments = function(*values.args, **values.kwargs)
    except (OSError, ValueError) as error:  # mostly a data file; where it was raised covers the rest
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if frame.filename == function.__code__.co_filename
        ]
        raise CommandError(
            f"{error} ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else error
        ) from error
    if not isinstance(arguments, dict):
        raise UsageError(f"job() must return a dict of hogwild.train's arguments, not {type(arguments).__name__}.")
    missing = [name for name in ("model", "data", "step" if "step" in arguments else "loss") if name not in arguments]
    if missing:
        raise UsageError(f"the dict that job() returns lacks {', '.join(missing)}.")
    unknown = [name for name in arguments if name not in inspect.signature(train).parameters]
    if unknown:
        cure = cure_for(str(unknown[0]), inspect.signature(train).parameters)
        raise UsageError(f"job() returns {unknown[0]!r}, which is no argument of hogwild.train.{cure}")
    overrides = dict(options)
    if isinstance(arguments.get("members"), Sized) and "members" in overrides:
        if overrides.pop("members") != len(arguments["members"]) and "members" not in taken:
            raise UsageError(f"the job has settings for {len(arguments['members'])} members. Leave --members out.")
    if callable(arguments["data"]):  # the job has built these into its own batches
        for name in taken.keys() & {"batch_size", "shuffle", "drop_last"}:
            del overrides[name]
    if overrides.keys() & {"maximize", "minimize"}:
        overrides = {"maximize": None, "minimize": None, **overrides}
    if overrides.get("mode", "independent") != "independent":
        overrides = {"members": None, **overrides}
    return {**arguments, **overrides}, command


def _command_of(invocation: Invocation, flags: list[str], values: inspect.BoundArguments) -> Command:
    plain = {name: value for name, value in values.arguments.items() if type(value) in PLAIN_TYPES}
    defaults = {name: parameter.default for name, parameter in values.signature.parameters.items()}
    environment = set(os.environ.values())
    words = invocation.recorded_flags + flags
    known = {name.removeprefix("no_") for name in defaults}
    # Only a parameter's name may be shown. Any other word may be a value, even if it begins with dashes.
    names = [word.partition("=")[0] for word in words if str(cli_flags.parameter_of(word)).partition(".")[0] in known]
    options = {name: value for name, value in invocation.options.items() if name in cli_flags.RECORDED_OPTIONS}
    if options.get("warm_start"):
        options["warm_start"] = str(Path(options["warm_start"]).expanduser().absolute())
    return Command(
        job=str(invocation.job),
        folder=os.getcwd(),
        flags=words,
        # A default that came from the environment is read from there again.
        values={name: value for name, value in plain.items() if not (value in environment and value == defaults[name])},
        options=options,
        seed=invocation.seed,
        names=list(dict.fromkeys(names)),
    )


def _anchor_paths(values: inspect.BoundArguments, flags: list[str], typed_in: Path) -> list[str]:
    """Paths in these flags were typed in another folder than the job runs in."""
    words = list(flags)
    for index, word in enumerate(flags):
        flag, is_attached, attached = word.partition("=")
        name = flag.removeprefix("--").replace("-", "_")
        if word.startswith("--") and isinstance(values.arguments.get(name), Path):
            path = typed_in / Path(attached if is_attached else flags[index + 1]).expanduser()
            values.arguments[name] = path
            words[index + (not is_attached)] = f"{flag}={path}" if is_attached else str(path)
    return words


@contextmanager
def explained(started: Callable[[], bool] = lambda: False) -> Iterator[None]:
    """Show hogwild's own errors as one message. Errors of the user's code keep their traceback."""
    try:
        yield
    except (TypeError, ValueError, OSError, ImportError, FloatingPointError) as error:
        if not traceback.extract_tb(error.__traceback__)[-1].filename.startswith(_PACKAGE):
            raise
        raise (CommandError if started() or isinstance(error, ConnectionError) else UsageError)(error) from error


def _load(job: Path | str) -> Callable:
    if isinstance(job, str):
        module = importlib.import_module(job)
    else:
        # Under a name that cannot be imported, its code goes to the workers by value and its top level runs once.
        spec: Any = importlib.util.spec_from_file_location(_MODULE_NAME, job)
        module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(job.parent))
        spec.loader.exec_module(module)
    function = getattr(module, "job", None)
    if not callable(function):
        raise UsageError(f"{job} defines no function job(...), which must return the arguments of hogwild.train.")
    return function


def _parse(
    function: Callable, flags: list[str], defaults: dict[str, Any], taken: dict[str, Any], name: str
) -> inspect.BoundArguments:
    signature = inspect.signature(function)
    if not flags:  # spares importing the parser
        try:
            values = signature.bind(**defaults | taken)
            values.apply_defaults()
            return values
        except TypeError:
            pass  # the parser names the flag that is required
    import tyro

    @functools.wraps(function)
    def bind(*args: Any, **kwargs: Any) -> inspect.BoundArguments:
        return signature.bind(*args, **{**kwargs, **taken})

    parameters = [
        parameter.replace(default=(defaults | taken).get(parameter.name, parameter.default))
        for parameter in signature.parameters.values()
    ]
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in parameters]
    bind.__signature__ = signature.replace(parameters=keywords)  # type: ignore[attr-defined]
    return tyro.cli(bind, args=flags, prog=f"hogwild train {name}")
