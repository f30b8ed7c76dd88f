import json
from typing import Annotated, Any

from typer import Option

from foveate.cli import options
from foveate.cli.tables import print_table


def plan(
    model: Annotated[
        str,
        Option(
            help="A run, a diffusers folder, a hub id, a preset, Wan-1.3B, Wan-14B, HunyuanVideo "
            "or CogVideoX-5B."
        ),
    ] = "Wan-14B",
    tokens: Annotated[
        int, Option(min=1, max=10**8, help="The number of tokens in the video.")
    ] = 75_600,
    ranks: Annotated[
        list[int] | None,
        Option(
            min=1, max=512, help="How many GPUs share the video, 8 by default. May be repeated."
        ),
    ] = None,
    train: Annotated[
        bool,
        Option("--train/--generate", help="Project a training step, or a denoising step with CFG."),
    ] = False,
    keep: Annotated[
        float | None, Option(help="The keep ratio. The default is a run's own, or else 0.1.")
    ] = None,
    remote_keys: Annotated[
        float | None, Option(help="The largest share of other ranks' keys that a rank may fetch.")
    ] = None,
    cluster: Annotated[
        str | None,
        Option(
            help="A file from `foveate cluster`. The default is nodes of 8 GPUs, joined at 200 "
            "Gbit/s."
        ),
    ] = None,
    papers: Annotated[
        bool,
        Option(
            "--papers",
            help="Project the models and cluster sizes of the DSV and DiTango papers instead.",
        ),
    ] = False,
    as_json: Annotated[
        bool, Option("--json", help="Print JSON, which also says which rank gets each head.")
    ] = False,
) -> None:
    """Choose a parallel layout for a model and a cluster, and project its time and memory."""
    from foveate.bench.projection import PAPERS, Setup, find_shape, project
    from foveate.policy.cluster import Cluster
    from foveate.policy.config import Config

    Config(keep=keep, remote_keys=remote_keys)
    known = Cluster.load(cluster)
    cases = PAPERS if papers else [(model, tokens, count, train) for count in ranks or [8]]
    plans = [
        project(Setup(find_shape(name), length, count, trains, known), keep, remote_keys)
        for name, length, count, trains in cases
    ]
    if as_json:
        document = {"format": "foveate-plan", "version": 1, "projections": plans}
        print(json.dumps(document | {"cluster": known.model_dump(mode="json")}))
        return
    for each in plans:
        _print(each, known.card.memory_gib)
    options.tell(
        f"These are projections, from kernel times measured on {known.card.name} and links of "
        f"{known.inside_gb:g} GB/s from a GPU and {known.between_gb:g} GB/s from a node."
    )


def _print(found: dict[str, Any], memory: float) -> None:
    dense = min(row["step_seconds"] for row in found["rows"] if row["name"].startswith("dense"))
    rows = [
        (
            row["name"],
            ", ".join(f"{name} ×{count}" for name, count in row["layouts"].items()),
            f"{row['attention_seconds']:.2f}",
            f"{row['step_seconds']:.2f}",
            f"{dense / row['step_seconds']:.2f}×",
            f"{row['between_nodes_gb']:.1f}",
            f"{row['memory_gib']:.1f}" + (" (too much)" if row["memory_gib"] > memory else ""),
        )
        for row in found["rows"]
    ]
    step = "training step" if found["trains"] else "guided denoising step"
    title = "Projected {step}: {model}, {tokens:,} tokens, keep {keep:.2g}, {ranks} GPUs in {nodes}"
    columns = ("", "layout", "attention s", "step s", "speed", "GB between nodes", "GiB a GPU")
    print_table(
        title.format(step=step, **found) + " node" + "s" * (found["nodes"] > 1), columns, rows
    )
