"""What diffusers' schedulers and pipelines say of their steps and their CFG branches."""

import copy
import inspect
import re
import threading

import diffusers
import pytest
import torch
from peft import LoraConfig

import foveate
from foveate.integrations.apply import attach
from foveate.integrations.schedulers import schedule_of
from foveate.policy import fitted
from foveate.runtime.model import Variant
from tests import oracle, wans, zoo
from tests.pipelines import catalogue
from tests.runtime.frozen import held_bytes
from tests.runtime.test_requests import ALL, FLOW, FORECASTS, UNIPC, run

NOT_FOR_LATENTS = "Amused|BlockRefinement|Discrete[A-Z]|EntropyBound|VQ|Score|Karras|RePaint|RFD4"
NEED_OTHER_ARGUMENTS = "CogVideoXDPM|HeliosDMD|Piflow|Wuerstchen|ConsistencyDecoder|SCM|Inverse"
OPTIONS = {"stochastic_sampling": True, "algorithm_type": "sde-dpmsolver++", "eta": 0.0}


def schedulers():
    names = [name for name in dir(diffusers) if re.fullmatch(r"\w+Scheduler", name)]
    for name in (x for x in names if not re.search(f"{NOT_FOR_LATENTS}|{NEED_OTHER_ARGUMENTS}", x)):
        taken = inspect.signature(getattr(diffusers, name).__init__).parameters
        yield name, {}
        yield from ((name, {key: x}) for key, x in OPTIONS.items() if key in taken)


@pytest.mark.parametrize(("name", "options"), schedulers(), ids=str)
def test_a_scheduler_is_called_stochastic_if_and_only_if_it_draws_noise(name, options):
    if name == "HeliosScheduler":
        options = {"stages": 1}
    try:
        scheduler = getattr(diffusers, name)(**options)
    except (ImportError, NotImplementedError) as error:
        pytest.skip(str(error).strip().splitlines()[0])
    scheduler.set_timesteps(10)
    outputs = []
    for seed in (0, 1):
        torch.manual_seed(seed)
        own, x = copy.deepcopy(scheduler), zoo.noise(1, 4, 8, 8)
        for timestep in own.timesteps[:3]:
            x = own.step(x / 2, timestep, x, return_dict=False)[0]
        outputs.append(x)
    assert schedule_of(scheduler, 1.0).stochastic is not torch.equal(*outputs)


def test_ddim_is_stochastic_under_the_pipelines_eta(short_is_long):
    pipe, generate = catalogue.build("CogVideoXPipeline")
    pipe.scheduler = diffusers.DDIMScheduler(prediction_type="v_prediction", clip_sample=False)
    with foveate.apply(pipe) as handle:
        generate(eta=0.5, num_inference_steps=12)
        assert "DDIMScheduler adds noise" in handle.report().request.unused[0]
        generate(num_inference_steps=20)
        assert handle.report().request.forecast_steps


def test_heuns_scheduler_has_two_calls_in_a_step():
    pipe, ran = wans.smooth_pipeline(), []
    pipe.scheduler = diffusers.FlowMatchHeunDiscreteScheduler(shift=3.0)
    want = wans.sample(pipe, steps=20)
    pipe.transformer.blocks[0].register_forward_hook(lambda *_: ran.append(1))
    with foveate.apply(pipe, **ALL) as handle:
        assert oracle.error(wans.sample(pipe, steps=20), want) < 0.03
    request = handle.report().request
    assert len(request.schedule) == 20 and request.forecast_steps >= 8
    assert len(ran) == 2 * (2 * request.computed_steps - 1)


def test_repeated_timesteps_are_steps_of_their_own():
    pipe, ran = wans.smooth_pipeline(), []
    pipe.scheduler = diffusers.UniPCMultistepScheduler(**UNIPC, flow_shift=17.0)
    pipe.transformer.blocks[0].register_forward_hook(lambda *_: ran.append(1))
    with foveate.apply(pipe, **FORECASTS) as handle:
        wans.sample(pipe, (1, 2, 2), steps=100, guidance_scale=1)
    request = handle.report().request
    assert len(pipe.scheduler.timesteps.unique()) < 100 == len(request.schedule)
    assert request.computed_steps == len(ran) < 20


