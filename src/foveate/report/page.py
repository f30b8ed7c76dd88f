"""Gathers a run's figures and videos, and writes the page."""

import base64
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from foveate import runs
from foveate.files import check_writable, write_text
from foveate.generate import compare
from foveate.generate.samplers import Request, load_sampler
from foveate.parallel.balance import assign, by_index
from foveate.progress import printable
from foveate.report import charts, gaze
from foveate.train.metrics import read_metrics

_MOST_VIDEOS = 6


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


def write_report(
    run: Path,
    out: Path,
    compared: Path | None = None,
    points: Sequence[gaze.Point] = (),
    image: str | None = None,
) -> None:
    """`compared` is a folder from `compare`. Without one, two captions are compared."""
    if not (run / runs.RECIPE).is_file():
        raise FileNotFoundError(f"{run} is not a run: it has no {runs.RECIPE}")
    results = None if compared is None else compare.load(compared)
    image = image if results is None else results["videos"][0]["image"]
    check_writable(out.parent)
    sampler = load_sampler(str(run), image=image is not None)
    if compared is None or results is None:
        prompts, compared = enumerate(sampler.prompts[:2]), run / runs.COMPARISON
        requests = [sampler.request(prompt=text, seed=seed, image=image) for seed, text in prompts]
        results = compare.compare(sampler, requests, sampler.attention, compared)
    rows, lines = results["videos"][:_MOST_VIDEOS], read_metrics(run / runs.METRICS)
    first = sampler.request(**{f.name: rows[0][f.name] for f in dataclasses.fields(Request)})
    blocks = rows[0]["report"]["blocks"]
    drawn = {name: getattr(charts, name)(lines) for name in ("loss", "sparsity", "recall")}
    drawn["schedule"] = charts.schedule([block["schedule"] for block in blocks])
    drawn["loads"] = _loads(blocks, lines)

    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.filters |= {"data": _data, "printable": printable}
    page = templates.get_template("page.html").render(
        name=run.resolve().name,
        compared=results,
        videos=[(row, (compared / Path(row["video"]).name).read_bytes()) for row in rows],
        gazes=gaze.look(sampler, first, points or gaze.default_points(first)),
        charts=drawn,
        switch=charts.first_sparse(lines),
    )
    write_text(out, page.encode(errors="backslashreplace").decode())
