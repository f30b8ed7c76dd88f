"""The node beside other nodes, quantised weights and ComfyUI's rules for memory."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from foveate.integrations.comfyui.neighbours import OVERRIDE, find_neighbours
from foveate.policy import costs
from foveate.runtime.context import ForwardContext
from tests import oracle
from tests.comfyui import models
from tests.comfyui.models import build, error, faster, last_request, sample, text_of

pytestmark = oracle.cpu_sampling


def with_override(model, override):
    model = model.clone()
    model.model_options["transformer_options"][OVERRIDE] = override
    return model


def test_a_lora_counts_before_the_node_and_after_it():
    model, with_lora = build(), models.with_lora
    want, first = sample(with_lora(model)), sample(with_lora(faster(model)))
    assert torch.equal(sample(faster(with_lora(model))), first)
    assert error(first, want) < error(sample(model), want) / 3


def quantised(kind, dim=256):
    """A Wan that ComfyUI's own loader has made from a checkpoint with such weights."""
    import comfy.sd

    sizes = {"dim": dim, "num_heads": dim // 128, "text_dim": 4096, "freq_dim": 256}
    weights = dict(build(**sizes).model.diffusion_model.cpu().state_dict())
    for name in [x for x in weights if "blocks" in x and weights[x].ndim == 2]:
        largest, layer = 127 if "int8" in kind else 448, name.removesuffix("weight")
        scale = weights[f"{name}_scale"] = weights[name].float().abs().max() / largest
        scaled = weights[name] / scale
        weights[name] = scaled.round().char() if "int8" in kind else scaled.to(torch.float8_e4m3fn)
        about = json.dumps({"format": kind}).encode()
        weights[f"{layer}comfy_quant"] = torch.tensor([*about], dtype=torch.uint8)
    return comfy.sd.load_diffusion_model_state_dict(weights)


@pytest.mark.parametrize("kind", ["int8_tensorwise", "float8_e4m3fn"])
def test_quantised_weights_with_a_lora_get_the_whole_policy(kind, report):
    from foveate.integrations.comfyui.weights import digest_of_patcher

    plain = quantised(kind)
    model, prompts = models.with_lora(plain), [models.condition(n, width=4096) for n in (1, 2)]
    digest, want = digest_of_patcher(model), sample(model, prompts=prompts, cfg=1.0)
    assert hasattr(plain.model.diffusion_model.blocks[0].self_attn.q.weight, "_qdata")
    assert error(sample(faster(model), prompts=prompts, cfg=1.0), want) < 0.15
    assert report().sparse_calls and report().request.forecast_steps >= 5
    assert digest_of_patcher(model) == digest != digest_of_patcher(plain)


def compiled(model, backend, name, whole):
    from comfy_api.torch_helpers import set_torch_compile_wrapper
    from comfy_extras.nodes_torch_compile import skip_torch_compile_dict

    model = model.clone()
    if whole:  # as ComfyUI's own node does it, which drops the guards on `transformer_options`
        options = {"guard_filter_fn": skip_torch_compile_dict}
        set_torch_compile_wrapper(model, backend, options)
    else:
        blocks = {"hunyuan 1.5": "double_blocks", "ltx": "transformer_blocks"}.get(name, "blocks")
        keys = [f"diffusion_model.{blocks}.{number}" for number in (0, 1)]
        set_torch_compile_wrapper(model, backend, fullgraph=True, keys=keys)
    return model


@pytest.mark.parametrize(
    ("name", "whole"), [("wan", True), ("wan", False), ("hunyuan 1.5", False), ("ltx", False)]
)
def test_compiled_code_serves_every_step_with_the_node_and_without_it(name, whole, report):
    torch._dynamo.reset()
    model, counter = build(name), CompileCounter()
    options = models.with_guides(name, models.MODELS[name].shapes, 0.6) if name == "ltx" else {}
    run = functools.partial(sample, **{"name": name} | options)
    want, with_node = run(model), run(faster(model))
    model = compiled(model, lambda graph, inputs, **_: counter(graph, inputs), name, whole)
    assert error(run(model), want) < 1e-5
    plain_graphs = counter.frame_count
    run(faster(model), steps=1)
    graphs = counter.frame_count
    assert plain_graphs < graphs <= 2 * plain_graphs
    assert error(run(faster(model)), with_node) < 1e-3 and report().sparse_calls
    assert error(run(model), want) < 1e-5 and counter.frame_count == graphs


@pytest.mark.parametrize("node_is_first", [False, True])
def test_the_users_attention_serves_every_dense_call(node_is_first, report):
    model, calls = build("hunyuan"), []

    def own(function, q, *args, **kwargs):
        calls.append((q.shape[2], kwargs["transformer_options"].get("block_type")))
        return function(q, *args, **kwargs)

    nodes = lambda x: faster(x, "1"), lambda x: with_override(x, own)
    first, second = nodes[:: 1 if node_is_first else -1]
    sample(second(first(model)), "hunyuan")
    dense = calls.count((406, "double")), calls.count((406, "single"))
    assert list(dense) == [sum(block.dense_calls.values()) for block in report().blocks]
    assert report().sparse_calls and (6, None) in calls


def test_a_checkpoints_own_kernel_serves_every_dense_call(report):
    """As in releases after 0.33, where an override would hide that kernel."""
    from comfy.ldm.modules.attention import attention_pytorch

    def attention_comfy_kitchen_int8(*args, **kwargs):
        calls.append(1)
        return attention_pytorch(*args, **kwargs)

    model, calls = build(), []
    for block in model.model.diffusion_model.blocks:
        block.self_attn.comfy_attention = SimpleNamespace(function=attention_comfy_kitchen_int8)
    sample(faster(model, "1"))
    assert len(calls) == report().dense_calls > 0 and report().sparse_calls
    assert find_neighbours({}, [block.self_attn]).dense_kernel == "int8"


def test_each_dense_kernel_is_costed_as_itself(monkeypatch):
    from comfy.ldm.modules import attention

    def kernel_of(function):
        (model := build().clone()).set_model_optimized_attention(function)
        return find_neighbours(model.model_options["transformer_options"], []).dense_kernel

    assert kernel_of(attention.attention_sage) == kernel_of(attention.attention3_sage) == "sage"
    assert kernel_of(attention.attention_comfy_kitchen_int8) == "int8"
    assert kernel_of(attention.attention_flash) == "flash"
    assert kernel_of(lambda *args: None) == costs.UNKNOWN_KERNEL
    monkeypatch.setattr(attention, "optimized_attention", attention.attention_comfy_kitchen_int8)
    assert find_neighbours({}, []).dense_kernel == "int8"


def test_sparse_attention_must_beat_the_users_kernel(report, kernel_costs):
    def sage_override(function, *args, **kwargs):
        return function(*args, **kwargs)

    kernel_costs(per_key=8)
    sample(faster(build(), "1"))
    assert report().sparse_calls
    sample(fast := faster(with_override(build(), sage_override), "1"))
    assert not report().sparse_calls and "no sparse attention" in text_of(fast)


def sol_attn(function, q, k, v, *args, **kwargs):
    """Keeps every other key of a self-attention."""
    halved = (k[:, ::2], v[:, ::2]) if q.shape == k.shape and q.ndim == 3 else (k, v)
    halved = (k[:, :, ::2], v[:, :, ::2]) if q.ndim == 4 else halved
    return function(q, *halved, *args, **kwargs)


def sharper(function, q, *args, **kwargs):
    return function(3 * q, *args, **kwargs)


@pytest.mark.parametrize("steps", [4, 20])
@pytest.mark.parametrize("override", [sol_attn, sharper])
def test_an_override_that_changes_attention_keeps_it_and_steps_are_forecast(
    override, steps, report
):
    model = with_override(build(), override)
    fast, options = faster(model, "auto"), {"steps": steps, "cfg": 1.0}
    assert error(sample(fast, **options), sample(model, **options)) < (1e-5 if steps < 5 else 0.02)
    assert not report().sparse_calls and bool(last_request(fast).forecast_steps) == (steps > 4)
    assert "already makes attention sparse, or changes its result" in text_of(fast)


@pytest.mark.parametrize("node_is_first", [False, True])
@pytest.mark.parametrize("kind", ["EasyCacheNode", "LazyCacheNode"])
def test_a_step_cache_keeps_deciding_what_to_skip(kind, node_is_first, report):
    from comfy_extras import nodes_easycache

    def cached(model):
        return getattr(nodes_easycache, kind).execute(model, 0.2, 0.15, 0.95, False).result[0]

    model = build()
    runs = models.count_runs(model.model.diffusion_model.head)
    fast = cached(faster(model)) if node_is_first else faster(cached(model))
    sample(fast, cfg=1.0)
    request = last_request(fast)
    assert request.computed_steps == len(runs) < 20 and not request.forecast_steps
    assert len(request.schedule) == 20 and report().sparse_calls
    assert "cache is on, and decides what to skip" in text_of(fast)

    both = with_override(cached(model), sol_attn)
    fast = faster(both)
    assert torch.equal(sample(fast), sample(both))
    assert "ran unchanged" in text_of(fast) and "no sparse attention" in text_of(fast)


@pytest.mark.parametrize("place", ["diffusion_model", "calc_cond_batch", "predict_noise"])
def test_a_step_cache_with_no_known_name_is_seen_to_skip(place):
    def skipping(executor, *args, **kwargs):
        outputs.append(outputs[-1] if len(outputs) % 2 else executor(*args, **kwargs))
        return outputs[-1]

    model, outputs = faster(build()), []
    model.add_wrapper_with_key(place, "mine", skipping)
    sample(model)
    assert (
        last_request(model).schedule[1::2] == "-" * 10 and last_request(model).computed_steps == 10
    )
    assert "another node's step cache is on" in text_of(model)


def test_a_forward_pass_that_drops_the_options_still_reaches_attention(report):
    model = build()
    stock = model.model.diffusion_model.forward_orig
    model.add_object_patch(
        "diffusion_model.forward_orig",
        lambda *args, transformer_options=None, **kwargs: stock(*args, **kwargs),
    )
    assert error(sample(faster(model)), sample(model)) < 0.15 and report().sparse_calls


@pytest.mark.parametrize("in_a_thread", [False, True])
def test_attention_that_is_out_of_reach_is_named_and_steps_are_counted(in_a_thread):
    def own_kernel(forward, x, freqs, transformer_options):
        return forward(x, freqs)

    model = build()
    for number, block in enumerate(model.model.diffusion_model.blocks):
        path, module = ("", block) if in_a_thread else (".self_attn", block.self_attn)
        patch = functools.partial(in_thread if in_a_thread else own_kernel, module.forward)
        model.add_object_patch(f"diffusion_model.blocks.{number}{path}.forward", patch)
    runs = models.count_runs(model.model.diffusion_model.head)
    got, computed = sample(fast := faster(model)), len(runs)
    assert f" {computed} steps computed" in text_of(fast) and computed < 12
    assert "attention was out of reach" in text_of(fast) and error(got, sample(model)) < 0.15


def in_thread(function, *args, **kwargs):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.inference_mode()(function), *args, **kwargs).result()


