from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foveate.cli import options


def report(
    run: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[Path | None, Option(help="The page to write; RUN/report.html.")] = None,
    compare: Annotated[
        Path | None, Option(help="A folder from `foveate compare`; else two captions are compared.")
    ] = None,
    query: Annotated[
        list[str] | None, Option(help="FRAME,ROW,COLUMN of a pixel to follow; may be repeated.")
    ] = None,
    image: Annotated[str | None, Option(help="A first frame, for an image-to-video run.")] = None,
    last_image: Annotated[str | None, Option(help="A last frame, if it needs one.")] = None,
) -> None:
    """Write a run's curves, attention and videos as one HTML page."""
    points: list[Any] = [options.numbers("--query", text, "8x120x200") for text in query or []]
    if (out := out or run / "report.html").suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"--out must name an .html file, not {out}")
    from foveate.train.report import write_report

    write_report(run, out, compare, points, image, last_image)
    options.tell(f"The report is {out}")
