from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options


@options.grouped(loading=options.LOADING, video=options.VIDEO, attention=options.SAMPLING)
def generate(
    model: options.Model,
    prompt: Annotated[str, Option(help="What the video shows.")],
    out: Annotated[Path, Option(help="The .mp4 file to write.")],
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
    from foveate.files import prepare_output
    from foveate.generate.loading import load_subject
    from foveate.generate.stages import timed_stages
    from foveate.integrations.apply import calibrated
    from foveate.policy.config import Config

    calibrated(Config(), calibration, attention)  # a mistake shows before the weights load
    with ranks.launched(timeout):
        ranks.first(lambda: prepare_output(out))
        subject = load_subject(model, [prompt], seed, video, "Generating", **loading)
        (case,) = subject.cases
        settings = calibrated(subject.config, calibration, attention, is_stored=True)
        with timed_stages(subject.pipeline) as stages:
            with subject.accelerated(*settings) as handle:
                denoised = case.denoise(None)
            frames = case.finish(denoised)
        ranks.first(lambda: write_video(out, frames, subject.fps))
    options.tell(f"{handle.report()}\n\n{stages}\nThe video is {out}")
