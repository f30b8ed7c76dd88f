"""Attention of fixed q, k and v through a request, under plans drawn at random."""

import gc
import random
from contextlib import contextmanager
from unittest import mock

import torch

import foveate
from foveate.reuse.cache import Held
from foveate.reuse.planner import Action, Decision, Track
from tests import oracle


def held_bytes():
    """On the device, in all caches that are alive."""
    stashes = [s for each in gc.get_objects() if type(each) is Held for s in each._stashes]
    return sum(stash._held.nbytes for stash in stashes if stash._held is not None)


@contextmanager
def random_plans(seed):
    """Every rank draws the same. Yields the decisions that were made."""
    dice, made = random.Random(seed), []

    def decide(track, options, interval, tolerance):
        actions = [Action.ANCHOR]
        if len(track.outputs) == 2:
            actions += [Action.FRESH] * 3 + [Action.SKIP] * options.outputs
        action = dice.choice(actions)
        chance = {Action.ANCHOR: 1, Action.FRESH: 0.4, Action.SKIP: 0}[action]
        due = tuple(at for band in options.bands if dice.random() < chance for at in band)
        made.append(Decision(action, due=due))
        return made[-1]

    with mock.patch.object(Track, "decide", decide):
        yield made


@torch.no_grad()
def step(module, x, grid, mask, noise, branch=0):
    """All rows of the output, for q, k and v in `x`."""
    tokens = grid[0] * grid[1] * grid[2]
    module.begin(x[0, :, :tokens], grid, noise=noise, text_mask=mask, branch=branch)
    out = module[0](*(torch.cat([module.shard(y[:, :tokens]), y[:, tokens:]], 1) for y in x[:3]))
    video, text = out.split([out.shape[1] - x.shape[2] + tokens, x.shape[2] - tokens], 1)
    return torch.cat([module.end(video.flatten(2)).unflatten(2, out.shape[2:]), text], 1)


def worst_error(x, grid, mask, seed, late=None, steps=12, **settings):
    """Beside float64 dense attention. From step `late` on there is a second branch."""
    module, branches = foveate.VideoAttention(1, *x.shape[3:]), [x, x.flip(0)]
    keys = (
        None
        if mask is None
        else torch.nn.functional.pad(mask, (x.shape[2] - mask.shape[1], 0), value=True)
    )
    wanted, errors = [oracle.dense(*each[:3].double(), keys) for each in branches], []
    with (
        foveate.apply(module, reuse=True, **settings) as handle,
        random_plans(seed),
        handle.request(),
    ):
        for number in range(steps):
            for branch in range(1 + (late is not None and number >= late)):
                got = step(module, branches[branch], grid, mask, 1 - number / steps, branch)
                errors.append(oracle.error(got, wanted[branch]))
        course = handle._patches[""].engine.requests._course
        held = held_bytes()
    return max(errors), handle.report(), course.storage, held
