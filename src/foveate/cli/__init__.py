"""The `foveate` command. Commands import their jobs when they run, so that help comes at once."""

import io
import sys
import warnings

import typer

from foveate.cli.bench import bench
from foveate.cli.calibrate import calibrate
from foveate.cli.cluster import cluster
from foveate.cli.compare import compare
from foveate.cli.data import data
from foveate.cli.demo import demo
from foveate.cli.doctor import doctor
from foveate.cli.generate import generate
from foveate.cli.plan import plan
from foveate.cli.report import report
from foveate.cli.stand_in import stand_in
from foveate.cli.study import study
from foveate.cli.train import train
from foveate.progress import printable

app = typer.Typer(
    help="Train and run video diffusion transformers faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
_FOR_USERS = demo, data, train, generate, compare, calibrate, doctor, report, plan, cluster
for command in (*_FOR_USERS, bench, stand_in, study):
    app.command()(command)


def main() -> None:
    """Run the command. What a user can mend ends in one line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # captions outrun narrow encodings
    # diffusers passes it, so a user can do nothing about it.
    warnings.filterwarnings("ignore", "The `local_dir_use_symlinks` argument")
    try:
        app()
    except (OSError, ValueError, ImportError, ArithmeticError, MemoryError) as error:
        sys.exit(f"Error: {printable(' '.join(str(error).split())) or type(error).__name__}")
    except RuntimeError as error:
        if "out of memory" in str(error) or "can't allocate memory" in str(error):
            sys.exit("Error: out of memory; try fewer frames or a smaller size")
        if "/gloo/" in str(error) or type(error).__name__.startswith("Dist"):
            cause = printable(str(error).strip().splitlines()[0])
            sys.exit(
                f"Error: another rank has failed, or did not answer within the timeout: {cause}"
            )
        raise
