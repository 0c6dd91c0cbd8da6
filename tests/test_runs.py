"""Whole commands on a tiny model: what they print, store and refuse."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import tiny
import torch
from conftest import SMALL

import unmix
from unmix import UnmixError
from unmix.chat.log import Log
from unmix.core import hardware, store
from unmix.core.options import count
from unmix.judges.local import ENCODER
from unmix.studies.exam import StoredTrials
from unmix.studies.folder import RunFolder

FLAGS = [part for name, value in SMALL.items() for part in (f"--{name}", value)]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_run_prints_one_json_object(command, real_model, model_folder, text_file, tmp_path):
    real_model(ENCODER)
    arguments = "run", model_folder, "--text", text_file, "--out", tmp_path, "--questions", 30
    found = json.loads(command(*arguments, *FLAGS, "--json"))
    assert 0 < found["fvu"] < 1 and found["l0"] == pytest.approx(4, abs=0.1)
    assert found["report"] == str(tmp_path / "report.html") and found["judge"] == "local"
    for side in ("scores", "baseline"):
        assert list(found[side]) == [
            "sort_random",
            "sort_nearest",
            "contrastive",
            "contrastive_weighted",
        ]
        assert all(
            e["low"] < e["value"] <= e["high"] and e["n"] == 30 for e in found[side].values()
        )
    assert (
        json.loads(command("eval", tmp_path, "--questions", 30, "--json")).items() <= found.items()
    )
    assert {path.suffix for path in snapshot(tmp_path)} <= {
        "",
        ".json",
        ".jsonl",
        ".safetensors",
        ".bin",
        ".html",
    }
    assert not (tmp_path / "cache").exists() and not (tmp_path / "checkpoint.safetensors").exists()


def test_the_steps_alone_equal_the_run_and_share_captures(
    command, finished, model_folder, text_file, tmp_path, monkeypatch
):
    trained = json.loads(
        command("train", model_folder, "--text", text_file, "--out", tmp_path, *FLAGS, "--json")
    )
    assert (trained["fvu"], trained["l0"]) == (finished.fvu, finished.l0)
    assert "Not scored yet" in unmix.report(tmp_path).read_text("utf-8")
    monkeypatch.setattr("unmix.inputs.activations.Captured._capture", None)
    assert "Dead: never fire" in command("survey", tmp_path, "--text", text_file, "--device", "cpu")
    assert unmix.Survey.load(tmp_path).top(3) == unmix.Survey.load(finished.report.parent).top(3)
    assert command("report", tmp_path).strip() == (tmp_path / "report.html").as_uri()


def test_the_same_call_again_changes_nothing(folder, model_folder, text_file, pairs_file, tmp_path):
    before = snapshot(folder)
    moved = shutil.copy(text_file, tmp_path / "renamed.jsonl")
    unmix.run(
        model_folder,
        moved,
        out=folder,
        judge=tiny.WordJudge(),
        pairs=pairs_file,
        questions=300,
        **SMALL,
    )
    assert snapshot(folder) == before


def test_other_settings_are_refused_and_nothing_is_lost(folder, model_folder, text_file):
    before, other = snapshot(folder), unmix.Texts(tiny.documents(300, seed=5))
    with pytest.raises(UnmixError, match="l0 4, not 5"):
        unmix.train(model_folder, text_file, out=folder, **SMALL | {"l0": 5})
    with pytest.raises(UnmixError, match="other model"):
        unmix.train(tiny.model(seed=1), text_file, out=folder, **SMALL)
    with pytest.raises(UnmixError, match="other text"):
        unmix.survey(folder, other)
    with pytest.raises(UnmixError, match="does not have the weights"):
        unmix.features(folder, "a", model=tiny.model(seed=1))
    assert snapshot(folder) == before


def test_a_second_survey_goes_to_a_new_folder(folder, pairs_file, tmp_path):
    found = unmix.survey(
        folder, unmix.Texts(tiny.documents(900, seed=5), "other"), out=tmp_path / "new"
    )
    assert found.survey.text == "other" != unmix.Survey.load(folder).text
    scored = unmix.evaluate(tmp_path / "new", judge=tiny.WordJudge(), pairs=pairs_file)
    assert scored.scores["sort_random"].low > 0.6


def test_a_folder_in_use_or_of_other_files_is_refused(folder, model_folder, text_file, tmp_path):
    with filelock.FileLock(folder / ".lock"), pytest.raises(UnmixError, match="Another unmix"):
        unmix.report(folder)
    with pytest.raises(UnmixError, match="already holds other files"):
        unmix.train(model_folder, text_file, out=tmp_path, **SMALL)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--site", "resid_pre.9"], "N from 0 to 2"),
        (["--width", "16", "--l0", "17"], "--l0 17 asks for more"),
        (["--l0", "5000"], "--l0 5000 asks for more"),
        (["--tokens", "lots"], "--tokens must be a whole number"),
        (["--width", "1B"], "--width must be"),
        (["--recipe", "magic"], "topk, topk-fixed"),
        (["--recipe", "nowhere.py:Mine"], "no file nowhere.py"),
        (["--coefficient", "2"], "--coefficient does not apply to the recipe topk"),
        (["--recipe", "l1", "--coefficient", "2", "--l0", "4"], "not both"),
        (["--recipe", "l1", "--coefficient", "nan"], "above 0"),
        (["--recipe", "gated", "--auxk"], "--auxk does not apply"),
        (["--recipe", "pca", "--width", "99"], "--width does not apply"),
        (["--site", "mlp_out.1", "--output-site", "mlp_in.1"], "must come after"),
        (["--output-site", "mlp_out.1"], "--output-site needs --site"),
        (["--judge", "oracle"], "no judge 'oracle'"),
        (["--pairs", "nowhere.csv"], "nowhere.csv"),
        (["--column", "body"], "It has: text"),
        (["--context", "999"], "at most 256"),
        (["--device", "abacus"], "Cannot use device"),
        (["--seed=-1"], "--seed"),
        (["--wdith", "3"], "--wdith"),
    ],
)
def test_mistakes_are_refused_before_any_work(
    command, model_folder, text_file, tmp_path, flags, message
):
    error = command(
        "run", model_folder, "--text", text_file, "--out", tmp_path / "out", *flags, status=2
    )
    assert message in error and len(error.splitlines()) <= 2
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("resource", ["memory", "disk"])
def test_a_job_that_cannot_fit_is_refused(model_folder, text_file, tmp_path, monkeypatch, resource):
    monkeypatch.setattr(hardware, f"free_{resource}", lambda _: 10**8)
    with pytest.raises(UnmixError, match=rf"needs about .* GB of {resource}"):
        unmix.train(model_folder, text_file, out=tmp_path / "out", width="1M")
    assert not (tmp_path / "out").exists()


def test_an_unknown_model_is_named(text_file, tmp_path):
    with pytest.raises(UnmixError, match="Cannot load the model"):
        unmix.train(tmp_path, text_file, out=tmp_path / "out")


@pytest.mark.parametrize("texts", [["one short text"], tiny.documents(3), tiny.documents(1) * 5000])
def test_too_little_text_leaves_the_folder_free(model_folder, text_file, tmp_path, texts):
    with pytest.raises(UnmixError, match="too little"):
        unmix.train(model_folder, unmix.Texts(texts), out=tmp_path, **SMALL)
    assert (
        unmix.train(model_folder, text_file, out=tmp_path, **SMALL | {"tokens": 2000}).tokens > 1500
    )


def test_one_heldout_document_is_refused_before_training(model_folder, text_file, tmp_path):
    with pytest.raises(UnmixError, match="two documents held out"):
        heldout = unmix.Texts(tiny.documents(1, seed=7, words=500))
        unmix.train(model_folder, text_file, heldout=heldout, out=tmp_path, **SMALL)
    assert not list(tmp_path.glob("*.safetensors"))


def test_an_edited_model_is_not_trained_on(text_file, tmp_path):
    model = tiny.model()
    with (
        model.edit(unmix.Apply("mlp_out.0", torch.neg)),
        pytest.raises(UnmixError, match="unedited"),
    ):
        unmix.train(model, text_file, out=tmp_path, **SMALL)


def test_later_steps_reload_the_model_as_it_was(model_folder, text_file, tmp_path):
    unmix.train(
        unmix.Model.load(model_folder, dtype=torch.bfloat16),
        text_file,
        out=tmp_path,
        **SMALL | {"tokens": 5000},
    )
    with pytest.raises(UnmixError, match="does not keep that much text"):
        unmix.survey(tmp_path, tokens="50k")
    assert unmix.survey(tmp_path, text_file, tokens="50k", seed=3).tokens > 45_000
    assert unmix.survey(tmp_path).tokens > 45_000


def test_a_run_stored_in_format_1_opens(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "run")
    expected = json.loads(Path(__file__).with_name("format-1.json").read_text("utf-8"))
    sae = unmix.Dictionary.load(folder)
    again = sae.decode(sae.encode(torch.linspace(-1, 1, tiny.N)))
    assert again.tolist() == pytest.approx(expected["reconstruction"], abs=1e-5)
    assert unmix.Survey.load(folder).top(1)[0].text == expected["example"]
    page = unmix.report(folder).read_text("utf-8")
    assert expected["fvu"] in page and expected["sort_random"] in page
    assert "on the misses of words" in page
    run = RunFolder(folder)
    assert run.label_sets()[0].labels[0].text == expected["label"]
    assert run.explained()[1].evidence == expected["evidence"]
    assert len(Log(next(run.replies.iterdir())).replies) == expected["replies"]
    assert store.load_json(next(run.questions.iterdir()), StoredTrials).drawn[0].trials


def test_nan_activations_are_refused(text_file, tmp_path):
    model = tiny.model()
    model.sites.blocks[0].mlp.c_fc.bias.data[0] = torch.nan
    with pytest.raises(UnmixError, match="NaN or infinite"):
        unmix.train(model, text_file, out=tmp_path / "a", **SMALL)
    h = np.random.default_rng(0).normal(size=(50_000, 8))
    h[-7, 3] = np.nan
    np.save(tmp_path / "h.npy", h)
    with pytest.raises(UnmixError, match="NaN or infinite"):
        unmix.train(activations=tmp_path / "h.npy", out=tmp_path / "b", l0=2)


def test_a_pickle_is_never_loaded(tmp_path):
    np.save(tmp_path / "h.npy", np.array([{}], object))
    with pytest.raises(UnmixError, match="Cannot read"):
        unmix.train(activations=tmp_path / "h.npy", out=tmp_path / "out")


@pytest.mark.parametrize("site", ["mlp_hidden.1", "heads.0", "h.1.ln_2"])
def test_other_sites_and_recipes_run_to_the_report(
    model_folder, text_file, pairs_file, tmp_path, site
):
    options = SMALL | {"tokens": 30_000, "site": site, "recipe": "topk-fixed", "auxk": True}
    found = unmix.run(
        model_folder,
        text_file,
        out=tmp_path,
        judge=tiny.WordJudge(),
        pairs=pairs_file,
        questions=20,
        **options,
    )
    assert found.training.curve[-1].fvu < found.training.heldout_baseline.fvu.value
    assert found.training.heldout_baseline.l0.value == pytest.approx(found.l0, rel=0.15)
    assert bool(unmix.Survey.load(tmp_path).promotes(0)) == (site != "h.1.ln_2")


def test_features_says_what_fires_and_where(command, folder, model_folder):
    text, sae = " " + " ".join(tiny.WORDS[:5]), unmix.Dictionary.load(folder)
    codes = sae.encode(unmix.Model.load(model_folder).capture(text, sae.site)[0, 1:]).to_dense()
    best = json.loads(command("features", folder, text, "--json"))["features"][0]
    assert (best["position"], best["latent"]) == divmod(int(codes.argmax()), sae.width)
    differing = unmix.features(folder, text + " " + tiny.WORDS[9], contrast=text).features
    assert differing and all((f.text, f.position) == (1, 5) for f in differing)
    assert "No latent tells these texts apart" in command(
        "features", folder, text, "--contrast", text
    )


def test_users_text_is_not_markup(command, folder):
    printed = command("features", folder, "[/bold] \x1b[31m <i>x")
    assert "[/bold]" in printed and "\x1b" not in printed
    assert "<i>" not in unmix.features(folder, "<i>x")._repr_html_()


def test_help_does_not_import_torch():
    script = (
        "import sys, unmix.cli; unmix.cli.main(['run', '--help']); sys.exit('torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "--l0" in done.stdout


def test_every_public_name_exists():
    assert all(callable(getattr(unmix, name)) for name in set(unmix.__all__) - {"FAMILIES"})


@pytest.mark.parametrize(
    ("text", "number"), [("400k", 400_000), ("1.1M", 1_100_000), ("2,048", 2048), (1e6, 10**6)]
)
def test_counts(text, number):
    assert count(text, "tokens", 10**9) == number


@pytest.mark.parametrize("text", ["1,5M", "1.5", "-3", "0", "nan", "2MB"])
def test_doubtful_counts_are_refused(text):
    with pytest.raises(UnmixError, match="whole number"):
        count(text, "tokens", 10**9)
