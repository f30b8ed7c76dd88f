import re
from pathlib import Path

import pytest
import torch

import foveate
from foveate.train.settings import new_job, read_toml
from tests import wans

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_examples_run(page, tmp_path):
    text = torch.randn(1, 5, 32)
    request = {"prompt_embeds": text, "guidance_scale": 1, "output_type": "latent"}
    names = {
        "torch": torch,
        "foveate": foveate,
        "pipe": wans.pipeline(),
        "request": {
            **request,
            "height": 32,
            "width": 32,
            "num_frames": 5,
            "num_inference_steps": 2,
        },
        "transformer": wans.transformer(),
        "batches": [wans.inputs()],
        "folder": tmp_path,
    }
    for example in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL):
        exec(example, names)
    assert "Foveate:" in str(names["handle"].report())


def test_the_example_config_is_valid(tmp_path, pretrained):
    (example,) = re.findall(
        r"```toml\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.S
    )
    (tmp_path / "a.toml").write_text(example)
    assert (
        new_job({**read_toml(tmp_path / "a.toml"), "model": str(pretrained)}).settings.steps == 2000
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text("utf-8").lower()
