"""Hand-written samplers that tell their request of each step, beside the untouched model."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import foveate
from tests import oracle, wans
from tests.runtime.frozen import held_bytes
from tests.runtime.test_requests import ALL, FORECASTS

SIGMAS = torch.linspace(0.99, 0, 25, dtype=torch.float64).tolist()


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


class Model:
    """A guided velocity, with a count of the transformer's real runs."""

    def __init__(self):
        self.transformer, self.runs = wans.smooth_transformer(), 0
        self.noise, self.texts = wans.inputs()["hidden_states"], 3 * torch.randn(2, 1, 5, 32)
        self.transformer.blocks[0].register_forward_hook(self._count)

    def _count(self, *_):
        self.runs += 1

    def branch(self, sigma, x, text):
        return self.transformer(x, torch.full((len(x),), 1000.0 * sigma), text).sample

    def __call__(self, sigma, x):
        cond, uncond = (self.branch(sigma, x, text) for text in self.texts)
        return uncond + 4 * (cond - uncond)


def euler(velocity, x, sigmas=SIGMAS):
    for sigma, following in itertools.pairwise(sigmas):
        x = x + (following - sigma) * velocity(sigma, x)
    return x


def heun(velocity, x):
    for sigma, following in itertools.pairwise(SIGMAS):
        first = velocity(sigma, x)
        x = (
            x
            + (following - sigma)
            * (first + velocity(following, x + (following - sigma) * first))
            / 2
        )
    return x


def midpoint(velocity, x):
    for sigma, following in itertools.pairwise(SIGMAS):
        middle = (sigma + following) / 2
        x = x + (following - sigma) * velocity(middle, x + (middle - sigma) * velocity(sigma, x))
    return x


def ancestral(velocity, x):
    dice = torch.Generator().manual_seed(0)
    for sigma, following in itertools.pairwise(SIGMAS):
        x = (x - sigma * velocity(sigma, x)).lerp(torch.randn(x.shape, generator=dice), following)
    return x


def whole(request, model):
    return lambda sigma, x: request.step(sigma, x, model)


def by_calls(request, model):
    def velocity(sigma, x):
        request.begin_step(sigma)
        with request.branch("cond"):
            cond = model.branch(sigma, x, model.texts[0])
        with request.branch("uncond"):
            uncond = model.branch(sigma, x, model.texts[1])
        return uncond + 4 * (cond - uncond)

    return velocity


def batched(request, model):
    def velocity(sigma, x):
        request.begin_step(sigma)
        with request.branch(("cond", "uncond")):
            cond, uncond = model.branch(sigma, torch.cat([x, x]), model.texts[:, 0]).chunk(2)
        return uncond + 4 * (cond - uncond)

    return velocity


@pytest.mark.parametrize("sampler", [euler, heun, midpoint])
@pytest.mark.parametrize("style", [whole, by_calls, batched])
def test_every_way_to_say_the_steps_gets_the_whole_policy(style, sampler):
    model = Model()
    want, dense_runs = sampler(model, model.noise), model.runs
    with (
        foveate.apply(model.transformer, **ALL) as handle,
        handle.request(sigmas=SIGMAS) as request,
    ):
        error = oracle.error(sampler(style(request, model), model.noise), want)
    report, runs = handle.report(), model.runs - dense_runs
    assert 0 < error < 0.03 and request.report() == report.request and not held_bytes()
    assert len(report.request.schedule) == 24 and report.request.forecast_steps >= 12
    assert report.sparse_calls and report.sparse_calls + report.dense_calls == 2 * runs
    assert report.blocks[0].calls == dense_runs // (2 if style is batched else 1)
    assert not report.request.unused and report.request.speedup > 2


def test_a_whole_prediction_is_planned_as_its_calls_are():
    model, found = Model(), []
    for style in (whole, by_calls):
        with (
            foveate.apply(model.transformer, **ALL) as handle,
            handle.request(sigmas=SIGMAS) as request,
        ):
            found.append((euler(style(request, model), model.noise), request))
    assert oracle.error(found[0][0], found[1][0]) < 1e-4
    assert found[0][1].report().error == pytest.approx(found[1][1].report().error, rel=1e-3)


KINDS = {
    "denoised": (lambda v, x, sigma: x - sigma * v, lambda y, x, sigma: (x - y) / sigma),
    "noise": (lambda v, x, sigma: x + (1 - sigma) * v, lambda y, x, sigma: (y - x) / (1 - sigma)),
}


