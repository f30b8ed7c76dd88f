"""Real processes on gloo, each checked against the same model in one process."""

import copy
import os
import time

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import foveate
from foveate import ranks
from foveate.policy import costs
from foveate.policy.splits import all_splits
from tests import processes, wans
from tests.distributed import layouts, traces
from tests.integrations import test_hunyuan as hunyuan
from tests.runtime import across

pytestmark = processes.cpu_ranks
SPARSE = {"keep": 0.3, "dispatch": "sparse"}


def results(model, given, upstream, group=None):
    model.zero_grad()
    out = model(**given).sample
    (out * upstream).sum().div(100).backward()
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    if group is not None:
        flat = torch.cat([x.flatten() for x in found.values()])
        dist.all_reduce(flat, group=group)
        means = (flat / group.size()).split([x.numel() for x in found.values()])
        found = {name: mean.view_as(found[name]) for name, mean in zip(found, means, strict=True)}
    return {"out": out, **found}


def matches(group, model, given, settings, steps=1, prepare=lambda model: None):
    alone, upstream = copy.deepcopy(model), torch.randn_like(given["hidden_states"])
    one, many = foveate.apply(alone, **settings), foveate.apply(model, group=group, **settings)
    prepare(model)
    for _ in range(steps):
        want = results(alone, given, upstream)
        torch.testing.assert_close(
            results(model, given, upstream, group), want, rtol=1e-4, atol=1e-5
        )
        one.step(), many.step()
        torch.testing.assert_close(many.state_dict(), one.state_dict(), rtol=1e-2, atol=1e-3)
        many.load_state_dict(one.state_dict())  # or else rounding would tip a key over a threshold
    assert many.report().keep == pytest.approx(one.report().keep, rel=1e-3)
    many.remove()
    return many


def models(group):
    """12 heads on 8 ranks, 3 on 4, and 103 tokens, which leave all ranks but one with none."""
    heads, splits = {2: 3, 3: 4, 4: 3, 8: 12}[group.size()], all_splits(group.size())
    model = wans.transformer(num_attention_heads=heads, num_layers=1)
    for split, settings in ((splits[0], SPARSE), (splits[-1], {})):
        matches(group, model, wans.inputs((1, 1, 103)), {**settings, "layout": str(split)})
    for number, split in enumerate(splits):
        settings = {**(SPARSE if (number + group.size()) % 2 else {}), "layout": str(split)}
        if number % 2:
            matches(group, hunyuan.transformer(num_single_layers=0), hunyuan.inputs(), settings)
        else:
            matches(group, model, wans.inputs((3, 10, 13)), settings)


def saved_bytes(model, given):
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model(**given)
    return sum(saved.values())


def memory(group):
    model, given = wans.transformer(num_attention_heads=4), wans.inputs((4, 16, 32))
    with foveate.apply(model, **SPARSE):
        alone = saved_bytes(model, given)
    for layout in ("heads", "sequence"):
        foveate.apply(model, group=group, layout=layout, **SPARSE)
        with torch.inference_mode():
            model(**given)  # which must leave nothing behind that training cannot save
        assert saved_bytes(model, given) < 1.15 * alone / group.size()


def compiled(group):
    def compile_blocks(model):
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")

    model, settings = wans.transformer(num_layers=1), {**SPARSE, "layout": "heads"}
    matches(group, model, wans.inputs(), settings, 1, compile_blocks)


def guidance(group):
    pipe, calls = wans.pipeline(), []

    def end_guidance(pipe, step, *_):
        pipe._guidance_scale = 1.0 if step >= 3 else 5.0
        return {}

    pipe.transformer.blocks[0].register_forward_pre_hook(lambda _, x: calls.append(len(x[0])))
    # The first step shows that there are two branches. Every later one is a single pass.
    for options, passes in (({}, 7), ({"callback_on_step_end": end_guidance}, 7)):
        with foveate.apply(pipe, **SPARSE):
            want = wans.sample(pipe, steps=6, **options)
        calls.clear()
        with foveate.apply(pipe, group=group, **SPARSE, split_guidance=True) as handle:
            torch.testing.assert_close(wans.sample(pipe, steps=6, **options), want)
        assert len(calls) == passes and handle.report().sparse_calls
    assert "forward" not in vars(pipe.transformer)

    given, calls[:] = wans.inputs(batch=2), []
    with torch.no_grad():
        want = pipe.transformer(**given).sample
        foveate.apply(pipe.transformer, group=group, split_guidance=True)
        torch.testing.assert_close(pipe.transformer(**given).sample, want)
    assert calls == [2, 1]


