"""The report's charts, each as an SVG document."""

import io
import math
from statistics import fmean
from typing import Any

from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

Lines = list[dict[str, Any]]
"""Of a run's metrics."""

_BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#9ca3af"
_ACTIONS = {"A": ("all keys", "#1e3a8a"), "F": ("few keys", "#60a5fa")}
_ACTIONS["."] = "forecast", "#e5e7eb"


def _start(height: float = 3.0) -> tuple[Figure, Any]:
    figure = Figure((9, height), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure, axes


def _svg(figure: Figure) -> bytes:
    figure.savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
    return file.getvalue()


def _series(lines: Lines, name: str) -> tuple[list[int], list[Any]]:
    """The steps that have the figure for every block, and its values."""
    found = [x for x in lines if name in x and not (isinstance(x[name], list) and None in x[name])]
    return [line["step"] for line in found], [line[name] for line in found]


def first_sparse(lines: Lines) -> int | None:
    """The step after the last line that had only dense attention."""
    for before, line in zip([{"step": 0}, *lines], lines, strict=False):
        if line["attention"] != "dense":
            return before["step"] + 1
    return None


def loss(lines: Lines) -> bytes | None:
    if not lines:
        return None
    figure, axes = _start()
    axes.plot(*_series(lines, "loss"), ".-", color=_BLUE, label="training", markersize=3)
    if (held_out := _series(lines, "validation_loss"))[0]:
        axes.plot(*held_out, "o", color=_ORANGE, label="held out")
    if (switch := first_sparse(lines)) is not None:
        axes.axvline(switch, color="black", linestyle=":", label="switch to sparse")
    axes.set(xlabel="step", ylabel="loss")
    axes.legend(frameon=False)
    return _svg(figure)


def sparsity(lines: Lines) -> bytes | None:
    steps, values = _series(lines, "sparsity")
    if not steps:
        return None
    blocks, heads = len(values[0]), len(values[0][0])
    rows = list(zip(*([head for block in line for head in block] for line in values), strict=True))
    figure, axes = _start(min(9, 2.5 + blocks * heads / 40))
    edges = [2 * steps[0] - steps[1] if steps[1:] else steps[0] - 1, *steps]
    places = [row / heads for row in range(len(rows) + 1)]
    mesh = axes.pcolormesh(edges, places, rows, cmap="viridis", rasterized=True)
    some = range(0, blocks, math.ceil(blocks / 15))
    axes.set_yticks([block + 0.5 for block in some], map(str, some))
    axes.hlines(range(1, blocks), edges[0], edges[-1], color="white", linewidth=min(1, 10 / blocks))
    axes.set(xlabel="step", ylabel="block, with a row for each head", ylim=(blocks, 0))
    figure.colorbar(mesh, label="sparsity", format=PercentFormatter(1))
    return _svg(figure)


def recall(lines: Lines) -> bytes | None:
    steps, values = _series(lines, "recall")
    if not steps:
        return None
    figure, axes = _start()
    axes.plot(steps, values, color=_GREY, linewidth=0.7)[0].set_label("each block")
    axes.plot(steps, list(map(fmean, values)), ".-", color=_BLUE, label="mean")
    axes.set(xlabel="step", ylabel="recall")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
    return _svg(figure)


def loads(by_name: dict[str, list[float]]) -> bytes:
    """Each rank's load, over the first series' mean."""
    figure, axes = _start()
    mean, width = fmean(next(iter(by_name.values()))), 0.8 / len(by_name)
    for index, ((name, each), colour) in enumerate(
        zip(by_name.items(), (_BLUE, _GREY), strict=False)
    ):
        places = [rank - 0.4 + (index + 0.5) * width for rank in range(len(each))]
        axes.bar(places, [load / mean for load in each], width, label=name, color=colour)
    axes.set(xlabel="rank", ylabel="load, of the mean")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(frameon=False, ncols=2, loc="outside upper center")
    return _svg(figure)


def schedule(by_block: list[str]) -> bytes | None:
    if not any(by_block):
        return None
    figure, axes = _start(min(8, 1.8 + len(by_block) / 6))
    steps = max(map(len, by_block))
    cells = [["AF.".index(x) for x in row] + [math.nan] * (steps - len(row)) for row in by_block]
    colours = ListedColormap([colour for _, colour in _ACTIONS.values()])
    edges = [[n - 0.5 for n in range(count + 1)] for count in (steps, len(by_block))]
    axes.pcolormesh(*edges, cells, cmap=colours, vmin=0, vmax=2, edgecolors="white")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="denoising step", ylabel="block", ylim=(len(by_block) - 0.5, -0.5))
    keys = [Patch(color=colour, label=name) for name, colour in _ACTIONS.values()]
    figure.legend(handles=keys, frameon=False, ncols=3, loc="outside upper center")
    return _svg(figure)
