import time
from itertools import pairwise
from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options


@options.grouped(loading=options.LOADING, video=options.VIDEO, attention=options.SAMPLING)
def generate(
    model: options.Model,
    prompt: Annotated[str, Option(help="What the video shows.")],
    out: Annotated[Path, Option(help="The .mp4 file to write.")],
    lora: options.Lora = None,
    calibration: options.Calibration = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = None,
    *,
    loading: options.Flags,
    video: options.Flags,
    attention: options.Flags,
) -> None:
    """Make a video from a prompt."""
    if out.suffix.lower() != ".mp4" or out.is_dir():
        raise ValueError(f"--out must name an .mp4 file, not {out}")
    from foveate import ranks
    from foveate.data.video import write_video
    from foveate.files import check_writable
    from foveate.generate.loading import load_sampler
    from foveate.integrations.apply import calibrated

    with ranks.launched(timeout):
        sampler = load_sampler(model, *lora or (), image="image" in video, **loading)
        settings = calibrated(sampler.attention, calibration, attention)
        request = sampler.request(prompt=prompt, seed=seed, **video)
        ranks.first(lambda: check_writable(out.parent))
        times = [time.perf_counter()]
        sampler.prepare(request)
        times.append(time.perf_counter())
        with sampler.accelerated(*settings) as handle:
            latents = sampler.denoise(request)
        times.append(time.perf_counter())
        ranks.first(lambda: write_video(out, sampler.decode(latents, request), sampler.fps))
        times.append(time.perf_counter())
    spent = "The prompt took {:.1f} s, denoising {:.1f} s, and decoding {:.1f} s"
    spent = spent.format(*(end - start for start, end in pairwise(times)))
    options.tell(f"{handle.report()}\n\n{spent}\nThe video is {out}")
