"""Attention of fixed q, k and v through a request, under plans drawn at random."""

import gc
import random
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

import foveate
from foveate.cache.entries import Stored
from foveate.policy import attention
from foveate.policy.config import is_dense
from foveate.policy.plans import Action, LayerPlan
from foveate.policy.reasons import Reason
from foveate.runtime.predictions import Predictions
from tests import oracle


def held_bytes():
    """On the device, in all attention caches that are alive."""
    stashes = [s for each in gc.get_objects() if type(each) is Stored for s in each._stashes]
    return sum(stash._held.nbytes for stash in stashes if stash._held is not None)


def holds_predictions():
    """Whether any request that is alive has stored one."""
    return any(each._stored for each in gc.get_objects() if type(each) is Predictions)


@contextmanager
def random_plans(seed):
    """Any plan that the cache allows, but sparse attention alone. Every rank draws the same."""
    dice, anchors = random.Random(seed), {}

    def one(setup, known, layer):
        anchored, actions = not np.isnan(known.anchored_at[layer]), [Action.DENSE]
        cached = layer < setup.storage.layers
        if cached and not is_dense(setup.config):
            actions += [Action.ANCHOR] * 3 + [Action.REUSE] * 9 * anchored
        if (action := dice.choice(actions)) == Action.ANCHOR:
            anchors[layer] = tuple(dice.uniform(0.05, 0.5) for _ in range(setup.heads))
        stored = known.fetched_at[layer].size and np.isfinite(known.fetched_at[layer]).all()
        continues = stored and action == (Action.REUSE if anchored else Action.DENSE)
        stale = tuple(band for band in setup.storage.bands if continues and dice.random() < 0.6)
        keep = () if action == Action.DENSE else anchors[layer]
        return LayerPlan(
            action,
            keep,
            Reason.ANCHOR,
            0.01 if keep or stale else None,
            False,
            setup.share_across_cfg and cached,
            stale,
        )

    def plan_layers(setup, known, *_):
        return tuple(one(setup, known, layer) for layer in range(known.layers))

    with mock.patch.object(attention, "plan_layers", plan_layers):
        yield


@torch.no_grad()
def step(module, x, grid, mask, noise, branch=0, layer=0):
    """All rows of the output, for q, k and v in `x`."""
    tokens = grid[0] * grid[1] * grid[2]
    module.begin(x[3, :, :tokens], grid, noise=noise, text_mask=mask, branch=branch)
    own = (torch.cat([module.shard(y[:, :tokens]), y[:, tokens:]], 1) for y in x[:3])
    out = module[layer](*own)
    video, text = out.split([out.shape[1] - x.shape[2] + tokens, x.shape[2] - tokens], 1)
    return torch.cat([module.end(video.flatten(2)).unflatten(2, out.shape[2:]), text], 1)


def worst_error(x, grid, mask, seed, branches=1, steps=12, **settings):
    """Beside float64 dense attention, with the report and the bytes that were held."""
    module, keys = foveate.VideoAttention(1, *x.shape[3:]), mask
    if mask is not None:
        keys = torch.nn.functional.pad(mask, (x.shape[2] - mask.shape[1], 0), value=True)
    wanted, errors, held = oracle.dense(*x[:3].double(), keys), [], 0
    handle = foveate.apply(module, reuse=True, **settings)
    with handle, random_plans(seed), handle.request():
        for number in range(steps):
            for branch in range(branches):
                got = step(module, x, grid, mask, 1 - number / steps, branch)
                errors.append(oracle.error(got, wanted))
            held = max(held, held_bytes()) if "cache_gib" in settings else 0
    return max(errors), handle.report(), held