def test_a_pipeline_that_steps_a_copy_of_its_scheduler_is_still_followed():
    pipe, set_begin_index = wans.smooth_pipeline(), FLOW.set_begin_index

    def step_a_copy(index):
        set_begin_index(pipe.scheduler, index)
        pipe.scheduler.step = copy.deepcopy(pipe.scheduler).step

    want = wans.sample(pipe, steps=20)
    pipe.scheduler.set_begin_index = step_a_copy
    with foveate.apply(pipe, **FORECASTS) as handle:
        assert oracle.error(wans.sample(pipe, steps=20), want) < 0.03
    request = handle.report().request
    assert len(request.schedule) == 20 and request.forecast_steps >= 8


def blending(mask, fresh):
    """A callback that puts a given video, at the next step's noise, where `mask` is 0."""
    given, fixed = zoo.noise(1, 16, 3, 12, 18), zoo.noise(2, 16, 3, 12, 18)[1:]

    def callback(pipe, step, _, values):
        sigma, dice = pipe.scheduler.sigmas[step + 1], torch.Generator().manual_seed(step)
        noise = torch.randn(given.shape, generator=dice) if fresh else fixed
        return {"latents": given.lerp(noise, sigma).lerp(values["latents"], mask)}

    return callback


def region(*where):
    mask = torch.zeros(3, 12, 18)
    mask[where] = 1
    return mask


@pytest.mark.parametrize(
    ("mask", "fresh"),
    [
        (region(slice(1, None)), True),
        (region(..., slice(3, 7), slice(4, 10)), False),
        (torch.linspace(0.9, 1, 18), False),
    ],
    ids=["a first frame", "a small box, one noise", "a soft mask"],
)
@pytest.mark.parametrize("scheduler", [FLOW(shift=3.0), diffusers.UniPCMultistepScheduler(**UNIPC)])
def test_inpainting_in_a_callback_keeps_its_forecasts(mask, fresh, scheduler):
    pipe = wans.smooth_pipeline()
    pipe.scheduler = scheduler
    plain = run(pipe, FORECASTS, steps=30)[1].request.computed_steps
    error, report = run(pipe, FORECASTS, steps=30, callback_on_step_end=blending(mask, fresh))
    assert report.request.computed_steps <= plain + 2 and error < 0.03


@pytest.mark.parametrize(
    ("mask", "forecasts"),
    [(region(..., slice(9)), 14), (region(..., slice(3, 7), slice(4, 10)), 6)],
)
def test_a_region_amid_much_fresh_noise_is_still_forecast(mask, forecasts):
    """In so few tokens that noise reaches it through attention, and forecasts miss by more."""
    callback = blending(mask, True)
    error, report = run(wans.smooth_pipeline(), FORECASTS, steps=30, callback_on_step_end=callback)
    assert report.request.forecast_steps >= forecasts and error < 0.03


@pytest.mark.parametrize("name", ["HunyuanVideoPipeline", "CogVideoXPipeline", "WanPipeline"])
def test_few_steps_without_cfg_are_sparse_from_the_first(name, short_is_long, kernel_costs):
    kernel_costs(per_key=1)
    pipe, generate = catalogue.build(name)
    size = {"height": 128, "width": 256} if name != "CogVideoXPipeline" else {}
    for attention in catalogue.attentions_of(pipe.transformer):
        attention.to_v.weight.data *= 0.001  # so that any keys will do
    with foveate.apply(pipe, tolerance=0.5) as handle:
        generate(num_inference_steps=4, guidance_scale=1.0, **size)
    assert handle.report().request.schedule[0] == "F"


@pytest.mark.parametrize("guidance", [1.0, 5.0])
@pytest.mark.parametrize(
    "name", ["WanPipeline", "WanVideoToVideoPipeline", "AnyFlowPipeline", "MochiPipeline"]
)
def test_two_prompts_from_one_noise_are_two_videos(name, guidance):
    pipe, generate = catalogue.build(name)
    prompts = {
        "prompt_embeds": 9 * zoo.noise(2, 5, 16),
        "negative_prompt_embeds": torch.zeros(2, 5, 16),
    }
    if name == "AnyFlowPipeline" and guidance == 1:  # which would batch it all the same
        prompts["negative_prompt_embeds"] = None
    if name == "MochiPipeline":
        prompts |= {f"{n}prompt_attention_mask": torch.ones(2, 5) for n in ("", "negative_")}
    for attention in catalogue.attentions_of(pipe.transformer):  # whose errors are to show
        attention.to_out[0].weight.data *= 5

    def error(nudge):
        latents = zoo.noise(1, 4, 3, 8, 12) + nudge * zoo.noise(2, 4, 3, 8, 12)
        options = {"latents": latents, "guidance_scale": guidance, "num_inference_steps": 16}
        options |= (
            {"video": None} if "ToVideo" in name else {"num_frames": 13 if "Mochi" in name else 9}
        )
        want = generate(**prompts, **options)
        with foveate.apply(pipe, **ALL):
            return oracle.error(generate(**prompts, **options)[1], want[1])

    assert error(0) < max(1.5 * error(1e-4), 1e-3)


