import copy
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file
from torch._dynamo.testing import CompileCounterWithBackend

import foveate
from foveate import ranks
from foveate.cache import stash
from foveate.ops import selector
from foveate.predictors import predictor, profiler
from tests import oracle, processes, wans

LEARNED = {"selector": "learned", "dispatch": "sparse", "keep": 0.2, "recall": 0.3}


def wide_transformer():
    """Its heads are wider than a predictor, and its attention is sharp."""
    model = wans.transformer(attention_head_dim=64)
    for block in model.blocks:
        block.attn1.norm_q.weight.data *= 2
    return model


def take_steps(model, handle, steps, grid=(4, 8, 12), device="cpu"):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in steps:
        torch.manual_seed(step)
        optimizer.zero_grad()
        loss = model(**wans.inputs(grid, device=device)).sample.float().square().mean()
        if loss.requires_grad:
            loss.backward()
        optimizer.step()
        if handle is not None:
            handle.step()


def counted(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: calls.append(1) or original(*x))
    return calls


def test_stage_one_trains_the_model_exactly_as_dense_training_does():
    model = wide_transformer()
    untouched = copy.deepcopy(model)
    handle = foveate.apply(model, **{**LEARNED, "recall": 1.0})
    take_steps(model, handle, range(5))
    take_steps(untouched, None, range(5))
    torch.testing.assert_close(model.state_dict(), untouched.state_dict())
    block = handle.report().blocks[0]
    assert (block.stage, block.dense_calls) == (1, {"predictors not ready": 5})
    assert 0 < block.recall < 1 and len(block.sparsity) == 2 and "recall" in str(handle.report())


def test_blocks_switch_on_recall_and_their_predictors_keep_learning():
    model = wide_transformer()
    handle = foveate.apply(model, **LEARNED)
    take_steps(model, handle, range(4))
    before = handle.state_dict()
    assert handle.report().sparse_calls == 0
    take_steps(model, handle, range(4, 6))
    assert [(b.stage, b.sparse_calls) for b in handle.report().blocks] == [(2, 2)] * 2
    assert handle.report().blocks[0].keep == pytest.approx(0.2)
    assert not torch.equal(before["predictors"], handle.state_dict()["predictors"])


def test_gradient_steps_mend_spoilt_predictors_beside_a_frozen_model():
    model = wide_transformer().requires_grad_(False)
    handle = foveate.apply(model, **{**LEARNED, "recall": 1.0})
    take_steps(model, handle, [0])
    state = handle.state_dict()
    handle.load_state_dict({**state, "predictors": 0.05 * torch.randn_like(state["predictors"])})
    take_steps(model, handle, [1])
    spoilt = handle.report().blocks[0].recall
    take_steps(model, handle, range(2, 40))
    assert handle.report().blocks[0].recall > spoilt + 0.05


def test_a_block_whose_recall_collapses_goes_dense_visibly_and_can_return(monkeypatch):
    model, measure, recall = wide_transformer(), profiler.measure, [1.0]

    def scripted(*arguments):
        packed = measure(*arguments)
        profile = profiler.Profile.of(packed)
        profile.held.copy_(profile.best * recall[0])
        return packed

    monkeypatch.setattr(profiler, "measure", scripted)
    handle = foveate.apply(model, **{**LEARNED, "recall": 0.9})
    take_steps(model, handle, range(4), (2, 8, 8))
    recall[0] = 0.6
    with pytest.warns(UserWarning, match=r"recall of blocks\.\d fell to 60%"):
        take_steps(model, handle, range(17), (2, 8, 8))
    assert handle.report().blocks[0].dense_calls["recall collapsed"] == 1
    recall[0] = 1.0
    take_steps(model, handle, range(32), (2, 8, 8))
    assert handle.report().blocks[0].stage == 2


def test_the_profile_is_a_moving_average(monkeypatch):
    values = iter([1.0] * 3 + [0.0] * 99)
    monkeypatch.setattr(
        profiler, "measure", lambda *_: torch.full((profiler.ROWS, 2), next(values))
    )
    model = wans.transformer(num_layers=1)
    handle = foveate.apply(model, dispatch="sparse")
    take_steps(model, handle, range(3), (1, 2, 2))
    handle.load_state_dict({**handle.state_dict(), "profiles": torch.tensor([50])})
    take_steps(model, handle, range(32), (1, 2, 2))
    assert handle.report().blocks[0].sparsity == pytest.approx((0.81, 0.81))


