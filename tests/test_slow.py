"""The demo, real kills, the built wheel and the manual's examples."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
import torch

import unmix
from unmix.steering.material import built_in
from unmix.studies.demo import MODEL

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
UNMIX = [sys.executable, "-m", "unmix"]


def printed(*arguments, **options):
    done = subprocess.run(
        [*UNMIX, *map(str, arguments), "--json"], stdout=subprocess.PIPE, check=True, **options
    )
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def demo(tmp_path_factory, real_model):
    real_model(MODEL)
    folder = tmp_path_factory.mktemp("demo")
    return folder, printed("demo", cwd=folder)


def test_the_demo_is_clear_of_its_baseline(demo):
    _, found = demo
    assert found["settings"]["width"] >= 4096 and found["tokens"] >= 400_000
    assert found["gain"]["sort_random"]["low"] > 0
    assert found["fvu"] < 0.2 and Path(found["report"]).stat().st_size > 10**6


@pytest.mark.parametrize(
    "page", ["README.md", "docs/python.md", "docs/extending.md", "docs/scale.md"]
)
def test_the_python_in_the_manual_runs(demo, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=demo[0], check=True)


def test_the_notebook_runs(demo):
    cells = json.loads((ROOT / "docs/tour.ipynb").read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    subprocess.run([sys.executable, "-c", code], cwd=demo[0], check=True)


def test_clamping_features_of_the_demo_brings_up_their_topics(demo, real_model):
    topics = {
        "tax": "tax|budget|deficit|income",
        "schools": "school|educat|student|teacher|college",
        "health": "health|medic|hospital|doctor",
        "army": "army|militar|troop|soldier",
        "energy": "energy|oil|fuel|solar",
        "Congress": "congress|senat|legislat|lawmaker",
    }
    run, model, before, after = demo[0] / "runs/demo", real_model(MODEL), 0, 0
    for word, stems in topics.items():
        fired = unmix.features(
            run, f"They spoke of the {word}", contrast="They spoke of the", model=model
        )
        options = {"edit": run, "latent": fired.features[0].latent, "samples": 2}
        for sample in unmix.generate(model, built_in("openings")[:16], **options).samples:
            before += bool(re.search(rf"(?i)\b({stems})", sample.unedited))
            after += bool(re.search(rf"(?i)\b({stems})", sample.edited))
    assert after >= before + 15


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_continues_to_the_same_result(
    model_folder, text_file, tmp_path, stop, status
):
    def arguments(out):
        flags = "--width 512 --l0 4 --tokens 400k --context 32 --questions 50"
        return ["run", model_folder, "--text", text_file, "--out", out, *flags.split()]

    whole, out = printed(*arguments(tmp_path / "whole")), tmp_path / "stopped"
    script = "import unmix.cli, unmix.core.checkpoints as c; c.SECONDS = 0; unmix.cli.main()"
    for awaited in ("unmix.json", "checkpoint.safetensors", "training.json", "survey.safetensors"):
        process = subprocess.Popen(
            [sys.executable, "-c", script, *arguments(out)],
            stderr=subprocess.PIPE,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while not (out / awaited).exists() and process.poll() is None:
            time.sleep(0.002)
        process.send_signal(stop)
        assert b"Traceback" not in process.communicate()[1] and process.returncode == status
    resumed = printed(*arguments(out))
    for key in ("fvu", "curve", "scores", "baseline"):
        assert resumed[key] == whole[key]
    assert torch.equal(*(unmix.Dictionary.load(path).encoder for path in (out, tmp_path / "whole")))
    assert not [path for path in out.rglob(".*") if path.name != ".lock"]


def test_a_killed_comparison_continues_to_the_same_result(model_folder, text_file, tmp_path):
    def arguments(out):
        flags = "--recipe l1 topk --l0 4 --width 128 --tokens 60k --context 32 --questions 30"
        flags += " --skip sanity"
        return ["compare", model_folder, "--text", text_file, "--out", out, *flags.split()]

    whole, out = printed(*arguments(tmp_path / "whole")), tmp_path / "stopped"
    for awaited in ("reached.json", "survey.safetensors", "evals/*.json"):
        process = subprocess.Popen([*UNMIX, *arguments(out)])
        while not list(out.glob(f"dictionaries/*/{awaited}")) and process.poll() is None:
            time.sleep(0.01)
        process.kill()
        assert process.wait() == -9
    assert printed(*arguments(out)) == whole | {"report": str(out / "report.html")}


def test_the_wheel_runs_outside_the_checkout(model_folder, text_file, tmp_path):
    """In a new environment that has only the wheel's declared dependencies."""
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    assert "unmix/py.typed" in zipfile.ZipFile(wheel).namelist()
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    pip = [tmp_path / "env/bin/pip", "install", "-q", "-c", ROOT / "requirements/dev.txt"]
    for package in ("torch==2.13.0", wheel):
        subprocess.run([*pip, package], check=True)
    flags = "--out run --width 256 --l0 4 --tokens 50k --questions 50"
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    command = [tmp_path / "env/bin/unmix", "run", model_folder, "--text", text_file, *flags.split()]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True)
    assert "shard-index" in (tmp_path / "run/report.html").read_text("utf-8")
