"""Labels, their detection scores, and self-explanation."""

import json
import re

import pytest
import tiny
import torch
import torch.nn.functional as F
from server import Says

import unmix
from unmix import Survey
from unmix.cli import main
from unmix.core.example import Example
from unmix.explanations import detection
from unmix.explanations.rules import Rules
from unmix.explanations.selves import NEW_TOKENS, Prompt, SelfExplainer
from unmix.studies.folder import RunFolder
from unmix.surveys.firings import Firings


@pytest.mark.parametrize(
    ("texts", "label"),
    [
        (["a big |War", "no |war", "old |wars"], "“war”, “wars”"),
        ([f"of |{letter}" for letter in "bcdefghj"], "the token after “of”"),
        (["one |of", "one |of", "is one |of"], "“of”"),
        (["top |the", "top |the"], "“the” after “top”"),
        ([f"{i} |{c}ing" for i, c in enumerate("bdfghjklmn")], "tokens ending in “ing”"),
        ([f"ship {i} |{i}" for i in range(10)], "text with “ship”"),
        ([f"{i} |{i}" for i in range(20)], "unclear; perhaps “0”, “1”, “2”, “3”, “4”"),
    ],
)
def test_rules(texts, label):
    words = [text.split() for text in texts]
    examples = [Example.of((f" {w.lstrip('|')}", float("|" in w)) for w in own) for own in words]
    rule = Rules([(" the", " cat"), (" in", " the"), (" a", " dog")])(examples)
    assert str(rule) == label and rule.matches(examples[0].tokens) and not rule.matches((" dog",))


def test_detection_texts_are_true_balanced_and_unseen(folder, model_folder, exact):
    run, model = RunFolder(folder), unmix.Model.load(model_folder)
    sae, survey, heldout = unmix.Dictionary.load(folder), Survey.load(folder), run.heldout(model)
    tests = detection.Tests(Firings.of([sae], heldout)[0], model.tokenizer, 0)
    ids = heldout.text.take(list(range(heldout.rows)))[0]
    codes = sae.encode(model.capture(ids, sae.site)).to_dense()
    rows = [tuple(model.tokenizer.pieces(row)) for row in ids.tolist()]
    for latent in survey.counts.topk(40).indices[::10].tolist():
        test = tests.draw(latent, shown := survey.top(latent))
        assert sum(test.fires) * 2 == len(test.fires) == 20
        for window, fires in zip(test.windows, test.fires, strict=True):
            n = len(window)
            places = [
                (r, i) for r, row in enumerate(rows) for i in range(32) if row[i : i + n] == window
            ]
            if "😀" not in "".join(window) and len(window) > 3:
                assert fires in {bool(codes[r, i : i + n, latent].any()) for r, i in places}
            assert window not in [example.tokens for example in shown]


def test_rules_beat_unrelated_ones_and_say_what_they_are(folder, capsys):
    found = unmix.explain(folder)
    assert found.detection.low > found.baseline.high and 0.45 < found.baseline.value < 0.55
    assert len(found.labels) == 256 and "no language model wrote it" in found.report.read_text(
        "utf-8"
    )
    main(["explain", str(folder), "7", "3", "--json"])
    assert json.loads(capsys.readouterr().out)["labels"][1] == found.to_dict()["labels"][3]
    assert len(RunFolder(folder).label_sets()[0].labels) == 256


def labeller(prompt):
    if label := re.search('label: "(.*)"', prompt):
        texts = re.findall(r'^(\d+)\. "(.*)"', prompt, re.MULTILINE)
        return Says("ANSWER: " + (", ".join(n for n, text in texts if label[1] in text) or "none"))
    return Says("One word.\nLABEL: " + re.search(r'^- ".*?« ?([^ »]*)', prompt, re.MULTILINE)[1])


def test_a_language_model_labels_and_is_tested(server, folder):
    server.script, latents = labeller, Survey.load(folder).counts.topk(60).indices[30:].tolist()
    quote = unmix.explain(folder, latents, judge="openai:m", dry_run=True)
    assert quote.requests == 90 and not server.asked
    found = unmix.explain(folder, latents, judge="openai:m")
    assert len(server.asked) == 90 and found.detection.low > found.baseline.high
    unmix.explain(folder, latents[:5], judge="openai:m")
    assert len(server.asked) == 90


@pytest.mark.parametrize(
    ("reply", "text", "failure"),
    [
        (Says("I see words."), None, "unparsed"),
        (Says("LABEL: a", "cut off"), None, "cut off"),
        (Says("LABEL: words\nANSWER: 99"), "words", "unparsed"),
    ],
)
def test_a_failure_is_never_a_label_or_a_score(server, folder, reply, text, failure):
    server.script = lambda _: reply
    found = unmix.explain(folder, int(Survey.load(folder).counts.argmax()), judge="openai:m")
    (label,) = found.labels
    assert (label.text, label.failure, label.detection, found.detection) == (
        text,
        failure,
        None,
        None,
    )


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_sweep_equals_its_scales_one_at_a_time(family):
    model = tiny.model(family, initializer_range=0.5)  # large, so that the prompt matters
    unit = F.normalize(torch.randn(tiny.N), dim=0).to(tiny.DEVICE)
    prompt = Prompt(model, "repeat")
    sweep = prompt.sweep(unit)
    places = prompt.ids[0] == tiny.tokenizer().convert_tokens_to_ids("X")
    vectors = 100 * torch.randn(8, tiny.N).to(tiny.DEVICE)
    texts = prompt.complete(vectors)[0]
    assert places.sum() == 5 and len(set(texts)) > 1
    assert texts == [prompt.complete(vector[None])[0][0] for vector in vectors]

    def alone(scale):
        def inject(_, args):
            h = args[0].clone()
            if h.shape[1] > 1:
                h[0, places] = prompt.usual + scale * unit
            return h, *args[1:]

        with model.sites.blocks[1].register_forward_pre_hook(inject):
            late = model.capture(prompt.ids, "resid_post.2")[0, -1]
            text = model.generate(prompt.ids, max_new_tokens=NEW_TOKENS)[0]
        return float(F.cosine_similarity(late, unit, dim=0)), text

    for i in (0, 15, 31):
        cosine, text = alone(sweep.scales[i])
        assert sweep.completions[i] == text
        assert sweep.similarity[i] == pytest.approx(cosine - alone(0)[0], abs=1e-4)


def test_random_directions_rarely_get_an_explanation():
    explainer = SelfExplainer(tiny.model(), seed=0)
    units = F.normalize(torch.randn(60, tiny.N, generator=torch.Generator().manual_seed(1)), dim=1)
    units = units.to(tiny.DEVICE)
    peaks = torch.tensor([[float(p.similarity(u).max()) for p in explainer.prompts] for u in units])
    assert (explainer.evidence(peaks).amax(1) > explainer.threshold).sum() <= 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["256"], "from 0 to 255"),
        (["--self"], "name the ones"),
        (["1", "--judge", "overlap"], "needs a language model"),
        (["1", "--self", "--judge", "hf:m"], "uses no judge"),
    ],
)
def test_mistakes_are_refused(folder, capsys, arguments, message):
    with pytest.raises(SystemExit):
        main(["explain", str(folder), *arguments])
    assert message in capsys.readouterr().err
