"""Every family through its own pipeline, beside the untouched one."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig

import foveate
from foveate import ranks
from foveate.integrations.spec import self_attentions
from tests import families, oracle, processes, wans
from tests.families import FAMILIES, build, sample, spec_of

ALL_KEYS = {"keep": 0.9999, "dispatch": "sparse"}
SPARSE = {"keep": 0.3, "dispatch": "sparse"}
REUSE = {**SPARSE, "reuse": True, "tolerance": 0.3}
every_family = pytest.mark.parametrize("family", FAMILIES)
THREE = pytest.mark.parametrize(
    "family", [wans.whole_pipeline, families.hunyuan, families.cogvideox_1_5]
)


def assert_close(got, want):
    assert got.shape == want.shape and oracle.error(got, want) < 1e-5


@every_family
def test_all_keys_match_and_fewer_keys_or_reuse_come_close(family):
    pipe = build(family)
    want = sample(pipe, steps=12)
    for settings in (ALL_KEYS, SPARSE, REUSE):
        with foveate.apply(pipe, **settings) as handle:
            error = oracle.error(sample(pipe, steps=12), want)
        assert error < 1e-5 if settings is ALL_KEYS else 1e-6 < error < 0.1
        assert all(block.sparse_calls + block.skipped_calls for block in handle.report().blocks)
    assert handle.report().blocks[0].schedule
    assert torch.equal(sample(pipe, steps=12), want)


def divided():
    with ranks.launched(120):
        for number, family in enumerate(FAMILIES):
            pipe, layout = build(family), ("sequence", "heads")[number % 2]
            size = {"num_frames": 17, "height": 96}
            size |= {"height": 48} if family is families.cogvideox_1_5 else {}
            with foveate.apply(pipe, **SPARSE):
                want = sample(pipe, **size)
            for placement in ({"layout": layout}, {"split_guidance": True}):
                with foveate.apply(pipe, group=dist.group.WORLD, **placement, **SPARSE):
                    assert_close(sample(pipe, **size), want)


@processes.cpu_ranks
def test_every_family_is_the_same_on_two_ranks():
    assert processes.as_ranks(2, divided) == [0, 0]


@THREE
def test_batches_of_prompts_and_several_videos_for_each(family):
    pipe, options = build(family), {"prompt": ["red cat", "blue"], "num_videos_per_prompt": 2}
    if family is families.hunyuan:
        options["num_videos_per_prompt"] = 1  # its pipeline cannot do both at once
    want = sample(pipe, **options)
    foveate.apply(pipe, **ALL_KEYS)
    assert len(want) > 1
    assert_close(sample(pipe, **options), want)


@THREE
def test_compiling_the_whole_model_or_its_blocks(family):
    pipe = build(family)
    foveate.apply(pipe, **SPARSE)
    want, plain = sample(pipe), pipe.transformer
    pipe.transformer = torch.compile(plain, backend="eager")
    foveate.apply(pipe, **SPARSE)
    assert_close(sample(pipe), want)
    pipe.transformer = plain
    for block in spec_of(plain).blocks(plain).values():
        block.compile(fullgraph=True, backend="aot_eager")
    assert_close(sample(pipe), want)


@pytest.mark.parametrize("family", [wans.whole_pipeline, families.cogvideox])
@pytest.mark.parametrize("fuse_first", [True, False])
def test_fused_projections_are_used_whichever_comes_first(family, fuse_first):
    pipe, used = build(family), []
    model, want = pipe.transformer, sample(pipe)
    handle = None if fuse_first else foveate.apply(pipe, **ALL_KEYS)
    model.fuse_qkv_projections()
    handle = handle or foveate.apply(pipe, **ALL_KEYS)
    attn = next(iter(self_attentions(model, spec_of(model)).values()))
    attn.to_qkv.register_forward_hook(lambda *_: used.append(1))
    assert_close(sample(pipe), want)
    assert used and not handle.report().dense_calls
    handle.remove()
    model.unfuse_qkv_projections()
    assert not any("foveate" in type(each).__module__ for each in model.attn_processors.values())
    assert_close(sample(pipe), want)


@THREE
def test_a_lora_is_the_same_loaded_and_fused_and_saving_is_untouched(family, tmp_path):
    pipe = build(family)
    plain = copy.deepcopy(pipe.transformer.state_dict())
    foveate.apply(pipe, **ALL_KEYS)
    before = sample(pipe)
    pipe.save_pretrained(tmp_path)
    loaded = type(pipe).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.transformer.state_dict(), plain, rtol=0, atol=0)
    lora = LoraConfig(r=2, target_modules=["to_q", "to_k", "to_v"], init_lora_weights=False)
    pipe.transformer.add_adapter(lora)
    with_lora = sample(pipe)
    pipe.fuse_lora()
    assert oracle.error(with_lora, before) > 1e-4
    assert_close(sample(pipe), with_lora)
    pipe.unfuse_lora()
    pipe.unload_lora_weights()
    assert_close(sample(pipe), before)


@pytest.mark.parametrize("how", ["model", "sequential", "group"])
@pytest.mark.parametrize("offload_first", [True, False])
def test_offloading_to_the_cpu(how, offload_first):
    pipe, device = build(wans.whole_pipeline), oracle.DEVICE
    pipe.transformer.to(torch.bfloat16 if device.type == "cuda" else torch.float32)
    with foveate.apply(pipe.to(device), **REUSE):
        want = sample(pipe, steps=12)
    pipe.to("cpu")
    handle = None if offload_first else foveate.apply(pipe, **REUSE)
    if how == "group":
        pipe.to(device).transformer.enable_group_offload(device, num_blocks_per_group=1)
    elif device.type == "cpu":
        pytest.skip("needs a CUDA GPU")
    else:
        getattr(pipe, f"enable_{how}_cpu_offload")()
    handle = handle or foveate.apply(pipe, **REUSE)
    assert torch.equal(sample(pipe, steps=12).to(device), want) and handle.report().sparse_calls


def test_an_unknown_model_is_told_what_is_supported_and_where_to_read():
    with pytest.raises(TypeError, match=r"Linear.*ModelSpec.*docs/models\.md"):
        foveate.apply(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_plain_model_of_its_own(duplicate):
    model, given = wans.transformer(), wans.inputs()
    want = model(**given).sample
    handle = foveate.apply(model, **SPARSE)
    twin = duplicate(model)
    model.proj_out.weight.data.zero_()
    assert torch.equal(twin(**given).sample, want) and not handle.report().sparse_calls
    foveate.apply(twin, **SPARSE).remove()
    model(**given)
    assert handle.report().sparse_calls == 2
