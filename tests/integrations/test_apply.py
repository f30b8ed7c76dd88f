import copy
import dataclasses

import pytest
import torch
from peft import LoraConfig
from torch._dynamo.testing import CompileCounterWithBackend

import foveate
from foveate.integrations.models import WAN
from foveate.pipelines import weights
from foveate.pipelines.spec import Example
from foveate.train.presets import PRESETS
from foveate.train.step import Batch, loss_and_gradients
from tests import oracle, wans


@pytest.mark.parametrize("settings", [{"keep": 1.0}, {"dispatch": "dense"}, {"mass": 1.0}, {}])
@pytest.mark.parametrize("fused", [False, True])
def test_dense_settings_match_the_untouched_model_with_gradients(settings, fused):
    model, given = wans.transformer(), wans.inputs(batch=2)
    if fused:
        model.fuse_qkv_projections()
    want = wans.output_and_gradients(copy.deepcopy(model), given)
    handle = foveate.apply(model, **settings)
    torch.testing.assert_close(wans.output_and_gradients(model, given), want)
    assert handle.report().dense_calls == 2 and handle.report().keep == 1


def test_the_sparse_path_with_every_key_matches_the_untouched_model():
    model, given = wans.transformer(), wans.inputs(batch=2)
    want = wans.output_and_gradients(model, given)
    handle = foveate.apply(model, keep=0.9999, dispatch="sparse")
    torch.testing.assert_close(wans.output_and_gradients(model, given), want)
    assert handle.report().sparse_calls == 2


@pytest.mark.parametrize("settings", [{"keep": 0.2}, {"keep": 0.2, "tail": False}, {"mass": 0.4}])
def test_a_sparse_model_runs_the_public_operator(settings, monkeypatch):
    model, given = wans.transformer(), wans.inputs()
    with foveate.apply(model, dispatch="sparse", **settings) as handle:
        got = wans.output_and_gradients(model, given)
    assert 0.19 < handle.report().keep < 0.5

    def swapped(q, k, v, **_):
        if k.shape == q.shape:
            return foveate.attention(q, k, v, grid=(3, 6, 9), **settings)
        return oracle.dense(q, k, v)

    module = "diffusers.models.transformers.transformer_wan"
    monkeypatch.setattr(f"{module}.dispatch_attention_fn", swapped)
    torch.testing.assert_close(got, wans.output_and_gradients(model, given))


def test_remove_leaves_the_model_as_it_was():
    model, given = wans.transformer(), wans.inputs()
    processors, keys, before = (
        model.attn_processors,
        list(model.state_dict()),
        model(**given).sample,
    )
    handle = foveate.apply(model, dispatch="sparse")
    assert not torch.equal(model(**given).sample, before) and list(model.state_dict()) == keys
    handle.remove()
    handle.remove()
    assert torch.equal(model(**given).sample, before) and model.attn_processors == processors
    assert not model._forward_hooks and not model._forward_pre_hooks


def test_applying_again_replaces_the_settings():
    model, given = wans.transformer(), wans.inputs()
    processors = model.attn_processors
    first = foveate.apply(model, dispatch="dense")
    second = foveate.apply(model, first.config, dispatch="sparse")
    first.remove()
    model(*given.values())
    assert (first.report().dense_calls, second.report().sparse_calls) == (0, 2)
    second.remove()
    assert model.attn_processors == processors


