"""Writes figures and videos as one HTML page."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from foveate.files import write_text
from foveate.policy.balance import assign, by_index
from foveate.progress import printable
from foveate.report import charts
from foveate.report.gaze import Gaze


def _data(content: bytes, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _loads(blocks: list[dict[str, Any]], lines: charts.Lines) -> bytes | None:
    if planned := [block["loads"] for block in blocks if block["loads"]]:
        return charts.loads({"planned": [sum(rank) for rank in zip(*planned, strict=False)]})
    profiles = [line["sparsity"] for line in lines if all(line.get("sparsity") or [None])]
    if not profiles:
        return None
    every = [tuple(max(1 - head, 1e-6) for head in block) for block in profiles[-1]]
    shares = max(every, key=lambda block: max(block) / sum(block))
    heads, ranks = len(shares), max(2, min(8, len(shares) // 2))
    ways = {
        "heads assigned by load": assign(shares, ranks, heads),
        "by index": by_index(heads, ranks),
    }
    return charts.loads(
        {name: [sum(shares[h] for h in own) for own in owned] for name, owned in ways.items()}
    )


def write_page(
    out: Path,
    name: str,
    compared: dict[str, Any],
    videos: Sequence[bytes],
    lines: charts.Lines | None,
    gazes: Sequence[Gaze],
) -> None:
    """`compared` has the results of a comparison, and `videos` the first of its files.

    `lines` are a run's metrics. Without them, the page has nothing on training.
    """
    trained, lines = lines is not None, lines or []
    blocks = compared["videos"][0]["report"]["blocks"]
    drawn = {name: getattr(charts, name)(lines) for name in ("loss", "sparsity", "recall")}
    drawn["schedule"] = charts.schedule([block["schedule"] for block in blocks])
    drawn["loads"] = _loads(blocks, lines)

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"data": _data, "printable": printable}
    page = templates.get_template("page.html").render(
        name=name,
        compared=compared,
        videos=list(zip(compared["videos"], videos, strict=False)),
        gazes=gazes,
        trained=trained,
        charts=drawn,
        switch=charts.first_sparse(lines),
    )
    write_text(out, page.encode(errors="backslashreplace").decode())
