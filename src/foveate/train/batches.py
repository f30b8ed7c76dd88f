"""Which windows of clips or which recorded calls each step trains on, and the windows' noise.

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
from foveate.pipelines.spec import PATCH, Example, PipelineSpec, Tensors
from foveate.train.recording import RecordedCall, RecordedExample, Recording

Cursors = dict[str, int]
"""How many windows each bucket has given so far."""

_RECORDED = "recorded"  # the bucket of all recordings


class Window(NamedTuple):
    """One training example from a clip. Its sigma follows from `normal`, a Gaussian draw."""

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

    @property
    def tokens(self) -> int:
        return self.latents[0].numel() // PATCH**2


class Draw(NamedTuple):
    """This rank's windows or its recorded calls for `step`, and the cursors after it."""

    step: int
    windows: list[Window | RecordedCall]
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
    """The `encoder` and the entry for an `uncaptioned` text are needed only for clips."""

    def __init__(
        self,
        items: Sequence[Item | Recording],
        uncaptioned: Path | None,
        encoder: Encoder | None,
        settings: Settings,
    ) -> None:
        self.buckets: dict[str, list[Item | Recording]] = defaultdict(list)
        for item in items:
            self.buckets[str(item.bucket) if isinstance(item, Item) else _RECORDED].append(item)
        self.uncaptioned, self.encoder, self.settings = uncaptioned, encoder, settings
        self._shuffled = functools.lru_cache(2 * len(self.buckets))(self._shuffle)

    def _shuffle(self, bucket: str, epoch: int) -> list[Item | Recording]:
        items = self.buckets[bucket]
        return random.Random(f"{self.settings.seed}/{bucket}/{epoch}").sample(items, len(items))

    def size(self, step: int) -> int:
        """How many windows go through the model at once."""
        short = self.settings.short
        return short.batch if step <= short.steps else self.settings.batch

    def draw(self, step: int, cursors: Cursors) -> Draw:
        settings, sizes = self.settings, [len(items) for items in self.buckets.values()]
        steps_dice = random.Random(f"{settings.seed}/{step}")
        (bucket,) = steps_dice.choices(list(self.buckets), sizes)
        # One guidance branch for all ranks, since some branches skip layers and FSDP needs them
        # all to have gradients for the same weights.
        branch = steps_dice.random()
        each, first = self.size(step) * settings.accumulate, cursors.get(bucket, 0)
        windows, (replica, replicas) = list[Window | RecordedCall](), settings.replica()
        for number in range(replica * each, (replica + 1) * each):
            epoch, place = divmod(first + number, len(self.buckets[bucket]))
            item = self._shuffled(bucket, epoch)[place]
            dice = random.Random(f"{settings.seed}/{step}/{number}")
            if isinstance(item, Recording):
                # Mostly early steps, whose errors move the whole video.
                windows.append(item.call(dice.random() ** 2, branch))
            else:
                windows.append(self._window(item, step, dice))
        return Draw(step, windows, {**cursors, bucket: first + each * replicas})

    def _window(self, item: Item, step: int, dice: random.Random) -> Window:
        assert self.encoder is not None and self.uncaptioned is not None
        settings, latents, (frames, *size) = self.settings, self.encoder.latents, item.bucket
        if step <= settings.short.steps:
            frames = min(frames, settings.short.frames)
        length, clip = latents.shape(frames, *size)[1], load(item.latents)
        # A VAE that compresses time encodes its first frame apart, so windows start there.
        start = dice.randint(0, clip["value"].shape[1] - length) if latents.in_time == 1 else 0
        text = load(self.uncaptioned if dice.random() < settings.uncaptioned else item.text)
        frames_cut = slice(start, start + length)
        return Window.of(clip, frames_cut, text, dice.gauss(), dice.getrandbits(63))

    def draws(self, done: int, cursors: Cursors) -> Iterator[Draw]:
        """The draws of the steps after `done`. Each is read from disk while the last one trains."""
        with ThreadPoolExecutor(1) as reader:
            coming = reader.submit(self.draw, done + 1, cursors)
            for step in range(done + 1, self.settings.steps + 1):
                drawn = coming.result()
                if step < self.settings.steps:
                    coming = reader.submit(self.draw, step + 1, drawn.cursors)
                yield drawn

    def split(self, drawn: Draw, device: torch.device) -> Sequence[Example | RecordedExample]:
        """What goes through the model at once. Recorded calls go one by one, as they were made."""
        if calls := [each for each in drawn.windows if isinstance(each, RecordedCall)]:
            return [call.example(device) for call in calls]
        assert self.encoder is not None
        windows = [each for each in drawn.windows if isinstance(each, Window)]
        size, spec = self.size(drawn.step), self.encoder.spec
        starts = range(0, len(windows), size)
        return [to_example(windows[at : at + size], spec, self.settings, device) for at in starts]
