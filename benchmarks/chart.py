"""python -m benchmarks.chart: draws docs/speed.png from the README's table, so that the two cannot disagree."""

import re

from matplotlib.figure import Figure

from benchmarks.measuring import REPOSITORY


def draw(rows, path):
    """Each row is the work, what it is compared with, and the ratio."""
    figure = Figure((8, 0.36 * len(rows) + 0.8), layout="constrained")
    panel = figure.subplots()
    labels = [f"{work.partition(',')[0]}, against {peer}".replace("`", "") for work, peer, _ in rows]
    panel.bar_label(panel.barh(labels, [float(ratio) for *_, ratio in rows]), fmt="%.1fx", padding=3)
    panel.axvline(1, color="black", linewidth=0.8)
    panel.invert_yaxis()
    panel.set_xlabel("times as fast, on two cores, with default options")
    panel.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    table = re.findall(r"^\| (.+) \| (.+) \| ([\d.]+)x \|$", (REPOSITORY / "README.md").read_text(), re.MULTILINE)
    draw(table, REPOSITORY / "docs" / "speed.png")
