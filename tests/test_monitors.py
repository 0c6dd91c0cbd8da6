"""Thresholds against their guarantees, and monitors on a tiny model."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from scipy.stats import beta, binom

import unmix
from unmix import Labelled, Monitor, UnmixError, cli
from unmix.inputs.labelled import as_chat
from unmix.probes import monitor as monitors
from unmix.probes.threshold import exceedances, negatives_needed, threshold


@pytest.fixture(scope="module")
def model(model_folder):
    return unmix.Model.load(model_folder)


def test_the_conformal_threshold_has_the_textbook_rank():
    assert threshold(np.arange(1, 200), 0.05, None) == 190
    assert [negatives_needed(rate, None) for rate in (0.05, 0.01)] == [19, 99]


@pytest.mark.parametrize("confidence", [None, 0.5, 0.95, 0.99])
@pytest.mark.parametrize("rate", [0.001, 0.01, 0.05, 0.1, 0.3])
def test_the_negatives_needed_are_the_fewest_that_work(rate, confidence):
    least = negatives_needed(rate, confidence)
    assert exceedances(least, rate, confidence) >= 0 > exceedances(least - 1, rate, confidence)


@pytest.mark.parametrize(("negatives", "rate"), [(59, 0.05), (200, 0.05), (1000, 0.01)])
def test_the_true_rate_exceeds_its_target_in_at_most_one_calibration_in_twenty(negatives, rate):
    draws = np.random.default_rng(0).random((1000, negatives))  # the true rate is 1 − threshold
    sure, average = (np.array([1 - threshold(d, rate, c) for d in draws]) for c in (0.95, None))
    assert (sure > rate).sum() <= binom.ppf(0.99, 1000, 0.05) < (average > rate).sum()
    assert average.mean() < 1.05 * rate
    # No lower threshold would keep the promise.
    above = exceedances(negatives, rate, 0.95)
    assert beta.sf(rate, above + 1, negatives - above) <= 0.05
    assert beta.sf(rate, above + 2, negatives - above - 1) > 0.05


def test_a_monitor_is_measured_on_text_that_nothing_has_seen(probe_folder, model):
    seen, fresh = tiny.labelled(700), tiny.labelled(400, 3)
    flipped = replace(other := tiny.labelled(60, 4), labels=other.labels[::-1], name="flipped")
    found = unmix.monitor(probe_folder, rate=0.05, data=[seen, fresh], test=flipped, model=model)
    assert found.heldout.left_out == 700 and found.heldout.recall.value > 0.8
    assert found.calibration.negatives == found.heldout.false_positives.n == 100
    assert found.heldout.false_positives.value < 0.1 < found.shifted[0].false_positives.low
    assert "clearly exceeded on flipped" in repr(found)
    again = unmix.monitor(probe_folder, test=fresh, model=model)
    assert again.calibration == found.calibration and again.shifted[1].left_out == 100
    flags = [one.flagged for one in Monitor.load(probe_folder).scan(model, iter(other.texts))]
    assert np.mean(flags[::2]) == found.shifted[0].false_positives.value


def test_a_monitor_keeps_its_probes_columns_groups_and_chat_form(model, tmp_path):
    def write(name, data, first, wrap):
        rows = (
            {"said": wrap(text), "good": y, "label": "yes", "by": first + i // 4}
            for i, (text, y) in enumerate(zip(data.texts, data.labels, strict=True))
        )
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        return tmp_path / name

    own, other = (
        write("a.jsonl", tiny.labelled(240), 0, as_chat),
        write("b.jsonl", fresh := tiny.labelled(400, 1), 0, str),
    )
    options = {"column": "said", "label": "good", "group": "by", "site": "resid_post.0", "l2": 10}
    probed = unmix.probe(model, own, test=other, pooling="mean", out=tmp_path / "a", **options)
    found = unmix.monitor(tmp_path / "a", rate=0.2, data=other, model=model)
    assert probed.transfer[0].in_seen_groups == found.heldout.left_out == 192
    assert found.calibration.negatives == 26  # one from each of half of the 52 new groups
    (scored,) = found.monitor.scan(model, fresh.texts[0])
    h = model.capture(as_chat(fresh.texts[0]), probed.site)[0, 1:].mean(0)
    assert scored.score == pytest.approx(float(probed.probe.classifier(h).diff()), abs=1e-2)
    assert unmix.scan(tmp_path / "a", other, model=model).texts == 400


def test_a_threshold_is_never_overwritten(probe_folder, tmp_path, model):
    first = unmix.monitor(probe_folder, rate=0.1, model=model)
    with pytest.raises(UnmixError, match=r"rate 0\.1, not 0\.2"):
        unmix.monitor(probe_folder, rate=0.2, model=model)
    second = unmix.monitor(probe_folder, rate=0.2, out=tmp_path / "second", model=model)
    assert Monitor.load(probe_folder).threshold == first.monitor.threshold
    assert Monitor.load(tmp_path / "second").threshold < first.monitor.threshold
    assert second.report.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rate": 0.01}, r"needs 299 unrelated negatives .* has 7\d"),
        ({"rate": 5}, "between 0 and 1"),
        ({"rate": 0.1, "positive": "maybe"}, "--positive takes no, yes"),
        ({"rate": 0.1, "data": Labelled(["a"] * 99, ["no"] * 99)}, "has 1 that"),
        ({}, "no threshold yet"),
    ],
)
def test_a_threshold_that_cannot_be_set_says_why(probed, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.monitor(probed.report.parent, **options)


def test_a_scan_accounts_for_every_row(probe_folder, tmp_path, model, monkeypatch, capsys):
    monitor, data = unmix.monitor(probe_folder, rate=0.1, model=model).monitor, tiny.labelled(9, 5)
    texts = [*data.texts[:4], tiny.documents(1, words=300)[0], *data.texts[4:]]
    (tmp_path / "new.txt").write_text("\n".join(texts))
    monkeypatch.setattr(monitors, "AT_ONCE", 4)
    cli.main(["monitor", str(probe_folder), "--score", str(tmp_path / "new.txt"), "--json"])
    found = json.loads(capsys.readouterr().out)
    rows = [json.loads(line) for line in Path(found["file"]).read_text().splitlines()]
    assert (found["texts"], found["unscored"]) == (10, 1) and "long" in rows.pop(4)["problem"]
    expected = monitor.probe.logits(model, data.texts).diff()[:, 0].tolist()
    assert [row["score"] for row in rows] == pytest.approx(expected, abs=1e-3)
    assert found["flagged"] == sum(score > monitor.threshold for score in expected) > 0
    with pytest.raises(UnmixError, match="must be a new file"):
        unmix.scan(probe_folder, tmp_path / "new.txt", out=found["file"])
    with pytest.raises(UnmixError, match="--per-token"):
        monitor.generate(model, "a")


@pytest.mark.parametrize("pooling", ["last", "mean", "max"])
def test_each_generated_token_is_scored_in_the_models_own_pass(model, tmp_path, pooling):
    unmix.probe(model, tiny.labelled(300), out=tmp_path, site="resid_post.1", pooling=pooling, l2=1)
    monitor = unmix.monitor(tmp_path, rate=0.2, per_token=True, model=model).monitor
    prompt, passes = " ".join(tiny.WORDS[10:13]), []
    with model.sites.blocks[0].register_forward_pre_hook(lambda *_: passes.append(1)):
        found = monitor.generate(model, prompt, max_new_tokens=6, temperature=1)
    (new,) = model.continue_ids(prompt, 6, 1)
    assert found.text == model.tokenizer.text(new) and len(passes) == 7
    ids = model.tokenizer.encode([prompt])[0] + new
    h = model.capture(ids, "resid_post.1")[0, 1:]
    pool = {"last": lambda x: x[-1], "mean": lambda x: x.mean(0), "max": lambda x: x.amax(0)}[
        pooling
    ]
    expected = [float(monitor.probe.classifier(pool(h[: i + 1])).diff()) for i in range(len(ids))]
    assert found.scores == pytest.approx(expected, abs=1e-2)
    # A whole text scores as its highest token does, which is what the threshold was set on.
    (whole,) = monitor.scan(model, [prompt])
    assert whole.score == pytest.approx(max(expected[: found.prompt_tokens]), abs=1e-2)
    low = replace(monitor, calibration=replace(monitor.calibration, threshold=max(expected) - 0.02))
    stopped = low.generate(model, prompt, max_new_tokens=6, temperature=1, stop=True)
    assert stopped.flagged and len(stopped.scores) == max(
        stopped.first_flagged + 1, found.prompt_tokens
    )


def test_a_format_1_probe_and_its_monitor_open(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1-probe"), tmp_path / "probe")
    found, stored = unmix.monitor(folder), json.loads((folder / "probing.json").read_text())
    assert found.calibration.rate == 0.3 and len(found.shifted) == 1
    probe = found.monitor.probe
    assert probe.latents == stored["latents"] and probe.dictionary.width == 16
    assert f"{stored['accuracy']['value']:.3f}" in found.report.read_text("utf-8")
