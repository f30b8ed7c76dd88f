"""The bytes of sequence-wise exchange on a trained model, and what a cap on them costs.

    torchrun --nproc-per-node 8 tools/remote_keys.py MODEL

The ranks share one GPU. Bytes are those of a forward pass at keep 0.1, selection included, over
those of the dense ring. The error is that of the output, against dense attention.
"""

import itertools
import sys

import torch
import torch.distributed as dist

import foveate
from foveate import ranks
from foveate.bench.trained import trained_inputs
from foveate.devices import best_device
from foveate.generate.samplers import load_sampler
from foveate.ops.dense import dense_attention
from foveate.sparsity.predictor import fitted, moments

GRID, HEADS = (32, 16, 32), 24


@torch.no_grad()
def run(
    inputs: list[torch.Tensor], group: object, stretch: float, low_rank: bool, **settings: object
) -> tuple[torch.Tensor, float]:
    module = foveate.VideoAttention(1, *inputs[0].shape[2:])
    with foveate.apply(module, group=group, layout="sequence", **settings) as handle:
        learner = handle._patches[""].engine.dispatcher.learner
        learner.stretch = stretch
        if low_rank:
            weights = fitted(moments(*inputs[:2], 0), 32).to(inputs[0].device)
            learner.untrained = learner.untrained._replace(weights=weights)
        module.begin(inputs[0], GRID)
        out = module.end(module[0](*map(module.shard, inputs)).flatten(2))
    return out, ranks.tally(handle.report().bytes_sent)[0]


def main() -> None:
    with ranks.launched(share_gpu=True):
        made = ranks.first(
            lambda: [x.cpu() for x in trained_inputs(load_sampler(sys.argv[1]), GRID, HEADS)]
        )
        inputs = [x.to(best_device()) for x in made]
        exact = dense_attention(*inputs).flatten(2).float()
        for count in (2, ranks.count()):
            group, _ = dist.new_subgroups(count)
            _, ring = run(inputs, group, 1, False, dispatch="dense")
            cases = [
                (1, False, None),
                (16, True, None),
                *itertools.product([16], [False], (None, 0.5, 0.25, 0.1)),
            ]
            for stretch, low_rank, cap in cases:
                out, sent = run(
                    inputs, group, stretch, low_rank, dispatch="sparse", remote_keys=cap
                )
                error = (out - exact).norm() / exact.norm()
                if ranks.rank() == 0:
                    print(
                        f"{count} ranks, {stretch=}, {low_rank=}, {cap=}:",
                        f"{sent / ring:.1%} of the ring's bytes, error {error:.4f}",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
