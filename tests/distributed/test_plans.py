"""Models that are divided by diffusers' `_cp_plan`, beside one process."""

import diffusers
import pytest
import torch.distributed as dist

import foveate
from tests import oracle, processes, zoo
from tests.integrations.test_every_model import REUSING, sample

pytestmark = processes.cpu_ranks
PLANNED = "ChronoEdit", "Helios", "LTX2Video", "LTXVideo", "MiniMaxH3", "PAN2"


def matches(name, group, layout):
    (model, inputs), settings = zoo.build(name), {"keep": 0.3, "dispatch": "sparse"}
    with foveate.apply(model, **settings):
        want = zoo.gradients(model, inputs)
    model.enable_gradient_checkpointing()
    with foveate.apply(model, **settings, group=group, layout=layout) as handle:
        out, gradient = zoo.gradients(model, inputs)
    dist.all_reduce(gradient)
    errors = oracle.error(out, want[0]), oracle.error(gradient / group.size(), want[1])
    assert max(errors) < 1e-4 and handle.report().bytes_sent, (name, layout, errors)


def reuses(name, group):
    model, inputs = zoo.build(name)
    want = sample(name, model, inputs)
    with foveate.apply(model, **REUSING, group=group) as handle, handle.request(16):
        assert oracle.error(sample(name, model, inputs), want) < 0.2
    assert handle.report().request.forecast_steps and handle.report().sparse_calls


def refusals(group):
    with pytest.raises(ValueError, match="MochiTransformer3DModel, which has no _cp_plan"):
        foveate.apply(zoo.build("Mochi")[0], group=group)
    model, inputs = zoo.build("Wan")
    with foveate.apply(model, group=group), pytest.raises(ValueError, match="FirstBlockCache"):
        model.enable_cache(diffusers.FirstBlockCacheConfig())
        model(**inputs)
    with pytest.raises(ValueError, match="FirstBlockCache"):
        foveate.apply(model, group=group)


def check_all():
    dist.init_process_group("gloo")
    for name in PLANNED:
        for layout in ("heads", "sequence"):
            matches(name, dist.group.WORLD, layout)
    reuses("MiniMaxH3", dist.group.WORLD)
    refusals(dist.group.WORLD)
    dist.destroy_process_group()


def test_two_ranks_match_one_process_or_are_refused_by_name():
    assert processes.as_ranks(2, check_all) == [0, 0]
