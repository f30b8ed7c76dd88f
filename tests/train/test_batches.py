from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from foveate.data.cache import Item
from foveate.data.clips import Bucket
from foveate.data.encoders import Latents
from foveate.train import batches
from foveate.train.settings import new_job


@pytest.mark.parametrize("in_time", [1, 4])
def test_an_epoch_visits_each_clip_once_and_reads_only_what_a_step_needs(monkeypatch, in_time):
    loaded = []

    def load(number):
        loaded.append(number)
        return {"value": (100.0 * number + torch.arange(8.0)).view(1, 8, 1, 1)}

    monkeypatch.setattr(batches, "load", load)
    items = [Item(Bucket(5 if n < 6 else 1, 8, 8), n, -1) for n in range(8)]
    settings = new_job({"model": "tiny", "steps": 60, "batch": 2}).settings
    encoder = SimpleNamespace(latents=Latents(1, in_time, 8), spec=None)
    draws = batches.Batches(items, -1, encoder, settings).draws(0, {})
    first = next(draws)
    assert len(loaded) <= 8
    windows = [[w.latents.flatten() for w in drawn.windows] for drawn in (first, *draws)]
    assert len(windows) == 60 and all(len(a) == len(b) for a, b in windows)
    long = [int(w[0]) for pair in windows for w in pair if len(w) > 1]
    for start in range(0, len(long) - 6, 6):
        assert Counter(x // 100 for x in long[start : start + 6]) == Counter(range(6))
    assert {x % 100 for x in long} == ({0, 1, 2, 3} if in_time == 1 else {0})
    assert 70 < len(long) < 110