@settings(max_examples=10)
@given(st.sampled_from(list(KINDS)), st.integers(0, 99), st.booleans())
def test_each_kind_of_prediction_gives_the_video_of_the_velocity(kind, seed, with_audio):
    (to_kind, to_velocity), dice = KINDS[kind], torch.Generator().manual_seed(seed)
    start, target = torch.randn(2, 1, 40, 8, generator=dice, dtype=torch.float64)
    handle = foveate.apply(foveate.VideoAttention(1, 1, 8))

    def sample(prediction, encode, decode):
        def predict(sigma, streams):
            return [encode((0.3 * x).tanh() - target[:, : x.shape[1]], x, sigma) for x in streams]

        streams = [start, start[:, :7]][: 1 + with_audio]
        with handle.request(sigmas=SIGMAS, prediction=prediction) as request:
            for sigma, following in itertools.pairwise(SIGMAS):
                pairs = zip(request.step(sigma, streams, predict), streams, strict=True)
                streams = [x + (following - sigma) * decode(y, x, sigma) for y, x in pairs]
        assert request.report().forecast_steps > 8
        return torch.cat(streams, 1)

    want = sample("velocity", lambda v, *_: v, lambda y, *_: y)
    assert oracle.error(sample(kind, to_kind, to_velocity), want) < 1e-6


@pytest.mark.parametrize("style", [whole, by_calls])
@pytest.mark.parametrize(
    ("told", "says"),
    [
        ({"stochastic": True, "sampler": "euler_ancestral"}, "euler_ancestral adds noise at each"),
        ({}, "the latents do not follow"),
    ],
)
def test_a_sampler_that_adds_noise_is_not_forecast_and_is_named(style, told, says):
    model = Model()
    want = ancestral(model, model.noise)
    handle = foveate.apply(model.transformer, **FORECASTS, tolerance=1.0)
    with handle, handle.request(sigmas=SIGMAS, **told) as request:
        assert torch.equal(ancestral(style(request, model), model.noise), want)
    assert str(handle.report()).splitlines()[1].startswith(f"no forecasts: {says}")


def test_a_request_has_settings_of_its_own_and_changes_no_other():
    model = Model()
    want = euler(model, model.noise)
    handle = foveate.apply(model.transformer, keep=1.0)

    @torch.no_grad()
    def sample(own):
        with handle.request(sigmas=SIGMAS, **own) as request:
            return euler(by_calls(request, model), model.noise), request

    asked = [{}, ALL | {"tolerance": 0.01}, ALL, {}]
    with ThreadPoolExecutor(4) as pool:
        videos, requests = zip(*pool.map(sample, asked), strict=True)
    steps = [request.report().computed_steps for request in requests]
    assert torch.equal(videos[0], want) and torch.equal(videos[3], want)
    assert 24 == steps[0] > steps[1] > steps[2] and handle.config.keep == 1
    with foveate.apply(model.transformer, **ALL) as handle:
        assert oracle.error(videos[2], sample({})[0]) < 1e-6


def test_a_request_around_a_pipeline_gives_it_its_settings_and_has_its_report():
    pipe = wans.smooth_pipeline()
    with foveate.apply(pipe, **ALL):
        want = wans.sample(pipe, steps=20)
    with foveate.apply(pipe) as handle, handle.request(**ALL) as request:
        assert torch.equal(wans.sample(pipe, steps=20), want)
    assert len(request.report().schedule) == 20 and request.report().forecast_steps


@pytest.mark.parametrize("change", ["conditions", "weights"])
def test_a_whole_prediction_is_not_forecast_across_a_change(change):
    model, schedules = Model(), []

    def velocity(sigma, x):
        changed = at is not None and sigma <= SIGMAS[at]
        if change == "weights" and changed and sigma == SIGMAS[at]:
            model.transformer.proj_out.weight.data.mul_(2)
        return request.step(sigma, x, model, conditions=change == "conditions" and changed)

    at, handle = None, foveate.apply(model.transformer, **FORECASTS)
    for _ in range(2):
        with handle.request(sigmas=SIGMAS) as request:
            euler(velocity, model.noise)
        schedules.append(request.report().schedule)
        at = schedules[0].index("...") + 1
    assert schedules[1][at : at + 3] == "AAA"


