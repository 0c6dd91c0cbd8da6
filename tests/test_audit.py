"""Audits and subspace patches on networks where the truth is known, and audits of a latent."""

import copy
import json

import planted
import pytest
import tiny

import unmix
from unmix import UnmixError, cli

ANSWERS = {
    "used": {
        "readable": "yes",
        "beyond_words": "yes",
        "needed": "yes",
        "carries": "yes",
    },
    "unused": {
        "readable": "yes",
        "beyond_words": "yes",
        "needed": "no",
        "carries": "no",
    },
    "memorised": {"readable": "yes", "beyond_words": "no", "needed": "no", "carries": "no"},
    "dormant": {"readable": "yes", "carries": "illusion"},
}


def audited(kind, seed, out, **options):
    where = {"direction": planted.bridge()} if kind == "dormant" else {"site": planted.SITE}
    asked = {"ask": "is", "answers": ("yes", "no"), "samples": 64, "seed": seed}
    neutral = [
        f"{text} is {'yes' if y == 'True' else 'no'}"
        for text, y in zip(*[*vars(planted.texts(kind, 30, 99)).values()][:2], strict=True)
    ]
    data = planted.texts(kind, 800, seed)
    return unmix.audit(
        planted.network(kind, seed), data=data, neutral=neutral, out=out, **where | asked | options
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(i, marks=pytest.mark.findings) for i in range(1, 5))]
)
@pytest.mark.parametrize("kind", ANSWERS)
def test_an_audit_tells_the_four_networks_apart(kind, seed, tmp_path):
    found = audited(kind, seed, tmp_path, test=planted.texts(kind, 60, 100 + seed))
    assert {name: found.evidence[name].answer for name in ANSWERS[kind]} == ANSWERS[kind]
    assert found.verdict == kind and found.evidence["transfers"].answer == "yes"
    assert found.evidence["matched"].answer == "not tested" and "--dictionary" in repr(found)


def test_answers_that_ignore_the_labels_are_not_scored(tmp_path):
    data = planted.texts("memorised", 300, 0)
    found = unmix.audit(
        planted.network("used", 0),
        data=data,
        ask="is",
        answers=("yes", "no"),
        site=planted.SITE,
        samples=32,
        out=tmp_path,
    )
    assert found.evidence["carries"].answer == "not tested" and "do not follow" in found.notes[-1]
    assert "nats" in found.evidence["needed"].unit and found.verdict != "used"


@pytest.mark.parametrize(("kind", "verdict"), [("dormant", "illusion"), ("used", "no illusion")])
def test_das_finds_a_subspace_and_the_illusion_test_sees_through_it(kind, verdict, tmp_path):
    model, pairs = planted.network(kind, 0), planted.pairs(kind, 200, 0)
    found = unmix.patch(model, pairs=pairs, das=1, site=planted.SITE, out=tmp_path / "das")
    subspace = found.subspace
    assert subspace.own.effect.low > 0.5 > 0.1 > subspace.random.effect.high
    assert subspace.verdict == verdict and subspace.own.effect.n == 100
    assert subspace.illusion.nullspace.effect.value == pytest.approx(0, abs=1e-4)
    assert subspace.whole.effect.value == pytest.approx(float(kind == "used"), abs=0.1)
    if kind == "dormant":
        again = unmix.audit(
            model,
            direction=tmp_path / "das",
            pairs=pairs,
            neutral=[p[0] for p in pairs[:20]],
            out=tmp_path / "audit",
        )
        assert again.verdict == "dormant" and again.evidence["readable"].answer == "not tested"


def test_a_latent_is_audited_with_no_other_input(finished, model_folder, tmp_path, capsys):
    run = finished.report.parent
    latent = int(unmix.Survey.load(run).counts.argmax())
    (tmp_path / "neutral.txt").write_text("\n".join(tiny.documents(12, words=12)))
    flags = f"--direction {run} --latent {latent} --neutral {tmp_path}/neutral.txt --samples 16"
    cli.main(["audit", str(model_folder), *flags.split(), "--out", str(tmp_path / "a"), "--json"])
    found = json.loads(capsys.readouterr().out)["evidence"]
    untested = [name for name, one in found.items() if one["answer"] == "not tested"]
    assert untested == ["readable", "beyond_words", "transfers", "carries"]
    assert found["matched"]["links"][0].startswith(finished.report.as_uri() + "#")
    assert f"{finished.report.as_uri()}#{latent}" not in found["matched"]["links"]
    read = unmix.Direction.load(tmp_path / "a").read[0]
    assert read.equal(unmix.Dictionary.load(run, "cpu").encoder[latent])


