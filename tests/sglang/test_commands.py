"""`sglang generate` and a real server, which find the plugin by its entry point."""

import time

import pytest
import requests

SIZE = {"height": 32, "width": 48, "num_frames": 5, "num_inference_steps": 20}
FLAGS = [word for name, x in SIZE.items() for word in (f"--{name.replace('_', '-')}", x)]
PORT = 30123
ADDRESS = f"http://127.0.0.1:{PORT}"
VIDEOS = f"{ADDRESS}/v1/videos"


def generate(start, folder, **variables):
    arguments = "--model-path", folder, "--prompt", "red", *FLAGS
    process, log = start("sglang", "generate", *arguments, **variables)
    return process.wait(300), log.read_text()


def test_generate_logs_its_report(start, wan_folder):
    status, said = generate(start, wan_folder, FOVEATE_TOLERANCE="fast")
    assert status == 0 and said.count("Foveate, request") == 1 and "Steps: AAA." in said


def test_a_bad_default_or_another_version_stops_the_start(start, wan_folder, tmp_path):
    status, said = generate(start, wan_folder, FOVEATE_TOLERANCE="quick")
    assert status and "FOVEATE_TOLERANCE: tolerance must be" in said.splitlines()[-1]
    (about := tmp_path / "sglang-9.9.dist-info").mkdir()
    (about / "METADATA").write_text("Name: sglang\nVersion: 9.9\n")
    status, said = generate(start, wan_folder, FOVEATE_TOLERANCE="fast", PYTHONPATH=str(tmp_path))
    assert status and said.splitlines()[-1].endswith("with SGLang 1.0.1, and refuses 9.9")


def eventually(ask):
    for _ in range(1500):
        if answer := ask():
            return answer
        time.sleep(0.2)
    raise TimeoutError


@pytest.fixture(scope="module")
def server(start, wan_folder):
    place = "--host", "127.0.0.1", "--port", PORT, "--warmup-mode", "off"
    process, log = start("sglang", "serve", "--model-path", wan_folder, *place)
    with requests.Session() as client:
        client.trust_env = False  # no proxy

        def is_up():
            assert process.poll() is None, log.read_text()[-3000:]
            try:
                return client.get(f"{ADDRESS}/health").ok
            except requests.ConnectionError:
                return False

        eventually(is_up)
        yield client


def finished(server, response):
    def ask():
        job = server.get(f"{VIDEOS}/{response.json()['id']}").json()
        assert job["status"] != "failed"
        return job["status"] == "completed" and job

    assert response.ok, response.text
    return eventually(ask)


def post(server, **fields):
    return server.post(VIDEOS, json={"prompt": "red", **SIZE, **fields})


def test_a_request_names_its_tolerance_and_gets_its_report(server):
    (fast,), (exact,) = (
        finished(server, post(server, foveate_tolerance=tolerance))["foveate"]
        for tolerance in ("fast", 1e-9)
    )
    assert "Steps: AAA." in fast and "20 steps computed" in exact
    for fields in ({}, {"foveate_tolerance": "off"}):
        assert finished(server, post(server, **fields))["foveate"] is None


def test_a_form_names_it_too(server):
    fields = {"prompt": "red", "size": "48x32", "num_frames": 5, "num_inference_steps": 20}
    form = {name: (None, str(x)) for name, x in (fields | {"foveate_tolerance": 0.3}).items()}
    assert "Steps: AAA." in finished(server, server.post(VIDEOS, files=form))["foveate"][0]


@pytest.mark.parametrize("tolerance", ["quick", "", 0, 2, -1, True, "nan", ["fast"]])
def test_a_bad_tolerance_gets_a_400(server, tolerance):
    response = post(server, foveate_tolerance=tolerance)
    assert response.status_code == 400 and "foveate_tolerance: tolerance must" in response.text


def test_another_cache_is_reported(server):
    cached = finished(server, post(server, foveate_tolerance="fast", enable_teacache=True))
    assert "no forecasts: TeaCache is on" in cached["foveate"][0]