@pytest.mark.parametrize(
    ("sharing", "group"), [((0.5, 0.95), 128), ((0.95, 0.5), 256), ((1, 1), 512)]
)
def test_the_group_grows_while_that_adds_little_error(sharing, group, monkeypatch):
    model, given = wide_transformer(), wans.inputs((5, 9, 13))
    handle = foveate.apply(model, **{**LEARNED, "keep": 0.9999})
    take_steps(model, handle, range(4))
    state = handle.state_dict()
    profiler.Profile.of(state["profile"]).sharing[:] = torch.tensor(sharing)[:, None]
    handle.load_state_dict(state)
    shapes, put = [], stash.Stash.put
    monkeypatch.setattr(stash.Stash, "put", lambda s, x: shapes.append(x.shape[2]) or put(s, x))
    got = wans.output_and_gradients(model, given)
    assert handle.report().blocks[0].group == group and shapes == [-(-585 // group)] * 2
    handle.remove()
    torch.testing.assert_close(got, wans.output_and_gradients(model, given))


@pytest.mark.parametrize(("alike_along", "stretch"), [((2,), 16), ((3, 4), 0.25)])
def test_the_order_stretches_the_way_in_which_tokens_are_alike(alike_along, stretch, short_is_long):
    model, given = wans.transformer(num_layers=1).requires_grad_(False), wans.inputs((32, 4, 8))
    for table in model.rope.buffers():
        table.copy_(table[:1].clone())  # no positions, so that content alone matters
    video = given["hidden_states"]
    for axis in alike_along:
        video = video.narrow(axis, 0, 1).expand_as(video)
    given["hidden_states"] = video
    want = model(**given).sample.double()
    handle, errors = foveate.apply(model, **LEARNED), []
    for _ in range(5):
        model(**given)
        handle.step()
    assert (handle.report().blocks[0].stretch, handle.report().blocks[0].stage) == (stretch, 2)
    for order in (handle.state_dict()["order"], torch.tensor(0)):
        handle.load_state_dict({**handle.state_dict(), "order": order})
        errors.append(oracle.error(model(**given).sample, want))
    assert errors[0] < 0.8 * errors[1]

    handle = foveate.apply(model, tolerance=1.0)
    for timestep in (900.0, 800.0):
        model(**{**given, "timestep": torch.tensor([timestep])})
    assert (handle.report().blocks[0].stretch, handle.report().sparse_calls) == (stretch, 1)


def test_each_head_gets_the_keys_that_its_mass_needs():
    model = wide_transformer()
    model.blocks[0].attn1.norm_q.weight.data[:64] = 0
    handle = foveate.apply(model, selector="learned", dispatch="sparse", mass=0.5, recall=0.3)
    take_steps(model, handle, range(4))
    flat, sharp = handle._models[""].learner.learnt.budgets[0].keep
    assert flat == pytest.approx(0.5, abs=0.02) and sharp < 0.48


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing_neither_selects_nor_teaches_twice(compiled, monkeypatch):
    if torch.cuda.is_available():
        torch.cuda.init()  # or else compiling does it inside a checkpoint, which PyTorch refuses
    plain, results = wide_transformer(), []
    selections = counted(monkeypatch, selector.Selector, "select")
    lessons = counted(monkeypatch, predictor, "gradient")
    counter = CompileCounterWithBackend("aot_eager")
    for checkpointed in (False, True):
        model = copy.deepcopy(plain)
        if checkpointed:
            model.enable_gradient_checkpointing()
        handle = foveate.apply(model, **LEARNED)
        if checkpointed and compiled:
            model.compile_repeated_blocks(fullgraph=True, backend=counter)
        selections.clear(), lessons.clear()
        take_steps(model, handle, range(6))
        assert (len(selections), len(lessons)) == (2 * 2, 2 * 5)
        results.append({**model.state_dict(), **handle.state_dict()})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert counter.frame_count == compiled


def test_a_second_backward_pass_sees_the_same_keys_after_a_step():
    model = wide_transformer()
    handle = foveate.apply(model, **LEARNED)
    take_steps(model, handle, range(4))
    loss, weights = model(**wans.inputs()).sample.square().mean(), list(model.parameters())
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    take_steps(model.requires_grad_(False), handle, range(3))
    model.requires_grad_(True)
    torch.testing.assert_close(torch.autograd.grad(loss, weights), first)


@pytest.mark.parametrize("settings", [LEARNED, {"tolerance": 1.0}])
def test_a_saved_state_continues_across_the_switch(settings, short_is_long):
    model = wide_transformer()
    other = copy.deepcopy(model)
    whole, first = foveate.apply(model, **settings), foveate.apply(other, **settings)
    take_steps(model, whole, range(6))
    take_steps(other, first, range(3))
    second = foveate.apply(other, **settings)
    second.load_state_dict(first.state_dict())
    take_steps(other, second, range(3, 6))
    assert second.report().sparse_calls > 0
    for a, b in ((model, other), (whole, second)):
        torch.testing.assert_close(a.state_dict(), b.state_dict(), rtol=0, atol=0)


def test_validation_attends_as_training_does_and_teaches_nothing(short_is_long):
    model, given = wide_transformer(), wans.inputs(timestep=999.0)
    handle = foveate.apply(model, selector="learned", recall=0.3, tolerance=1.0)
    take_steps(model, handle, range(4))
    before = handle.state_dict()
    with handle.validating():
        validated = model(**given).sample
    handle.step()
    assert torch.equal(before["predictors"], handle.state_dict()["predictors"])
    assert torch.equal(model(**given).sample, validated) and handle.report().sparse_calls == 4


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda s: s.pop("predictors"), "lacks keys .*: predictors"),
        (lambda s: s.update(predictor=s["predictors"].clone()), "has unknown keys .*: predictor"),
        (lambda s: s.update(predictors=s["predictors"][:1]), "should have the shape"),
        (lambda s: s["predictors"].fill_(torch.nan), "not finite"),
        (lambda s: s["version"].fill_(2), "upgrade Foveate"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_changes_nothing(spoil, cause, tmp_path):
    model = wide_transformer()
    handle = foveate.apply(model, **LEARNED)
    take_steps(model, handle, [0])
    before, state = handle.state_dict(), handle.state_dict()
    spoil(state)
    with pytest.raises(ValueError, match=cause):
        handle.load_state_dict(state)
    torch.testing.assert_close(handle.state_dict(), before)

    handle.save(tmp_path)
    file, processors = tmp_path / "foveate.safetensors", model.attn_processors
    metadata = foveate.files.read_metadata(file, "foveate-attention", 1)
    assert load_file(file).keys() == before.keys()
    save_file(state, file, metadata)
    with pytest.raises(ValueError, match=cause):
        foveate.apply(model, tmp_path)
    assert model.attn_processors == processors


@pytest.mark.parametrize("dispatch", ["sparse", "auto"])
def test_a_pipeline_generates_with_saved_predictors(dispatch, tmp_path, short_is_long, monkeypatch):
    pipe = wans.pipeline()
    handle = foveate.apply(pipe.transformer, **LEARNED)
    take_steps(pipe.transformer.requires_grad_(False), handle, range(4))
    handle.save(tmp_path)
    projections = counted(monkeypatch, selector, "project")
    loaded = foveate.apply(pipe, tmp_path, dispatch=dispatch, tolerance=1.0)
    wans.sample(pipe, steps=6)
    assert loaded.config.keep == 0.2 and loaded.report().sparse_calls > 0 and projections
    torch.testing.assert_close(loaded.state_dict(), handle.state_dict())


def test_a_lora_gives_the_same_fused_and_leaves_nothing_behind():
    pipe, settings = wans.pipeline(), {"keep": 0.9999, "dispatch": "sparse"}
    handle = foveate.apply(pipe, **settings)
    plain = wans.sample(pipe)
    pipe.transformer.add_adapter(
        LoraConfig(r=2, init_lora_weights=False, target_modules=["to_q", "to_k", "to_v"])
    )
    unfused = wans.sample(pipe)
    pipe.fuse_lora()
    torch.testing.assert_close(wans.sample(pipe), unfused, atol=1e-4, rtol=1e-4)
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    torch.testing.assert_close(wans.sample(pipe), plain, atol=1e-4, rtol=1e-4)
    assert handle.report().dense_calls == 0 and (unfused - plain).abs().max() > 0.01


def learn_beside_another_rank(folder):
    with ranks.launched(60):
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(wide_transformer())
        handle = foveate.apply(model, **LEARNED)
        torch.manual_seed(ranks.rank())
        for step in range(6):
            # At one step a rank has nothing to learn from.
            with handle.validating() if (step, ranks.rank()) == (2, 1) else nullcontext():
                model(**wans.inputs((2, 8, 8 + ranks.rank())), return_dict=False)[
                    0
                ].sum().backward()
            handle.step()
        handle.save(folder / str(ranks.rank()))


@processes.cpu_ranks
def test_ranks_that_see_different_videos_hold_one_state(tmp_path):
    assert processes.as_ranks(2, learn_beside_another_rank, tmp_path) == [0, 0]
    first, second = (load_file(tmp_path / rank / "foveate.safetensors") for rank in "01")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert first["ready"].all() and first["updates"] == 6


def test_forgetting_to_step_is_pointed_out(monkeypatch):
    monkeypatch.setattr("foveate.runtime.training._PASSES_WITHOUT_STEP", 2)
    model = wans.transformer()
    foveate.apply(model, **LEARNED)
    with pytest.warns(UserWarning, match=r"handle\.step\(\)"):
        take_steps(model, None, range(2))


@pytest.mark.gpu
@pytest.mark.parametrize("checkpointed", [False, True])
def test_offloaded_selections_give_the_same_gradients(checkpointed, monkeypatch):
    model = wans.transformer(attention_head_dim=128, num_layers=4).cuda()
    given, results = wans.inputs((16, 24, 32), device="cuda"), []
    if checkpointed:
        model.enable_gradient_checkpointing()
    with torch.autocast("cuda", torch.bfloat16):
        handle = foveate.apply(model, **LEARNED)
        take_steps(model, handle, range(4), (16, 24, 32), "cuda")
    selections = counted(monkeypatch, selector.Selector, "select")
    for limit in (2**30, 0):
        monkeypatch.setattr(stash, "OFFLOAD_BYTES", limit)
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**given).sample.float().square().mean()
        stashes = handle._models[""].passes._latest[-1].stashes
        assert all((s._held is None) == (limit == 0) for s in stashes)
        loss.backward()
        results.append(torch.cat([b.attn1.to_v.weight.grad.flatten() for b in model.blocks]))
    assert len(selections) == 8 and oracle.error(results[1], results[0].double()) < 0.01
