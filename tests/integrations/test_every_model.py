"""All of diffusers' video transformers, beside the untouched ones."""

import re
from pathlib import Path

import diffusers
import pytest
import torch

import foveate
from foveate.integrations.apply import attach
from foveate.integrations.models import KNOWN, REFUSED
from foveate.policy.setup import Rules
from foveate.runtime.model import Variant
from tests import oracle, zoo

every_model = pytest.mark.parametrize("name", zoo.MODELS)
ALMOST_ALL = {"keep": 0.9999, "dispatch": "sparse"}
REUSING = {"reuse": True, "dispatch": "sparse", "keep": 0.4, "tolerance": 0.8}
# Kandinsky 5 rounds q and k to bfloat16, which magnifies any difference in the layer before.
CLOSE = {name: 2e-3 if name == "Kandinsky5" else 2e-5 for name in zoo.MODELS}


def test_every_class_is_taken_or_refused_with_a_reason_as_the_manual_says():
    classes = {name for name in dir(diffusers) if name.endswith("Transformer3DModel")}
    assert classes | {"Cosmos3OmniTransformer"} == KNOWN.keys() | REFUSED.keys()
    assert {f"{name}Transformer3DModel" for name in zoo.MODELS} == KNOWN.keys()
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+Transformer\w*)` \| (.*?) \|", manual, re.MULTILINE))
    divided = {n for n, spec in KNOWN.items() if spec.divide or spec.model_class._cp_plan}
    assert rows == {name: "yes" if name in divided else "no" for name in KNOWN} | REFUSED


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_its_reason(name):
    model = torch.nn.Module.__new__(getattr(diffusers, name))
    torch.nn.Module.__init__(model)
    with pytest.raises(TypeError, match=f"{name}: {REFUSED[name]}"):
        foveate.apply(model)


@every_model
def test_all_keys_are_exact_with_their_gradients_and_few_are_sparse(name):
    model, inputs = zoo.build(name)
    want, processors = zoo.gradients(model, inputs), [*map(processor_of, model.modules())]
    for settings in ({"keep": 1.0}, ALMOST_ALL):
        with foveate.apply(model, **settings) as handle:
            assert max(map(oracle.error, zoo.gradients(model, inputs), want)) < CLOSE[name]
    assert handle.report().sparse_calls and not handle.report().dense_calls

    with foveate.apply(model, keep=0.2, dispatch="sparse", tail=False) as handle, torch.no_grad():
        assert 2 * CLOSE[name] < oracle.error(zoo.outputs(model, inputs), want[0]) < 1
    assert handle.report().keep == pytest.approx(0.2)
    assert processors == [*map(processor_of, model.modules())]
    assert torch.equal(zoo.outputs(model, inputs), want[0])


def processor_of(module):
    return getattr(module, "processor", None)


@every_model
@torch.no_grad()
def test_a_change_to_one_token_shows_at_its_place_in_the_grid(name):
    (model, inputs), seen = zoo.build(name), []

    def observer(layer, qkv, placement, _):
        if layer == 0:
            seen.append(placement.layout.video(qkv[2])[0].unflatten(0, placement.grid))

    latents = inputs["hidden_states"].clone()
    if latents.ndim == 3:
        latents[0, -zoo.TOKENS :].unflatten(0, zoo.GRID)[1, 7, 2] += 1
    else:
        axes = (zoo.FRAMES, 20, 24) if 24 in latents.shape else zoo.GRID
        dims, patch = [latents.shape.index(side) for side in axes], axes[2] // zoo.COLUMNS
        latents.movedim(dims, (0, 1, 2))[1, 7 * patch, 2 * patch] += 1
    with attach(model, foveate.Config(**ALMOST_ALL), variant=Variant(observer=observer)):
        for each in (inputs, inputs | {"hidden_states": latents}):
            model(**each)
    changes = (seen[0] - seen[len(seen) // 2]).abs().amax((3, 4))
    assert changes.shape == zoo.GRID and changes.gt(1e-4).nonzero().tolist() == [[1, 7, 2]]


@torch.no_grad()
def sample(name, model, inputs, steps=16):
    """Euler steps, which move any audio too."""
    inputs = {
        key: x.clone() if "hidden" in key and torch.is_tensor(x) else x for key, x in inputs.items()
    }
    for step in range(steps):
        out = model(**zoo.at_level(name, inputs, 0.9 * (1 - step / steps)))
        for key, change in zip(
            ("hidden_states", "audio_hidden_states"), out.values(), strict=False
        ):
            inputs[key][tuple(map(slice, change.shape))] -= 0.5 * change / steps
    return inputs["hidden_states"]


@every_model
def test_a_request_reuses_attention_and_forecasts_steps(name):
    model, inputs = zoo.build(name)
    want = sample(name, model, inputs)
    with foveate.apply(model, **REUSING) as handle, handle.request(16):
        got = sample(name, model, inputs)
    report = handle.report()
    assert len(report.request.schedule) == 16 and report.request.forecast_steps >= 3
    assert report.sparse_calls and any(block.reuse_error for block in report.blocks)
    assert 0 < oracle.error(got, want) < 0.2


@pytest.mark.parametrize(
    ("name", "config", "given"),
    [
        ("SkyReelsV2", {"num_frame_per_block": 3}, {"hidden_states": zoo.video(frames=6)}),
        ("Allegro", {}, {"attention_mask": zoo.noise(2, zoo.FRAMES, 20, 24) > 1}),
        ("LTX2Video", {}, {"video_self_attention_mask": torch.ones(2, 360, 360).tril()}),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_another_mask_stays_dense_and_the_report_says_why(name, config, given, compiled):
    model, inputs = zoo.build(name, **config)
    want = zoo.outputs(model, inputs | given)
    torch.compiler.reset()
    for block in KNOWN[type(model).__name__].blocks(model).values() if compiled else ():
        block.compile(fullgraph=True, backend="eager")
    with foveate.apply(model, keep=0.1, dispatch="sparse") as handle:
        assert all(torch.equal(zoo.outputs(model, inputs | given), want) for _ in range(2))
    for block in handle.report().blocks:
        assert block.dense_calls == {"its mask is not one of keys alone": 2} and block.calls == 2


@pytest.mark.parametrize("name", ["PAN2", "CogVideoX"])
@torch.no_grad()
def test_guidance_branches_with_texts_of_two_lengths_share_the_whole_policy(name):
    model, inputs = zoo.build(name)

    def guided():
        x, text = inputs["hidden_states"], inputs["encoder_hidden_states"]
        for step in range(16):
            now = zoo.at_level(name, inputs, 0.9 * (1 - step / 16)) | {"hidden_states": x}
            a, b = (model(**now | {"encoder_hidden_states": y})[0] for y in (text, text[:, :2]))
            x = x - (b + 3 * (a - b)) / 32
        return x

    want = guided()
    with foveate.apply(model, **REUSING) as handle, handle.request(16):
        assert oracle.error(guided(), want) < 0.1
    report = handle.report()
    anchors = sum(block.dense_calls.get("anchors", 0) for block in report.blocks)
    assert report.request.forecast_steps and 0 < anchors < report.sparse_calls


@pytest.mark.parametrize("lengths", [(None, 2), (2, None)])
@torch.no_grad()
def test_branches_share_the_order_by_content_when_texts_of_two_lengths_come_first(
    lengths, short_is_long, kernel_costs
):
    kernel_costs(per_key=1)
    model, inputs = zoo.build("CogVideoX")

    def guided():
        x, text = inputs["hidden_states"], inputs["encoder_hidden_states"]
        for step in range(8):
            now = zoo.at_level("CogVideoX", inputs, 0.9 * (1 - step / 8)) | {"hidden_states": x}
            a, b = (model(**now | {"encoder_hidden_states": text[:, :n]})[0] for n in lengths)
            x = x - (b + 3 * (a - b)) / 16
        return x

    def error(**rules):
        variant = Variant(Rules(forecasts=False, repair=False, **rules))
        config = foveate.Config(tolerance=1.0, keep=0.6)
        with attach(model, config, variant=variant) as handle, handle.request(8):
            got = guided()
        assert handle.report().sparse_calls > 0
        return oracle.error(got, want)

    want = guided()
    assert error() < 1.2 * error(order_by_content=False)


@pytest.mark.gpu
@every_model
def test_the_kernels_take_every_layout(name):
    model, inputs = zoo.build(name)
    inputs = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, inputs)
    model.cuda()
    with torch.autocast("cuda", torch.bfloat16), torch.no_grad():
        want = zoo.outputs(model, inputs)
        with foveate.apply(model, **ALMOST_ALL) as handle:
            assert oracle.error(zoo.outputs(model, inputs), want) < 0.02
    assert handle.report().backends == ("triton",)
