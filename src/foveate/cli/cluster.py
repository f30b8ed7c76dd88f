from pathlib import Path
from typing import Annotated, Any

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table
from foveate.progress import is_speaker


def cluster(
    out: Annotated[Path, Option(help="The cluster file to write.")] = Path("cluster.json"),
    grid: Annotated[
        str | None,
        Option(
            help="The size of the test video in tokens, as TxHxW. On a GPU the default is 21x45x80."
        ),
    ] = None,
    heads: Annotated[int, Option(min=1, help="The number of heads in the test attention.")] = 12,
    head_dim: Annotated[
        list[int] | None,
        Option(
            min=1,
            max=256,
            help="A head size whose kernels are timed, 128 by default. May be repeated. The "
            "layouts are checked with the first.",
        ),
    ] = None,
    keep: Annotated[float, Option(help="The keep ratio of the sparse checks.")] = 0.1,
    share_gpu: Annotated[
        bool,
        Option(
            "--share-gpu",
            help="Run all ranks on one GPU. This checks the results, and its times mean nothing.",
        ),
    ] = False,
    timeout: options.Timeout = None,
) -> None:
    """Under torchrun, measure a cluster's links, and check and time each parallel layout."""
    size: Any = grid and options.numbers("--grid", grid, "21x45x80")
    from foveate import ranks
    from foveate.bench import layouts, suite
    from foveate.devices import best_device
    from foveate.files import prepare_output
    from foveate.policy.config import Config

    Config(keep=keep)
    if size and not all(size):
        raise ValueError(f"each side of --grid must be at least 1, and it is {grid}")
    with ranks.launched(timeout, share_gpu):
        if not ranks.joined():
            raise ValueError(
                "start this command with torchrun on every node, as `torchrun ... -m foveate "
                "cluster`"
            )
        ranks.first(lambda: prepare_output(out))
        size = size or (suite.WAN_720P if best_device().type == "cuda" else (4, 16, 16))
        found = layouts.survey(head_dim or [128])
        ranks.first(lambda: found.save(out))
        rows = layouts.check_layouts(found, size, heads, (head_dim or [128])[0], keep)
    if is_speaker():
        _print(found, rows, size)
        print(f"The cluster file is {out}; pass it to other commands as --cluster")
    if wrong := [f"{row['attention']} {row['layout']}" for row in rows if not row["matches"]]:
        raise ArithmeticError(f"these layouts differ from one process: {', '.join(wrong)}")


def _print(found: Any, rows: list[dict[str, Any]], grid: tuple[int, ...]) -> None:
    print(f"{len(found.nodes)} ranks on {len(set(found.nodes))} nodes, with {found.card.name}")
    for kind, each in (("inside", "GPU inside a node"), ("between", "node, between nodes")):
        if f"{kind}_gb" in found.model_fields_set:
            speed, latency = getattr(found, f"{kind}_gb"), getattr(found, f"{kind}_latency_ms")
            print(f"{speed:.3g} GB/s for a {each}, at a latency of {latency:.3f} ms")
    cells = [
        (
            f"{row['attention']}, {row['layout']}",
            f"{row['error']:.1e}" + ("" if row["matches"] else " WRONG"),
            *(f"{row[name]:.1f}" for name in ("ms", "projected_ms")),
            *(f"{row[name] / 1e6:.1f}" for name in ("bytes", "projected_bytes")),
        )
        for row in rows
    ]
    title = f"One block's attention at {'×'.join(map(str, grid))}, forward and backward"
    print_table(title, ("", "error", "ms", "projected", "MB sent", "projected"), cells)
