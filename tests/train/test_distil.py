"""`foveate.distil`, on loaded pipelines of every transformer."""

import copy
import signal

import pytest
import torch
from diffusers import FirstBlockCacheConfig
from safetensors.torch import load_file

import foveate
from foveate.data import runs
from foveate.train import step
from foveate.train.metrics import read_metrics
from tests import families, oracle, wans
from tests.pipelines import catalogue
from tests.train.test_distilling import PROMPTS, add_lora
from tests.train.test_trainer import on_cpu

pytestmark = on_cpu
QUICK = {"steps": 2, "lora_rank": 2, "selector": "pooled", "taper": 0}
REQUEST = {**families.SIZE, "num_inference_steps": 3, "guidance_scale": 1}
WITHOUT_LORAS = "Allegro", "EasyAnimate"
FIRST_OF_EACH_MODEL = {x.model: name for name, x in reversed(catalogue.ENTRIES.items())}


def requests(prompts=("red cat",)):
    return [{**REQUEST, "prompt": prompt} for prompt in prompts]


def state(model):
    modules = {name: type(module) for name, module in model.named_modules()}
    weights = {name: (x.requires_grad, x.sum().item()) for name, x in model.named_parameters()}
    return modules, weights, model.is_gradient_checkpointing, model.training


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (FIRST_OF_EACH_MODEL[x.model] != name))
        for name, x in catalogue.ENTRIES.items()
        if x.model not in WITHOUT_LORAS
    ],
)
def test_every_pipeline_gives_a_lora_that_diffusers_loads(name, tmp_path):
    pipe, generate = catalogue.build(name)
    steps = {"num_inference_steps": 3} if "num_inference_steps" in generate.arguments else {}
    before = state(model := pipe.transformer)
    foveate.distil(pipe, [generate.request | steps], tmp_path, keep=0.05, **QUICK)
    assert state(model) == before
    (line,) = read_metrics(tmp_path / runs.METRICS)
    assert line["keep"] < 1 and line["loss"] > 0
    model.load_lora_adapter(tmp_path, weight_name=runs.LORA)
    learnt = [x for key, x in model.named_parameters() if "lora_B" in key]
    assert len(learnt) == len(load_file(tmp_path / runs.LORA)) // 2
    assert sum(bool(x.any()) for x in learnt) >= len(learnt) / 2
    with foveate.apply(pipe, tmp_path) as handle:
        assert (handle.config.keep, handle.config.dispatch) == (0.05, "trained")


@pytest.mark.parametrize("name", ["MiniMaxH3Modular", "LTX2", "HunyuanVideo15", "Wan"])
def test_it_trains_in_bfloat16_under_autocast_as_on_a_gpu(name, tmp_path, monkeypatch):
    monkeypatch.setattr("foveate.devices.compute_dtype", lambda _: torch.bfloat16)
    pipe, generate = catalogue.build(f"{name}Pipeline", torch.bfloat16)
    request = generate.request | {"num_inference_steps": 3}
    foveate.distil(pipe, [request], tmp_path, **QUICK)
    lora = load_file(tmp_path / runs.LORA)
    assert all(x.dtype == torch.float32 and x.isfinite().all() for x in lora.values())
    assert any(x.any() for key, x in lora.items() if "lora_B" in key)


def test_on_top_of_another_lora_the_sparse_model_comes_nearer_to_the_dense_video(tmp_path):
    pipe = families.build(wans.whole_pipeline)
    add_lora(pipe.transformer, "few_steps")
    pipe.transformer.set_adapters("few_steps", 0.5)
    want = families.sample(pipe, "circle", 3, guidance_scale=1)
    foveate.apply(pipe, keep=0.5, dispatch="sparse")  # which is not what it is to learn
    options = QUICK | {"steps": 140, "learning_rate": 0.005, "lora_rank": 8}
    foveate.distil(pipe, requests(PROMPTS), tmp_path, keep=0.05, tail=False, **options)
    assert torch.equal(families.sample(pipe, "circle", 3, guidance_scale=1), want)
    assert read_metrics(tmp_path / runs.METRICS)[-1]["validation_loss"] > 0
    foveate.apply(pipe, tmp_path, reuse=False)
    untrained = oracle.error(families.sample(pipe, "circle", 3, guidance_scale=1), want)
    pipe.load_lora_weights(tmp_path, adapter_name="sparse")
    pipe.set_adapters(["few_steps", "sparse"], [0.5, 1])
    assert (
        oracle.error(families.sample(pipe, "circle", 3, guidance_scale=1), want) < 0.7 * untrained
    )


