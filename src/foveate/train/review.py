"""How a model in training is doing: its loss on held-out windows, and sample videos."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any

import torch

from foveate import ranks
from foveate.data import runs
from foveate.data.cache import Item, load
from foveate.data.encoders import Encoder
from foveate.data.runs import Recipe, Settings
from foveate.data.video import write_video
from foveate.devices import autocast, best_device
from foveate.generate.samplers import Sampler
from foveate.train.batches import Window, to_example
from foveate.train.corpus import SAMPLED_PROMPTS, Corpus
from foveate.train.recording import Recording
from foveate.train.step import Batch, Objective, loss_of


def held_out_batches(
    items: Sequence[Item | Recording],
    encoder: Encoder | None,
    settings: Settings,
    levels: int,
    objective: Objective | None = None,
) -> Iterator[tuple[Batch, bool]]:
    """This rank's batches, and whether each counts: ranks must take equally many.

    Every window meets `levels` sigmas across training's. The noise is the same in every run.
    """
    count, (replica, replicas) = len(items) * levels, settings.replica()
    for number in range(replica, math.ceil(count / replicas) * replicas, replicas):
        item = items[number % len(items)]
        share = (number % count + 0.5) / count
        if isinstance(item, Recording):
            assert objective is not None
            call = item.call(share, branch=number % levels / levels)
            yield Batch(call.example(best_device()), objective), number < count
            continue
        assert encoder is not None
        frames, normal = slice(encoder.latents.shape(*item.bucket)[1]), NormalDist().inv_cdf(share)
        window = Window.of(load(item.latents), frames, load(item.text), normal, number)
        example = to_example([window], encoder.spec, settings, best_device())
        yield Batch(example, objective or encoder.spec.loss), number < count


@torch.no_grad()
def validation_loss(
    model: Any,
    corpus: Corpus,
    settings: Settings,
    levels: int = 4,
    objective: Objective | None = None,
) -> float:
    """The mean loss on held-out data: the family's own, unless an `objective` is given."""
    batches = held_out_batches(corpus.held_out, corpus.encoder, settings, levels, objective)
    # Uncompiled, since a few passes would not repay another compilation.
    with torch.compiler.set_stance("force_eager"):
        total = sum(loss_of(model, batch) * counts for batch, counts in batches)
    return ranks.tally(float(total))[0] / (len(corpus.held_out) * levels * settings.context)


def write_samples(run: Path, step: int, model: Any, corpus: Corpus, recipe: Recipe) -> None:
    """Write sample videos. Every rank denoises, since each holds a shard of the weights."""
    assert corpus.encoder is not None
    sampler = Sampler({"transformer": model}, corpus.encoder, recipe)
    sampler.embed = lambda caption: load(corpus.texts[caption])
    for number, prompt in enumerate(
        recipe.settings.log.prompts or corpus.prompts[:SAMPLED_PROMPTS], 1
    ):
        request = sampler.request(prompt=prompt, seed=number)
        with torch.compiler.set_stance("force_eager"), autocast(sampler.device):
            latents = sampler.denoise(request, "Sampling")
        if ranks.rank() == 0:
            video = sampler.decode(latents, request)
            write_video(run / runs.SAMPLES / f"step-{step}-{number}.mp4", video, sampler.fps)
    corpus.encoder.release()
