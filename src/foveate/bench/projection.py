"""Projects a model's step on a cluster, from measured kernel times and stated link speeds."""

from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch

from foveate.data.runs import find_model
from foveate.integrations.spec import self_attentions
from foveate.kernels import GROUP
from foveate.pipelines import spec_for
from foveate.policy import layout_costs
from foveate.policy.balance import shard_sizes
from foveate.policy.cluster import Cluster
from foveate.policy.layout_costs import Block, Job, reusing_block
from foveate.policy.layouts import choose
from foveate.policy.splits import Split, all_splits, named_splits
from foveate.predictors.learner import Learner
from foveate.runtime import stored
from foveate.train.presets import PRESETS

_RANKS_PER_NODE = 8
# Both were fitted on the steps of `foveate bench --train`. A compiled block's norms, rotary
# embedding and attention to the prompt take as long as moving its input so many times.
_ACTIVATION_MOVES = 80
_BACKWARD_MEMORY = 1.4  # over that of a block's forward pass


class Shape(NamedTuple):
    """A model's dimensions. `shares` has each block's keep ratios, if training measured them.

    Attributes:
        cross: its blocks have cross-attention. Otherwise `text` tokens join the self-attention.
    """

    name: str
    blocks: int
    heads: int
    head_dim: int
    ffn_dim: int
    cross: bool = True
    text: int = 0
    parameters: float | None = None
    shares: tuple[tuple[float, ...], ...] | None = None

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def weights_per_token(self) -> int:
        return self.blocks * self.width * ((4 + 2 * self.cross) * self.width + 2 * self.ffn_dim)

    @property
    def weights(self) -> float:
        return self.parameters or self.weights_per_token + 2 * self.blocks * self.width**2


SHAPES = {
    shape.name.lower(): shape
    for shape in (
        *(Shape(name, *preset[:4]) for name, preset in PRESETS.items()),
        Shape("Wan-1.3B", 30, 12, 128, 8960),
        Shape("Wan-14B", 40, 40, 128, 13824),
        Shape("HunyuanVideo", 60, 24, 128, 12288, False, 256, 12.8e9),
        Shape("CogVideoX-5B", 42, 48, 64, 12288, False, 226, 5.6e9),
    )
}

PAPERS = (
    ("0.8B", 32_768, 8, True),
    ("2.7B", 130_000, 32, True),
    ("30B", 260_000, 64, True),
    ("30B", 520_000, 128, True),
    ("Wan-1.3B", 75_600, 8, False),
    ("Wan-14B", 75_600, 16, False),
    ("Wan-14B", 75_600, 32, False),
    ("HunyuanVideo", 118_800, 32, False),
)
"""DSV's models in training and DiTango's in generation: tokens, ranks, and whether it trains."""


def find_shape(name: str) -> Shape:
    """`name` is one of `SHAPES`, a run, a diffusers folder or a hub id. No weights are read."""
    if name.lower() in SHAPES:
        return SHAPES[name.lower()]
    if "/" not in name and not Path(name).exists():
        known = ", ".join(shape.name for shape in SHAPES.values())
        raise ValueError(
            f"unknown model {name!r}; give a run, a folder, a hub id or one of {known}"
        )
    found = find_model(name)
    model_spec, (source, folder) = spec_for(found.pipeline).MODEL, found.place(1)
    config = model_spec.model_class.load_config(source, subfolder=folder)
    with torch.device("meta"):
        model = model_spec.model_class.from_config(config)
    names, config = list(self_attentions(model, model_spec)), model.config
    sizes = config.num_attention_heads, config.attention_head_dim
    shares = None
    if (Path(name) / stored.NAME).is_file():
        learner = Learner(stored.read_config(Path(name)), names, *sizes)
        learner.load({k.rpartition(".")[2]: x for k, x in stored.read_state(Path(name)).items()})
        if all(learner.learnt.budgets):
            shares = tuple(budget.keep for budget in learner.learnt.budgets if budget)
    ffn, cross = config.get("ffn_dim", 4 * sizes[0] * sizes[1]), "ffn_dim" in config
    text = 0 if cross else config.get("max_text_seq_length", 256)
    return Shape(name, len(names), *sizes, ffn, cross, text, model.num_parameters(), shares)