def test_it_resumes_only_the_same_job_and_exactly(tmp_path, monkeypatch):
    pipe, options = families.build(wans.whole_pipeline), QUICK | {"steps": 6}
    foveate.distil(pipe, requests(), tmp_path / "whole", **options)
    before, real, calls = state(pipe.transformer), step.output_loss, []

    def interrupted(*given):
        if len(calls) == 2:
            signal.raise_signal(signal.SIGINT)
        return calls.append(1) or real(*given)

    monkeypatch.setattr(step, "output_loss", interrupted)
    with pytest.raises(KeyboardInterrupt, match="saved at step 3"):
        foveate.distil(pipe, requests(), out := tmp_path / "resumed", **options)
    assert state(pipe.transformer) == before
    with pytest.raises(ValueError, match=r"started with attention\.keep=0\.1"):
        foveate.distil(pipe, requests(), out, keep=0.2, **options)
    (other := copy.deepcopy(pipe)).transformer = wans.transformer()
    with pytest.raises(ValueError, match="started with other weights"):
        foveate.distil(other, requests(), out, **options)
    foveate.distil(pipe, requests(), out, **options)
    assert len(calls) == 6
    want = load_file(tmp_path / "whole" / runs.LORA)
    torch.testing.assert_close(load_file(out / runs.LORA), want, rtol=0, atol=0)
    foveate.distil(pipe, requests(), out, steps=9)
    assert len(calls) == 9


@pytest.mark.parametrize(("steps", "learns"), [(2, False), (8, True)])
def test_a_run_that_ends_before_its_predictors_are_ready_says_so(tmp_path, capsys, steps, learns):
    pipe = families.build(wans.whole_pipeline)
    foveate.distil(pipe, requests(), tmp_path, steps=steps, recall=0.01, lora_rank=2, taper=0)
    lora = load_file(tmp_path / runs.LORA)
    assert any(x.any() for key, x in lora.items() if "lora_B" in key) == learns
    assert ("2 of 2 blocks were still dense" in capsys.readouterr().err) != learns


def test_the_second_transformer_learns_alone(tmp_path):
    pipe = families.build(families.wan_two)
    foveate.distil(pipe, requests(), tmp_path, transformer=2, **QUICK)
    assert all(key.startswith(("transformer_2.", "version")) for key in stored_state(tmp_path))
    pipe.load_lora_weights(tmp_path, load_into_transformer_2=True)


def stored_state(folder):
    return load_file(folder / "foveate.safetensors")


def test_a_pipeline_that_is_offloaded_by_model_learns_the_same(tmp_path):
    pipe = families.build(wans.whole_pipeline)
    foveate.distil(pipe, requests(), tmp_path / "plain", **QUICK)
    pipe.enable_model_cpu_offload(device="cpu")
    foveate.distil(pipe, requests(), tmp_path / "offloaded", **QUICK)
    torch.testing.assert_close(
        *(load_file(tmp_path / x / runs.LORA) for x in ("plain", "offloaded"))
    )


def fused(pipe):
    add_lora(pipe.transformer, "style")
    pipe.transformer.fuse_lora()


@pytest.mark.parametrize(
    ("change", "options", "cause"),
    [
        (id, {"kep": 0.1}, "kep"),
        (id, {"steps": 0}, "steps is 0"),
        (id, {"dispatch": "dense"}, "needs sparse attention"),
        (id, {"transformer": 2}, "transformer_2 loaded"),
        (fused, {}, "fused or disabled"),
        (lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig()), {}, "disable_cache"),
        (
            lambda pipe: pipe.enable_sequential_cpu_offload(device="cpu"),
            {},
            "by groups or by layers",
        ),
        (
            lambda pipe: pipe.transformer.enable_group_offload("cpu", num_blocks_per_group=1),
            {},
            "by groups or by layers",
        ),
    ],
)
def test_a_mistake_is_named_before_anything_is_sampled(tmp_path, change, options, cause):
    change(pipe := families.build(wans.whole_pipeline))
    with pytest.raises((ValueError, TypeError), match=cause):
        foveate.distil(pipe, requests(), tmp_path / "out", **QUICK | options)
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_and_a_model_without_loras_are_refused(tmp_path):
    (tmp_path / "notes.txt").touch()
    with pytest.raises(FileExistsError, match="holds other files"):
        foveate.distil(families.build(wans.whole_pipeline), requests(), tmp_path)
    with pytest.raises(ValueError, match="--tune full"):
        foveate.distil(catalogue.build("AllegroPipeline")[0], ["cat"], tmp_path / "out")
