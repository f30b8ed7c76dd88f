from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options

_SETTINGS = {name: flag for name, flag in options.SAMPLING.items() if name != "tolerance"}


@options.grouped(loading=options.LOADING, video=options.VIDEO, attention=_SETTINGS)
def calibrate(
    model: options.Model,
    target: Annotated[
        str,
        Option(
            help="The PSNR to reach against the dense video: a number of decibels, or careful, "
            "balanced or fast.",
            parser=options.number_or_name,
            metavar="TEXT",
        ),
    ] = "balanced",
    prompt: Annotated[
        list[str] | None,
        Option(help="Give two or three prompts. The last is used only to check the result."),
    ] = None,
    out: Annotated[Path, Option(help="The file to write.")] = Path("calibration.safetensors"),
    seed: options.Seed = 0,
    timeout: options.Timeout = None,
    *,
    loading: options.Flags,
    video: options.Flags,
    attention: options.Flags,
) -> None:
    """Find the fastest settings that reach a PSNR. It takes about as long as 8 dense videos."""
    if out.suffix.lower() != ".safetensors" or out.is_dir():
        raise ValueError(f"--out must name a .safetensors file, not {out}")
    from foveate import ranks
    from foveate.files import prepare_output
    from foveate.generate.calibrate import calibrate_subject
    from foveate.generate.loading import load_subject, own_prompts
    from foveate.policy.config import Config, changed
    from foveate.runtime.calibrating import check_request

    check_request(len(prompt or options.PROMPTS), target)
    changed(Config(), **attention)  # a mistake shows before the weights load
    texts = prompt or [*own_prompts(model), *options.PROMPTS][:3]
    with ranks.launched(timeout):
        ranks.first(lambda: prepare_output(out))
        subject = load_subject(model, texts, seed, video, **loading)
        found = calibrate_subject(subject, changed(subject.config, **attention), target)
        ranks.first(lambda: found.save(out))
    options.tell(f"{found}\nThe calibration is {out}")
