"""Real ranks and real kills."""

import json
import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from safetensors import safe_open
from safetensors.torch import load_file
from torch.testing import assert_close

import unmix
from unmix import Dictionary, Survey
from unmix.core import store
from unmix.reports.results import Training

pytestmark = pytest.mark.slow
FLOAT32 = os.environ | {"UNMIX_PRECISION": "float32", "CUDA_VISIBLE_DEVICES": ""}


def torchrun(ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = f"--master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *flags.split(),
    ]


def lines(file):
    return file.read_bytes().count(b"\n") if file.exists() else 0


def test_two_ranks_give_what_one_does(model_folder, text_file, tmp_path):
    program, one, two = Path(__file__).with_name("ranked.py"), tmp_path / "one", tmp_path / "two"
    for start, out in (([sys.executable], one), (torchrun(2), two)):
        subprocess.run([*start, program, model_folder, text_file, out], env=FLOAT32, check=True)
    alone, blocks = load_file(f"{one}.0"), []
    assert len({name.split()[0] for name in alone}) == 10
    for rank in (0, 1):
        assert_close(load_file(f"{two}.{rank}"), alone, atol=1e-9, rtol=1e-5)
        blocks.append(json.loads(safe_open(f"{two}.{rank}", "pt").metadata()["captured"]))
    assert blocks == [list(range(0, 21, 2)), list(range(1, 21, 2))]
    for file in one.glob("dictionaries/*/training.json"):
        fvu = Training.load(two / file.relative_to(one)).fvu
        assert fvu == pytest.approx(Training.load(file).fvu, rel=0.01)
    # The two dictionaries may differ in their last bits, so one rank surveys the other's again.
    command = "survey", two / "dictionaries/topk", "--out", tmp_path / "again"
    script = "import unmix.cli, unmix.inputs.activations as a; a.BLOCK = 1024; unmix.cli.main()"
    subprocess.run([sys.executable, "-c", script, *command], env=FLOAT32, check=True)
    merged, whole = Survey.load(two / "dictionaries/topk"), Survey.load(tmp_path / "again")
    assert merged.tokens == whole.tokens > 19_000
    assert merged.histogram.equal(whole.histogram) and merged.peaks.equal(whole.peaks)


def test_a_killed_rank_stops_the_job_and_the_same_command_resumes_it(
    model_folder, text_file, tmp_path
):
    options = {"width": 256, "l0": 4, "tokens": 200_000, "context": 32}
    flags = [f"--{name}={value}" for name, value in options.items()]
    flags += "--text", text_file, "--out", (out := tmp_path / "ranks"), "--json"
    script = tmp_path / "often.py"
    script.write_text(
        "import unmix.cli, unmix.core.checkpoints as c; c.SECONDS = 0; unmix.cli.main()"
    )
    for stop, at in ((signal.SIGKILL, 20), (signal.SIGTERM, 60)):
        job = subprocess.Popen([*torchrun(2), script, "train", model_folder, *flags], env=FLOAT32)
        while lines(out / "metrics.jsonl") < at and job.poll() is None:
            time.sleep(0.005)
        workers = psutil.Process(job.pid).children()
        next(one for one in workers if one.environ()["RANK"] == "1").send_signal(stop)
        assert job.wait(120) != 0 and not psutil.wait_procs(workers, 30)[1]
        assert not (out / "training.json").exists()
        saved = store.load_header(out / "checkpoint.safetensors", dict)["curve"]
    assert len(saved) == lines(out / "metrics.jsonl") >= 60  # SIGTERM lost nothing
    (tmp_path / "log.py").write_text(
        f"def log(row): print(file=open({str(tmp_path / 'seen')!r}, 'a'))"
    )
    flags += "--callback", f"{tmp_path}/log.py:log"
    command = [*torchrun(2), "-m", "unmix", "train", model_folder, *flags]
    found = json.loads(subprocess.run(command, env=FLOAT32, stdout=subprocess.PIPE).stdout)
    assert lines(tmp_path / "seen") == len(found["curve"]) - len(saved)
    alone = unmix.train(model_folder, text_file, out=tmp_path / "alone", **options)
    assert found["fvu"] == pytest.approx(alone.fvu, rel=0.01) and found["tokens"] == alone.tokens


def work(model, text, out):
    from unmix.core import checkpoints
    from unmix.inputs import activations

    checkpoints.SECONDS, checkpoints.SHARE, activations.BLOCK = 0, 0.5, 512
    options = {"recipe": "jumprelu", "width": 256, "l0": 4, "tokens": "200k", "context": 32}
    unmix.train(model, text, out=out, device="cpu", **options)
    unmix.survey(out, device="cpu")


def test_a_run_killed_twenty_times_ends_as_one_left_alone(model_folder, text_file, tmp_path):
    processes, chance = multiprocessing.get_context("forkserver"), random.Random(0)
    processes.set_forkserver_preload(
        ["unmix.studies.run", "transformers.models.gpt2.modeling_gpt2"]
    )
    out, steps = tmp_path / "killed", set()

    def start(out):
        (process := processes.Process(target=work, args=(model_folder, text_file, out))).start()
        return process

    def newer(file):
        was = file.exists() and file.stat().st_mtime_ns
        return lambda: file.exists() and file.stat().st_mtime_ns != was

    def moments():
        yield (out / "unmix.json").exists
        yield (out / "tokens/corpus.json").exists
        for point in sorted(chance.sample(range(2, 95), 13)):
            yield lambda point=point: lines(out / "metrics.jsonl") >= point
        yield (out / "dictionary.safetensors").exists
        for _ in range(4):
            yield newer(out / "tallies/0.safetensors")

    for reached in moments():
        process = start(out)
        while not reached() and process.is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.03))
        process.kill()
        process.join()
        assert process.exitcode == -9
        steps.add(lines(out / "metrics.jsonl"))
    for folder in (out, tmp_path / "whole"):
        (process := start(folder)).join()
        assert process.exitcode == 0
    assert len(steps) >= 8
    assert Dictionary.load(out).digest == Dictionary.load(tmp_path / "whole").digest
    for name in ("survey.safetensors", "metrics.jsonl", "training.json"):
        assert (out / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
