"""The loss and the speed of training, a JSON line every few steps."""

import json
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from foveate.files import write_text


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The lines so far. A last one that a crash cut short is left out."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    return [json.loads(line) for line in text.split("\n")[:-1]]


class Metrics:
    def __init__(self, path: Path, step: int) -> None:
        """Continue the log from `step`. Later lines belong to steps that will be taken again."""
        kept = [line for line in read_metrics(path) if line["step"] <= step]
        write_text(path, "".join(json.dumps(line) + "\n" for line in kept))
        self.path, self.since = path, time.perf_counter()
        self.losses: list[Tensor] = []

    def add(self, loss: Tensor) -> None:
        self.losses.append(loss.detach())

    def write(self, step: int, tokens: int, attention: str) -> float:
        """Log and return the mean loss since the last line. It waits for the GPU."""
        loss, now = float(torch.stack(self.losses).mean()), time.perf_counter()
        if not math.isfinite(loss):
            raise FloatingPointError(
                f"the loss is {loss} at step {step}; the last checkpoint is untouched"
            )
        seconds = (now - self.since) / len(self.losses)
        line = {"version": 1, "step": step, "loss": loss, "seconds_per_step": seconds}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({**line, "tokens": tokens, "attention": attention}) + "\n")
        self.losses, self.since = [], now
        return loss
