"""The video benchmark's results as curves of fidelity against speed."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from foveate.bench.methods import (
    BY_HEADS,
    DISTILLED,
    EXACT,
    FAR_GROUPS,
    FOVEATE,
    PEERS,
    SMALL_CACHE,
)
from foveate.files import read_json, replacing
from foveate.policy.budget import between

FORMAT = "foveate-curves", 1
_STYLES = {FOVEATE: ("#c2410c", "o-"), SMALL_CACHE: ("#f59e0b", "o:"), DISTILLED: ("#7e22ce", "o-")}
_PEER_COLOURS = "#1d4ed8", "#047857", "#57534e", "#0e7490", "#be185d"
_PEER_STYLES = ((colour, style) for style in ("s-", "^--") for colour in _PEER_COLOURS)
_STYLES |= zip(PEERS, _PEER_STYLES, strict=True)
_STYLES |= {BY_HEADS: ("#f59e0b", "o-"), FAR_GROUPS: ("#7e22ce", "d-")}

_CLEAR_OF_FLOOR = 1.5


class Point(NamedTuple):
    """A method at one setting, averaged over the prompts. A figure that no row has is None.

    Where the rows count bytes, `speed` is how many times fewer they are than dense attention's.
    """

    method: str
    setting: str
    not_applicable: str | None
    speed: float | None
    psnr: float | None
    lowest: float | None
    ssim: float | None
    work: float | None
    peak_gib: float | None

    def __str__(self) -> str:
        if self.not_applicable:
            return f"not applicable: {self.not_applicable}"
        return f"{self.speed:.2f}×, " + (f"{self.psnr:.1f} dB" if self.psnr else "the same video")


def load(path: Path) -> dict[str, Any]:
    return read_json(path, *FORMAT)


def points(rows: Sequence[dict[str, Any]]) -> list[Point]:
    found = []
    for key in dict.fromkeys((row["method"], row["setting"]) for row in rows):
        own = [row for row in rows if (row["method"], row["setting"]) == key]
        cost = "bytes" if any("bytes" in row for row in own) else "seconds"
        psnrs, ssims, works, peaks, costs, dense = (
            [row[name] for row in own if row.get(name) is not None]
            for name in ("psnr", "ssim", "work", "peak_gib", cost, f"dense_{cost}")
        )
        why = None if ssims else own[0]["not_applicable"]
        speed = sum(dense) / sum(costs) if costs else None
        psnr, ssim, work = (fmean(each) if each else None for each in (psnrs, ssims, works))
        lowest, peak = min(psnrs, default=None), max(peaks, default=None)
        found.append(Point(*key, why, speed, psnr, lowest, ssim, work, peak))
    return found


def frontier(found: Sequence[Point], methods: Sequence[str]) -> list[tuple[float, float]]:
    """The Pareto frontier of speed and PSNR among these methods' settings, sorted by speed."""
    pairs = sorted((p.speed, p.psnr) for p in found if p.method in methods and p.speed and p.psnr)
    return [pair for at, pair in enumerate(pairs) if all(pair[1] > x[1] for x in pairs[at + 1 :])]


def lead(point: Point, curve: Sequence[tuple[float, float]]) -> float | None:
    """The decibels by which a point lies above a curve at its own speed.

    Past the curve's fastest setting it is compared with that one, which understates the lead.
    """
    if not (point.speed and point.psnr and curve) or point.speed < curve[0][0]:
        return None
    speeds, decibels = zip(*curve, strict=True)
    return point.psnr - between(list(map(math.log, speeds)), decibels, math.log(point.speed))


def estimate_ratios(rows: Sequence[dict[str, Any]], method: str) -> list[float]:
    """The true error of each of a method's videos, over the one that its report estimated.

    The *floor*, by which two exact kernels differ, is taken out of the true error. Videos whose
    error is near the floor, or whose floor was not measured, are left out.
    """
    floors = {row["prompt"]: row.get("error") for row in rows if row["method"] == EXACT}
    ratios = []
    for row in rows:
        floor, estimate = floors.get(row["prompt"]), row.get("request", {}).get("error")
        if row["method"] != method or floor is None or not estimate:
            continue
        if row["error"] >= _CLEAR_OF_FLOOR * floor:
            ratios.append(math.sqrt(row["error"] ** 2 - floor**2) / estimate)
    return ratios


def draw(results: dict[str, Any], path: Path) -> None:
    """Each method's best settings, joined by a line."""
    found, figure = points(results["rows"]), Figure((7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, (colour, style) in _STYLES.items():
        if curve := frontier(found, [method]):
            width = 2.5 if method == FOVEATE else 1.2
            axes.plot(*zip(*curve, strict=True), style, color=colour, label=method, linewidth=width)
    if not axes.lines:
        raise ValueError("the results have no timed video that differs from the dense one")
    for point in found:
        if point.method == EXACT and point.psnr:
            axes.axhline(point.psnr, color="black", linestyle=":", linewidth=1, label=EXACT)
        if point.method == FOVEATE and point.speed and point.psnr:
            place = point.speed, point.psnr
            axes.annotate(point.setting, place, (6, 6), textcoords="offset points")
    if "ranks" in results:
        gain = f"fewer bytes between nodes than the best dense layout, {results['ranks']} ranks"
    else:
        gain = f"speed of denoising over dense, on {results['device']}"
    axes.set(xlabel=gain, ylabel="PSNR to the dense video, dB")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.margins(0.1)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
    with replacing(path) as draft:
        figure.savefig(draft, dpi=130)
