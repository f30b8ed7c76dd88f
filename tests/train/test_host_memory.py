"""What a rank holds in host memory while it loads and shards a model."""

import re
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from foveate import ranks
from foveate.pipelines import spec_for
from foveate.train import weights
from foveate.train.settings import new_job
from tests import processes, wans
from tests.train.test_trainer import on_cpu


def own_bytes():
    """Without mapped files, whose pages all ranks share and the system can drop."""
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def note_peak(folder, tune):
    def watch():
        while not done.wait(0.002):
            seen.append(own_bytes())

    with ranks.launched(120):
        job = new_job({"model": str(folder), "tune": tune})
        corpus = SimpleNamespace(encoder=SimpleNamespace(spec=spec_for(str(folder))))
        seen, done = [own_bytes()], threading.Event()
        threading.Thread(target=watch, daemon=True).start()
        model = weights.build(job, corpus, torch.device("cpu"))
        done.set()
        whole = sum(weight.nbytes for weight in model.parameters())
        peak = max(*seen, own_bytes()) - seen[0]
        (folder / f"peak-{ranks.rank()}").write_text(str(peak / whole))


@on_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("tune", "stored"), [("full", torch.bfloat16), ("lora", torch.float32)])
def test_none_of_four_ranks_holds_the_whole_model(tmp_path, tune, stored):
    pipe = wans.whole_pipeline()
    shape = {"num_attention_heads": 4, "attention_head_dim": 128, "ffn_dim": 3072}
    pipe.transformer = wans.transformer(num_layers=16, **shape).to(stored)
    pipe.save_pretrained(tmp_path)
    assert processes.as_ranks(4, note_peak, tmp_path, tune) == [0] * 4
    # On a CPU a rank's shard, which is a quarter, stays in host memory too.
    shares = [float((tmp_path / f"peak-{rank}").read_text()) for rank in range(4)]
    assert 0.25 <= min(shares) <= max(shares) < 0.5
