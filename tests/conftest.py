import dataclasses
import json
import os
import shutil
from pathlib import Path

import hypothesis
import pytest
import tiny
import torch
from server import Server

import unmix
from unmix.cli import main

hypothesis.settings.register_profile(
    "quick", derandomize=True, max_examples=40, deadline=None, database=None
)
hypothesis.settings.load_profile("quick")

if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):  # they share the cores
    torch.set_num_threads(max(1, os.cpu_count() // int(workers)))
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())

SMALL = {"width": 256, "l0": 4, "tokens": 60_000, "context": 32}
KEY = "sk-made-up-for-tests"
HOSTILE = "</script><img src=x onerror=window.hit=1><!--"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a costly fixture go to one worker, so that it is made once."""
    for item in items:
        for name in {"compared", "demo"} & set(item.fixturenames):
            item.add_marker(pytest.mark.xdist_group(name))


def missing(what):
    """A browser or model that is not there fails CI, and is skipped elsewhere."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(what)


@pytest.fixture(scope="session")
def real_model():
    def load(name):
        try:
            return unmix.Model.load(name)
        except unmix.UnmixError as error:
            missing(str(error))

    return load


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("UNMIX_TEST_DATA"):
        pytest.skip("UNMIX_TEST_DATA does not name the folder of outside test data")
    return Path(os.environ["UNMIX_TEST_DATA"])


@pytest.fixture
def server(monkeypatch):
    """Both SDKs point at it, with a made-up key."""
    with Server() as server:
        for service, path in {"ANTHROPIC": "", "OPENAI": "/v1"}.items():
            monkeypatch.setenv(f"{service}_BASE_URL", server.url + path)
            monkeypatch.setenv(f"{service}_API_KEY", KEY)
        yield server


@pytest.fixture
def command(capsys):
    def call(*arguments, status=0):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            assert status == 0
        except SystemExit as stop:
            assert stop.code == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


@pytest.fixture
def exact(monkeypatch):
    monkeypatch.setenv("UNMIX_PRECISION", "float32")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "tiny"
    tiny.model().module.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "<b>words.jsonl"
    texts = tiny.documents(1500)
    texts[::25] = [f"{text[:100]}{HOSTILE} é😀{text[100:]}" for text in texts[::25]]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def pairs_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("pairs") / "pairs.csv"
    w = tiny.WORDS
    rows = (
        f"c{i // 2},{w[i]} {w[i + 1]} {w[i + 2]},{w[i]} {w[i + 1]} {w[-i - 1]}" for i in range(60)
    )
    path.write_text("concept,positive,negative\n" + "\n".join(rows))
    return path


@pytest.fixture(scope="session")
def finished(tmp_path_factory, model_folder, text_file, pairs_file):
    """A whole run on a tiny model. Tests that write take `folder`, a copy."""
    out = tmp_path_factory.mktemp("runs") / "run"
    scoring = {"judge": tiny.WordJudge(), "pairs": pairs_file, "questions": 300}
    return unmix.run(model_folder, text_file, out=out, **scoring, **SMALL)


@pytest.fixture(scope="session")
def probed(tmp_path_factory, model_folder):
    """A probe of a tiny model. Tests that write take `probe_folder`, a copy."""
    data, out = tiny.labelled(700), tmp_path_factory.mktemp("runs") / "probe"
    held = tiny.labelled(140, 9)
    held = unmix.Labelled([*held.texts, f"{HOSTILE} {held.texts[0]}"], [*held.labels, "no"])
    data = dataclasses.replace(data, name="<b>$x^$")
    return unmix.probe(model_folder, data, heldout=held, test=tiny.labelled(60, 1), out=out)


@pytest.fixture(scope="session")
def steered(tmp_path_factory, model_folder):
    """A tiny model, pushed towards a few words by the mean of their unembeddings."""
    model, words = unmix.Model.load(model_folder), tiny.WORDS[:6]
    ids = [ids[0] for ids in model.tokenizer.encode([f" {word}" for word in words])]
    vector = model.module.get_output_embeddings().weight[ids].detach().mean(0)
    return unmix.steer(
        model,
        direction=unmix.Direction.along(vector, "resid_post.2"),
        function=lambda _, texts: [sum(map(text.count, words)) for text in texts],
        prompts=[f"{HOSTILE} {i}" for i in range(24)],
        neutral=model.generate(["a"] * 30, temperature=0.3, max_new_tokens=40),
        baseline_prompt=["one", "two"],
        out=tmp_path_factory.mktemp("runs") / "steer",
        **{"samples": 96, "null": 8, "max_new_tokens": 16, "budget": 0.15, "chat": False},
    )


@pytest.fixture
def probe_folder(probed, tmp_path):
    return Path(shutil.copytree(probed.report.parent, tmp_path / "probe"))


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished.report.parent, tmp_path / "copy"))


@pytest.fixture(scope="session")
def compared(tmp_path_factory, model_folder, text_file, pairs_file):
    out = tmp_path_factory.mktemp("runs") / "comparison"
    sweep = {"recipe": ["l1", "topk"], "l0": [4, 8], "width": 128, "tokens": 24_000}
    scoring = {"judge": tiny.WordJudge(), "pairs": pairs_file, "questions": 60}
    return unmix.compare(
        model_folder, text_file, out=out, **SMALL | sweep, coefficient=0.5, **scoring
    )
