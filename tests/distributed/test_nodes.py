"""torchrun on two nodes, which are network namespaces."""

import contextlib
import shutil
import subprocess
import time

import pytest
import torch

from foveate.data import runs
from foveate.train import checkpoint
from foveate.train.metrics import read_metrics
from foveate.train.settings import read_toml
from foveate.train.trainer import train
from tests.distributed.nodes import two_nodes
from tests.train.test_trainer import on_cpu

FOVEATE = "-m", "foveate"
CONFIG = """
steps = 40
compile = false
[attention]
keep = 0.9999
selector = "pooled"
layout = "sequence"
[data]
sizes = [[64, 128]]
frames = [8]
[log]
every = 1
checkpoint_every = 4
"""


@pytest.fixture
def nodes():
    with contextlib.ExitStack() as stack:
        if shutil.which("ip") is None:
            pytest.skip("needs iproute2")
        try:
            made = stack.enter_context(two_nodes())
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr}")
        yield made


@on_cpu
@pytest.mark.exhaustive
def test_two_nodes_train_survive_the_loss_of_one_and_generate(nodes, clips, tmp_path):
    (config := tmp_path / "run.toml").write_text(CONFIG)
    run, log = tmp_path / "run", tmp_path / "log"
    command = [
        *FOVEATE,
        "train",
        clips,
        "--out",
        run,
        "--config",
        config,
        "--context",
        2,
        "--timeout",
        120,
    ]
    with log.open("w") as file:
        options = {"stdout": file, "stderr": file}
        first, lost = (nodes.start(node, 1, command, 3, **options) for node in (0, 1))
        deadline = time.monotonic() + 240
        while checkpoint.latest(run) is None:
            assert first.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.02)
        nodes.lose(1)
        assert lost.wait() < 0
        again = nodes.start(1, 1, command, 3, **options)
        assert [first.wait(300), again.wait(60)] == [0, 0], log.read_text()
        assert "Error: another rank has failed" in log.read_text()
        assert f"{run} is at step" in log.read_text()

        command = [
            *FOVEATE,
            "generate",
            run,
            "--prompt",
            "red",
            "--steps",
            2,
            "--out",
            tmp_path / "a.mp4",
        ]
        started = [nodes.start(node, 1, command, **options) for node in (0, 1)]
        assert [each.wait(200) for each in started] == [0, 0], log.read_text()
    sent = log.read_text().split("This rank sent ")[-1].split()
    assert sent[0] == sent[2] != "0.0" and (tmp_path / "a.mp4").exists()

    train(clips, tmp_path / "alone", read_toml(config))
    losses = [read_metrics(each / runs.METRICS) for each in (run, tmp_path / "alone")]
    got, want = ([line["loss"] for line in lines] for lines in losses)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=0)
