"""The nodes through ComfyUI's own sampler, beside the model without them."""

import asyncio
import gc
import json
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from foveate.integrations.comfyui.network import OVERRIDE
from foveate.integrations.comfyui.nodes import Foveate, FoveateReport
from foveate.integrations.comfyui.sampling import whole_schedule
from foveate.policy.config import Config
from foveate.policy.priors import Prior, PriorStep
from foveate.runtime.calibration import Calibration
from foveate.runtime.handle import Handle
from foveate.runtime.window import Branch
from tests import oracle
from tests.comfyui.models import MODELS, build, condition, sample

ROOT = Path(__file__).parents[2]


def faster(model, tolerance="0.5", **options):
    return Foveate().patch(model, tolerance, **options)[0]


def forced(model, **settings):
    model = faster(model)
    model.get_attachment("foveate").config = Config(dispatch="sparse", **settings)
    return model


def line(model):
    return FoveateReport().read(model, None)["result"][0]


@pytest.fixture
def reports(monkeypatch):
    """The whole report of each sampling."""
    seen, report = [], Handle.report
    monkeypatch.setattr(Handle, "report", lambda self: seen.append(report(self)) or seen[-1])
    return seen


@pytest.mark.parametrize("negative", [6, 97], ids=["batched", "separate"])
@pytest.mark.parametrize("name", MODELS)
def test_all_keys_match_and_the_whole_policy_comes_close(name, negative, reports):
    model = build(name)
    want = sample(model, name, negative)
    assert oracle.error(sample(forced(model, keep=0.9999), name, negative), want) < 1e-4
    assert reports[-1].sparse_calls and not reports[-1].dense_calls
    calls = reports[-1].blocks[0].calls

    fast = faster(model)
    assert 1e-4 < oracle.error(sample(fast, name, negative), want) < 0.15
    assert reports[-1].sparse_calls and reports[-1].request.forecast_steps > 8
    assert calls == reports[-1].blocks[0].calls == 24 * (1 if negative == 6 else 2)
    assert re.fullmatch(r"Foveate: .* steps computed and \d+ forecast; error .*", line(fast))
    assert torch.equal(sample(model, name, negative), want) and not model.wrappers


def test_wans_two_experts_each_take_a_part_of_the_schedule(reports):
    def both(patch):
        high, low = (patch(build("wan", seed)) for seed in (0, 1))
        return sample(low, latents=sample(high, last_step=12), start_step=12)

    assert oracle.error(both(faster), both(lambda model: model)) < 0.15
    assert [len(each.request.schedule) for each in reports] == [12, 12]
    assert all(each.request.forecast_steps > 2 for each in reports)


def test_the_rest_of_a_schedule_is_estimated():
    import comfy.samplers

    sampling = build("wan").model.model_sampling
    sigmas = comfy.samplers.calculate_sigmas(sampling, "simple", 20)
    for known in (sigmas, sigmas[:9]):
        assert whole_schedule(known, sampling.sigmas)[:20] == pytest.approx(sigmas[:20], abs=0.01)
    assert whole_schedule(sigmas.flip(0), sampling.sigmas) is None


def test_context_windows_take_nothing_from_each_other(reports):
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    options = 3, 1, "standard_static", 1, False, "pyramid", 2
    model = ContextWindowsManualNode.execute(build("wan"), *options).result[0]
    assert oracle.error(sample(faster(model)), sample(model)) < 0.15
    assert reports[-1].blocks[0].calls == 48 and reports[-1].skipped_calls


def test_a_lora_counts_before_the_node_and_after_it():
    import comfy.sd

    def with_lora(model):
        key, generator = "diffusion_model.blocks.0.self_attn.v", torch.Generator().manual_seed(0)
        up, down = torch.randn(2, 48, 4, generator=generator)
        lora = {f"{key}.lora_up.weight": up / 2, f"{key}.lora_down.weight": down.T}
        return comfy.sd.load_lora_for_models(model, None, lora, 1.0, 0)[0]

    model = build("wan")
    want, first = sample(with_lora(model)), sample(with_lora(faster(model)))
    assert torch.equal(sample(faster(with_lora(model))), first)
    assert oracle.error(first, want) < oracle.error(sample(model), want) / 3


def test_an_interrupted_run_leaves_nothing_behind():
    from comfy.model_management import InterruptProcessingException

    def stored():
        return any(x.predictions._stored or x.cache for x in gc.get_objects() if type(x) is Branch)

    def stop(step, *_):
        if step == 9 and stored():
            raise InterruptProcessingException

    model = faster(build("wan"))
    want = sample(model)
    with pytest.raises(InterruptProcessingException):
        sample(model, callback=stop)
    assert not stored() and not any(m._forward_pre_hooks for m in model.model.modules())
    assert torch.equal(sample(model), want)


def test_the_users_attention_serves_every_dense_call(reports):
    model, tokens = build("hunyuan"), []

    def own(function, q, *args, **kwargs):
        tokens.append(q.shape[2])
        return function(q, *args, **kwargs)

    model.model_options["transformer_options"][OVERRIDE] = own
    sample(faster(model), "hunyuan")
    assert tokens.count(406) == reports[-1].dense_calls > 0 and 6 in tokens


@pytest.mark.parametrize("sampler", ["euler_ancestral", "heun", "dpmpp_2m", "uni_pc"])
def test_other_samplers_stay_close(sampler, reports):
    model = build("wan")
    want = sample(model, sampler=sampler)
    assert oracle.error(sample(faster(model), sampler=sampler), want) < 0.15
    if sampler != "heun":
        assert bool(reports[-1].request.forecast_steps) != (sampler == "euler_ancestral")


