"""Trains the small Wan that the video benchmark can use in place of a pretrained one."""

from pathlib import Path

from foveate.data.clips import Bucket
from foveate.data.encoders import Builtin
from foveate.data.manifest import CAPTIONS, read_manifest
from foveate.data.scenes import write_scenes
from foveate.train.presets import STAND_IN, hurried
from foveate.train.settings import Given, merged, new_job
from foveate.train.trainer import train

_SAMPLING = {
    "steps": 20,
    "guidance": 1.0,
    "scheduler": "FlowMatchEulerDiscreteScheduler",
    "shift": 8.0,
}


def train_stand_in(clips: Path, out: Path, scenes: int, given: Given) -> Path:
    """Render scenes from the `clips`, train on them with dense attention, and give the run's path.

    Repeating the call resumes it.
    """
    own = {"attention": {"dispatch": "dense", "selector": "pooled"}, "sampling": _SAMPLING}
    given = merged(hurried(STAND_IN, given.get("steps")), own, given)
    data, folder, run = new_job(given).settings.data, out / "scenes", out / "run"
    if not (folder / CAPTIONS).exists():
        size = Bucket(max(data.frames), *data.sizes[0])
        write_scenes(read_manifest(clips), folder, scenes, size, Builtin.spec.usual().fps)
    train(folder, run, given)
    return run
