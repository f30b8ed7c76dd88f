from pathlib import Path
from typing import Annotated, Any

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table
from foveate.progress import is_speaker


@options.grouped(loading=options.LOADING, video=options.VIDEO, attention=options.SAMPLING)
def compare(
    model: options.Model,
    prompt: Annotated[
        list[str] | None,
        Option(help="A prompt. May be repeated. For a run, the default is six of its captions."),
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="A file with a prompt on each line, or VBench's JSON.")
    ] = None,
    samples: Annotated[int, Option(min=1, help="How many videos to make for each prompt.")] = 1,
    out: Annotated[Path, Option(help="The folder for the videos and figures.")] = Path("compare"),
    calibration: options.Calibration = None,
    seed: options.Seed = 0,
    timeout: options.Timeout = None,
    *,
    loading: options.Flags,
    video: options.Flags,
    attention: options.Flags,
) -> None:
    """Generate with dense attention and with Foveate from the same seeds, and compare."""
    from foveate.generate.prompts import read_prompts

    texts = [*(prompt or ()), *(read_prompts(prompts) if prompts else ())]
    from foveate import ranks
    from foveate.generate import compare as job
    from foveate.generate.loading import load_subject, own_prompts
    from foveate.integrations.apply import calibrated
    from foveate.policy.config import Config

    calibrated(Config(), calibration, attention)  # a mistake shows before the weights load
    texts = texts or own_prompts(model)[:6] or [options.PROMPTS[0]]
    with ranks.launched(timeout):
        repeated = [text for text in texts for _ in range(samples)]
        subject = load_subject(model, repeated, seed, video, **loading)
        settings = calibrated(subject.config, calibration, attention, is_stored=True)
        results = job.compare_subject(subject, *settings, out)
    if is_speaker():
        print_comparison(results)
        print(f"The videos, dense on the left, {job.RESULTS} and {job.PAGE} are in {out}")


def print_comparison(results: dict[str, Any]) -> None:
    rows = [
        (
            row["prompt"],
            f"{row['dense_seconds']:.2f}",
            f"{row['seconds']:.2f}",
            f"{row['dense_seconds'] / row['seconds']:.2f}×",
            f"{row['work']:.1%}",
            "same" if row["psnr"] is None else f"{row['psnr']:.1f}",
            f"{row['ssim']:.3f}",
        )
        for row in [*results["videos"], {"prompt": "mean", **results["mean"]}]
    ]
    columns = ("prompt", "dense s", "Foveate s", "speed", "work", "PSNR dB", "SSIM")
    print_table(f"Foveate beside dense attention on {results['device']}", columns, rows)
    mean, reports = results["mean"], [row["report"] for row in results["videos"]]
    if mean["measured_error"] is not None:
        steps = "".join(block["schedule"] for report in reports for block in report["blocks"])
        print(
            "Attention was dense at {:.0%} of the steps, sparse at {:.0%} and "
            "forecast at {:.0%}".format(*(steps.count(mark) / len(steps) for mark in "AF."))
        )
        print(
            "The attention layers' mean error was {measured_error:.3f}, and "
            "{predicted_error:.3f} had been predicted".format(**mean)
        )
    if results["ranks"] > 1:
        names = "bytes_sent", "bytes_between_nodes", "dense_bytes_between_nodes"
        print(
            "A video sent {:,.1f} MB, {:,.1f} of them between nodes, where dense attention sent "
            "{:,.1f}".format(*(mean[name] / 1e6 for name in names))
        )
