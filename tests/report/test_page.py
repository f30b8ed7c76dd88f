import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

from foveate import Config
from foveate.generate.compare import compare_subject
from foveate.generate.loading import load_sampler
from foveate.generate.subjects import of_sampler
from foveate.report.charts import first_sparse
from foveate.runtime.model import Variant
from foveate.train.report import write_report

CAPTION = '</bdi><script>document.title="x"</script> <img src=x> {{ 7 * 7 }} & 猫 "\x1b[2J'
SHOWN = CAPTION.replace("\x1b", "\\x1b")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    folder, sampler = tmp_path_factory.mktemp("report"), load_sampler(str(run))
    request = sampler.request(prompt=CAPTION, steps=12, frames=4)
    compare_subject(
        of_sampler(sampler, [request]), Config(dispatch="sparse", reuse=True), Variant(), folder
    )
    write_report(run, folder / "report.html", folder, [(0, 0, 0), (3, 47, 63)])
    return folder / "report.html"


def test_it_has_every_part_needs_no_other_file_and_shows_captions_as_text(page):
    found = Page(page.read_text("utf-8"))
    ids = {attrs.get("id") for _, attrs in found.tags}
    assert {"loss", "sparsity", "recall", "loads", "schedule", "gaze1", "gaze2"} <= ids
    links = [attrs[key] for _, attrs in found.tags for key in ("src", "href") if key in attrs]
    assert len(links) == 9 and all(link.startswith("data:") for link in links)
    assert SHOWN in found.texts and "script" not in dict(found.tags)


def test_a_browser_shows_the_caption_and_decodes_every_picture(page, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    # The page allows no script, so a copy without that rule reports what the browser made of it.
    probe = """<script>onload = () => document.body.textContent = JSON.stringify([
        [...document.images].map(x => x.naturalWidth > 0), document.title.slice(0, 7),
        document.querySelector("video").videoWidth, document.querySelector("bdi").children.length,
    ])</script>"""
    text = page.read_text("utf-8").replace("Content-Security-Policy", "none") + probe
    (tmp_path / "a.html").write_text(text, "utf-8")
    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    flags += " --disable-component-update --disable-sync" + " --no-sandbox" * (os.geteuid() == 0)
    words = [*flags.split(), f"--user-data-dir={tmp_path}/data", (tmp_path / "a.html").as_uri()]
    shown = subprocess.run([browser, *words], capture_output=True, text=True, timeout=120).stdout
    assert f'[[{",".join(["true"] * 7)}],"Foveate",128,0]' in shown


def test_a_query_outside_the_video_is_refused(run, page):
    with pytest.raises(ValueError, match="outside the video"):
        write_report(run, page.with_name("b.html"), page.parent, [(4, 0, 0)])


def test_the_switch_follows_the_last_dense_line():
    lines = [{"step": 20, "attention": "dense"}, {"step": 40, "attention": "hopper"}]
    assert [first_sparse(each) for each in (lines, lines[:1], lines[1:])] == [21, None, 1]
