import gc
import os

import pytest
import torch
from hypothesis import settings

from tests.jobs import SETTINGS

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The imported packages hold millions of objects, which no later collection need visit."""
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or else Triton reports its objects as leaked


def pytest_runtest_setup(item):
    needs_hopper = item.get_closest_marker("hopper")
    if (needs_hopper or item.get_closest_marker("gpu")) and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    if needs_hopper and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an H100 or H200")


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    from foveate.data.synthetic import render_clips

    folder = tmp_path_factory.mktemp("clips")
    render_clips(folder, 18, 64, 128, 12)
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A diffusers folder with random weights."""
    from tests import wans

    folder = tmp_path_factory.mktemp("pretrained")
    torch.manual_seed(0)
    wans.whole_pipeline().save_pretrained(folder)
    return folder


@pytest.fixture
def short_is_long(monkeypatch):
    """Lets `dispatch="auto"` go sparse at the lengths that a test can afford."""
    monkeypatch.setattr("foveate.policy.costs.SHORTEST", 0)


@pytest.fixture
def kernel_costs(monkeypatch):
    """A function that changes what the backends are said to cost, for the rest of a test."""
    from foveate.ops.backends import AUTO, BACKENDS

    def change(**figures):
        for backend in set(BACKENDS.values()) - {AUTO}:
            changed = backend.costs(128)._replace(**figures)
            monkeypatch.setattr(backend, "costs", lambda _, changed=changed: changed)

    return change


@pytest.fixture
def fast_host(monkeypatch):
    """Leaves launches out of a GPU's costs, by which a tiny model would stay dense."""
    from foveate.policy import costs

    def estimate(shape, device, *rest, real=costs.estimate):
        return real(shape, device._replace(flops=None), *rest)

    monkeypatch.setattr(costs, "estimate", estimate)


@pytest.fixture(scope="session")
def run(clips, tmp_path_factory):
    """A tiny run of a few steps. Tests that change it must copy it."""
    from foveate.train.trainer import train

    folder = tmp_path_factory.mktemp("run")
    train(clips, folder, SETTINGS)
    return folder


@pytest.fixture
def hub_snapshot(tmp_path, monkeypatch):
    """A function that gives the folder for a hub id's files, in a cache that is used offline."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def snapshot(hub_id):
        home, commit = tmp_path / "hub" / f"models--{hub_id.replace('/', '--')}", "a" * 40
        (home / "refs").mkdir(parents=True)
        (home / "refs/main").write_text(commit)
        return home / "snapshots" / commit

    return snapshot