def test_the_worst_video_of_a_batch_is_the_one_that_is_reported(monkeypatch):
    model, given = wans.smooth_transformer(), wans.inputs()
    easy, hard = (
        given["hidden_states"].mean((2, 3, 4), keepdim=True).expand(1, 16, 3, 12, 18),
        given["hidden_states"],
    )

    @torch.no_grad()
    def reported(*videos):
        x = torch.cat(videos)
        text = given["encoder_hidden_states"].expand(len(x), -1, -1)
        with foveate.apply(model, **ALL, cache_gib=0) as handle, handle.request(8, guided=False):
            for timestep in torch.linspace(1000, 125, 8):
                x = x - model(x, timestep.expand(len(x)), text).sample / 8
        return handle.report().request.error

    alone = reported(hard)
    assert reported(easy) < alone / 3
    assert alone <= reported(easy, easy, hard, easy, easy) < 1.1 * alone
    # The easy video's forecasts miss by more, which raises the batch's sensitivity a little.
    monkeypatch.setattr(fitted, "MOST_SENSITIVITY", fitted.LEAST_SENSITIVITY)
    assert reported(easy, easy, hard, easy, easy) == pytest.approx(reported(hard), rel=1e-3)


@pytest.mark.parametrize(
    "name", ["LTX2Pipeline", "MiniMaxH3ModularPipeline", "Kandinsky6TI2VAPipeline"]
)
def test_audio_that_is_hard_to_forecast_gets_more_steps(name, short_is_long):
    pipe, generate = catalogue.build(name)
    calls = []

    def roughen(_, __, output):
        """A part of the audio's velocity that swings with the step."""
        video, audio = output
        return video, audio + size * torch.tensor(2.0 * (pipe.scheduler.step_index or 0)).sin()

    pipe.transformer.register_forward_hook(roughen)
    with foveate.apply(pipe) as handle:
        for size in (0.0, 1.0):  # noqa: B007  the hook reads it
            generate(num_inference_steps=24)
            calls.append(handle.report().request.computed_steps)
    assert calls[1] >= calls[0] + 5


def write_through_data(model):
    model.blocks[0].ffn.net[2].weight.data.mul_(2)


def assign_other_weights(model):
    model.load_state_dict({n: 1.1 * x for n, x in model.state_dict().items()}, assign=True)


def swap_a_loras_values(model):
    model.blocks[1].attn1.to_v.lora_B["default"].weight.data.normal_()


@pytest.mark.parametrize("change", [write_through_data, assign_other_weights, swap_a_loras_values])
def test_weights_that_change_behind_pytorchs_back_get_nothing_from_before(change):
    pipe = wans.smooth_pipeline()
    pipe.transformer.add_adapter(LoraConfig(r=4, target_modules=["to_v"]))

    def callback(pipe, step, *_):
        if step == at - 1:
            change(pipe.transformer)
        return {}

    with foveate.apply(pipe, **FORECASTS) as handle:
        wans.sample(pipe, steps=24)
        at = handle.report().request.schedule.rindex("..")
        wans.sample(pipe, steps=24, callback_on_step_end=callback)
    assert handle.report().request.schedule[at : at + 2] == "AA"


def test_weights_that_are_offloaded_to_disk_do_not_look_changed(tmp_path):
    pipe = wans.smooth_pipeline()
    options = {"num_blocks_per_group": 1, "offload_to_disk_path": str(tmp_path)}
    pipe.transformer.enable_group_offload(torch.device("cpu"), **options)
    assert run(pipe, FORECASTS, steps=20)[1].request.forecast_steps >= 8


