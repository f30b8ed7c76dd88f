"""Plots of stored results."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from foveate.bench.operator import OPERATOR
from foveate.files import replacing

_COLOURS = ("#c2410c", "#f59e0b", "#a16207", "#1d4ed8", "#60a5fa", "#047857", "#34d399", "#57534e")


def draw(results: dict[str, Any], path: Path) -> None:
    """Speed over dense attention by length and by share of keys, on random inputs."""
    cases = [case for case in results["cases"] if case["inputs"] == "random"] or results["cases"]
    first = cases[0]
    rows = [
        {**row, "tokens": case["tokens"]}
        for case in cases
        if (case["heads"], case["head_dim"]) == (first["heads"], first["head_dim"])
        for row in case["rows"]
        if "forward_ms" in row and row["keep"] < 1
    ]
    if not rows:
        raise ValueError("the results have no sparse attention to plot")
    keeps = [row["keep"] for row in rows if row["name"] == OPERATOR]
    usual = max(keeps, key=keeps.count)
    views = (
        ("tokens", "tokens", f"keep = {usual:g}", lambda row: row["keep"] == usual),
        (
            "keep",
            "keep",
            f"{first['tokens']:,} tokens",
            lambda row: row["tokens"] == first["tokens"],
        ),
    )
    names = list(dict.fromkeys(row["name"] for row in rows))
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    figure.suptitle(
        f"Speed over the fastest dense attention: {results['device']}, {results['dtype']}, "
        f"{first['heads']} heads of {first['head_dim']}"
    )
    for pair, (x, label, title, shown) in zip(figure.subplots(2, 2), views, strict=True):
        for axes, y, what in zip(
            pair, ("forward_ratio", "both_ratio"), ("Forward", "Forward and backward"), strict=True
        ):
            for name, colour in zip(names, _COLOURS, strict=False):
                own = (row for row in rows if row["name"] == name and shown(row))
                points = sorted((row[x], row[y]) for row in own if y in row)
                whole = name.partition(",")[0] == OPERATOR
                axes.plot(
                    [p[0] for p in points], [p[1] for p in points], "o-" if whole else ".--",
                    color=colour, label=f"{name} ({'all included' if whole else 'kept keys only'})",
                )  # fmt: skip
            ticks = sorted({row[x] for row in rows if shown(row)})
            axes.set(xscale="log", xlabel=label, ylabel="× dense", title=f"{what}, {title}")
            axes.set_xticks(ticks, [f"{tick:,g}" for tick in ticks])
            axes.minorticks_off()
            axes.set_ylim(bottom=0)
            axes.grid(alpha=0.25)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    with replacing(path) as draft:
        figure.savefig(draft, dpi=110)
