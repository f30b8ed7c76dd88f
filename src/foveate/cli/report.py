from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from foveate.cli import options


def report(
    run: Annotated[Path, Argument(help="A run's folder.")],
    out: Annotated[
        Path | None, Option(help="The page to write. The default is RUN/report.html.")
    ] = None,
    compare: Annotated[
        Path | None,
        Option(
            help="Show the videos in this folder from `foveate compare`. Without it, two of the "
            "run's captions are compared now."
        ),
    ] = None,
    query: Annotated[
        list[str] | None,
        Option(help="A pixel whose attention is drawn, as FRAME,ROW,COLUMN. May be repeated."),
    ] = None,
    image: Annotated[str | None, Option(help="A first frame, for an image-to-video run.")] = None,
    last_image: Annotated[
        str | None, Option(help="A last frame, for a model that needs one.")
    ] = None,
) -> None:
    """Write one HTML page with a run's training curves, attention maps and videos."""
    points: list[Any] = [options.numbers("--query", text, "8x120x200") for text in query or []]
    if (out := out or run / "report.html").suffix.lower() not in (".html", ".htm") or out.is_dir():
        raise ValueError(f"--out must name an .html file, not {out}")
    from foveate.train.report import write_report

    write_report(run, out, compare, points, image, last_image)
    options.tell(f"The report is {out}")
