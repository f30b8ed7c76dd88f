import re
import shlex
from pathlib import Path

import pytest
import torch
import typer

import foveate
from foveate import cli
from foveate.policy.cluster import Cluster
from foveate.train.settings import new_job, read_toml
from tests import processes, wans

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def run_examples(page, folder):
    torch.manual_seed(0)
    request = {"prompt_embeds": torch.randn(1, 5, 32), "guidance_scale": 1, "output_type": "latent"}
    request |= {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 2}
    names = {"torch": torch, "foveate": foveate, "pipe": wans.pipeline(), "request": request}
    names |= {"transformer": wans.transformer(), "folder": folder}
    names |= {"batches": [wans.inputs()], "latents": wans.inputs()["hidden_states"][:1]}
    names["prompt_embeds"], names["negative_prompt_embeds"] = torch.randn(2, 1, 5, 32)
    for example in examples(page, "python"):
        exec(example, names)
    return names["handle"].report()


@pytest.mark.parametrize("page", ["README.md", "docs/generating.md", "docs/serving.md"])
def test_the_examples_generate_through_foveate(page, tmp_path):
    report = run_examples(page, tmp_path)
    assert report.request.computed_steps and report.dense_calls


def test_the_hand_written_sampler_gets_forecasts(tmp_path):
    assert run_examples("docs/generating.md", tmp_path).request.forecast_steps >= 5


def test_the_training_loop_takes_a_step_and_saves_it(tmp_path):
    run_examples("docs/library.md", tmp_path)
    handle = foveate.apply(wans.transformer(), tmp_path)
    assert handle.state_dict()["steps"] == 1 and handle.config.selector == "learned"


def test_the_distilled_lora_is_loaded_with_its_attention(tmp_path):
    run_examples("docs/training.md", tmp_path)
    assert foveate.apply(wans.pipeline(), tmp_path).config.dispatch == "trained"


def test_the_plain_dit_trains_sparse_and_reuses(tmp_path):
    report = run_examples("docs/models.md", tmp_path)
    assert report.sparse_calls >= 10 and report.skipped_calls


@processes.cpu_ranks
def test_the_cluster_examples_run(tmp_path):
    assert processes.as_ranks(2, run_examples, "docs/clusters.md", tmp_path) == [0, 0]
    (tmp_path / "c.json").write_text(*examples("docs/clusters.md", "json"))
    assert Cluster.load(tmp_path / "c.json").between_gb == 200


def test_every_command_in_the_manual_parses():
    commands = typer.main.get_command(cli.app).commands
    lines = "".join(example for page in PAGES for example in examples(page, "sh")).splitlines()
    found = [shlex.split(x[1], True) for line in lines if (x := re.search("foveate (.*)", line))]
    assert len(found) > 10
    for name, *arguments in found:
        commands[name].make_context(name, arguments)


def test_the_example_config_is_valid(tmp_path, pretrained):
    (example,) = examples("docs/training.md", "toml")
    (tmp_path / "a.toml").write_text(example)
    assert (
        new_job({**read_toml(tmp_path / "a.toml"), "model": str(pretrained)}).settings.steps == 2000
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]+`", "", page.read_text("utf-8"))
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in target.read_text("utf-8").lower()
