"""Which windows each step trains on, and their noise.

A step's windows all come from one bucket, so that ranks finish together. They are numbered across
ranks and accumulation, so a step is the same however it is divided.
"""

import functools
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from foveate.data.cache import Item, load
from foveate.data.encoders import Encoder
from foveate.data.runs import Settings
from foveate.pipelines.spec import Example, PipelineSpec, Tensors

Cursors = dict[str, int]
"""How many windows each bucket has given so far."""


class Window(NamedTuple):
    """`normal` is a draw of the standard normal, from which the sigma follows."""

    latents: Tensor
    text: Tensor
    normal: float
    seed: int
    extra: Tensors

    @classmethod
    def of(cls, clip: Tensors, frames: slice, text: Tensors, normal: float, seed: int) -> "Window":
        extra = {name: x for each in (clip, text) for name, x in each.items() if name != "value"}
        extra["coin"] = torch.tensor(seed % 2)
        return cls(clip["value"][:, frames].clone(), text["value"], normal, seed, extra)

    @classmethod
    def of_step(cls, steps: Tensors, share: float, text: Tensors) -> "Window":
        """The step that lies a `share` of the way through those of a sampled video."""
        step = {name: x[int(share * len(x))] for name, x in steps.items()}
        return cls.of(step, slice(None), text, 0.0, 0)


class Draw(NamedTuple):
    """This rank's windows for `step`, and the cursors after it."""

    step: int
    windows: list[Window]
    cursors: Cursors


def to_example(
    windows: Sequence[Window], spec: PipelineSpec, settings: Settings, device: torch.device
) -> Example:
    def send(x: Tensor) -> Tensor:
        return (x.pin_memory() if device.type == "cuda" else x).to(device, non_blocking=True)

    clean = send(torch.stack([window.latents for window in windows])).float()
    noise, generator = torch.empty_like(clean), torch.Generator(device)
    for part, window in zip(noise, windows, strict=True):
        part.normal_(generator=generator.manual_seed(window.seed))
    normal = torch.tensor([window.normal for window in windows])
    level = spec.levels(normal, settings.shift, settings.spread, settings.transformer)
    text = send(torch.stack([window.text for window in windows])).float()
    extra = {n: send(torch.stack([w.extra[n] for w in windows])).float() for n in windows[0].extra}
    return Example(clean, noise, send(level), text, extra)


class Batches:
    def __init__(
        self, items: list[Item], uncaptioned: Path, encoder: Encoder, settings: Settings
    ) -> None:
        self.buckets: dict[str, list[Item]] = defaultdict(list)
        for item in items:
            self.buckets[str(item.bucket) + " sampled" * item.sampled].append(item)
        self.uncaptioned, self.settings = uncaptioned, settings
        self.latents, self.spec = encoder.latents, encoder.spec
        self._shuffled = functools.lru_cache(2 * len(self.buckets))(self._shuffle)

    def _shuffle(self, bucket: str, epoch: int) -> list[Item]:
        items = self.buckets[bucket]
        return random.Random(f"{self.settings.seed}/{bucket}/{epoch}").sample(items, len(items))

    def size(self, step: int) -> int:
        """The windows that go through the model at once."""
        short = self.settings.short
        return short.batch if step <= short.steps else self.settings.batch

    def draw(self, step: int, cursors: Cursors) -> Draw:
        settings, sizes = self.settings, [len(items) for items in self.buckets.values()]
        (bucket,) = random.Random(f"{settings.seed}/{step}").choices(list(self.buckets), sizes)
        frames, *size = self.buckets[bucket][0].bucket
        if step <= settings.short.steps:
            frames = min(frames, settings.short.frames)
        length = self.latents.shape(frames, *size)[1]
        each, first = self.size(step) * settings.accumulate, cursors.get(bucket, 0)
        windows, (replica, replicas) = [], settings.replica()
        for number in range(replica * each, (replica + 1) * each):
            epoch, place = divmod(first + number, len(self.buckets[bucket]))
            item = self._shuffled(bucket, epoch)[place]
            dice, clip = random.Random(f"{settings.seed}/{step}/{number}"), load(item.latents)
            # A VAE that compresses time encodes its first frame apart, so windows start there.
            anywhere = self.latents.in_time == 1 and not item.sampled
            start = dice.randint(0, clip["value"].shape[1] - length) if anywhere else 0
            text = load(self.uncaptioned if dice.random() < settings.uncaptioned else item.text)
            if item.sampled:
                # Mostly early steps, whose errors move the whole video.
                windows.append(Window.of_step(clip, dice.random() ** 2, text))
                continue
            frames_cut = slice(start, start + length)
            windows.append(Window.of(clip, frames_cut, text, dice.gauss(), dice.getrandbits(63)))
        return Draw(step, windows, {**cursors, bucket: first + each * replicas})

    def draws(self, done: int, cursors: Cursors) -> Iterator[Draw]:
        """Those of the steps after `done`. Each is read from disk while the last one trains."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.draw, done + 1, cursors)
            for step in range(done + 1, self.settings.steps + 1):
                drawn = coming.result()
                if step < self.settings.steps:
                    coming = reader.submit(self.draw, step + 1, drawn.cursors)
                yield drawn

    def split(self, drawn: Draw, device: torch.device) -> list[Example]:
        size, windows = self.size(drawn.step), drawn.windows
        starts = range(0, len(windows), size)
        return [
            to_example(windows[at : at + size], self.spec, self.settings, device) for at in starts
        ]
