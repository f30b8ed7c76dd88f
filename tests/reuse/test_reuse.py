import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from foveate.reuse.cache import Form, Held
from foveate.reuse.storage import Needs, plan_storage
from tests import oracle, wans
from tests.parallel.layouts import inputs_for
from tests.reuse.frozen import held_bytes, step, worst_error

ON = {"reuse": True, "dispatch": "sparse", "keep": 0.3}
LOOSE = {**ON, "tolerance": 0.4}  # a random model's attention is erratic
EXACT = 0.012 if torch.cuda.is_available() else 1e-5


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([(1, 6, 6), (5, 7, 13)]), st.booleans(), st.booleans())
def test_with_frozen_inputs_every_plan_is_dense_attention(seed, grid, text, sparse):
    x, mask = inputs_for(grid, 2, 7 * text, 2)
    options = {"dispatch": "sparse" if sparse else "dense"}
    assert worst_error(x, grid, mask, seed, late=seed % 8, **options)[0] < EXACT


def test_the_cache_keeps_to_its_budget_and_errs_little_in_fewer_bits():
    grid, seen = (2, 16, 32), set()
    x, _ = inputs_for(grid, 2)
    for size in (22, 17, 14, 10, 0):  # bytes for each value of an output
        budget = {"cache_gib": size * x[0].numel() / 2**30, "offload_gib": 0}
        error, report, storage, held = worst_error(
            x, grid, None, 1, 2, 7, dispatch="sparse", **budget
        )
        assert held <= budget["cache_gib"] * 2**30 and error < 0.03
        seen.add((storage.itemsize, storage.outputs, storage.blocks))
    assert {(1, True, 1), (1, False, 1), (2, True, 1)} <= seen, seen
    assert (
        report.blocks[0].dense_calls["no room in the cache"] and "no block's fits" in report.cache
    )


def test_a_branch_that_is_replaced_counts_against_the_budget():
    grid, most = (2, 16, 32), 0
    x, _ = inputs_for(grid, 2)
    module, budget = foveate.VideoAttention(1, 2, x.shape[-1]), 4.9 * x[0].nbytes
    options = {"cache_gib": budget / 2**30, "offload_gib": 0}
    with foveate.apply(module, **ON, **options) as handle, handle.request():
        for number, branches in enumerate(["a", "a", "a", "a", "ab", "cb", "cb"]):
            for branch in branches:
                step(module, x, grid, None, 1 - number / 9, branch)
                most = max(most, held_bytes())
    assert 0 < most <= budget


@pytest.mark.gpu
def test_a_cache_on_the_host_gives_the_same_result():
    x, _ = inputs_for((4, 16, 32), 2)
    for itemsize in (1, 2):
        away, here = (Held(x[0], Form(itemsize, offload)) for offload in (True, False))
        away.prefetch()
        assert all(torch.equal(away.get(), here.get()) for _ in range(2))
        assert not any(stash._held is not None for stash in away._stashes)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(0, 7), st.floats(0, 2**33), st.booleans())
def test_a_storage_plan_fits_and_only_shrinks_with_more_branches(blocks, count, far, room, sparse):
    needs = Needs(5, 9450, 128, 2, 3_500_000 * sparse, far)
    way, tighter = (plan_storage(needs, blocks, n, room, room) for n in (count, count + 1))
    assert way.resident * count * way.entry_bytes(needs) <= room
    assert (way.blocks - way.resident) * count * way.entry_bytes(needs) <= room
    assert tighter.band >= way.band and tighter.outputs <= way.outputs
    assert tighter.blocks <= way.blocks and tighter.residual == way.residual


def test_wan_14b_at_720p_has_a_cache_for_every_block_on_an_80_gb_card():
    room = 0.4 * (79.2 * 2**30 - 28.6e9)
    needs = Needs(40, 75_600, 128, 2, 40 * 591 * 591 * 16, 0)
    assert plan_storage(needs, 40, 2, room, 2 * room).blocks == 40


