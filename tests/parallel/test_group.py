"""Real processes on gloo, each checked against the same model in one process."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import foveate
from foveate import ranks
from foveate.sparsity import table
from tests import processes, wans
from tests.models import test_hunyuan as hunyuan

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="ranks cannot share one GPU")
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
    return many


def recording():
    """The collectives that this rank calls, with the sizes of each all-to-all."""
    calls = []

    def noted(name, real):
        def call(*arguments, **keywords):
            calls.append((name, *arguments[2:4]))
            return real(*arguments, **keywords)

        setattr(dist, name, call)

    for name in ("all_to_all_single", "all_reduce", "all_gather"):
        noted(name, getattr(dist, name))
    return calls


def layouts(group):
    group_size, calls = group.size(), recording()
    heads = {2: 3, 3: 4, 4: 3, 8: 12}[group_size]
    for settings in ({}, SPARSE):
        model = wans.transformer(num_attention_heads=heads, num_layers=1)
        matches(group, model, wans.inputs((1, 1, 103)), settings)
        matches(group, hunyuan.transformer(), hunyuan.inputs(), settings)

    # NCCL pairs calls by their order alone, and each size sent must be the size expected.
    everyone = [None] * group_size
    dist.all_gather_object(everyone, calls, group=group)
    assert any(name == "all_to_all_single" for name, *_ in calls)
    for same in zip(*everyone, strict=True):
        assert len({name for name, *_ in same}) == 1
        if same[0][0] == "all_to_all_single":
            arriving, sent = (torch.tensor([call[i] for call in same]) for i in (1, 2))
            assert torch.equal(arriving, sent.T)


def features(group):
    given = wans.inputs((3, 6, 9), batch=2)
    matches(group, wans.transformer(), given, {"mass": 0.4, "dispatch": "sparse"})
    matches(group, wans.transformer(), {**given, "timestep": 999 * torch.rand(2, 162)}, SPARSE)

    def checkpoint_and_compile(model):
        model.enable_gradient_checkpointing()
        model.compile_repeated_blocks(fullgraph=True, backend="aot_eager")

    learned = {**SPARSE, "selector": "learned", "recall": 0.3}
    model = wans.transformer(num_layers=1)
    assert matches(group, model, given, learned, 5, checkpoint_and_compile).report().sparse_calls

    table.costs = lambda work: table.Costs(0.25 + 0.1 * group.rank())
    pipe = wans.pipeline()
    with foveate.apply(pipe, tolerance=1.0):
        want = wans.sample(pipe, steps=6)
    handle = foveate.apply(pipe, group=group, tolerance=1.0)
    torch.testing.assert_close(wans.sample(pipe, steps=6), want)
    assert handle.report().sparse_calls > 0

    with pytest.raises(ValueError, match="different encoder_hidden_states"):
        wans.sample(pipe, seed=group.rank())
    with pytest.raises(ValueError, match="different shapes"):
        wans.sample(pipe, (3, 6, 9 + group.rank()))
    foveate.apply(pipe, group=group, keep=0.1 * (1 + group.rank()))
    with pytest.raises(ValueError, match="different settings"):
        wans.sample(pipe)


def replicas(group):
    """Two replicas of two ranks each under FSDP2, beside one process with both videos."""
    own, _ = dist.new_subgroups(2)
    alone, given = wans.transformer(), wans.inputs(batch=2)
    model = copy.deepcopy(alone)
    for module in (*model.blocks, model):
        fully_shard(module)
    foveate.apply(alone, **SPARSE), foveate.apply(model, group=own, **SPARSE)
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
    with ranks.launched(60):
        for check in checks:
            torch.manual_seed(0)
            check(dist.group.WORLD)


@pytest.mark.parametrize(
    ("count", "checks"),
    [(2, [layouts]), (3, [features, layouts]), (4, [replicas, layouts]), (8, [layouts])],
)
def test_ranks_match_one_process(count, checks):
    assert processes.as_ranks(count, run_all, *checks) == [0] * count


def outlive_a_rank():
    with ranks.launched(20):
        torch.manual_seed(0)
        model = wans.transformer()
        foveate.apply(model, group=dist.group.WORLD)
        if ranks.rank() == 1:
            model.blocks[1].register_forward_pre_hook(lambda *_: os._exit(9))
        model(**wans.inputs())


def test_a_rank_that_dies_ends_the_job():
    assert processes.as_ranks(2, outlive_a_rank, timeout=60) == [1, 9]


def test_what_is_no_group_is_refused():
    with pytest.raises(TypeError, match="must be a process group"):
        foveate.apply(wans.transformer(), group=2)
