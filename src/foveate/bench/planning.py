"""How long the CPU takes to plan: a denoising step, and the layouts of a large cluster."""

import dataclasses
import time

import numpy as np
import torch

from foveate.bench.balance import skewed
from foveate.devices import milliseconds
from foveate.kernels import GROUP
from foveate.ops.backends import HOPPER
from foveate.policy import costs, generation
from foveate.policy.balance import shard_sizes
from foveate.policy.cluster import Cluster
from foveate.policy.config import Config
from foveate.policy.forecasts import Forecasts
from foveate.policy.generation import History, StepInfo
from foveate.policy.layer_history import LayerHistory
from foveate.policy.layout_costs import Block, Job
from foveate.policy.layouts import choose
from foveate.policy.plans import Learnt
from foveate.policy.setup import CallRole, Rules, Setup
from foveate.policy.shapes import CallShape, Device
from foveate.policy.sigmas import Schedule, distance
from foveate.policy.splits import all_splits
from foveate.policy.storage import Storage


def step_milliseconds(layers: int = 60, heads: int = 40) -> float:
    """The time to plan the fourth of 50 steps with CFG.

    That is the slowest case, since every layer may anchor and the plan looks furthest ahead.
    """
    sigmas = tuple(5 * t / (1 + 4 * t) for t in np.linspace(1, 0, 50, endpoint=False).tolist())
    shape = CallShape(layers, heads, 128, 350e6, 1, 75_600, 0, 2)
    estimate = costs.estimate(shape, Device(HOPPER, 5.7e14, 80 * 2**30))
    learnt, storage = Learnt(1.0, (None,) * layers, (None,) * layers), Storage(2, (), 1, layers)
    setup = Setup(
        Config(), Rules(), estimate, learnt, heads, storage=storage, share_across_cfg=True
    )
    measured = dataclasses.replace(
        LayerHistory.unknown(layers, heads),
        head_mse=np.array([skewed(heads, layer) for layer in range(layers)]) / 1000,
        measured_at=distance(np.full(layers, sigmas[2])),
    )
    history = History(1.0, Forecasts(sigmas[:3], roughness=10.0))
    step, calls = StepInfo(3, sigmas[3:], Schedule()), [CallRole(1, 0)] * 2

    def plan() -> None:
        forecast, _ = generation.plan_forecast(
            setup.config, setup.rules, setup, history, step, None
        )
        generation.plan_attention(setup, measured, forecast, 3, calls, smooth=True)

    plan()
    return milliseconds(plan, torch.device("cpu"))


def layout_seconds(ranks: int = 128, layers: int = 42) -> float:
    nodes, shards = tuple(rank // 8 for rank in range(ranks)), shard_sizes(520_000, ranks, GROUP)
    job, start = Job(Cluster(), nodes, shards, 1, 256, 2, backward=True), time.perf_counter()
    for layer in range(layers):
        choose(job, Block(24, skewed(24, layer)), all_splits(ranks))
    return time.perf_counter() - start