def test_the_planner_skips_smooth_change_and_anchors_after_a_jump():
    grid = (2, 16, 16)
    (x, _), (other, _) = inputs_for(grid, 2), inputs_for(grid, 2)
    module, errors = foveate.VideoAttention(1, 2, x.shape[-1]), []
    with foveate.apply(module, **ON) as handle, handle.request(30):
        for number in range(30):
            now = (x + other * number / 200) if number < 17 else other
            got = step(module, now, grid, None, 1 - number / 30)
            errors.append(oracle.error(got, oracle.dense(*now[:3].double())))
    (block,) = handle.report().blocks
    assert max(errors[:17] + errors[19:]) < 0.07 and block.schedule[18] == "A"
    assert block.schedule[:17].count(".") > 8 and block.work < 0.8
    assert block.reuse_error[1] == pytest.approx(
        sum(e for e, did in zip(errors[:-1], block.schedule, strict=False) if did != "A")
        / sum(did != "A" for did in block.schedule[:-1]),
        rel=0.2,
    )


def test_overwriting_inputs_and_outputs_leaves_the_cache_intact():
    grid = (2, 8, 16)
    x, _ = inputs_for(grid, 2)
    module, want = foveate.VideoAttention(1, 2, x.shape[-1]), oracle.dense(*x[:3].double())
    with foveate.apply(module, **ON) as handle, handle.request(), torch.no_grad():
        for number in range(14):
            lent, text = x.clone(), torch.ones(3)
            module.begin(lent[0], grid, noise=1 - number / 14, branch=text)
            out = module[0](*lent[:3])
            assert oracle.error(out, want) < EXACT
            out.zero_(), lent.zero_(), text.zero_()
    assert handle.report().skipped_calls and handle.report().sparse_calls


def stop_at(number, how):
    def callback(pipe, step, *_):
        if step == number:
            how(pipe)
        return {}

    return {"callback_on_step_end": callback}


def test_no_request_depends_on_an_earlier_one():
    pipe = wans.pipeline()
    dense = wans.sample(pipe, steps=14)
    with foveate.apply(pipe, **LOOSE) as handle:
        want = wans.sample(pipe, steps=14)
    assert handle.report().skipped_calls and 0 < oracle.error(want, dense) < 0.02
    assert "progress_bar" not in vars(pipe)
    foveate.apply(pipe, **LOOSE)
    wans.sample(pipe, (2, 4, 5), steps=14)
    with pytest.raises(ZeroDivisionError):
        wans.sample(pipe, steps=14, seed=1, **stop_at(6, lambda _: 1 / 0))
    assert not held_bytes()
    assert torch.equal(wans.sample(pipe, steps=14), want)


