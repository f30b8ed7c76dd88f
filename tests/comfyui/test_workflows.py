"""The repository as ComfyUI loads it from `custom_nodes`, and workflows through its executor."""

import asyncio
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests import oracle
from tests.comfyui import models
from tests.comfyui.stand_ins import Vae

pytestmark = oracle.cpu_sampling

ROOT = Path(__file__).parents[2]
_MODEL_FOLDERS = "diffusion_models", "checkpoints", "text_encoders", "vae", "loras"


@pytest.fixture(scope="module", autouse=True)
def loaded_nodes(comfyui, tmp_path_factory):
    import nodes

    (folder := tmp_path_factory.mktemp("custom_nodes") / "Foveate").symlink_to(ROOT)
    asyncio.run(nodes.init_builtin_extra_nodes())
    assert asyncio.run(nodes.load_custom_node(str(folder)))
    assert (Path(nodes.EXTENSION_WEB_DIRS["Foveate"]) / "foveate.js").is_file()


@pytest.fixture
def validated(tmp_path, monkeypatch):
    """A function that gives a prompt's output nodes, with an empty file for each of its models."""
    import execution
    import folder_paths

    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path))
    for kind in (*_MODEL_FOLDERS, "latent_upscale_models"):
        monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, ([str(tmp_path)], set()))
        folder_paths.filename_list_cache.pop(kind, None)

    def validate(prompt):
        for name in re.findall(r"[\w.-]+\.safetensors", json.dumps(prompt)):
            (tmp_path / name).touch()
        valid, error, outputs, by_node = asyncio.run(execution.validate_prompt("x", prompt, None))
        assert valid and not by_node, (error, by_node)
        return outputs

    return validate


def as_prompt(workflow):
    """What the editor would queue, with its muted nodes too."""
    sources = {link[0]: [str(link[1]), link[2]] for link in workflow["links"]}
    prompt = {}
    for node in (each for each in workflow["nodes"] if each["type"] != "Note"):
        linked = {x["name"]: sources[x["link"]] for x in node["inputs"] if x["link"] is not None}
        inputs = node.get("widgets_values_named", {}) | linked
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt


@pytest.mark.parametrize(
    "name", ["MiniMax-H3 from an image", "LTX-2 in two stages", "Wan 2.2 from an image"]
)
def test_a_template_is_valid_and_samples_only_through_the_node(name, validated):
    prompt = as_prompt(json.loads((ROOT / f"example_workflows/{name}.json").read_text()))
    outputs = {prompt[number]["class_type"] for number in validated(prompt)}
    assert outputs >= {"FoveateReport", "SaveVideo"}
    users = [x for x in prompt.values() if x["class_type"] in ("BasicGuider", "KSamplerAdvanced")]
    assert {prompt[x["inputs"]["model"][0]]["class_type"] for x in users} == {"Foveate"}


def test_a_workflow_of_the_last_release_runs(validated, tmp_path, monkeypatch):
    """With a tiny checkpoint, and stand-ins for the text encoder and the VAE."""
    import execution
    import nodes
    from comfy.utils import save_torch_file

    prompt = json.loads(Path(__file__).with_name("workflow_1023e01.json").read_text())
    prompt["8"]["inputs"] |= {"width": 160, "height": 128, "length": 17}
    outputs = validated(prompt)
    network = models.build(dim=256, text_dim=4096, freq_dim=256).model.diffusion_model
    save_torch_file(network.state_dict(), str(tmp_path / prompt["1"]["inputs"]["unet_name"]))
    text = SimpleNamespace(
        tokenize=len, encode_from_tokens_scheduled=lambda n: models.condition(n, width=4096)
    )
    monkeypatch.setattr(nodes.CLIPLoader, "load_clip", lambda *_, **__: (text,))
    monkeypatch.setattr(nodes.VAELoader, "load_vae", lambda *_, **__: (Vae(),))

    server = SimpleNamespace(client_id=None, last_node_id=None, send_sync=lambda *_: None)
    executor = execution.PromptExecutor(server, cache_args={"ram": 0, "ram_inactive": 0})
    executor.execute(prompt, "x", {}, outputs)
    assert executor.success, executor.status_messages
    (shown,) = executor.history_result["outputs"]["13"]["text"]
    assert int(re.search(r"(\d+) forecast", shown)[1]) > 5 and list(tmp_path.glob("foveate*.webp"))
