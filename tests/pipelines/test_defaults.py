"""Every video pipeline of diffusers at its own defaults, beside the untouched one."""

import pytest
import torch

import foveate
from foveate.integrations.callers import find_caller
from tests import oracle
from tests.pipelines import catalogue
from tests.runtime.frozen import holds_predictions

# The pipelines that get no forecasts at their defaults, and what the report says of each.
STOCHASTIC = {
    "AllegroPipeline": "EulerAncestralDiscreteScheduler adds noise at each step",
    "EchoModularPipeline": "the latents do not follow the model's predictions",
    "HeliosPyramidDistilledModularPipeline": "HeliosDMDScheduler adds noise at each step",
    "LTX2DFRTemporalRefinePipeline": "LTXEulerAncestralRFScheduler adds noise at each step",
}


def test_the_catalogue_has_every_pipeline_that_apply_takes():
    assert catalogue.pipelines_of_known_models() == catalogue.ENTRIES.keys()


def count_runs(pipe):
    """A list that gets an entry whenever a transformer's first self-attention really runs."""
    runs = []
    for name in ("transformer", "transformer_2"):
        if (model := getattr(pipe, name, None)) is not None:
            first = catalogue.attentions_of(model)[0]
            first.register_forward_hook(lambda *_, name=name: runs.append(name))
    return runs


def first_blocks(report):
    by_transformer = {}
    for block in report.blocks:
        by_transformer.setdefault(block.name.startswith("transformer_2."), block)
    return by_transformer.values()


@pytest.mark.parametrize(
    "dtype",
    [pytest.param(torch.float32, marks=pytest.mark.exhaustive), torch.bfloat16],
    ids=["float32", "bfloat16"],
)
@pytest.mark.parametrize("name", catalogue.ENTRIES)
def test_steps_are_forecast_and_the_report_counts_the_calls_that_ran(name, dtype, short_is_long):
    pipe, generate = catalogue.build(name, dtype)
    runs, guided = count_runs(pipe), set()
    pipe.transformer.register_forward_hook(lambda *_: guided.add(find_caller().is_guided))
    want, dense_runs = generate(), len(runs)
    runs.clear()
    dense_runs *= 2 if name == "MochiPipeline" else 1  # whose batch Foveate runs as two calls
    with foveate.apply(pipe) as handle:
        error = oracle.error(generate().float(), want.double())
    report = handle.report()
    request, blocks = report.request, first_blocks(report)

    calls_per_step, uneven = divmod(dense_runs, len(request.schedule))
    assert not uneven and len(runs) == calls_per_step * request.computed_steps
    assert sum(block.calls - block.skipped_calls for block in blocks) == len(runs)
    assert sum(block.calls for block in blocks) == dense_runs
    assert guided == {True} or calls_per_step == 1
    assert error < 0.06
    if name in STOCHASTIC:
        assert request.unused[0].startswith(f"no forecasts: {STOCHASTIC[name]}")
    elif len(request.schedule) < 20 or name.startswith(("HeliosPyramid", "LTXI2VLong")):
        assert request.forecast_steps  # in schedules of ten steps or fewer
    else:
        assert request.forecast_steps >= 0.4 * len(request.schedule)


@pytest.mark.parametrize(
    "name", ["KandinskyS2VModularPipeline", "LTXI2VLongMultiPromptPipeline", "LTX2DFRPipeline"]
)
def test_a_loop_without_the_usual_progress_bar_frees_its_state_after_its_last_step(
    name, monkeypatch
):
    pipe, generate = catalogue.build(name)
    held, step = [], type(pipe.scheduler).step

    def watched_step(scheduler, *args, **kwargs):
        output = step(scheduler, *args, **kwargs)
        if scheduler is not pipe.scheduler:  # the audio's
            return output
        index, count = pipe.scheduler.step_index, len(pipe.scheduler.timesteps)
        if index == 3 or index == count - name.startswith("LTXI2V"):
            held.append(holds_predictions())
        return output

    monkeypatch.setattr(type(pipe.scheduler), "step", watched_step)
    with foveate.apply(pipe, dispatch="sparse", keep=0.3, reuse=True):
        generate()
    assert held and held == [True, False] * (len(held) // 2)