def features(group):
    given = wans.inputs((3, 6, 9), batch=2)
    for layout in ("heads", "sequence"):
        by_mass = {"mass": 0.4, "dispatch": "sparse", "layout": layout}
        matches(group, wans.transformer(num_layers=1), given, by_mass)
    matches(group, wans.transformer(), {**given, "timestep": 999 * torch.rand(2, 162)}, SPARSE)

    def checkpoint_and_compile(model):
        model.enable_gradient_checkpointing()
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")

    learned = {**SPARSE, "selector": "learned", "recall": 0.3}
    model = wans.transformer(num_layers=1)
    settings = {**learned, "layout": "sequence"}
    assert matches(group, model, given, settings, 5, checkpoint_and_compile).report().sparse_calls

    costs.SHORTEST = 0
    pipe = wans.pipeline()
    with foveate.apply(pipe, tolerance=1.0, reuse=False):
        want = wans.sample(pipe, steps=6)
    for layout in ("heads", "sequence"):
        handle = foveate.apply(pipe, group=group, tolerance=1.0, reuse=False, layout=layout)
        torch.testing.assert_close(wans.sample(pipe, steps=6), want)
        assert handle.report().sparse_calls > 0 and f"Last layout: {layout}" in str(handle.report())

    with pytest.raises(ValueError, match="needs a multiple of 2 ranks, not 3"):
        foveate.apply(pipe, group=group, layout="heads:2")

    with pytest.raises(ValueError, match="different hidden_states"):
        wans.sample(pipe, seed=group.rank())
    with pytest.raises(ValueError, match="different shapes"):
        wans.sample(pipe, (3, 6, 9 + group.rank()))
    foveate.apply(pipe, group=group, keep=0.1 * (1 + group.rank()))
    with pytest.raises(ValueError, match="different settings"):
        wans.sample(pipe)
    foveate.apply(pipe, group=group)
    wans.sample(pipe, steps=1)
    if group.rank() == 1:
        with torch.no_grad():
            pipe.transformer.blocks[1].attn1.to_v.weight[-8:] += 0.1
    with pytest.raises(ValueError, match="different weights; load the same"):
        wans.sample(pipe)
    if group.rank() == 2:
        pipe.transformer.add_adapter(LoraConfig(r=2, target_modules=["to_v"]))
    with pytest.raises(ValueError, match="different weights or LoRAs"):
        wans.sample(pipe)


def replicas(group):
    """Two replicas of two ranks each under FSDP2, beside one process with both videos."""
    own = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replica", "context"))["context"]
    alone, given = wans.transformer(), wans.inputs(batch=2)
    model = copy.deepcopy(alone)
    for module in (*model.blocks, model):
        fully_shard(module)
    foveate.apply(alone, **SPARSE), foveate.apply(model, group=own, layout="sequence", **SPARSE)
    half = {name: x[group.rank() // 2, None] for name, x in given.items()}
    found = []
    for each, batch in ((alone, given), (model, half)):
        optimizer, norms = torch.optim.SGD(each.parameters(), 0.1), []
        for _ in range(3):
            optimizer.zero_grad()
            each(**batch, return_dict=False)[0].square().mean().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.5))
            optimizer.step()
        tensors = [*norms, *each.parameters()]
        found.append([x.full_tensor() if each is model else x for x in tensors])
    torch.testing.assert_close(*found)


def run_all(*checks):
    with ranks.launched(60), traces.checked():
        for check in checks:
            torch.manual_seed(0)
            check(dist.group.WORLD)


@pytest.mark.parametrize(
    ("count", "checks"),
    [
        (2, [models, compiled, layouts.long_video, layouts.cap, layouts.changing]),
        (3, [models, features, guidance, layouts.changing, across.frozen]),
        (
            4,
            [
                models,
                replicas,
                memory,
                layouts.predicted_bytes,
                across.moving,
                across.between_nodes,
            ],
        ),
        pytest.param(8, [models, across.frozen], marks=pytest.mark.exhaustive),
    ],
)
def test_ranks_match_one_process(count, checks):
    assert processes.as_ranks(count, run_all, layouts.every_layout, *checks) == [0] * count


def outlive_a_rank(fate, layout):
    with ranks.launched(4):
        torch.manual_seed(0)
        model = wans.transformer()
        foveate.apply(model, group=dist.group.WORLD, layout=layout)
        if ranks.rank() == 1:
            model.blocks[1].register_forward_pre_hook(lambda *_: time.sleep(fate) or os._exit(9))
        with pytest.raises(ConnectionError, match="another rank has failed") as caught:
            model(**wans.inputs())
        os._exit(7 + ("Timed out" in str(caught.value)))


@pytest.mark.parametrize(("fate", "layout", "status"), [(0, "heads", 7), (7, "sequence", 8)])
def test_a_rank_that_dies_or_stalls_ends_the_job(fate, layout, status):
    assert processes.as_ranks(2, outlive_a_rank, fate, layout, timeout=60) == [status, 9]


def test_what_is_no_group_is_refused():
    with pytest.raises(TypeError, match="must be a process group"):
        foveate.apply(wans.transformer(), group=2)
