"""Bytes between two nodes in generation: reuse beside the dense layouts, and its fidelity.

    torchrun --nproc-per-node 8 tools/reuse_nodes.py MODEL

The ranks share one GPU, and each half counts as a node. PSNR is to one process's dense video.
"""

import dataclasses
import sys
import tempfile
from pathlib import Path
from typing import Any

import foveate
from foveate import ranks
from foveate.generate.fidelity import psnr
from foveate.generate.samplers import Request, Sampler, load_sampler
from foveate.parallel.cluster import Cluster
from foveate.progress import say

PROMPTS = range(10, 16)


def run(sampler: Sampler, request: Request, nodes: int, **settings: Any) -> tuple[Any, float, Any]:
    """The latents, the bytes between the halves for a step, and the report."""
    half = ranks.count() // 2
    with tempfile.TemporaryDirectory() as folder:
        Cluster(ranks_per_node=ranks.count() // nodes).save(file := Path(folder) / "cluster.json")
        with foveate.apply(
            sampler.pipeline, group=ranks.everyone(), cluster=file, **settings
        ) as handle:
            latents = sampler.denoise(request)
    sent = handle._patches[""].engine.context.everyone.sent
    across = sum(size for rank, size in sent.items() if rank // half != ranks.rank() // half)
    return latents, ranks.tally(across)[0] / request.steps, handle.report()


def main() -> None:
    with ranks.launched(share_gpu=True):
        sampler = load_sampler(sys.argv[1])
        requests = [sampler.request(prompt=sampler.prompts[n], seed=n) for n in PROMPTS]
        one_step, least = dataclasses.replace(requests[0], steps=1), float("inf")
        dense = (
            ("flat ring", "sequence", 1),
            ("two-level ring", "sequence", 2),
            ("heads", "heads", 2),
        )
        for name, layout, nodes in dense:
            _, sent, _ = run(sampler, one_step, nodes, dispatch="dense", layout=layout)
            say(f"Dense, {name}: {sent / 1e6:.1f} MB a step")
            least = min(least, sent)
        for request in requests:
            # Forced, since ranks that share a card cannot time it.
            latents, sent, report = run(sampler, request, 2, dispatch="sparse", reuse=True)
            if ranks.rank() == 0:
                decibels = psnr(sampler(request), sampler.encoder.decode(latents).cpu())
                say(f"Prompt {request.seed}: {sent / least:.1%} of the least, {decibels:.1f} dB")
        say(str(report))


if __name__ == "__main__":
    main()
