"""A run's figures, as JSON lines and for TensorBoard."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

from foveate.data import runs
from foveate.files import write_text

_VERSION = 1


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines so far. A last one that a crash cut short is left out."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    try:
        return [json.loads(line) for line in text.split("\n")[:-1] if line.strip()]
    except ValueError as error:
        raise ValueError(f"{path} is damaged ({error}); mend or delete it") from None


class Metrics:
    def __init__(self, run: Path, step: int) -> None:
        """Continue the logs from `step`. Later lines belong to steps that will be taken again."""
        from torch.utils.tensorboard import SummaryWriter

        self.path = run / runs.METRICS
        kept = [line for line in read_metrics(self.path) if line["step"] <= step]
        write_text(self.path, "".join(json.dumps(line) + "\n" for line in kept))
        self.board = SummaryWriter(str(run / runs.TENSORBOARD), purge_step=step + 1)

    def write(self, step: int, figures: dict[str, Any]) -> None:
        """A list has an entry for each block, whose mean over heads TensorBoard shows."""
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"version": _VERSION, "step": step, **figures}) + "\n")
        for name, value in figures.items():
            for block, entry in enumerate(value if isinstance(value, list) else [value]):
                tag = f"{name}/block {block}" if isinstance(value, list) else name
                entry = fmean(entry) if isinstance(entry, tuple) else entry
                if isinstance(entry, (int, float)):
                    self.board.add_scalar(tag, entry, step)

    def close(self) -> None:
        self.board.close()
