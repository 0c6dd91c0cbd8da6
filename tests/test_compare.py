"""The comparison as a whole, on a tiny model."""

import csv
import json
import shutil

import pytest
import tiny
import torch

import unmix
from unmix import UnmixError
from unmix.cli import main
from unmix.evals.points import MEASURES
from unmix.reports.comparison_page import as_csv
from unmix.training.engine import Trainer
from unmix.training.recipes.topk import TopK

TINY = {"width": 128, "tokens": 24_000, "context": 32}


def table(folder, name):
    return list(csv.DictReader((folder / "tables" / f"{name}.csv").read_text("utf-8").splitlines()))


def test_every_part_is_there(compared):
    found, home = json.loads(compared.to_json()), compared.report.parent
    kinds = [(point["role"], point["recipe"]) for point in found["points"]]
    assert kinds.count(("recipe", "l1")) == 3 and kinds.count(("snapshot", "l1")) == 4
    assert {r for role, r in kinds if role == "baseline"} == {
        "random",
        "pca",
        "neurons",
        "untrained",
    }
    for point in found["points"]:
        assert "shard-index" in (home / point["folder"] / "report.html").read_text("utf-8")
        assert point["scores"].keys() <= point["baseline"].keys() and point["scores"]
    assert {d["measure"] for d in found["differences"]} == set(MEASURES)
    assert len(found["sanity"]) == len(table(home, "sanity")) == 12
    assert float(table(home, "points")[0]["fvu_low"]) == found["points"][0]["fvu"]["low"]
    for name in ("recipes-1", "sanity"):
        assert (home / f"figures/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (home / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert not list(home.rglob("cache")) and not list(home.rglob("checkpoint.*"))


def test_the_untrained_model_has_other_weights(compared, model_folder):
    blank, real = map(
        unmix.Model.load, (compared.report.with_name("untrained-model"), model_folder)
    )
    assert not torch.equal(*(m.module.lm_head.weight for m in (blank, real)))


def test_dense_questions_are_about_dense_latents(compared):
    asked = 0
    for one in compared.measured:
        frequency = unmix.Survey.load(compared.report.parent / one.point.folder).frequency
        for name, task in one.evaluation.dense_tasks.items():
            for trial in task.trials:
                asked += 1
                assert (
                    frequency[trial.latents[trial.answer - 1 if name == "sort_random" else 0]] > 0.1
                )
    assert asked > 50


def test_another_judge_needs_no_training_or_survey(compared, pairs_file, tmp_path, monkeypatch):
    class Contrary(tiny.WordJudge):
        name = "</h1>contrary"

        def __call__(self, questions):
            return [type(verdict)(3 - verdict.choice) for verdict in super().__call__(questions)]

    home = shutil.copytree(compared.report.parent, tmp_path / "moved here")
    monkeypatch.setattr(Trainer, "step", None)
    monkeypatch.setattr("unmix.studies.survey.gather", None)
    again = unmix.evaluate(home, judge=Contrary(), pairs=pairs_file, questions=60)
    for before, after in zip(compared.measured, again.measured, strict=True):
        if before.estimate("sort_random"):
            assert before.estimate("sort_random").value == pytest.approx(
                1 - after.estimate("sort_random").value
            )
    page = unmix.report(home, out=tmp_path / "page.html").read_text("utf-8")
    assert "&lt;/h1&gt;contrary" in page and 'href="moved%20here/dictionaries/' in page
    assert "contrary" in (home / again.measured[0].point.folder / "report.html").read_text("utf-8")


def test_a_diverging_run_leaves_the_rest_going(model_folder, text_file, tmp_path):
    class Fragile(TopK):
        def after_step(self, step, l0):
            self.decoder_bias += 10.0**step

    options = TINY | {"l0": 4, "seeds": 1, "skip": ["scores", "sanity", "baselines"]}
    found = unmix.compare(
        model_folder, text_file, out=tmp_path, recipe=[Fragile, "topk"], **options
    )
    assert [one.point.recipe for one in found.measured] == ["topk"]
    assert "diverged at step" in str(found) and "diverged" in found.report.read_text("utf-8")


def test_a_stopped_sweep_continues_and_can_grow(model_folder, text_file, tmp_path, monkeypatch):
    def compare(out, recipe):
        options = TINY | {"l0": 4, "seeds": 1, "skip": ["scores", "sanity", "baselines"]}
        return unmix.compare(model_folder, text_file, out=tmp_path / out, recipe=recipe, **options)

    steps, step = [], Trainer.step

    def counted(self, x, y):
        steps.append(type(self.recipe).__name__)
        if len(steps) == 250:
            raise KeyboardInterrupt
        step(self, x, y)

    whole = compare("whole", ["topk", "l1", "gated"]).to_dict()
    monkeypatch.setattr(Trainer, "step", counted)
    with pytest.raises(KeyboardInterrupt):
        compare("parts", ["topk", "l1"])
    assert compare("parts", ["topk", "l1", "gated"]).to_dict()["points"] == whole["points"]
    assert "TopK" not in steps[250:]
    assert {d["verdict"] for d in whole["differences"]} <= {"needs --seeds", "cannot tell apart"}


def test_baselines_and_scores_can_come_later(model_folder, text_file, pairs_file, tmp_path):
    options = TINY | {"recipe": "topk", "l0": 4, "width": 32, "tokens": 8000, "out": tmp_path}
    unmix.compare(model_folder, text_file, skip=["scores", "baselines"], **options)
    unmix.compare(model_folder, text_file, skip=["scores", "untrained"], **options)
    found = unmix.evaluate(tmp_path, judge="overlap", pairs=pairs_file, questions=20)
    assert found.sanity and max(one.point.width for one in found.having("baseline")) > 32


def test_a_grid_from_the_command_line(model_folder, text_file, tmp_path, capsys):
    flags = "--recipe topk --l0 4 --width 64 128 --tokens 5k 10k --site mlp_out.0 mlp_out.1"
    flags += " --seeds 1 --skip scores sanity baselines --context 32 --json"
    main(
        [
            "compare",
            str(model_folder),
            "--text",
            str(text_file),
            "--out",
            str(tmp_path),
            *flags.split(),
        ]
    )
    assert len(json.loads(capsys.readouterr().out)["points"]) == 8
    assert {"width", "tokens", "recipes-8"} < {f.stem for f in (tmp_path / "figures").iterdir()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": ["topk", "magic"]}, "no recipe 'magic'"),
        ({"recipe": unmix.PenaltyRecipe}, "needs a method named forward"),
        ({"recipe": "pca"}, "among the baselines"),
        ({"l0": [4, 999]}, "--l0 999"),
        ({"l0": []}, "at least one"),
        ({"skip": "all"}, "--skip takes"),
        ({"seeds": 0}, "--seeds"),
        ({"seeds": 100, "l0": range(1, 60)}, "over 2,000"),
        ({"judge": "oracle"}, "no judge"),
    ],
)
def test_mistakes_are_refused_before_any_work(model_folder, text_file, tmp_path, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.compare(model_folder, text_file, out=tmp_path / "out", **TINY | options)
    assert not (tmp_path / "out").exists()


def test_text_is_not_a_formula():
    assert as_csv([{"a": "=1+1", "b": -1.5}]).split() == ["a,b", "'=1+1,-1.5"]
