"""`hogwild plot`."""

import importlib.util
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from hogwild.checkpoint.atomic import replacing
from hogwild.checkpoint.record import read_settings
from hogwild.cli import jobs
from hogwild.reporting.metrics import read_metrics
from hogwild.results import is_members, split_name
from hogwild.runtime.console import printable
from hogwild.sweeps import shown

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Curve = list[tuple[float, float]]
_LARGEST = 1e300  # beyond it, matplotlib's margins overflow
_MOST_NAMED = 40
_CHARACTERS_IN_A_PANEL = 50
_LOSS = "training loss"
_THROUGHPUT = "samples a second"


def run(run_dirs: list[Path], out: Path | None, x: str) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise jobs.CommandError('plot needs matplotlib. Install the extra: pip install ".[plot]" in hogwild\'s folder.')
    from matplotlib import rc_context
    from matplotlib.backend_bases import FigureCanvasBase

    out = out or (run_dirs[0] if len(run_dirs) == 1 and run_dirs[0].is_dir() else Path()) / "plot.png"
    if out.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise jobs.UsageError(f"--out must end in a picture's suffix, such as .png, .svg or .pdf, not be {out}.")
    with jobs.explained():
        runs = {printable(str(folder)): curves_of(read_metrics(folder), x) for folder in run_dirs}
    if not any(runs.values()):
        raise jobs.CommandError("no run has written a line of metrics yet. Try again once training has begun.")
    with rc_context({"text.parse_math": False}):  # a $ in a name is no formula
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            with replacing(out) as file:
                draw(runs, x, read_settings(run_dirs[0])).savefig(file, format=out.suffix[1:].lower(), dpi=120)
        except OSError as error:
            raise jobs.CommandError(f"could not write {out}: {error}. Choose another --out.") from error
    print(f"Wrote {out}")


def curves_of(lines: list[dict[str, Any]], x: str = "seconds") -> dict[str, Curve]:
    progress = [line for line in lines if "train_loss" in line]
    key = "step" if x == "steps" else x
    curves = {_LOSS: [(line[key], line["train_loss"]) for line in progress if line["train_loss"] is not None]}
    for line in lines:
        for name, value in (line["metrics"] if "metrics" in line else line.get("train", {})).items():
            owner, slash, short = name.partition("/") if is_members(name) else ("", "", name)
            title = printable(short)
            if "metrics" not in line:
                title = f"training {title}"
            elif title == _THROUGHPUT or title.startswith(("training ", "evaluated ")):
                title = f"evaluated {title}"
            curves.setdefault(owner + slash + title, []).append((line[key], value))
    x_by_seconds = {line["seconds"]: line[key] for line in progress}
    curves[_THROUGHPUT] = [(x_by_seconds[seconds], rate) for seconds, rate in _throughput(progress)]
    return {
        name: [(x, math.nan if y is None or abs(y) > _LARGEST else y) for x, y in curve]
        for name, curve in curves.items()
        if curve
    }


def _throughput(progress: list[dict[str, Any]]) -> Curve:
    intervals = [
        (late["seconds"], late["seconds"] - early["seconds"], late["samples"] - early["samples"])
        for early, late in itertools.pairwise([{"seconds": 0, "samples": 0}, *progress])
    ]
    # A run's last line can follow another by a moment, and the rate between those two would dwarf the rest.
    shortest = median(length for _, length, _ in intervals) / 4 if intervals else 0
    return [(end, samples / length) for end, length, samples in intervals if length > max(0, shortest)]


def draw(runs: dict[str, dict[str, Curve]], x: str = "seconds", settings: Sequence[dict] = ()) -> "Figure":
    """`settings` are those of the first run's members."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    names = dict.fromkeys(split_name(name)[1] for curves in runs.values() for name in curves)
    titles = sorted(names, key=lambda name: (name == _THROUGHPUT) - (name == _LOSS))
    columns = min(3, len(titles))
    rows = -(-len(titles) // columns)
    members = sorted({split_name(name)[0] for curves in runs.values() for name in curves if is_members(name)})
    palette = colormaps["tab20"](range(2, 20, 2)).tolist() + colormaps["tab20"](range(1, 20, 2)).tolist()
    colors = dict(zip(members, itertools.cycle(palette))) if len(runs) == 1 and len(members) <= _MOST_NAMED else {}
    labels = [*runs, *(_label(member, settings) for member in colors)]
    legend_columns = max(1, int(columns * _CHARACTERS_IN_A_PANEL // (6 + max(map(len, labels)))))
    figure = Figure(
        figsize=(4.2 * columns, 3.2 * rows + 0.25 * -(-len(labels) // legend_columns)), layout="constrained"
    )
    panels = {
        title: figure.add_subplot(rows, columns, index, title=title, xlabel=x) for index, title in enumerate(titles, 1)
    }
    for index, curves in enumerate(runs.values()):
        for name, curve in curves.items():
            owner, title = split_name(name)
            style: dict[str, Any] = {"color": f"C{index}", "marker": "." if len(curve) < 30 else None}
            if is_members(name):
                style |= {"alpha": 0.3, "linewidth": 0.8}
                if owner in colors:
                    style |= {"alpha": 0.8, "color": colors[owner]}
            panels[title].plot(*zip(*curve, strict=True), **style)
    for title, panel in panels.items():
        panel.grid(alpha=0.3)
        panel.set_xlim(left=0)
        if title == _THROUGHPUT:
            panel.set_ylim(0, panel.get_ylim()[1] * 1.1)
            panel.yaxis.set_major_formatter("{x:,.0f}" if panel.get_ylim()[1] > 20 else "{x:g}")
    handles = [
        Line2D([], [], color=color) for color in [*(f"C{index}" for index in range(len(runs))), *colors.values()]
    ]
    figure.legend(handles, labels, loc="outside lower center", ncols=legend_columns, frameon=False)
    return figure


def _label(member: int, settings: Sequence[dict]) -> str:
    """With the settings in which the members differ."""
    member_settings = settings[member] if member < len(settings) else {}
    differing = [name for name, value in member_settings.items() if any(other.get(name) != value for other in settings)]
    return printable(
        " ".join(
            [f"member{member}", *(f"{name}={shown(member_settings[name])}" for name in differing or member_settings)]
        )
    )