@pytest.mark.parametrize("guidance", ["off", "sequential", "ended", "begun", "changing"])
def test_no_state_crosses_a_branch(guidance):
    """The branches get unrelated latents here, so a mix-up would be a large error."""
    model, branches = wans.transformer(), [wans.inputs(), wans.inputs(), wans.inputs()]
    active = {
        "off": lambda n: [0],
        "sequential": lambda n: [0, 1],
        "ended": lambda n: [0, 1][: 1 + (n < 7)],
        "begun": lambda n: [1, 0][n < 7 :],
        "changing": lambda n: [0, 1 + n // 3 % 2],
    }[guidance]
    calls = [
        {**branches[each], "timestep": torch.tensor([900.0 - number / 100])}
        for number in range(14)
        for each in active(number)
    ]
    with torch.no_grad():
        wanted = [model(**call).sample for call in calls]
        with foveate.apply(model, **ON) as handle, handle.request():
            errors = [
                oracle.error(model(**c).sample, w) for c, w in zip(calls, wanted, strict=True)
            ]
    assert max(errors) < 1e-4 and handle.report().skipped_calls


def test_the_cache_is_freed_for_the_second_transformer_and_before_decoding():
    pipe = wans.pipeline(True, transformer_2=wans.transformer(), boundary_ratio=0.8)
    dense, counts = wans.sample(pipe, steps=20), []
    handle = foveate.apply(pipe, **LOOSE)

    def count_once(*_):
        counts.append(held_bytes())
        hooks.pop(0).remove()

    watched = pipe.transformer_2.blocks[0], pipe.vae.decoder
    hooks = [module.register_forward_pre_hook(count_once) for module in watched]
    wans.sample(pipe, steps=20, output_type="pt")
    assert counts == [0, 0] and all(block.skipped_calls for block in handle.report().blocks)
    assert oracle.error(wans.sample(pipe, steps=20), dense) < 0.02


def test_a_lora_that_changes_within_a_request_gets_a_new_cache():
    from peft import LoraConfig

    model, given = wans.transformer(), wans.inputs()
    model.add_adapter(LoraConfig(r=4, target_modules=["to_q", "to_v"], init_lora_weights=False))
    with torch.no_grad():
        model.disable_adapters()
        want = model(**given).sample
        model.enable_adapters()
        with foveate.apply(model, **ON) as handle, handle.request():
            for number in range(5):
                model(**{**given, "timestep": torch.tensor([504.0 - number + 1])})
            model.disable_adapters()
            assert handle.report().skipped_calls + handle.report().sparse_calls
            torch.testing.assert_close(model(**given).sample, want)


@pytest.mark.parametrize(
    ("options", "steps", "reuses"),
    [
        ({}, 12, True),
        ({}, 4, False),
        ({"reuse": False}, 12, False),
        ({"keep": 1.0}, 12, False),
        ({"dispatch": "dense"}, 12, False),
        ({"dispatch": "dense", "reuse": True}, 12, True),
        ({"mass": 0.5}, 12, False),
    ],
)
def test_what_turns_reuse_on(options, steps, reuses, short_is_long, monkeypatch):
    monkeypatch.setattr("foveate.sparsity.table.SHORTEST", 1)
    pipe = wans.pipeline()
    handle = foveate.apply(pipe, **options)
    wans.sample(pipe, steps=steps)
    report = handle.report()
    assert bool(report.blocks[0].schedule) == ("predicted" in str(report)) == reuses
    assert ("too few" in str(report)) == (steps == 4)
    with torch.no_grad():
        for _ in range(6):
            pipe.transformer(**wans.inputs())
    assert handle.report().skipped_calls == report.skipped_calls


def test_a_sampler_that_calls_the_model_twice_a_step():
    grid = (2, 8, 16)
    (x, _), (other, _) = inputs_for(grid, 2), inputs_for(grid, 2)
    module = foveate.VideoAttention(1, 2, x.shape[-1])
    with foveate.apply(module, **ON) as handle, handle.request():
        for call in range(1, 30):
            now = x + other * (call // 2 + 0.1 * (call % 2)) / 100
            got = step(module, now, grid, None, 1 - call // 2 / 20)
            assert oracle.error(got, oracle.dense(*now[:3].double())) < 0.07
    assert handle.report().skipped_calls > 10


def test_compiled_blocks_share_their_graphs_over_all_actions():
    from torch._dynamo.testing import CompileCounterWithBackend

    pipe, counter = wans.pipeline(), CompileCounterWithBackend("aot_eager")
    foveate.apply(pipe, **LOOSE)
    want = wans.sample(pipe, steps=14)
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=counter)
    torch.testing.assert_close(wans.sample(pipe, steps=14), want)
    assert counter.frame_count == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tolerance": "quick"}, "one of careful, balanced, fast"),
        ({"cache_gib": -1}, "cache_gib must be a number"),
        ({"offload_gib": "8"}, "offload_gib must be a number"),
        ({"reuse": True, "mass": 0.9}, "keep and not mass"),
    ],
)
def test_wrong_settings_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        foveate.Config(**options)
