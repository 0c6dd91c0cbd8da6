"""Many dictionaries on one pass, snapshots, transcoders, baselines and users' recipes."""

import pytest
import tiny
import torch.nn.functional as F
from conftest import SMALL
from torch.testing import assert_close

import unmix
from unmix import Dictionary, UnmixError
from unmix.inputs.activations import Captured
from unmix.inputs.corpus import Corpus

SHORT = SMALL | {"tokens": 20_000}
TRANSCODER = {"site": "mlp_in.1", "output_site": "mlp_out.1"}


def test_many_share_one_pass_and_equal_those_trained_alone(text_file, tmp_path, monkeypatch):
    model, captured, capture = tiny.model(), [], Captured._capture

    def counted(self, ids, sites):
        captured.extend([ids.numel()] * (self.cache is not None))
        return capture(self, ids, sites)

    monkeypatch.setattr(Captured, "_capture", counted)
    plans = {
        "a": {"site": "resid_pre.1"},
        "twin": {"site": "resid_pre.1", "recipe": "topk-fixed"},
        "b": {"site": "resid_pre.2", "recipe": "gated", "seed": 3},
        "c": TRANSCODER | {"recipe": "jumprelu", "width": 128},
    }
    options = SMALL | {"cache_gb": 0}
    found = unmix.train_many(model, text_file, plans, out=tmp_path / "all", **options)
    assert sum(captured) == 60_000 + 5 * 4096  # training, and five blocks to calibrate
    for name, own in plans.items():
        alone = unmix.train(model, text_file, out=tmp_path / name, **options | own)
        assert (alone.dictionary.digest, alone.curve) == (
            found[name].dictionary.digest,
            found[name].curve,
        )
    assert unmix.survey(found["b"].folder, model=model).tokens > 55_000
    with pytest.raises(UnmixError, match="holds many runs"):
        unmix.survey(tmp_path / "all")


@pytest.mark.parametrize("names", [["../up"], ["A", "a"], [""], []])
def test_names_must_make_distinct_folders(text_file, tmp_path, names):
    with pytest.raises(UnmixError, match="different names"):
        unmix.train_many(tiny.model(), text_file, {name: {} for name in names}, out=tmp_path)


def test_snapshots_are_runs_of_their_own(model_folder, text_file, pairs_file, tmp_path):
    final = unmix.train(model_folder, text_file, out=tmp_path, snapshots=2, **SMALL)
    early, late = sorted((tmp_path / "dictionaries").iterdir(), key=lambda path: path.name)
    unmix.survey(early)
    assert unmix.evaluate(early, judge=tiny.WordJudge(), pairs=pairs_file).scores["sort_random"].n
    first, second = (type(final).load(path / "training.json") for path in (early, late))
    assert first.fvu > second.fvu > final.fvu
    assert (first.tokens, second.tokens) == pytest.approx(
        (final.tokens / 4, final.tokens / 2), rel=0.02
    )


@pytest.mark.parametrize("output", ["mlp_out.1", "mlp_hidden.1"])
def test_a_transcoder_predicts_and_replaces_its_output(text_file, pairs_file, tmp_path, output):
    model, sites = tiny.model(), TRANSCODER | {"output_site": output}
    scoring = {"judge": tiny.WordJudge(), "pairs": pairs_file, "questions": 50}
    found = unmix.run(model, text_file, out=tmp_path, recipe="l1", **sites, **scoring, **SMALL)
    sae, heldout = found.dictionary, found.training.heldout
    assert heldout.fvu.high < found.training.heldout_baseline.fvu.low < 1
    rows = Corpus.open(tmp_path / "tokens").heldout
    ids = rows.take(list(range(rows.count)))[0].to(model.device)
    x, y = model.capture(ids, list(sites.values()))
    guess, real = sae.decode(sae.encode(x)), ids != 0
    fvu = F.mse_loss(guess[real], y[real]) / y[real].var(0).mean()
    assert found.fvu == pytest.approx(float(fvu), rel=1e-3)
    with model.edit(unmix.Splice(sae)):
        assert_close(model.capture(ids, output), guess.where(real[..., None], y))
        assert model.generate(tiny.WORDS[0], max_new_tokens=3)
    assert sae[0].site == model.site(output) and unmix.Survey.load(tmp_path).promotes(0)
    assert "transcoder" in found.report.read_text("utf-8")


@pytest.mark.parametrize(("recipe", "width"), [("neurons", 48), ("pca", 96), ("random", 256)])
def test_baselines_run_to_the_report(text_file, pairs_file, tmp_path, recipe, width):
    options = SHORT | {"width": None, "site": "mlp_hidden.1", "recipe": recipe, "questions": 50}
    found = unmix.run(
        tiny.model(), text_file, out=tmp_path, judge=tiny.WordJudge(), pairs=pairs_file, **options
    )
    assert found.dictionary.width == width and found.scores["sort_random"].n == 50
    assert (found.scores == found.baseline) == (recipe == "random")
    assert f"The {recipe} baseline" in found.report.read_text("utf-8")


def test_a_penalty_that_silences_everything_still_reports(text_file, pairs_file, tmp_path):
    options = SHORT | {"recipe": "l1", "l0": None, "coefficient": 1e6, "rate": 0.1}
    found = unmix.run(
        tiny.model(), text_file, out=tmp_path, judge=tiny.WordJudge(), pairs=pairs_file, **options
    )
    assert found.l0 < 0.1 and not found.evaluation.clear("sort_random") and found.report.exists()


def test_a_recipe_in_the_users_file(text_file, tmp_path):
    file = tmp_path / "my recipes.py"
    file.write_text(
        "from unmix.training.recipes.topk import TopK\n"
        "class Double(TopK):\n"
        "    def finish(self, x):\n"
        "        return self.dictionary(k=2 * self.settings.l0)\n"
    )
    unmix.train(tiny.model(), text_file, out=tmp_path / "run", recipe=f"{file}:Double", **SHORT)
    sae = Dictionary.load(tmp_path / "run")
    assert (sae.recipe, sae.k) == ("Double", 8)
    with pytest.raises(UnmixError, match="has no recipe Triple"):
        unmix.train(tiny.model(), text_file, out=tmp_path / "no", recipe=f"{file}:Triple")
