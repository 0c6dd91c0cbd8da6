"""What long jobs need: signals, full disks, metrics, estimates and large models."""

import json
import os
import resource
import signal
from contextlib import contextmanager

import pytest
import tiny
import torch
from conftest import SMALL
from torch.testing import assert_close

import unmix
from unmix import Dictionary, Survey, UnmixError
from unmix.core import hardware, store
from unmix.inputs.placement import device_map
from unmix.surveys.tally import Tally


def tensors(survey):
    return {name: value for name, value in vars(survey).items() if torch.is_tensor(value)}


@pytest.fixture
def train(model_folder, text_file, tmp_path):
    return lambda **more: unmix.train(model_folder, text_file, out=tmp_path / "a", **SMALL | more)


def same(folder, finished):
    return Dictionary.load(folder).digest == finished.dictionary.digest


def test_sigterm_saves_the_step_it_came_in_and_the_metrics_go_on(
    command, train, model_folder, text_file, finished, tmp_path
):
    (tmp_path / "hook.py").write_text(
        "import os, signal\n"
        "def stop(row):\n"
        "    if row['step'] >= 100: os.kill(os.getpid(), signal.SIGTERM)"
    )
    flags = [part for name, value in SMALL.items() for part in (f"--{name}", value)]
    flags += "--text", text_file, "--out", tmp_path / "a", "--callback", f"{tmp_path}/hook.py:stop"
    assert "same command continues" in command("train", model_folder, *flags, status=143)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    metrics, seen = tmp_path / "a/metrics.jsonl", []
    before = list(map(json.loads, metrics.read_text().splitlines()))
    step = store.load_header(tmp_path / "a/checkpoint.safetensors", dict)["step"]
    assert 100 <= step == before[-1]["step"] < 110
    metrics.write_text(metrics.read_text() + '{"step": 999, "cut sh')
    curve = train(callback=seen.append).curve
    assert same(tmp_path / "a", finished) and curve == finished.training.curve
    assert list(map(json.loads, metrics.read_text().splitlines())) == before + seen
    assert [row["fvu"] for row in before + seen] == [point.fvu for point in curve]


def test_a_stopped_survey_goes_on_from_where_it_was(train, finished, tmp_path, monkeypatch):
    train()
    add, stretches = Tally.add, []

    def counted(tally, firings, seed):
        stretches.append(seed[1])
        add(tally, firings, seed)
        if len(stretches) == 3:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(Tally, "add", counted)
    monkeypatch.setattr("unmix.surveys.gathering.BLOCKS_AT_ONCE", {"cpu": 4, "cuda": 4})
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        unmix.survey(tmp_path / "a")
    signal.signal(signal.SIGINT, before)
    with pytest.raises(UnmixError, match="seed 0, not 1"):
        unmix.survey(tmp_path / "a", seed=1)
    resumed = unmix.survey(tmp_path / "a").survey
    assert stretches == [0, 0, 1, 1, 2, 2, 3, 3] and not (tmp_path / "a/tallies").exists()
    whole = unmix.survey(tmp_path / "a", out=tmp_path / "b").survey
    assert_close(tensors(resumed), tensors(whole), atol=0, rtol=0)


