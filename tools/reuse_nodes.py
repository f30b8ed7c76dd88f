"""Bytes between two nodes in generation: reuse beside the dense layouts, and its fidelity.

    torchrun --nproc-per-node 8 tools/reuse_nodes.py MODEL
    python tools/two_nodes.py --ranks 4 --delay-ms 2 -- tools/reuse_nodes.py MODEL --prompts 10

The ranks share one GPU, and each half counts as a node. PSNR is to one process's dense video. Times
mean something only where a slow link sets them, as in the second command.
"""

import argparse
import dataclasses
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import foveate
from foveate import ranks
from foveate.generate.fidelity import psnr
from foveate.generate.samplers import Request, Sampler, load_sampler
from foveate.parallel.cluster import Cluster
from foveate.progress import say

# Each one's name, its layout, and the nodes that it is told of.
DENSE = (
    ("flat ring", "sequence", 1),
    ("two-level ring", "sequence", 2),
    ("head exchange", "heads", 2),
    ("heads inside, ring between", "heads:4", 2),
)


class Outcome(NamedTuple):
    """`megabytes` go between the halves. It and `seconds` are for one step."""

    latents: Any
    megabytes: float
    seconds: float

    def __str__(self) -> str:
        return f"{self.megabytes:.1f} MB and {self.seconds:.2f} s a step"


def run(sampler: Sampler, request: Request, nodes: int, **settings: Any) -> Outcome:
    half, group = ranks.count() // 2, ranks.everyone()
    with tempfile.TemporaryDirectory() as folder:
        Cluster(ranks_per_node=ranks.count() // nodes).save(file := Path(folder) / "cluster.json")
        with foveate.apply(sampler.pipeline, group=group, cluster=file, **settings) as handle:
            ranks.tally(0)  # all start together
            start = time.perf_counter()
            latents = sampler.denoise(request)
            seconds = time.perf_counter() - start
    sent = handle._patches[""].engine.context.everyone.sent
    across = sum(size for rank, size in sent.items() if rank // half != ranks.rank() // half)
    return Outcome(latents, ranks.tally(across)[0] / request.steps / 1e6, seconds / request.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--prompts", type=int, nargs="+", default=range(10, 16))
    given = parser.parse_args()
    with ranks.launched(share_gpu=True):
        sampler = load_sampler(given.model)
        requests = [sampler.request(prompt=sampler.prompts[n], seed=n) for n in given.prompts]
        one, few = (dataclasses.replace(requests[0], steps=steps) for steps in (1, 3))
        run(sampler, one, 2, dispatch="sparse", layout="heads:4")  # compiles the kernels
        for name, layout, nodes in DENSE:
            run(sampler, one, nodes, dispatch="dense", layout=layout)
            say(f"Dense, {name}: {run(sampler, few, nodes, dispatch='dense', layout=layout)}")
        for request in requests:
            # Forced, since ranks that share a card cannot time it.
            found = run(sampler, request, 2, dispatch="sparse", reuse=True)
            if ranks.rank() == 0:
                decibels = psnr(sampler(request), sampler.decode(found.latents, request))
                say(f"Reuse, prompt {request.seed}: {found}, {decibels:.1f} dB")


if __name__ == "__main__":
    main()