def test_conditions_that_run_in_threads_are_forecast():
    model = build()
    model.add_wrapper_with_key("calc_cond_batch", "threads", in_thread)
    assert error(sample(fast := faster(model)), sample(model)) < 0.15
    assert last_request(fast).forecast_steps >= 5 and "out of reach" in text_of(fast)


def test_the_cache_takes_only_what_comfyui_can_spare(report, monkeypatch):
    from comfy import model_management

    sample(model := faster(build()))
    assert "2 blocks, 16 bits" in report().cache
    monkeypatch.setattr(model_management, "extra_reserved_memory", lambda: 2**50)
    sample(model)
    assert report().cache.startswith("none") and report().request.forecast_steps
    assert "leave no GPU memory for it" in text_of(model)


@pytest.mark.parametrize("failures", [1, 2, 3])
def test_when_memory_runs_out_the_cache_goes_and_then_sparse_attention(failures, report):
    model, calls = faster(build()), []

    def fail(*_):
        calls.append(1)
        if 2 < len(calls) <= 2 + failures:
            raise torch.OutOfMemoryError

    want = sample(build())
    model.model.diffusion_model.blocks[1].register_forward_pre_hook(fail)
    if failures == 3:
        with pytest.raises(torch.OutOfMemoryError):
            sample(model)
        return
    assert error(sample(model), want) < 0.15 and "GPU memory ran out" in text_of(model)
    assert ("F" in last_request(model).schedule[3:]) == (failures == 1)


def test_foveate_allocates_only_while_comfyuis_recording_is_paused(monkeypatch):
    """Releases after 0.33 have this context, which is a switch and does not nest."""
    import comfy.model_prefetch

    class Pause:
        def __enter__(self):
            state.is_recording = False

        def __exit__(self, *_):
            state.is_recording = True

    def kernel_with_a_workspace(function, *args, **kwargs):
        with Pause():
            return function(*args, **kwargs)

    state, seen, attend = SimpleNamespace(is_recording=True), [], ForwardContext.attend

    def noting(*args):
        seen.append(state.is_recording)
        return attend(*args), seen.append(state.is_recording)

    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", Pause, raising=False)
    monkeypatch.setattr(ForwardContext, "attend", lambda *args: noting(*args)[0])
    sample(faster(with_override(build("h3"), kernel_with_a_workspace)), "h3", cfg=1.0)
    assert seen and not any(seen) and state.is_recording