def test_a_sampler_that_stops_early_computes_its_own_last_step():
    model = Model()
    want = euler(model, model.noise, SIGMAS[:13])
    with (
        foveate.apply(model.transformer, **FORECASTS) as handle,
        handle.request(12, SIGMAS) as request,
    ):
        assert oracle.error(euler(whole(request, model), model.noise, SIGMAS[:13]), want) < 0.02
    assert request.report().schedule.endswith("A") and request.report().forecast_steps >= 4


@pytest.mark.parametrize("moving", [False, True])
def test_windows_inside_a_whole_prediction_have_their_own_attention(moving):
    model, noise = Model(), wans.inputs((8, 6, 9))["hidden_states"]

    def sample(request=None):
        def predict(sigma, x):
            shift = SIGMAS.index(sigma) * moving
            parts = []
            for number, part in enumerate(x.roll(shift, 2).chunk(2, 2)):
                with request.branch("cond", window=(shift, number)) if request else torch.no_grad():
                    parts.append(model.branch(sigma, part, model.texts[0]))
            return torch.cat(parts, 2).roll(-shift, 2)

        return euler(whole(request, predict) if request else predict, noise)

    want = sample()
    with (
        foveate.apply(model.transformer, **ALL) as handle,
        handle.request(sigmas=SIGMAS) as request,
    ):
        assert oracle.error(sample(request), want) < 0.05
    report = handle.report()
    assert report.blocks[0].dense_calls["first steps"] == 2 and report.request.forecast_steps


def test_the_error_of_many_windows_is_that_of_the_worst():
    model, found = Model(), []
    for count in (1, 16):
        windows = [wans.inputs((1, 2, 2))["hidden_states"] for _ in range(count)]
        with foveate.apply(model.transformer, **FORECASTS) as handle, handle.request(sigmas=SIGMAS):
            for sigma in SIGMAS[:-1]:
                windows = [x - model.branch(sigma, x, model.texts[0]) / 24 for x in windows]
        found.append(handle.report().request)
    assert found[1].error < 2 * found[0].error and len(found[1].schedule) == 24


def test_a_bare_request_follows_timesteps_that_were_rounded_to_bfloat16():
    model, t = Model(), torch.linspace(1, 0, 51)
    sigmas = (9 * t / (1 + 8 * t)).tolist()

    def velocity(sigma, x):
        return model(float(torch.tensor(1000 * sigma).bfloat16()) / 1000, x)

    want = euler(velocity, model.noise, sigmas)
    with foveate.apply(model.transformer, **FORECASTS) as handle, handle.request(sigmas=sigmas):
        assert oracle.error(euler(velocity, model.noise, sigmas), want) < 0.03
    request = handle.report().request
    assert len(request.schedule) == 50 and request.computed_steps <= 12


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        ({"prediction": "epsilon"}, ValueError, "one of velocity, noise, denoised"),
        ({"tolerance": "quick"}, ValueError, "tolerance must be"),
        ({"selector": "learned"}, TypeError, "no setting 'selector'"),
        ({"stochastic": "yes"}, TypeError, "stochastic must be"),
        ({"calibration": "absent.safetensors"}, FileNotFoundError, "does not exist"),
    ],
)
def test_a_wrong_request_is_refused_before_it_begins(options, kind, message):
    with pytest.raises(kind, match=message), foveate.apply(wans.transformer()).request(**options):
        pytest.fail("the request began")


def test_a_wrong_step_is_named():
    model = Model()
    handle, x = foveate.apply(model.transformer), model.noise
    with handle.request(sigmas=SIGMAS, prediction="denoised") as request:
        with pytest.raises(ValueError, match=r"sigma must lie in \[0, 1\]"):
            request.step(999, x, model)
        with pytest.raises(TypeError, match="latents must be"):
            request.step(0.99, model, x)
        with pytest.raises(ValueError, match="must have the shape of the latents"):
            request.step(0.99, x, lambda *_: x[0])
        with pytest.raises(RuntimeError, match="inside the function"):
            request.step(0.99, x, lambda *given: request.step(*given, model))
        with pytest.raises(ValueError, match="cannot hold the 2 CFG"), request.branch(("a", "b")):
            model(0.99, x)
    with pytest.raises(RuntimeError, match="request has ended"):
        request.begin_step(0.5)