class Setup(NamedTuple):
    shape: Shape
    tokens: int
    ranks: int
    trains: bool
    cluster: Cluster

    def job(self) -> Job:
        everyone = tuple(range(self.ranks))
        nodes = self.cluster.nodes_of(everyone) or tuple(r // _RANKS_PER_NODE for r in everyone)
        shards = shard_sizes(self.tokens, self.ranks, GROUP)
        sizes = self.shape.head_dim, 2, self.shape.text
        return Job(self.cluster, nodes, shards, 1, *sizes, 1 + self.trains, self.trains)

    def other_seconds(self, job: Job) -> float:
        """The time that one pass spends outside self-attention."""
        shape, gpu, tokens = self.shape, self.cluster.card, job.shards[0] + job.text
        products = 2 * shape.weights_per_token * tokens / (1e12 * gpu.matmul_tflops)
        moved = _ACTIVATION_MOVES * job.itemsize * tokens * shape.width * shape.blocks
        return (job.forwards + 2 * job.backward) * (products + moved / (1e9 * gpu.copy_gb))

    def step_seconds(self, job: Job, attention: float) -> float:
        """The time of a denoising step with CFG, or of a training step.

        In training, FSDP's transfers of weights overlap with the computation.
        """
        one_pass = attention + self.other_seconds(job)
        if not self.trains:
            return 2 * one_pass
        speed = self.cluster.between_gb if len(set(job.nodes)) > 1 else self.cluster.inside_gb
        moved = (2 + 2 + 4) * self.shape.weights * (self.ranks - 1) / self.ranks
        return max(one_pass, moved / (1e9 * speed))

    def other_memory(self, job: Job) -> float:
        """The bytes outside attention: the weights and one block's activations.

        Training adds the optimiser's state. The input that is saved for each block is freed as
        that block's gradients are made, so only the larger of the two counts.
        """
        shape, tokens = self.shape, job.shards[0] + job.text
        working = 2 * tokens * (8 * shape.width + 2 * shape.ffn_dim)
        if not self.trains:
            return 2 * shape.weights + working
        saved = 2 * tokens * shape.width * shape.blocks
        shard = 4 * shape.weights / self.ranks  # in float32, as are Adam's two moments
        gathered = (8 if self.ranks > 1 else 2) * shape.weights / shape.blocks
        return 3 * shard + max(shard, saved) + gathered + _BACKWARD_MEMORY * working


def _row(setup: Setup, name: str, blocks: list[Block], splits: tuple[Split, ...]) -> dict[str, Any]:
    job = setup.job()
    chosen = [choose(job, block, splits) for block in blocks]
    sent = [
        layout_costs.traffic(job, b, *choice[:2]) for b, choice in zip(blocks, chosen, strict=True)
    ]
    # The other steps are forecast, and cost nothing.
    computed = 1.0 if blocks[0].far is None else layout_costs.COMPUTED_STEPS
    attention = sum(choice.seconds for choice in chosen)
    passes = 1 if setup.trains else 2 * computed
    return {
        "name": name,
        "layouts": dict(Counter(str(choice.split) for choice in chosen)),
        "heads": [choice.owned for choice in chosen],
        "attention_seconds": passes * attention,
        "step_seconds": computed * setup.step_seconds(job, attention),
        "between_nodes_gb": passes * sum(between for _, between in sent) / 1e9,
        "memory_gib": (setup.other_memory(job) + max(each.memory for each in chosen)) / 2**30,
    }


def project(setup: Setup, keep: float | None, cap: float | None) -> dict[str, Any]:
    """Foveate's plan beside the dense ones. With no `keep`, a run's own keep ratios are used."""
    shape, ranks = setup.shape, setup.ranks
    shares = (None if keep else shape.shares) or [(keep or 0.1,) * shape.heads] * shape.blocks
    dense, auto = [Block(shape.heads)] * shape.blocks, all_splits(ranks)
    sparse = [Block(shape.heads, each, cap=cap or 1.0) for each in shares]
    rows = [
        _row(setup, "dense Ulysses", dense, named_splits("heads", ranks)),
        _row(setup, "dense ring", dense, named_splits("sequence", ranks)),
        _row(setup, "dense, best layout", dense, auto),
        _row(setup, "Foveate", sparse, auto),
    ]
    if not setup.trains and not cap:
        rows.append(
            _row(setup, "Foveate with reuse", [reusing_block(shape.heads)] * shape.blocks, auto)
        )
    return {
        "model": shape.name,
        "tokens": setup.tokens,
        "ranks": ranks,
        "nodes": len(set(setup.job().nodes)),
        "trains": setup.trains,
        "keep": sum(map(sum, shares)) / shape.blocks / shape.heads,
        "rows": rows,
    }
