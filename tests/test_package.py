"""The package as a stranger gets it. Its dependencies are borrowed from this environment."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from foveate.version import __version__

ROOT = Path(__file__).parents[1]


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_registry_and_the_source_have_one_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["version"] == __version__


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_the_demo(source, tmp_path):
    pip, placement, wanted = (
        (sys.executable, "-m", "pip"),
        tmp_path / "placement",
        f"git+{ROOT.as_uri()}",
    )
    if source == "wheel":
        call(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (wanted,) = tmp_path.glob("*.whl")
    call(*pip, "install", "--no-deps", "--target", placement, wanted)
    tracked = call("git", "ls-files", cwd=ROOT / "src").split()
    assert any(name.endswith(".cu") for name in tracked)
    assert not [name for name in tracked if not (placement / name).is_file()]

    outside = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(placement)}}
    assert str(placement) in call(sys.executable, "-c", "import foveate; print(foveate)", **outside)
    said = call(placement / "bin/foveate", "demo", "--steps", 10, **outside)
    assert Path(said.split("Open the report: ")[1].strip()).stat().st_size > 10_000
