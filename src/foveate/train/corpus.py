"""A job's clips, surveyed and encoded, and the calls that were recorded for its prompts."""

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
from foveate.generate.requests import read_frame, request_for
from foveate.pipelines import spec_for
from foveate.progress import say
from foveate.train import trajectories
from foveate.train.recording import Recording
from foveate.train.settings import Job
from foveate.train.trajectories import Prompt

SAMPLED_PROMPTS = 2
"""The first so many prompts get sample videos during training, unless the settings name others."""

_FORMAT = "foveate-clips", 1
_CODEC_CLIPS = 64
_PROMPTS = 16


class Corpus(NamedTuple):
    """`texts` has the cache's entry for each caption, for the sample prompts and for no text.

    A pipeline that is loaded whole has no `encoder`, `texts` or `main_bucket`.
    """

    encoder: Encoder | None
    training: list[Item | Recording]
    held_out: list[Item | Recording]
    texts: dict[str, Path]
    main_bucket: Bucket | None
    prompts: tuple[str, ...]


def prepare(
    clips: list[Clip], run: Path, job: Job, resumed: bool, prompts: Sequence[Prompt] = ()
) -> Corpus:
    """`prompts` are for distilling, which needs no clips then."""
    settings, data, prompts = job.settings, job.settings.data, list(dict.fromkeys(prompts))
    cache = Cache(Path(data.cache) if data.cache else run / runs.CACHE)
    found = survey(clips, data, cache.inspect) if clips else Survey([], [], [])
    if clips and found.main_bucket.frames == 1 and spec_for(job.pipeline).NEEDS_IMAGE:
        raise ValueError(
            "these are all pictures, and this model is given its first frame; add videos, or give "
            "the pictures as --images to distil on them"
        )
    images = [Clip(image, text) for text, image in prompts if image]
    for image in images:
        read_frame(str(image.path), None)  # a bad one is named before anything is sampled
    texts_alone = [text for text, image in prompts if not image]
    marks = cache.marks([*(piece.clip for piece in found.training), *images], texts_alone)
    if resumed:
        ranks.first(lambda: _compare(run, marks))
    elif job.pipeline is None:
        ranks.first(lambda: _codec(job, found).save(run / runs.CODEC))
    captions = [piece.clip.caption for piece in (*found.training, *found.held_out)]
    shown = tuple(dict.fromkeys([*captions, *(prompt.text for prompt in prompts)]))[:_PROMPTS]
    corpus = Corpus(None, [], [], {}, None, shown)
    if job.follows_spec:
        size = _sampled_size(job, run, prompts) if prompts else found.main_bucket
        corpus = _encoded(found, run, job, cache, corpus._replace(main_bucket=size))
    if prompts:
        sampled = trajectories.recordings(trajectories.requests_for(prompts, settings), job, cache)
        spared = trajectories.held_out_count(len(prompts), data.held_out)
        split = len(sampled) - spared * settings.sampling.videos
        corpus.training.extend(sampled[:split])
        corpus.held_out.extend(sampled[split:])
    ranks.first(lambda: write_json(run / runs.CLIPS, *_FORMAT, {"marks": marks}))
    return corpus


def _sampled_size(job: Job, run: Path, prompts: Sequence[Prompt]) -> Bucket:
    """The size of the sampled videos. It raises if the model cannot take the requests."""
    with_image = [prompt for prompt in prompts if prompt.image]
    encoder = runs.encoder_of(job.pipeline, run, bool(with_image))
    if encoder.spec.NEEDS_IMAGE and len(with_image) < len(prompts):
        cure = "leave out --prompts" if with_image else "give --images in place of --prompts"
        raise ValueError(f"this model needs an image beside each prompt; {cure}")
    if with_image and encoder.spec.transformer_config.get("pos_embed_seq_len"):
        raise ValueError("this model needs a last frame too; distil it on clips, with --distil")
    given = trajectories.requests_for(prompts, job.settings)[0]
    request = request_for(encoder, runs.find_model(job.settings.model).recipe, **given)
    return Bucket(request.frames, request.height, request.width)


def _encoded(found: Survey, run: Path, job: Job, cache: Cache, corpus: Corpus) -> Corpus:
    """`corpus` with the clips that were `found`, and with the texts that training needs."""
    encoder, pieces = runs.encoder_of(job.pipeline, run), found.training + found.held_out
    sampled = *corpus.prompts[:SAMPLED_PROMPTS], *job.settings.log.prompts
    texts = cache.texts(encoder, [*(piece.clip.caption for piece in pieces), *sampled, ""])
    items, split = cache.items(encoder, pieces, job.settings.data.fps, texts), len(found.training)
    return corpus._replace(
        encoder=encoder, training=[*items[:split]], held_out=[*items[split:]], texts=texts
    )


def _codec(job: Job, found: Survey) -> Codec:
    if job.base is not None:
        return Codec.load(Path(job.base) / runs.CODEC)
    some = found.training[:: -(-len(found.training) // _CODEC_CLIPS)]
    return Codec.fit(piece.read(job.settings.data.fps) for piece in some)


def _compare(run: Path, marks: list[str]) -> None:
    """Report a few changed clips or captions, and raise if most of the data is different."""
    before = set(read_json(run / runs.CLIPS, *_FORMAT)["marks"])
    gone, new = len(before - set(marks)), len(set(marks) - before)
    if gone > len(before) / 2:
        raise ValueError(
            f"{run} was trained on other clips or captions ({gone} of its {len(before)} are "
            "changed or gone); choose another folder, with this run as --model"
        )
    if gone or new:
        say(f"The clips have changed: {gone} are changed or gone, and {new} are changed or new")
