"""Tables on the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from foveate.progress import printable


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """The first column is text, shown as it is, and the others are figures."""
    figures = (Column(name, justify="right", overflow="fold") for name in columns[1:])
    table = Table(Column(columns[0], overflow="fold"), *figures, title=Text(title), box=box.SIMPLE)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console()
    if not console.is_terminal:
        console.width = 120
    console.print(table)
