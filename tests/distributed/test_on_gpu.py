"""Ranks that share one GPU under NCCL, each beside one process."""

import os

import pytest
import torch
import torch.distributed as dist

import foveate
from foveate import ranks
from foveate.data import runs
from foveate.devices import best_device, compute_dtype
from foveate.train.metrics import read_metrics
from foveate.train.settings import merged
from foveate.train.trainer import train
from tests import oracle, processes, wans
from tests.distributed import layouts, traces
from tests.jobs import SETTINGS
from tests.runtime import across

pytestmark = pytest.mark.gpu


def run_all(*checks):
    with ranks.launched(240, share_gpu=True), traces.checked():
        assert "nccl" in dist.get_backend_config()
        for check in checks:
            torch.manual_seed(0)
            print(f"Rank {ranks.rank()} begins {check.__name__}", flush=True)
            check(dist.group.WORLD)


def pipeline():
    pipe = wans.smooth_pipeline()
    return pipe.to(best_device(), compute_dtype(best_device()))


def forecasts(group):
    pipe, size = pipeline(), {"grid": (4, 8, 16), "steps": 14}
    want = wans.sample(pipe, **size)
    settings = {"dispatch": "sparse", "keep": 0.2, "reuse": True, "tolerance": 0.2}
    # Split CFG branches cannot share attention, so sparse calls need a larger tolerance there.
    split = {"split_guidance": True, "tolerance": 0.6}
    for where in ({"layout": "heads"}, {"layout": "sequence"}, split):
        with foveate.apply(pipe, group=group, **settings | where) as handle:
            assert oracle.error(wans.sample(pipe, **size), want) < 0.05, where
        assert handle.report().request.forecast_steps and handle.report().sparse_calls, where


@pytest.mark.parametrize(
    ("count", "checks"),
    [
        (1, [layouts.long_video]),
        (2, [layouts.long_video, layouts.cap, forecasts]),
        (4, [layouts.long_video, layouts.cap, layouts.predicted_bytes, across.frozen, forecasts]),
        (4, [layouts.changing, across.between_nodes]),
    ],
)
def test_ranks_match_one_process(count, checks):
    assert processes.as_ranks(count, run_all, layouts.every_layout, *checks) == [0] * count


def train_together(*job):
    with ranks.launched(240, share_gpu=True):
        train(*job)


def test_sharded_training_with_context_resumes_on_other_ranks(clips, tmp_path):
    changes = {"compile": False, "checkpointing": True, "log": {"every": 1}}
    given = merged(SETTINGS, changes, {"attention": {"keep": 0.9999, "layout": "sequence"}})
    train(clips, tmp_path / "one", {**given, "accumulate": 2})
    for count, more in ((4, {"steps": 3, "accumulate": 1}), (2, {"accumulate": 2})):
        job = clips, tmp_path / "many", {**given, "context": 2, **more}
        assert processes.as_ranks(count, train_together, *job) == [0] * count
    got, want = (read_metrics(tmp_path / name / runs.METRICS) for name in ("many", "one"))
    assert [x["loss"] for x in got] == pytest.approx([x["loss"] for x in want], rel=0.02)


def lose_a_rank():
    with ranks.launched(20, share_gpu=True):
        torch.manual_seed(0)
        pipe = pipeline()
        foveate.apply(pipe, group=dist.group.WORLD, layout="heads")
        if ranks.rank() == 1:
            pipe.transformer.blocks[1].register_forward_pre_hook(lambda *_: os._exit(9))
        wans.sample(pipe)


def test_a_killed_rank_ends_the_other():
    survivor, killed = processes.as_ranks(2, lose_a_rank, timeout=150)
    assert killed == 9 and survivor not in (0, None)
