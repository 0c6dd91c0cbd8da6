"""The kinds of probe against known answers, and the whole job on a tiny model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import unmix
from unmix import Labelled, Probe, UnmixError, cli
from unmix.probes.kinds import KINDS, FitSettings
from unmix.probes.split import Split
from unmix.studies import probe_options
from unmix.studies.probe_job import ProbeJob

QUICK = {"site": "resid_post.0", "l2": [10]}


def blobs(rows, width, classes):
    """Correlated features of very different scales, far from zero, and one constant."""
    chance = np.random.default_rng(0)
    y = chance.choice(classes, rows, p=np.arange(1, classes + 1) / sum(range(classes + 1)))
    x = chance.normal(size=(rows, width)) + 2 * chance.normal(size=(classes, width))[y] / width**0.5
    x = x @ chance.normal(size=(width, width)) * np.logspace(-1, 2, width) + 30
    x[:, 0] = 0.3
    return x.astype(np.float32), y


def fitted(kind, x, y, *strengths):
    x, y = (torch.as_tensor(part, device=tiny.DEVICE) for part in (x, y))
    return list(KINDS[kind](x, FitSettings(int(y.max()) + 1, 32)).fit(y, strengths))


def test_the_options_name_every_kind():
    assert tuple(KINDS) == probe_options.KINDS


@pytest.mark.parametrize(("rows", "width", "classes"), [(600, 30, 2), (600, 30, 5), (50, 90, 3)])
def test_a_linear_probe_is_scikit_learns(rows, width, classes):
    x, y = blobs(2 * rows, width, classes)
    scaled = StandardScaler().fit(x[:rows, 1:].astype(float)).transform(x[:, 1:].astype(float))
    for l2, ours in zip((100, 1), fitted("linear", x[:rows], y[:rows], 100, 1), strict=True):
        theirs = LogisticRegression(C=1 / l2, tol=1e-10, max_iter=9999).fit(scaled[:rows], y[:rows])
        found = ours(torch.from_numpy(x[rows:])).softmax(1)
        np.testing.assert_allclose(found, theirs.predict_proba(scaled[rows:]), atol=0.02)


def test_mass_mean_is_the_gap_between_means_cut_at_its_midpoint():
    x = torch.tensor([[0.0, 1], [2, 1], [1, 0], [1, 2], [3, 5], [5, 5]])
    (probe,) = fitted("mass-mean", x, [0, 0, 0, 0, 1, 1], 0)
    gap = probe.weight.diff(dim=0)[0].cpu()
    torch.testing.assert_close(gap / gap.norm(), torch.tensor([0.6, 0.8]))
    assert float(probe(torch.tensor([2.5, 3])).diff()) == pytest.approx(0, abs=1e-4)


def test_whitened_mass_mean_is_linear_discriminant_analysis():
    x, y = blobs(900, 6, 3)
    theirs = LinearDiscriminantAnalysis(priors=[1 / 3] * 3).fit(x[:, 1:].astype(float), y)
    (ours,) = fitted("whitened", x, y, 1e-3)
    found = ours(torch.from_numpy(x)).softmax(1)
    np.testing.assert_allclose(found, theirs.predict_proba(x[:, 1:]), atol=0.02)


def test_only_the_mlp_reads_an_exclusive_or():
    x = torch.randn(600, 2, generator=torch.Generator().manual_seed(0))
    y = (x.prod(1) > 0).long()
    with torch.no_grad():
        right = {k: fitted(k, x, y, 1)[0](x).argmax(1) == y for k in ("linear", "mlp")}
    assert right["linear"].float().mean() < 0.7 < 0.9 < right["mlp"].float().mean()


def test_a_sparse_probe_finds_the_planted_latents():
    y = torch.arange(300) % 3
    x = torch.rand(300, 50, generator=torch.Generator().manual_seed(0))
    x[torch.arange(300), torch.tensor([7, 21, 40])[y]] += 2
    one, three = fitted("sparse", x, y, 1, 3)
    assert three.columns.tolist() == [7, 21, 40] and one.columns.tolist() == [7]
    assert torch.equal(three(x).argmax(1), y)


def test_a_label_in_the_words_is_read_and_called_that(probed):
    assert probed.accuracy.low > 0.85 > 0.65 > probed.baselines["majority"].accuracy.high
    assert probed.transfer[0].accuracy.value > 0.85 and probed.auroc.value > 0.9
    assert max(score.validation for score in probed.by_site) == next(
        score.validation for score in probed.by_site if probed.chose(score)
    )
    assert [score.strength for score in probed.by_strength] == [1e4, 1e3, 100, 10, 1]
    assert "<img" in probed.mistakes[0].item and probed.mistakes[0].predicted == "yes"
    # Twenty last words decide the label, so random labels for them are as easy to learn.
    assert probed.control.value > 0.85 and abs(probed.selectivity.value) < 0.1
    assert "memorise" in probed.conclusion and len(probed.by_site) == 4


def test_a_saved_probe_predicts_what_was_measured(probed, model_folder, tmp_path):
    model, other = unmix.Model.load(model_folder), tiny.labelled(60, 1)
    probed.probe.save(tmp_path / "mine.safetensors")
    probe = Probe.load(tmp_path / "mine.safetensors")
    right = np.array(probe.predict(model, other.texts)) == other.labels
    assert right.mean() == probed.transfer[0].accuracy.value
    direction, text = probe.direction(), other.texts[0]
    odds = float(probe.logits(model, text).diff())
    assert float(direction(model.capture(text, probe.site))[0, -1]) == pytest.approx(odds, abs=1e-3)
    with model.edit(unmix.Add(direction, 2.0)):
        assert float(probe.logits(model, text).diff()) == pytest.approx(odds + 2, abs=1e-3)
    torch.testing.assert_close(probe.directions()["no"].read, -direction.read)
    with pytest.raises(UnmixError, match="does not have the weights"):
        probe.predict(tiny.model(seed=1), text)


def job(model, data, seed=0, **options):
    wanted = probe_options.ProbeOptions(**options)
    return ProbeJob(model, Split.of([[data], [], []], seed), wanted, None, seed)


def test_shuffled_labels_score_at_chance_after_choosing_the_best_layer(tmp_path):
    model, data, found = tiny.model(), tiny.labelled(100), []
    for seed in range(20):
        shuffled = replace(data, labels=np.random.default_rng(seed).permutation(data.labels))
        found.append(job(model, shuffled, seed).run(tmp_path)[1])
    chosen_on = np.mean([max(score.validation for score in one.by_site) for one in found])
    assert chosen_on > 0.58 > np.mean([one.accuracy.value for one in found]) > 0.42
    assert sum("can read" in one.concluded() for one in found) <= 3


def test_the_test_labels_choose_nothing(tmp_path):
    model, data, heldout = tiny.model(), tiny.labelled(100), tiny.labelled(40, 1)
    flipped = replace(heldout, labels=heldout.labels[::-1])
    first, second = (
        unmix.probe(model, data, heldout=test, out=tmp_path / str(i), l2=[100, 1])
        for i, test in enumerate((heldout, flipped))
    )
    assert torch.equal(first.probe.classifier.weight, second.probe.classifier.weight)
    assert first.accuracy.value == pytest.approx(1 - second.accuracy.value)


def test_words_are_probed_in_an_encoder_beside_an_untrained_one(tmp_path):
    lines = [
        "".join(
            f"{i}\t{word}\t_\t{'AB'[word < 'k']}\t_\t_\t0\t_\t_\t_\n"
            for i, word in enumerate(text[:-1].split(), 1)
        )
        for text in tiny.documents(200, words=8)
    ]
    (tmp_path / "words.conllu").write_text("\n".join(lines))
    options = {"kind": ["linear", "mlp"], "untrained": True, "hidden": 128} | QUICK | {"l2": 0.1}
    found = unmix.probe(tiny.encoder(), tmp_path / "words.conllu", out=tmp_path / "a", **options)
    linear, mlp = found.by_site
    assert mlp.control.low > linear.control.high and found.sizes["test"] == 320
    assert found.baselines["ngrams"].accuracy.value > 0.95 and "untrained" in found.baselines
    assert "not clearly better than it can be read from n-grams" in found.conclusion
    with pytest.raises(UnmixError, match="MLP probe has no direction"):
        found.probe.direction("A")
    with pytest.raises(UnmixError, match="probe for whole texts"):
        unmix.monitor(tmp_path / "a", rate=0.1)


def test_a_sparse_probe_reads_a_runs_latents(finished, model_folder, tmp_path):
    model, run, data = unmix.Model.load(model_folder), finished.report.parent, tiny.labelled(200)
    found = unmix.probe(model, data, dictionary=run, pooling="last", out=tmp_path / "a")
    assert found.accuracy.low > 0.6 and len(found.latents) == found.strength
    probe, sae = Probe.load(tmp_path / "a"), unmix.Dictionary.load(run)
    h = model.capture(data.texts[0], sae.site)[0, -1]
    expected = probe.classifier(sae.encode(h).to_dense()).cpu()
    torch.testing.assert_close(probe.logits(model, data.texts[0])[0], expected, atol=1e-4, rtol=0)
    assert probe.direction().write.shape == (1, tiny.N)
    with pytest.raises(UnmixError, match="dictionary was trained on tiny"):
        unmix.probe(tiny.model(seed=1), data, dictionary=run, out=tmp_path / "b")
    with pytest.raises(UnmixError, match="belongs to `unmix train`"):
        unmix.probe(model, data, out=run)


def test_the_command_keeps_its_result_and_takes_new_test_files(
    model_folder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    for name, data in {"a.jsonl": tiny.labelled(90), "b.jsonl": tiny.labelled(120)}.items():
        chats = [[{"role": "user", "content": text}] for text in data.texts]
        rows = ({"messages": m, "kind": y} for m, y in zip(chats, data.labels, strict=True))
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))

    def run(flags=""):
        flags = f"--data a.jsonl --label kind --site resid_post.0 --pooling mean --json {flags}"
        cli.main(["probe", str(model_folder), *flags.split()])
        return json.loads(capsys.readouterr().out)

    first = run()
    monkeypatch.setattr(ProbeJob, "run", None)
    second, (folder,) = run("--test b.jsonl"), (tmp_path / "runs").iterdir()
    assert first["site"] == "resid_post.0" and first["accuracy"] == second["accuracy"]
    assert second["transfer"][0]["left_out"] == 72 and second["transfer"][0]["accuracy"]["n"] == 48
    assert unmix.report(folder).exists() and not (folder / "cache").exists()
    with pytest.raises(SystemExit):
        run(f"--out {folder} --seed 1")
    assert "seed 0, not 1" in capsys.readouterr().err


def test_a_stopped_job_does_not_capture_again(tmp_path, monkeypatch):
    model, data = tiny.model(), tiny.labelled(80)

    def stop(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(ProbeJob, "_sweep", stop)
        unmix.probe(model, data, out=tmp_path, **QUICK)
    passes = []
    model.sites.blocks[0].register_forward_pre_hook(lambda _, args: passes.append(args[0].numel()))
    assert unmix.probe(model, data, out=tmp_path, **QUICK).accuracy.n == 16
    assert max(passes) == 2 * tiny.N  # only to learn the width


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kind": "forest"}, "--kind takes"),
        ({"kind": "sparse"}, "--dictionary"),
        ({"l2": [0]}, "--l2"),
        ({"site": "resid_post.9"}, "has no site"),
        ({"test": Labelled(["a"], ["maybe"])}, "has the label 'maybe'"),
        ({"test": "nowhere.csv"}, "no file"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.probe(tiny.model(), tiny.labelled(80), out=tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


@pytest.mark.findings
def test_gpt2_reads_sentiment_as_scikit_learn_does_and_shuffled_labels_not_at_all(
    data, real_model, tmp_path
):
    from unmix.inputs.label_files import Columns, read_all
    from unmix.inputs.pooling import Spool

    model = real_model("openai-community/gpt2")
    files = sorted((data / "probes/sentiment_labelled_sentences").iterdir())
    work = job(model, reviews := Labelled.joined(read_all(files, Columns())))
    found = work.run(tmp_path)[1]
    assert found.accuracy.value > 0.88 and found.baselines["ngrams"].lead.low > 0
    view = next(view for view in work.views if str(view.site) == found.site)
    spool, (y, _, truth) = Spool(tmp_path / "model", model, work.encoded, work.views), work.split.y
    train, _, test = (x.double().numpy() for x in spool.read(view, work.split.items, "cpu"))
    scaler = StandardScaler().fit(train)
    for score in found.by_strength:
        theirs = LogisticRegression(C=1 / score.strength, tol=1e-8, max_iter=9999)
        accuracy = theirs.fit(scaler.transform(train), y).score(scaler.transform(test), truth)
        assert abs(accuracy - score.accuracy.value) <= 0.005
    shuffled = replace(reviews, labels=np.random.default_rng(0).permutation(reviews.labels))
    assert abs(job(model, shuffled).run(tmp_path)[1].accuracy.value - 0.5) < 0.07


@pytest.mark.findings
def test_bert_has_parts_of_speech_that_a_linear_probe_cannot_memorise(data, real_model, tmp_path):
    file = data / "probes/ud_english_ewt/en_ewt-ud-dev.conllu.gz"
    options = {"kind": ["linear", "mlp"], "site": "resid_post.2", "l2": 10}
    found = unmix.probe(real_model("google-bert/bert-base-cased"), file, out=tmp_path, **options)
    linear, mlp = found.by_site
    assert linear.accuracy.value > 0.9 and linear.selectivity.low > mlp.selectivity.high > 0
    assert found.baselines["embeddings"].lead.low > 0
