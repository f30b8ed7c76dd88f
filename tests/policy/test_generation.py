"""The policy alone, on made-up measurements."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from foveate.ops.backends import HOPPER, REFERENCE
from foveate.policy import attention, costs, generation, layer_history, sampler
from foveate.policy.attention import Outlook
from foveate.policy.config import Config
from foveate.policy.forecasts import Forecasts
from foveate.policy.generation import History, StepInfo
from foveate.policy.layer_history import LayerHistory, Measurements
from foveate.policy.plans import Action, LayerPlan, Learnt, StepPlan
from foveate.policy.reasons import Reason
from foveate.policy.setup import CallRole, Rules, Setup
from foveate.policy.shapes import CallShape, Device
from foveate.policy.sigmas import Schedule, distance
from foveate.policy.storage import Needs, ResidentBytes, Room, Storage, plan_storage, room_for

CFG = CallRole(1, 0), CallRole(1, 0)
WAN = CallShape(3, 12, 128, 46e6, 1, 32_760, 0, 2)
H100 = Device(HOPPER, 5.7e14, 80 * 2**30)


def shifted(steps, shift):
    t = np.linspace(1, 0, steps, endpoint=False)
    return tuple((shift * t / (1 + (shift - 1) * t)).tolist())


def setup_for(tolerance="balanced", bands=()):
    learnt, storage = Learnt(1.0, (None,) * 3, (None,) * 3), Storage(2, bands, 1, 3, 3)
    known = Config(tolerance=tolerance), Rules(), costs.estimate(WAN, H100), learnt, 12
    return Setup(*known, storage=storage, share_across_cfg=True, far_cost=0.5)


def measured_layers(at):
    head_mse = np.outer([1e-4, 3e-4, 1e-3], np.geomspace(0.1, 3, 12))
    unknown = LayerHistory.unknown(3, 12)
    return dataclasses.replace(unknown, head_mse=head_mse, measured_at=np.full(3, at))


def plan_step(setup, history, layers, sigmas):
    step = StepInfo(40 - len(sigmas), sigmas, Schedule())
    forecast, _ = generation.plan_forecast(setup.config, setup.rules, setup, history, step, None)
    return generation.plan_attention(setup, layers, forecast, 0, CFG, True)


def plan_at(sigma, tolerance, spent=0.0):
    """With no cache, so that the keep ratios are all of its work."""
    setup = setup_for(tolerance)._replace(storage=Storage())
    layers = measured_layers(float(distance(np.array(sigma))))
    history = History(1.0, Forecasts(), spent=generation.Spent(spent))
    return plan_step(setup, history, layers, tuple(x for x in shifted(40, 5) if x <= sigma))


def keys(plan):
    return sum(np.mean(layer.keep or 1.0) for layer in plan.layers)


def test_keys_go_to_early_steps_and_to_the_layers_and_heads_that_err_most():
    early, late = (plan_at(level, "fast") for level in (0.99, 0.8))
    assert keys(early) > 1.3 * keys(late)
    first, _, last = (layer.keep for layer in late.layers)
    assert np.mean(first) < np.mean(last) and list(last) == sorted(last) and last[0] < last[-1]


def test_a_larger_tolerance_takes_fewer_keys_and_an_overrun_takes_more():
    found = [keys(plan_at(0.9, tolerance)) for tolerance in (0.07, 0.15, 0.5)]
    assert found[0] > found[1] > found[2]
    assert keys(plan_at(0.9, 0.15, spent=0.2**2)) > 1.2 * found[1]


def learnt_from(layers, plan, head_mse):
    """The history after a step without CFG, in which each layer ran by `plan` and erred so."""
    ones, errors = np.ones(3), np.broadcast_to(head_mse, (3, 12))[..., None, None]
    found = Measurements(
        np.ones(1), ones, np.zeros((3, 12)), ones, errors, np.zeros((3, 0)), ones, ones, ones
    )
    return layer_history.learn(layers, StepPlan((plan,) * 3), found, [CallRole(1, 0)], 1.0)


@pytest.mark.parametrize("decided_in_layer", [False, True])
def test_a_sharp_head_settles_above_the_keep_ratio_at_which_it_fails(decided_in_layer):
    """It hardly errs with 20% of the keys, and with 10% it errs 250 times as much."""

    def true_mse(keep):
        return 1e-3 * (np.array(keep) / 0.15) ** -8

    setup, errors = setup_for()._replace(storage=Storage()), []
    outlook = Outlook(np.array([1.0]), np.array([20.0]), 1, (CallRole(1, 0),), True)
    probe = LayerPlan(Action.DENSE, probes_sparse=True)
    layers = LayerHistory.unknown(3, 12)
    if not decided_in_layer:
        layers = learnt_from(layers, probe, true_mse([0.15] * 12))
    for step in range(8):
        plan = attention.plan_layers(setup, layers, outlook)[0]
        if decided_in_layer and step == 0:
            squares = np.stack([np.full(12, 1 / 12), true_mse([0.15] * 12)])[None]
            plan = attention.decide_layer(
                setup, dataclasses.replace(probe, prices=(20.0,)), squares
            )
        assert plan.action == Action.SPARSE
        errors.append(true_mse(plan.keep).sum() ** 0.5 / plan.error)
        layers = learnt_from(layers, plan, true_mse(plan.keep))
    assert max(errors) < 3, errors


def test_planning_changes_nothing_that_it_is_given():
    given = setup_for(), History(1.0), measured_layers(3.0)
    before = repr(given)
    first, second = (plan_step(*given, shifted(40, 5)[9:]) for _ in range(2))
    assert first == second and repr(given) == before


@given(st.lists(st.floats(0.001, 0.3), min_size=1, max_size=5), st.floats(1, 1e4))
def test_far_groups_are_reused_as_their_errors_together_allow(parts, price):
    """Against trying every subset of them."""
    bands, count = tuple((n + 1,) for n in range(len(parts))), len(parts)
    setup = setup_for(bands=bands)._replace(config=Config(dispatch="dense", reuse=True))
    known = LayerHistory.unknown(3, 12)
    known = dataclasses.replace(
        known, far_weight=np.tile(parts, (3, 1)), fetched_at=np.full((3, count), 2.0)
    )
    outlook = Outlook(np.array([1.0]), np.array([price]), 0, CFG, True)
    (plan, *_) = attention.plan_layers(setup, known, outlook)

    def cost(stale):
        error = sum(parts[offset - 1] for (offset,) in stale) * known.far_drift[0] ** 0.5
        return price * error**2 - 0.5 * len(stale)

    subsets = (each for n in range(count + 1) for each in itertools.combinations(bands, n))
    assert cost(plan.reused_groups) == pytest.approx(min(map(cost, subsets)))
    assert price * (plan.error or 0) ** 2 <= 0.5 * len(plan.reused_groups) + 1e-9


@given(st.integers(6, 60), st.floats(1, 12), st.floats(1e-5, 1e-1))
def test_forecasts_of_a_constant_are_exact_and_rougher_outputs_get_more_steps(steps, shift, price):
    levels = shifted(steps, shift)

    def computed(roughness):
        forecasts, count = Forecasts(), 0
        for step, level in enumerate(levels):
            upcoming = forecasts.steps_to_compute(np.array(levels[step:]), price, False)
            if upcoming[:1] == [0]:
                forecasts, count = forecasts.after_computing(level, True), count + 1
                forecasts = dataclasses.replace(
                    forecasts, roughness=roughness if step > 1 else None
                )
            until = next((levels[step + n] for n in upcoming if n), 0.0)
            forecasts, correction = forecasts.after_step(level, (*levels, 0.0)[step + 1], until)
            assert sum(correction) == pytest.approx(0, abs=1e-9)
            assert step < 2 or forecasts.extrapolation(level).sum() == pytest.approx(1)
        return count

    assert computed(0.05) <= computed(2.0) <= computed(1e6) == steps


@given(st.floats(1, 12), st.floats(0.002, 0.2), st.integers(0, 99))
def test_the_samplers_guidance_is_found_and_its_noise_is_noticed(scale, width, seed):
    x, out, difference, noise = np.random.default_rng(seed).standard_normal((4, 4000))
    branches = [out + 0.1 * difference, out]
    change = -width * (out + scale * 0.1 * difference)
    for added, follows in ((0, True), (width**0.5, False)):
        rows = np.stack([change + added * noise, x, 0 * x, *branches])
        motion = sampler.fit(rows @ rows.T, width, 1e-7)
        assert motion.explained == follows
        assert added or motion.guidance == pytest.approx([scale, 1 - scale], abs=1e-3)


@given(st.integers(8, 60), st.floats(1, 8), st.floats(0.1, 0.9))
def test_the_levels_to_come_are_read_or_estimated(steps, shift, part):
    levels, now = shifted(steps, shift), 1 + int(part * (steps - 2))
    seen = [int(1000 * level) / 1000 for level in levels[: now + 1]]
    known = Schedule(steps, levels, levels)
    assert known.ahead([*seen[:-1], known.snapped(levels[now] + 1e-6)]) == levels[now:]
    for schedule in (Schedule(steps), Schedule()):
        ahead = schedule.ahead(levels[: now + 1])
        assert ahead[0] == levels[now] and all(a > b > 0 for a, b in itertools.pairwise(ahead))
    assert Schedule(steps).ahead(levels[: now + 1]) == pytest.approx(levels[now:], abs=0.2)


@given(st.integers(1, 40), st.integers(1, 3), st.integers(0, 7), st.floats(0, 2**33), st.booleans())
def test_a_cache_fits_and_only_shrinks_with_less_room(layers, branches, far, room, sparse):
    needs = Needs(5 * 9450, 128, 2, 3_500_000, int(sparse), branches, far)
    roomy, tight = (plan_storage(needs, layers, Room(size, size)) for size in (room, room / 2))
    assert max(roomy.used) <= room and roomy.far == tight.far == far
    assert tight.layers <= roomy.layers and len(tight.bands) <= len(roomy.bands)


def test_wan_14b_at_720p_has_a_cache_for_every_block_on_an_80_gb_card():
    room, shape = 0.4 * (79.2 * 2**30 - 28.6e9), WAN._replace(heads=40, tokens=75_600)
    needs = Needs(40 * 75_600, 128, 2, shape.selection_bytes(40, 75_600), 1)
    assert plan_storage(needs, 40, Room(room, 2 * room)).layers == 40


@pytest.mark.parametrize(
    ("shape", "device", "why"),
    [
        (WAN, H100, None),
        (WAN._replace(tokens=4000), H100, Reason.SEQUENCE_TOO_SHORT),
        (WAN._replace(tokens=16_384, heads=4, parameters=3e6), H100, Reason.SEQUENCE_TOO_SHORT),
        (WAN._replace(tokens=2_000_000, heads=40), H100, Reason.SELECTION_TOO_LARGE),
        (WAN, H100._replace(backend=REFERENCE), Reason.NO_KERNEL),
    ],
)
def test_where_sparse_attention_cannot_gain(shape, device, why):
    found = costs.estimate(shape, device).obstacle
    assert found is why


def test_the_default_budget_leaves_room_for_other_models_and_activations():
    card, wan = H100._replace(memory=24 * 2**30), ResidentBytes(2.8e9)
    alone, beside = (
        room_for(Config(), card, WAN, x).device for x in (wan, ResidentBytes(2.8e9, 18e9))
    )
    assert alone == pytest.approx(0.4 * (card.memory - 2.8e9))
    assert 0 < beside < card.memory - 2.8e9 - 18e9 - 16 * WAN.tokens * 1536 * 2
    assert room_for(Config(), card, WAN, ResidentBytes(2.8e9, 22e9)) == (0, 0)
