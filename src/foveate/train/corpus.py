"""A job's clips, surveyed and encoded, and the steps that were sampled from its prompts."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from foveate import ranks
from foveate.data import runs
from foveate.data.cache import Cache, Item
from foveate.data.clips import Bucket, Survey, survey
from foveate.data.codec import Codec
from foveate.data.encoders import Encoder
from foveate.data.manifest import Clip
from foveate.files import read_json, write_json
from foveate.pipelines import spec_for
from foveate.progress import say
from foveate.train import trajectories
from foveate.train.settings import Job

_FORMAT = "foveate-clips", 1
_CODEC_CLIPS = 64
_PROMPTS = 16
_PROMPTS_PER_HELD_OUT = 10


class Corpus(NamedTuple):
    """`texts` has the cache's entry for each caption, for the sample prompts and for no text."""

    encoder: Encoder
    training: list[Item]
    held_out: list[Item]
    texts: dict[str, Path]
    main_bucket: Bucket
    prompts: tuple[str, ...]


def prepare(
    clips: list[Clip], run: Path, job: Job, resumed: bool, prompts: Sequence[str] = ()
) -> Corpus:
    """`prompts` are for distilling, which needs no clips then."""
    data, prompts = job.settings.data, list(dict.fromkeys(prompts))
    cache = Cache(Path(data.cache) if data.cache else run / runs.CACHE)
    found = survey(clips, data, cache.inspect) if clips else Survey([], [], [])
    if clips and found.main_bucket.frames == 1 and spec_for(job.pipeline).NEEDS_IMAGE:
        raise ValueError(
            "these are all pictures, and this model is given its first frame; add videos"
        )
    marks = cache.marks([piece.clip for piece in found.training], prompts)
    if resumed:
        ranks.first(lambda: _compare(run, marks))
    elif job.pipeline is None:
        ranks.first(lambda: _codec(job, found).save(run / runs.CODEC))
    encoder = runs.encoder_of(job.pipeline, run)
    requests = trajectories.requests_for(prompts, job, encoder) if prompts else []
    pieces = found.training + found.held_out
    captions = dict.fromkeys([*(piece.clip.caption for piece in pieces), *prompts])
    texts = cache.texts(encoder, [*captions, *job.settings.log.prompts, ""])
    items, split = cache.items(encoder, pieces, data.fps, texts), len(found.training)
    training, held_out = items[:split], items[split:]
    if requests:
        sampled = trajectories.sampled_items(requests, job, encoder, cache, texts)
        spared = min(data.held_out, len(prompts) // _PROMPTS_PER_HELD_OUT)
        split = len(sampled) - spared * job.settings.sampling.videos
        training, held_out = training + sampled[:split], held_out + sampled[split:]
    ranks.first(lambda: write_json(run / runs.CLIPS, *_FORMAT, {"marks": marks}))
    main = training[-1].bucket if requests else found.main_bucket
    return Corpus(encoder, training, held_out, texts, main, tuple(captions)[:_PROMPTS])


def _codec(job: Job, found: Survey) -> Codec:
    if job.base is not None:
        return Codec.load(Path(job.base) / runs.CODEC)
    some = found.training[:: -(-len(found.training) // _CODEC_CLIPS)]
    return Codec.fit(piece.read(job.settings.data.fps) for piece in some)


def _compare(run: Path, marks: list[str]) -> None:
    """A mended caption or a few more clips are told. Another data set is refused."""
    before = set(read_json(run / runs.CLIPS, *_FORMAT)["marks"])
    gone, new = len(before - set(marks)), len(set(marks) - before)
    if gone > len(before) / 2:
        raise ValueError(
            f"{run} was trained on other clips or captions ({gone} of its {len(before)} are "
            "changed or gone); choose another folder, with this run as --model"
        )
    if gone or new:
        say(f"The clips have changed: {gone} are changed or gone, and {new} are changed or new")