@pytest.mark.parametrize("dispatch", ["sparse", "auto"])
def test_checkpointing_repeats_each_forward_pass_by_its_own_plan(dispatch, short_is_long):
    batches = [wans.inputs((3, 6, 9)), wans.inputs((9, 3, 6)), wans.inputs((3, 6, 9))]
    gradients, plain = [], wans.transformer()
    for checkpointed in (False, True):
        model = copy.deepcopy(plain)
        if checkpointed:
            model.enable_gradient_checkpointing()
        handle = foveate.apply(model, dispatch=dispatch, tolerance=1.0)
        model(**batches[0])
        handle.step()
        sum(model(**given).sample.square().mean() for given in batches).backward()
        assert handle.report().sparse_calls == (8 if dispatch == "sparse" else 6)
        gradients.append([p.grad for p in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_a_lora_trains_through_it():
    model, given = wans.transformer(), wans.inputs()
    foveate.apply(model, keep=0.9999, dispatch="sparse")
    model.add_adapter(LoraConfig(r=2, init_lora_weights=False, target_modules=["to_q", "to_k"]))
    got = wans.output_and_gradients(model, given)
    foveate.apply(model).remove()
    torch.testing.assert_close(got, wans.output_and_gradients(model, given))


@pytest.mark.parametrize("settings", [{"tolerance": 1.0}, {"tolerance": 1.0, "mass": 0.2}])
def test_compiled_blocks_share_one_graph(settings, short_is_long):
    pipe, counter = wans.pipeline(), CompileCounterWithBackend("aot_eager")
    with foveate.apply(pipe, **settings) as eager:
        want = wans.sample(pipe, steps=8)
    pipe.transformer.compile_repeated_blocks(fullgraph=True, backend=counter)
    with foveate.apply(pipe, **settings) as compiled:
        torch.testing.assert_close(wans.sample(pipe, steps=8), want)
    assert counter.frame_count == 1 and compiled.report().sparse_calls > 0
    assert str(compiled.report()).split("\n")[1:] == str(eager.report()).split("\n")[1:]


def test_a_transformer_compiled_whole_can_be_given():
    model, given = wans.transformer(), wans.inputs()
    with foveate.apply(model, dispatch="sparse"):
        want = model(**given).sample
    compiled = torch.compile(model, backend="eager")
    foveate.apply(compiled, dispatch="sparse")
    torch.testing.assert_close(compiled(**given).sample, want)


def test_a_pipeline_with_every_key_makes_the_same_video():
    pipe = wans.pipeline(with_vae=True, transformer_2=wans.transformer(), boundary_ratio=0.9)
    want = wans.sample(pipe, (2, 2, 3), output_type="pt")
    handle = foveate.apply(pipe, keep=1.0)
    torch.testing.assert_close(wans.sample(pipe, (2, 2, 3), output_type="pt"), want)
    assert [block.dense_calls for block in handle.report().blocks] == [{"as asked": 4}] * 4


def test_a_short_sequence_runs_dense_and_the_report_says_why():
    pipe = wans.pipeline()
    handle = foveate.apply(pipe)
    assert "no attention has run" in str(handle.report())
    wans.sample(pipe)
    assert "8 sequence too short to gain (162 tokens)" in str(handle.report())


def test_the_first_step_is_dense_and_later_ones_checked():
    pipe = wans.pipeline()
    options = {"grid": (4, 32, 32), "steps": 3, "guidance_scale": 1}
    want = wans.sample(pipe, **options)
    handle = foveate.apply(pipe, tolerance=0.9, reuse=False)
    assert 0 < oracle.error(wans.sample(pipe, **options), want.double()) < 0.01
    for block in handle.report().blocks:
        assert (block.dense_calls, block.sparse_calls) == ({"first steps": 1}, 2)
        assert 0 < block.error <= 0.9


def test_a_block_that_errs_too_much_keeps_more_keys_or_goes_dense(short_is_long):
    def report(tolerance):
        torch.manual_seed(0)
        pipe = wans.pipeline()
        with foveate.apply(pipe, tolerance=tolerance, reuse=False) as handle:
            wans.sample(pipe, (4, 8, 16))
        return handle.report()

    loose, tighter = report(1.0), report(0.3)
    assert tighter.keep > loose.keep and tighter.request.error < loose.request.error
    assert report(1e-4).sparse_calls == 0 and "would err too much" in str(report(1e-4))


@pytest.mark.parametrize("whole_pipeline", [False, True])
def test_no_video_depends_on_an_earlier_or_interrupted_request(whole_pipeline, short_is_long):
    pipe = wans.pipeline()
    handle = foveate.apply(pipe if whole_pipeline else pipe.transformer, tolerance=1.0)
    fresh = wans.sample(pipe, steps=6)
    calls = handle.report().sparse_calls

    def interrupt(pipe, step, *_):
        if step == 3:
            raise KeyboardInterrupt
        return {}

    wans.sample(pipe, (2, 8, 8), seed=1)
    with pytest.raises(KeyboardInterrupt):
        wans.sample(pipe, steps=6, seed=2, callback_on_step_end=interrupt)
    assert calls > 0 and torch.equal(wans.sample(pipe, steps=6), fresh)


def test_under_autocast_it_matches_the_untouched_model():
    model, given = wans.transformer(), wans.inputs()
    with torch.autocast("cpu", torch.bfloat16):
        want = model(**given).sample
        foveate.apply(model, keep=0.9999, dispatch="sparse")
        assert oracle.error(model(**given).sample, want.double()) < 0.01


@pytest.mark.parametrize(
    ("settings", "kind", "cause"),
    [
        ({"keep": 2}, ValueError, "keep must be in"),
        ({"keep": 0.1, "mass": 0.9}, ValueError, "not both"),
        ({"dispatch": "fast"}, ValueError, "dispatch must be one of"),
        ({"selector": "best"}, ValueError, "selector must be"),
        ({"rank": 7}, ValueError, "rank must be one of"),
        ({"recall": 1.5}, ValueError, "recall must be in"),
        ({"config": "absent"}, FileNotFoundError, "has no foveate.safetensors"),
        ({"tolerance": 0}, ValueError, "tolerance must be in"),
        ({"reuse": "yes"}, TypeError, "reuse"),
        ({"kep": 0.1}, TypeError, "unknown setting 'kep'"),
        ({"config": {"keep": 0.1}}, TypeError, "must be a foveate.Config"),
    ],
)
def test_bad_settings_are_named_and_change_nothing(settings, kind, cause):
    model = wans.transformer()
    processors = model.attn_processors
    with pytest.raises(kind, match=cause):
        foveate.apply(model, **settings)
    assert model.attn_processors == processors


@pytest.mark.parametrize("model", [torch.nn.Linear(1, 1), "Wan-AI/Wan2.1", None])
def test_an_unsupported_model_is_told_what_is_supported(model):
    with pytest.raises(TypeError, match="video transformer"):
        foveate.apply(model)


def test_another_librarys_processor_is_not_silently_replaced():
    model = wans.transformer()
    model.blocks[1].attn1.set_processor(object())
    with pytest.raises(ValueError, match=r"blocks\.1 has the attention processor object"):
        foveate.apply(model)


def test_the_config_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        foveate.Config().keep = 0.5


@pytest.mark.gpu
def test_every_compiled_gradient_matches_at_a_batch_of_one():
    """Inductor's mix-order reductions fail this at scale_shift_table."""
    model = WAN.model_class(**PRESETS["small"]._replace(blocks=1).config(16, 256)).cuda()
    clean, noise = torch.randn(2, 1, 16, 32, 32, 64, device="cuda")
    batch = clean, noise, torch.full((1,), 0.7).cuda(), torch.randn(1, 32, 256).cuda()

    def gradients():
        loss_and_gradients(model, [Batch(Example(*batch))])
        return {name: p.grad for name, p in model.named_parameters()}

    foveate.apply(model, dispatch="sparse", keep=0.9999)
    want = gradients()
    weights.compile_blocks(WAN.blocks(model).values())
    for name, got in gradients().items():
        # The keys' bias hardly moves a softmax, so its gradient is mostly rounding.
        assert name.endswith("to_k.bias") or oracle.error(got, want[name].double()) < 0.1, name