def test_the_latent_that_matches_a_label_is_found(finished, model_folder, tmp_path):
    model, run = unmix.Model.load(model_folder), finished.report.parent
    sae, texts = unmix.Dictionary.load(run), tiny.documents(300, words=5)
    tokens = model.tokenize([text.strip() for text in texts])
    peaks = (
        sae.encode(model.capture(tokens, sae.site)).to_dense() * tokens.content[..., None]
    ).amax(1)
    latent = int(((peaks > 0).float().mean(0) - 0.3).abs().argmin())
    found = unmix.audit(
        model,
        data=unmix.Labelled(texts, peaks[:, latent] > 0),
        dictionary=run,
        site=str(sae.site),
        samples=32,
        out=tmp_path,
    )
    matched = found.evidence["matched"]
    assert next(iter(matched.figures)).split()[0] == str(latent) and matched.answer != "no"
    assert found.evidence["steers"].answer == "not tested"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give labelled texts"),
        ({"data": tiny.labelled(80), "ask": "so"}, "--ask needs --answers"),
        ({"data": tiny.labelled(80), "answers": ("ab", "ab c")}, "No token tells"),
        ({"data": tiny.labelled(80), "test": unmix.Labelled("a", "b")}, "has the label 'b'"),
        ({"data": tiny.labelled(80), "answers": ("a aaom", "a aaud")}, "common start"),
        ({"direction": planted.bridge()}, "has width 96"),
    ],
)
def test_mistakes_are_refused_before_any_work(tmp_path, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.audit(tiny.model(), out=tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


def test_a_probe_is_audited_as_it_reads_and_only_on_texts_that_it_has_not_seen(tmp_path):
    model, data = tiny.model(), tiny.labelled(200, words=30)
    noise = unmix.Labelled(data.texts, [i % 3 == 0 for i in range(200)])
    for labelled, pooling, answer in ((data, "last", "yes"), (noise, "mean", "no")):
        given = {"site": "resid_post.0", "pooling": pooling, "l2": [1e-4], "seed": 1}
        unmix.probe(model, labelled, out=tmp_path / pooling, **given)
        found = unmix.audit(
            model,
            direction=tmp_path / pooling,
            data=labelled,
            positive=labelled.labels[0],
            samples=16,
            out=tmp_path / answer,
        )
        assert found.evidence["readable"].answer == answer and "none of those" in found.notes[0]


def test_what_does_not_apply_is_left_untested(tmp_path):
    words = [w for w in tiny.WORDS if len(tiny.tokenizer().tokenize(w)) == 1]
    letters = [*"abcdefghijklmnopqrstuvwxyz0123456789!#$%&()*+,-./:;<=>?@[]^_{|}~", *words]
    found = unmix.audit(
        tiny.model(), data=unmix.Labelled(letters, [c.isalpha() for c in letters]), out=tmp_path
    )
    assert "more than one token" in found.evidence["needed"].text
    other = unmix.audit(tiny.encoder(), data=tiny.labelled(80), out=tmp_path / "encoder")
    assert "predicts the next word" in other.evidence["needed"].text


def test_a_chat_is_probed_on_the_tokens_that_the_other_tests_read(tmp_path):
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.chat_template = "{{ messages[0].content }}{{ ' so\n' if add_generation_prompt }}"
    model = unmix.Model(tiny.model().module, tokenizer)
    unmix.audit(
        model, data=tiny.labelled(80), chat=True, site="resid_post.0", samples=16, out=tmp_path
    )
    texts = json.loads((tmp_path / "probe/sides.json").read_text("utf-8"))["texts"]
    assert all(text.endswith(" so\n") for text in texts)


def test_maps_beside_a_subspace_take_fewer_pairs_than_it_does(tmp_path):
    model, pairs = planted.network("used", 0), planted.pairs("used", 60, 0)
    found = unmix.patch(
        model, pairs=pairs, direction=planted.bridge(), maps="resid_pre", out=tmp_path
    )
    assert found.subspace.own.effect.n == 60 and found.maps[0].effects[0][-1].n == 16
