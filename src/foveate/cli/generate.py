from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options


def generate(
    model: options.Model,
    prompt: Annotated[str, Option(help="What the video shows.")],
    out: Annotated[Path, Option(help="The .mp4 file to write.")],
    lora: options.Lora = None,
    negative_prompt: options.NegativePrompt = "",
    seed: options.Seed = 0,
    frames: options.Frames = None,
    height: options.Height = None,
    width: options.Width = None,
    steps: options.Steps = None,
    guidance: options.Guidance = None,
    keep: options.Keep = None,
    mass: options.Mass = None,
    tail: options.Tail = None,
    selector: options.Selector = None,
    dispatch: options.Dispatch = None,
    tolerance: options.Tolerance = None,
    backend: options.Backend = None,
) -> None:
    """Make a video from a prompt."""
    if out.suffix.lower() != ".mp4" or out.is_dir():
        raise ValueError(f"--out must name an .mp4 file, not {out}")
    from foveate import ranks
    from foveate.data.video import write_video
    from foveate.files import check_writable
    from foveate.generate.samplers import load_sampler

    with ranks.launched():
        sampler = load_sampler(model, lora)
        attention = options.attention_config(
            sampler.attention,
            keep=keep, mass=mass, tail=tail, selector=selector,
            dispatch=dispatch, tolerance=tolerance, backend=backend,
        )  # fmt: skip
        request = sampler.request(
            prompt=prompt, negative_prompt=negative_prompt, seed=seed,
            frames=frames, height=height, width=width, steps=steps, guidance=guidance,
        )  # fmt: skip
        ranks.first(lambda: check_writable(out.parent))
        with sampler.accelerated(attention) as handle:
            latents = sampler.denoise(request)
        ranks.first(lambda: write_video(out, sampler.encoder.decode(latents), sampler.fps))
    options.tell(f"{handle.report()}\nThe video is {out}")
