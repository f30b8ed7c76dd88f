from pathlib import Path
from typing import Annotated

from typer import Option

from foveate.cli import options


def doctor(
    out: Annotated[
        Path | None, Option(help="Save the times in this file, for the option --costs.")
    ] = None,
    attention_backend: Annotated[
        str | None, Option(help="Also time this dense kernel of diffusers, such as sage.")
    ] = None,
) -> None:
    """Check and time each sparse kernel on this GPU, and say when sparse attention is faster."""
    from foveate.devices import best_device
    from foveate.files import prepare_output
    from foveate.progress import bar
    from foveate.runtime import doctor as job

    kernels: dict[str, job.DenseKernel] = {}
    if attention_backend is not None:
        from foveate.generate.additions import dense_kernel_named

        kernels[attention_backend] = dense_kernel_named(attention_backend)
    if out is not None:
        prepare_output(out)
    with bar("Checking and timing", len(job.candidates())) as advance:
        diagnosis = job.examine(best_device(), kernels, advance)
    for line in diagnosis.lines:
        options.tell(line)
    if out is not None:
        if diagnosis.timings is None:
            raise ValueError(f"{out} was not written, since no sparse kernel was timed on a GPU")
        diagnosis.timings.save(out)
        options.tell(f"The times are in {out}. Pass that file as --costs, or as costs= to apply.")
