"""Progress bars and remarks, on standard error."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)


def printable(text: str) -> str:
    """`text`, with the control codes that could drive a terminal spelt out."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda code: repr(code[0])[1:-1], text)


def is_speaker() -> bool:
    """Of the processes that torchrun starts, only the first one reports."""
    return "WORLD_SIZE" not in os.environ or os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    """Print `text` as it is: captions and paths may look like markup."""
    Console(stderr=True, quiet=not is_speaker()).print(
        printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True
    )


def some_of(lines: Sequence[str], most: int = 20) -> list[str]:
    """The first few lines, and one that counts the others."""
    return [*lines[:most], *[f"and {len(lines) - most:,} more like these"] * (len(lines) > most)]


@contextmanager
def bar(title: str | None, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `advance(note=None)`. In a log file, a line is printed at each tenth instead.

    With no title, nothing is shown.
    """
    if title is None:
        yield lambda note=None: None
        return
    console = Console(stderr=True, quiet=not is_speaker())
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    with Progress(*columns, console=console) as progress:
        task = progress.add_task(title, total=total, completed=done, note="")

        def advance(note: str | None = None) -> None:
            progress.advance(task)
            if note is not None:
                progress.update(task, note=note)
            state = progress.tasks[0]
            if not console.is_terminal and total >= 100 and state.completed % (total // 10) == 0:
                say(f"{title} {state.completed:.0f}/{total} {state.fields['note']}")

        yield advance