@pytest.mark.parametrize("differs_by", ["a hook", "a LoRA's scale", "a LoRA that is turned off"])
@torch.no_grad()
def test_a_branch_that_runs_another_network_shares_no_attention(differs_by):
    plain, given = wans.smooth_transformer(), wans.inputs()
    plain.add_adapter(
        LoraConfig(r=4, lora_alpha=64, target_modules=["to_v"], init_lora_weights=False)
    )
    for block in plain.blocks:
        block.attn1.norm_q.weight.mul_(3)
        block.attn1.to_out[0].weight.mul_(10)
    model, x, errors = copy.deepcopy(plain), given["hidden_states"], [0, 0]
    skipping = diffusers.SkipLayerGuidance(
        skip_layer_config=diffusers.hooks.LayerSkipConfig([0], "blocks")
    )

    def both(model, timestep):
        call = x, timestep[None], given["encoder_hidden_states"]
        first = model(*call).sample
        if differs_by == "a LoRA's scale":
            return first, model(*call, attention_kwargs={"scale": -1.0}).sample
        if differs_by == "a hook":
            diffusers.hooks.apply_layer_skip(model, skipping.skip_layer_config[0])
        else:
            model.disable_adapters()
        second = model(*call).sample
        model.enable_adapters()
        diffusers.hooks.HookRegistry.check_if_exists_or_initialize(model).remove_hook(
            "layer_skip_hook"
        )
        return first, second

    with foveate.apply(model, **ALL) as handle, handle.request(16):
        for timestep in torch.linspace(950, 50, 16):
            got, want = both(model, timestep), both(plain, timestep)
            errors = [*map(max, errors, map(oracle.error, got, want))]
            x = x - 0.03 * (2 * want[0] - want[1])
    assert handle.report().sparse_calls and errors[1] < 2 * errors[0]
    assert any("differ in more than their prompts" in x for x in handle.report().request.unused)


@pytest.mark.parametrize("name", ["EchoModularPipeline", "LTX2InContextPipeline"])
def test_frames_beside_the_video_are_not_taken_for_it(name):
    (pipe, generate), grids = catalogue.build(name), set()
    memory = {"memory_video_latents": [zoo.noise(n, 4, 1, 4, 5)[:1] for n in (1, 2, 3)]}
    memory["memory_audio_latents"] = [zoo.noise(1, 2, 6, 2)] * 3
    options = memory if name.startswith("Echo") else {"num_inference_steps": 2}
    want = generate(**options)
    variant = Variant(
        observer=lambda _, __, place, ___: grids.add((place.grid, place.text.mask.shape[1]))
    )
    with attach(pipe, foveate.Config(dispatch="sparse", keep=0.9999), variant=variant):
        assert oracle.error(generate(**options), want) < 1e-4
    assert grids == {((5, 4, 5), 60 if name.startswith("Echo") else 100)}


def test_nothing_of_diffusers_is_patched():
    before = dict(vars(diffusers.DiffusionPipeline)), dict(vars(diffusers.WanPipeline))
    with foveate.apply(wans.pipeline()):
        assert before == (vars(diffusers.DiffusionPipeline), vars(diffusers.WanPipeline))


def test_an_interrupted_or_failed_loop_frees_its_cache_at_once():
    pipe, held = wans.smooth_pipeline(True), []
    pipe.vae.decoder.register_forward_pre_hook(lambda *_: held.append(held_bytes()))

    def stop(pipe, step, *_):
        if step == 4:
            held.append(held_bytes())
            how(pipe)
        return {}

    foveate.apply(pipe.transformer, **ALL)
    for how in (lambda pipe: setattr(pipe, "_interrupt", True), lambda _: 1 / 0):  # noqa: B007
        try:
            wans.sample(pipe, (1, 6, 9), steps=14, output_type="pt", callback_on_step_end=stop)
        except ZeroDivisionError:
            held.append(held_bytes())  # while the traceback keeps the pipeline's variables alive
    assert [size > 0 for size in held] == [True, False, True, False]


@torch.no_grad()
def test_a_loop_of_the_users_own_under_a_pipelines_progress_bar_is_a_request():
    pipe, given = wans.smooth_pipeline(), wans.inputs()

    def sample(x):
        pipe.scheduler.set_timesteps(20)
        with pipe.progress_bar(total=20):
            for t in pipe.scheduler.timesteps:
                velocity = pipe.transformer(x, t[None], given["encoder_hidden_states"]).sample
                x = pipe.scheduler.step(velocity, t, x).prev_sample
        return x

    want = sample(given["hidden_states"])
    with foveate.apply(pipe, **FORECASTS) as handle:
        assert oracle.error(sample(given["hidden_states"]), want) < 0.03
    assert handle.report().request.forecast_steps >= 8


def test_each_thread_reads_its_own_last_request():
    model, told, both = wans.smooth_transformer(), {}, threading.Barrier(2)
    handle = foveate.apply(model)

    def work(steps):
        pipe = wans.pipeline()
        pipe.transformer = model
        wans.sample(pipe, (1, 2, 2), steps=steps)
        both.wait(60)
        told[steps] = len(handle.report().request.schedule)

    threads = [threading.Thread(target=work, args=(steps,)) for steps in (5, 8)]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    assert told == {5: 5, 8: 8} and len(handle.report().request.schedule) in told
