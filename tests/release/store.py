"""Stores one of everything with a release: `python -m tests.release.store COMMIT`.

Run it with that release installed. It writes `COMMIT.zip` beside this file.
"""

import contextlib
import dataclasses
import inspect
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import torch
import typer
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors.torch import save_file

import foveate
from foveate import cli
from foveate.data.synthetic import render_clips
from foveate.train.presets import PRESETS
from tests import wans

HOME = Path("/tmp/foveate-release")  # which the runs remember
LEARNED = {"keep": 0.25, "selector": "learned", "dispatch": "sparse", "recall": 0.3}
METHODS = (
    "remove",
    "report",
    "step",
    "save",
    "state_dict",
    "load_state_dict",
    "request",
    "validating",
)
CONFIG = """warm_up_steps = 0
learning_rate = 0.01
[attention]
keep = 0.25
recall = 0.3
[data]
sizes = [[32, 48]]
frames = [5]
clip_frames = 5
fps = 16
[lora]
rank = 2
[log]
every = 1
checkpoints_kept = 1
sample_every = 0
"""
RUNS = {"scratch": "--model tiny", "lora": "--model base --tune lora"}
RUNS["predictors"] = "--model base --tune predictors"


def smaller_preset():
    tiny = PRESETS["tiny"]._replace(blocks=1, heads=1, head_dim=16, ffn_dim=16)
    return mock.patch.dict(PRESETS, tiny=tiny)


def command(line):
    with mock.patch.object(sys, "argv", ["foveate", *line.split()]):
        try:
            cli.main()
        except SystemExit as stop:
            assert not stop.code, stop.code


def train(name, out, steps):
    command(f"train clips --out {out} --steps {steps} --config run.toml {RUNS[name]}")


def base():
    return WanTransformer3DModel.from_pretrained("base/transformer")


def parameters(function):
    """Each one's place, or None if it is a keyword only, and whether it is required."""
    return {
        each.name: [None if each.kind == each.KEYWORD_ONLY else place, each.default is each.empty]
        for place, each in enumerate(inspect.signature(function).parameters.values())
        if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def interface():
    """The parameters of what can be called, and the names of fields and flags."""
    handle = foveate.apply(model := base(), **LEARNED)
    with torch.no_grad(), handle.request():
        model(**wans.inputs())
    called = {name: getattr(foveate, name) for name in foveate.__all__}
    for name in METHODS:
        called[f"handle.{name}"] = getattr(handle, name)
    for name in "begin", "shard", "end":
        called[f"VideoAttention.{name}"] = getattr(foveate.VideoAttention, name)
    reports = {"report": handle.report(), "block": handle.report().blocks[0]}
    if request := getattr(reports["report"], "request", None):
        reports["request"] = request
    names = {kind: [x.name for x in dataclasses.fields(each)] for kind, each in reports.items()}
    for name, each in typer.main.get_command(cli.app).commands.items():
        flags = (flag for x in each.params for flag in (*x.opts, *x.secondary_opts))
        names[f"foveate {name}"] = [flag for flag in flags if flag.startswith("-")]
    return {"parameters": {name: parameters(x) for name, x in called.items()}, "names": names}


def calibrated_request(seed):
    request = {"prompt": "red", "num_frames": 13, "height": 128, "width": 192, "guidance_scale": 1}
    return request | {"num_inference_steps": 4, "generator": torch.Generator().manual_seed(seed)}


@contextlib.contextmanager
def small_videos_sparse():
    with mock.patch("foveate.policy.costs.SHORTEST", 0):
        yield WanPipeline.from_pretrained("base")


def store_calibration():
    with small_videos_sparse() as pipe:
        found = foveate.calibrate(pipe, [*map(calibrated_request, range(2))], 45)
        found.save("calibration.safetensors")
        with foveate.apply(pipe, calibration="calibration.safetensors") as handle:
            pipe(**calibrated_request(2), output_type="latent")
    Path("calibrated.json").write_text(json.dumps({"keep": handle.report().keep}))


def store():
    torch.manual_seed(0)
    Path("clips").mkdir()
    render_clips(Path("clips"), 5, 32, 48, 2)
    wans.whole_pipeline().save_pretrained("base")
    Path("run.toml").write_text(CONFIG)
    for name in RUNS:
        train(name, name, 4)
        shutil.copytree(name, f"{name}-later")
        train(name, f"{name}-later", 6)
        for needless in ("checkpoints", "cache", "tensorboard"):
            shutil.rmtree(f"{name}-later/{needless}")
        shutil.rmtree(f"{name}/tensorboard")
    command("compare scratch --prompt red --steps 3 --out compare")
    command("bench --grid 1x8x16 --heads 1 --head-dim 64 --no-peers --no-step")
    cluster = {"format": "foveate-cluster", "version": 1, "ranks_per_node": 4, "between_gb": 200}
    Path("cluster.json").write_text(json.dumps(cluster))

    handle, given = foveate.apply(model := base(), **LEARNED), wans.inputs()
    for _ in range(6):
        model(**given).sample.square().mean().backward()
        handle.step()
    handle.save("handle")
    save_file(handle.state_dict(), "state.safetensors")
    with torch.no_grad(), handle.validating():
        save_file({**given, "output": model(**given).sample.contiguous()}, "pass.safetensors")
    if hasattr(foveate, "calibrate"):
        store_calibration()
    Path("interface.json").write_text(json.dumps(interface()))


if __name__ == "__main__":
    archive = str(Path(__file__).resolve().with_name(sys.argv[1]))
    HOME.mkdir()
    with contextlib.chdir(HOME), smaller_preset():
        store()
    shutil.make_archive(archive, "zip", HOME)
    shutil.rmtree(HOME)