@contextmanager
def room(size):
    """No file may grow past this, as on a disk that fills up."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_full_disk_is_named_and_loses_nothing(train, finished, tmp_path, monkeypatch):
    monkeypatch.setattr("unmix.core.checkpoints.SECONDS", 0)
    checkpoint, saved = tmp_path / "a/checkpoint.safetensors", []
    with room(100_000), pytest.raises(UnmixError, match=r"Cannot work in.*\n.*command continues"):
        train()  # while it reads the text

    def fill(row):
        if row["step"] > 50 and checkpoint.exists() and not saved:
            saved.append(checkpoint.read_bytes())
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))

    with room(2**40), pytest.raises(UnmixError, match=r"Cannot work in.*too large"):
        train(callback=fill)
    assert [checkpoint.read_bytes()] == saved and not list((tmp_path / "a").glob(".*partial"))

    checkpoint.write_bytes(saved[0][:-100])
    with pytest.raises(UnmixError, match=r"checkpoint.safetensors, which is cut short"):
        train()
    checkpoint.write_bytes(saved[0])
    for file in (tmp_path / "a/tokens/train.bin", *(tmp_path / "a/cache").iterdir()):
        os.truncate(file, 5000)  # these are made again
    train()
    assert same(tmp_path / "a", finished)


@pytest.mark.parametrize(
    "name", ["dictionary.safetensors", "training.json", "unmix.json", "tokens/train.bin"]
)
def test_a_file_cut_short_is_named(folder, name):
    (folder / "survey.safetensors").unlink()
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    before = {file: file.read_bytes() for file in folder.glob("*.safetensors")}
    with pytest.raises(UnmixError, match="cut short"):
        unmix.survey(folder)
    assert {file: file.read_bytes() for file in folder.glob("*.safetensors")} == before


def test_a_dry_run_writes_nothing_and_estimates_a_job_that_would_not_fit(
    command, model_folder, text_file, folder, tmp_path
):
    def estimate(*arguments):
        return json.loads(command(*arguments, "--dry-run", "--json"))

    given = model_folder, "--text", text_file, "--out", tmp_path / "a"
    small = estimate("run", *given, "--width", 256, "--tokens", "50k")
    huge = estimate("train", *given, "--width", "4M", "--tokens", "1000B")
    assert "Surveying" in small["stages"] and "Surveying" not in huge["stages"]
    assert huge["seconds"] > 10**6 * small["stages"]["Training steps"] > 0
    assert huge["memory"] > 5 * 4e6 * 64 * 4 > small["memory"] and huge["disk"] > small["disk"]
    assert estimate("compare", *given, "--recipe", "l1", "topk", "--l0", 4)["seconds"] > 0
    assert "Surveying" in command("survey", folder, "--dry-run") and not (tmp_path / "a").exists()


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_large_model_is_bfloat16_and_leaves_later_blocks_on_disk(
    family, text_file, tmp_path, monkeypatch
):
    tiny.model(family).module.save_pretrained(path := tmp_path / "model")
    tiny.tokenizer().save_pretrained(path)
    whole, texts = unmix.Model.load(path, dtype=torch.bfloat16), tiny.documents(3, words=9)
    monkeypatch.setattr("unmix.inputs.placement.LARGE", 1000)
    assert not any(w.is_meta for w in unmix.Model.load(path, until=[None]).module.parameters())
    monkeypatch.setattr("unmix.inputs.placement.free_memory", lambda _: 1000)
    model = unmix.Model.load(path, until=["mlp_out.0"])
    assert [next(block.parameters()).is_meta for block in model.sites.blocks] == [False, True, True]
    assert model.id == whole.id and torch.equal(model.logits(texts), whole.logits(texts))
    options = SMALL | {"site": "mlp_out.0", "tokens": "9k"}
    ours, theirs = (
        unmix.train(one, text_file, out=tmp_path / str(i), **options)
        for i, one in enumerate([path, whole])
    )
    assert ours.heldout == theirs.heldout and ours.heldout.loss
    assert unmix.survey(tmp_path / "0").survey.promotes(0) and Survey.load(tmp_path / "0").tokens
    with pytest.raises(UnmixError, match="dtype bfloat16, not"):
        unmix.train(path, text_file, out=tmp_path / "0", dtype="float32", **options)


def test_blocks_are_spread_over_devices_and_all_else_is_on_the_first():
    module, devices = tiny.model("llama").module, [torch.device("cpu"), torch.device("meta")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unmix.inputs.placement.free_memory", lambda _: 0)
        places = device_map(module, torch.float32, devices, ["resid_post.1"])
    assert [places.pop(f"model.layers.{i}") for i in range(3)] == ["cpu", "meta", "disk"]
    assert {"model.embed_tokens", "model.norm", "lm_head"} <= set(places)
    assert set(places.values()) == {"cpu"}


@pytest.mark.parametrize(
    ("line", "job", "cap", "used"),
    [
        ("0::/job/step", "job", "max", "anon"),
        ("4:memory:/a", "memory", "limit_in_bytes", "total_rss"),
    ],
)
def test_free_memory_respects_a_control_group(tmp_path, monkeypatch, line, job, cap, used):
    (tmp_path / "groups").write_text(f"9:cpu:/\n{line}\n")
    for folder, most in {job: "5000", f"{job}/step": "max"}.items():
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"memory.{cap}").write_text(f"{most}\n")
        (tmp_path / folder / "memory.stat").write_text(f"file 3000\n{used} 1000\n")
    monkeypatch.setattr(hardware, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(hardware, "_GROUP_FILES", tmp_path)
    assert hardware.free_memory(torch.device("cpu")) == 4000