def test_the_cache_takes_only_what_comfyui_can_spare(reports, monkeypatch):
    from comfy import model_management

    model = faster(build("wan"))
    sample(model)
    monkeypatch.setattr(model_management, "extra_reserved_memory", lambda: 2**50)
    sample(model)
    assert "2 blocks, 16 bits" in reports[0].cache and reports[1].cache.startswith("none")
    assert reports[1].request.forecast_steps


def test_a_calibration_gives_its_tolerance_and_is_measured_again(tmp_path, monkeypatch):
    import folder_paths

    monkeypatch.setitem(
        folder_paths.folder_names_and_paths, "foveate", ([str(tmp_path)], {".safetensors"})
    )
    prior = Prior((PriorStep(1.0, 1.0, np.full((2, 2), 0.01), *np.ones((3, 2))),), (1.0,), 1, ("",))
    Calibration(0.4, 30, 30, 40, 2, prior).save(tmp_path / "mine.safetensors")
    assert Foveate.INPUT_TYPES()["optional"]["calibration"][0] == ["none", "mine.safetensors"]
    model = faster(build("wan"), "auto", calibration="mine.safetensors")
    with pytest.warns(UserWarning, match="measured again"):
        sample(model)
    assert model.get_attachment("foveate").config.tolerance == 0.4 and "calibration" in line(model)
    with pytest.raises(ValueError, match="2 blocks of 2 heads, and this one has 3"):
        sample(faster(build("wan", num_layers=3), calibration="mine.safetensors"))


def test_what_is_typed_or_connected_wrongly_is_named():
    model = build("wan")
    for text, want in ((" Fast ", "fast"), ("0,2", 0.2), ("auto", "balanced")):
        assert faster(model, text).get_attachment("foveate").config.tolerance == want
    with pytest.raises(ValueError, match="one of careful, balanced, fast"):
        faster(model, "quick")
    with pytest.raises(ValueError, match="out of the Foveate node"):
        line(model)
    model.model.diffusion_model = torch.nn.Linear(1, 1)
    with pytest.raises(TypeError, match="not Linear"):
        faster(model)


def test_the_example_workflow_runs_from_custom_nodes(tmp_path, monkeypatch):
    """With a tiny checkpoint, and stand-ins for the text encoder and the VAE."""
    import execution
    import folder_paths
    import nodes
    from comfy.utils import save_torch_file

    (tmp_path / "Foveate").symlink_to(ROOT)
    extras = (Path(nodes.__file__).parent / "comfy_extras").glob("nodes_*.py")
    needed = "model_advanced", "hunyuan", "images", "preview_any"
    for path in (tmp_path / "Foveate", *(each for each in extras if each.stem[6:] in needed)):
        assert asyncio.run(nodes.load_custom_node(str(path)))

    workflow = json.loads((ROOT / "example_workflows/wan.json").read_text())
    workflow["8"]["inputs"] |= {"width": 160, "height": 128, "length": 17}
    for node, kind in (("1", "diffusion_models"), ("2", "text_encoders"), ("3", "vae")):
        (tmp_path / kind).mkdir()
        (tmp_path / kind / next(iter(workflow[node]["inputs"].values()))).touch()
        monkeypatch.setitem(
            folder_paths.folder_names_and_paths, kind, ([str(tmp_path / kind)], set())
        )
    weights = build("wan", dim=256, text_dim=4096, freq_dim=256).model.diffusion_model.state_dict()
    save_torch_file(weights, str(next((tmp_path / "diffusion_models").iterdir())))
    text = SimpleNamespace(
        tokenize=len, encode_from_tokens_scheduled=lambda n: condition(n, 6, 4096)
    )
    vae = SimpleNamespace(decode=lambda x: x[:, :3].movedim(1, -1).sigmoid())
    monkeypatch.setattr(nodes.CLIPLoader, "load_clip", lambda *_, **__: (text,))
    monkeypatch.setattr(nodes.VAELoader, "load_vae", lambda *_, **__: (vae,))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))

    valid, error, outputs, _ = asyncio.run(execution.validate_prompt("test", workflow, None))
    assert valid and len(outputs) == 3, error
    server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *_: None)
    executor = execution.PromptExecutor(server)
    executor.execute(workflow, "test", {}, outputs)
    assert executor.success, executor.status_messages
    (shown,) = executor.history_result["outputs"]["13"]["text"]
    assert int(re.search(r"(\d+) forecast", shown)[1]) > 5 and list(tmp_path.glob("foveate*.webp"))


def test_a_lora_that_was_trained_here_loads_with_every_key(tmp_path):
    import comfy.sd
    from comfy.utils import load_torch_file

    pytest.importorskip("diffusers")
    from foveate.pipelines.loras import save_for_comfyui

    sizes = {f"attn{n}.to_{name}": (48, 48) for n in "12" for name in ("q", "k", "v", "out.0")}
    sizes |= {"ffn.net.0.proj": (32, 48), "ffn.net.2": (48, 32)}
    weights = {}
    for name, (rows, columns) in sizes.items():
        weights[f"blocks.1.{name}.lora_A.default.weight"] = torch.randn(2, columns)
        weights[f"blocks.1.{name}.lora_B.default.weight"] = torch.randn(rows, 2)
    save_for_comfyui(weights, 1.0, file := tmp_path / "lora.safetensors")
    model = build("wan")
    tuned = comfy.sd.load_lora_for_models(model, None, load_torch_file(str(file)), 1.0, 0)[0]
    layer, down, up = model.model.diffusion_model.blocks[1].ffn[2], *list(weights.values())[-2:]
    before = layer.weight.clone()
    tuned.patch_model()
    assert len(tuned.patches) == len(sizes)
    torch.testing.assert_close(layer.weight - before, 0.5 * up @ down)
