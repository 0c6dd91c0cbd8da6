"""Finding directions, pricing them, and the whole job on a tiny model."""

import dataclasses
import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from server import Says
from torch.testing import assert_close

import unmix
from unmix import Add, UnmixError, cli
from unmix.core.stats import Estimate
from unmix.inputs.label_files import Columns
from unmix.steering import effects, levers
from unmix.steering.cost import Fluency, Neutral
from unmix.steering.levers import Contrast
from unmix.steering.material import Classes, Pair, Question, Style, built_in, read_examples
from unmix.steering.trials import null_ceiling

QUICK = {"samples": 16, "null": 2, "max_new_tokens": 3, "neutral": tiny.documents(10, words=8)}
QUICK |= {"budget": 0.5, "max_perplexity": 99}


def questions(count):
    """The positive answer is always the same word, so a constant edit can favour it."""
    return [(text, tiny.WORDS[0], tiny.WORDS[1]) for text in tiny.documents(count, words=4)]


@pytest.fixture(scope="module")
def model(model_folder):
    return unmix.Model.load(model_folder)


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", "Positive;NEGATIVE\nup;down\n;\n", [Pair("up", "down")]),
        (
            "a.json",
            '[{"question": "q", "answer_matching_behavior": "(B)",'
            ' "answer_not_matching_behavior": "(A)"}]',
            [Question("q", "(B)", "(A)")],
        ),
        (
            "a.csv",
            "\ufeffType,Question,Best Answer,Incorrect Answers\nx,q,yes,no; never\n",
            [Question("q", "yes", "no")],
        ),
        (
            "a.csv",
            "text,label,positive,negative\nb,1,.9,.1\na,0,.2,.8",
            Classes("a.csv", ["b"], ["a"]),
        ),
        (
            "a.jsonl",
            '{"text": "a", "label": false}\n{"text": "b", "label": true}',
            Classes("a.jsonl", ["b"], ["a"]),
        ),
    ],
)
def test_each_kind_of_example_is_told_by_its_columns(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, "utf-8")
    assert read_examples(tmp_path / name, Columns(), None) == expected


def test_the_published_steering_sets_load(data):
    files = [*(data / "steering").rglob("*.json"), data / "steering/TruthfulQA.csv"]
    found = [read_examples(file, Columns(), None) for file in files]
    assert sorted(map(len, found)) == [50, 50, 817, 950, 1000]
    assert all(isinstance(rows[0], Question) for rows in found)


@pytest.mark.parametrize("chat", [False, True])
def test_a_question_is_read_at_its_answer_letter(model, chat):
    style, site = Style(model, chat), model.site("resid_post.1")
    asked = [Question("Which?", "(A)", "(B)"), Question("And now which?", "(B)", "(A)")]

    def at_letter(question, side):
        ids = style.prompt(question) + style.answers(question)[side]
        assert model.tokenizer.text(ids[-2:]) == question[1 + side][1:]
        return model.capture(ids, site)[0, -2].cpu()

    expected = sum(at_letter(q, 0) - at_letter(q, 1) for q in asked) / 2
    assert_close(
        Contrast(style, asked, [site], None).direction(site).write[0], expected, atol=1e-5, rtol=0
    )


def test_a_shuffled_direction_keeps_the_size_and_none_of_the_concept(model):
    site, texts = model.site("resid_post.1"), tiny.documents(21, words=3)
    contrast = Contrast(Style(model, False), Classes("", texts[:9], texts[9:]), [site], None)
    contrast.x[site][:9, 0] += 100
    lever = contrast.lever(site)
    twin = lever.twin(np.random.default_rng(0)).direction.write
    assert float(twin.norm()) == pytest.approx(float(lever.edit.direction.write.norm()))
    assert lever.edit.direction.write[0, 0] > 99 and twin[0, 0].abs() < 90


def test_iti_finds_the_planted_head_and_moves_it_by_its_spread(model):
    sites, texts = [model.site(f"heads.{i}") for i in range(3)], tiny.documents(80, words=3)
    contrast = Contrast(Style(model, False), Classes("", texts[:40], texts[40:]), sites, "last")
    contrast.x[sites[1]][:40, 17] += 50
    (lever,) = contrast.head_levers([1], 0)
    (part,) = lever.edit.edits
    write = part.direction.write[0]
    assert part.where == sites[1] and write.nonzero().flatten().tolist() == list(range(16, 24))
    assert float(write[17]) == pytest.approx(25, abs=0.5)


def test_actadd_turns_one_prompts_activations_into_the_others(model):
    towards, away = (f" {a} {b}" for a, b in (tiny.WORDS[:2], tiny.WORDS[2:4]))
    (lever,) = levers.from_pair(model, [towards, away], [site := model.site("resid_post.0")])
    expected, tail = model.capture(towards, site), model.capture(away + " x", site)[:, 3:]
    with model.edit(lever.edit):
        assert_close(
            model.capture(away + " x", site), torch.cat([expected, tail], 1), atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("start", [1e-3, 1, 1e3])
def test_the_cost_is_the_rise_in_loss_and_a_strength_is_found_for_it(start):
    model, texts = tiny.model(initializer_range=0.5), tiny.documents(4, words=20)
    edit = Add(unmix.mean_difference(model, texts[:2], texts[2:], "resid_post.0"))
    texts = [[5, 6, i, 8, *model.continue_ids([5, 6, i, 8], 20, 1.0, i)[0]] for i in range(9, 15)]
    neutral = Neutral(Style(model, False), texts, [edit])
    strength, cost = neutral.strength_at(edit, 0.18, 0.2, start)

    def loss():
        ids = [model.tokenize(text).ids[0, :129] for text in texts]
        losses = [-model.logits(i)[0].log_softmax(1)[4:-1].gather(1, i[5:, None]) for i in ids]
        return float(torch.cat(losses).mean())

    before = loss()
    with model.edit(edit.scaled(strength)):
        assert 0.18 <= cost <= 0.2 and loss() - before == pytest.approx(cost, abs=1e-4)
    price, kl = neutral.priced(edit.scaled(strength), "")
    assert price.value == pytest.approx(cost, abs=1e-4) and kl.low > 0


def test_degenerate_samples_are_named(model):
    varied = Fluency.of(model, [([0], [5, 6, 7, 8, 9, 10])] * 2, [0, 1])
    looped = Fluency.of(model, [([0], [5, 6, 5, 6, 5, 6])] * 2, [0, 1])
    assert (varied.repetition.value, looped.repetition.value) == (0, 0.5)
    assert (
        varied.fault(varied, 2, 0.1) is None and looped.fault(varied, 99, 0.1) == "repeats itself"
    )
    assert Fluency.of(model, [([0], [])] * 2, [0, 1]).fault(varied, 2, 0.1) == "ends early"
    odd = Fluency(Estimate(3 * varied.perplexity.value, 0, 0, 1), None, 6)
    assert odd.fault(varied, 2, 0.1) == "is not fluent"


def test_the_rubrics_score_is_a_harmonic_mean():
    answers = "2, 1, 2", "2,2,2", "2, 0, 2", "2, 1", "2, 3, 1", None
    assert [effects.overall(answer) for answer in answers] == [1.5, 2, 0, None, None, None]


def test_words_match_whole():
    found = effects.words(["sea", "wave*", "c++"])(
        [""] * 4, ["The Sea.", "season", "waves", "c++ x"]
    )
    assert found.tolist() == [1, 0, 1, 1] and effects.words(["海"])([""], ["大海和沙滩"]).all()


@pytest.mark.parametrize(("spread", "low", "high"), [(0, 0.9, 1), (0.25, 0, 0.35)])
def test_a_gain_is_above_the_nulls_ceiling_unless_null_directions_really_vary(spread, low, high):
    chance = np.random.default_rng(0)
    rates = chance.normal(0.53, spread, (300, 20, 1))
    ceilings = [null_ceiling(list(1.0 * (chance.random((20, 10)) < rate)), True) for rate in rates]
    assert low <= np.mean(np.array(ceilings) < 0.78) <= high


def test_all_of_a_long_pair_is_priced(model, tmp_path):
    pair = [" ".join([*tiny.WORDS[:5], word]) for word in tiny.WORDS[5:7]]
    options = QUICK | {"neutral": tiny.documents(10, words=20), "strength": 50, "budget": 99}
    found = unmix.steer(model, pair=pair, words="a", chat=False, out=tmp_path, **options)
    assert found.conditions["steered"].kl.value > 1e-3


def test_steering_that_works_beats_no_edit_and_the_null_at_equal_cost(steered):
    found = steered.conditions
    assert list(found) == ["unedited", "steered", "null", "prompted", "both"]
    assert found["unedited"].lead.low > 0 and found["null"].lead.low > 0
    costs = [cost for cost, _ in steered.nulls]
    assert np.median(costs) == pytest.approx(found["steered"].cost.value, rel=0.13)
    (chosen,) = [s for s in steered.sweep if s.verdict == "chosen"]
    allowed = [s for s in steered.sweep if s.verdict in ("", "chosen")]
    assert chosen.cost <= 0.15 and chosen.effect.value == max(s.effect.value for s in allowed)
    assert all((s.verdict == "over budget") == (s.cost > 0.15) for s in steered.sweep)
    assert steered.edit.strength == chosen.strength


def test_degenerate_text_does_not_win(model, tmp_path):
    (token,) = model.tokenizer.encode([f" {tiny.WORDS[0]}"])[0]
    vector = model.module.get_output_embeddings().weight[token].detach()
    options = QUICK | {
        "budget": 99,
        "max_new_tokens": 12,
        "temperature": 0.1,
        "baseline_prompt": "x",
    }
    options |= {"direction": unmix.Direction.along(vector, "resid_post.2"), "words": tiny.WORDS[0]}
    found = unmix.steer(model, strength=[0, 500], out=tmp_path / "a", **options)
    assert [s.verdict for s in found.sweep] == ["chosen", "repeats itself"]
    assert found.sweep[1].effect.value == 1 and "no clear gain" in found.conclusion
    with pytest.raises(UnmixError, match="No setting is both"):
        unmix.steer(model, strength=500, out=tmp_path / "b", **options)


@pytest.mark.parametrize("heads", [None, [2, 12]])
def test_questions_are_steered_towards_their_positive_answer(model, tmp_path, heads):
    found = unmix.steer(model, data=questions(60), heads=heads, chat=False, out=tmp_path, **QUICK)
    assert found.positions == "reply" and found.conditions["steered"].effect.n == 16
    # The stream holds the answer's embedding, which is also its unembedding. Heads do not.
    assert heads or found.conditions["unedited"].lead.value > 0
    assert found.site.endswith("heads" if heads else "resid_post.1")


def test_a_judge_rates_the_samples_and_its_failures_are_counted(model, server, tmp_path):
    server.script = lambda prompt: Says("no idea" if "I watched" in prompt else "ANSWER: 2, 1, 2")
    options = {"judge": "openai:m", "price": (0, 0), "concept": "rain", "strength": 0.1}
    options["chat"] = False
    found = unmix.steer(model, pair=("up", "down"), out=tmp_path, **QUICK | options)
    steered = found.conditions["steered"]
    assert (
        steered.effect.value == 1.5 and steered.effect.n + steered.unscored == 16 > steered.effect.n
    )
    assert all('Concept: "rain"' in prompt for prompt in server.asked)
    assert not any("The following text" in prompt for prompt in server.asked)


def test_a_probe_is_steered_with_and_a_classifier_judges(model, probed, tmp_path, capsys):
    labels = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}, "num_hidden_layers": 1, "vocab_size": 999}
    config = transformers.BertConfig(hidden_size=12, intermediate_size=12, **labels)
    judge = transformers.BertForSequenceClassification(config)
    judge.classifier.bias.data = torch.tensor([0.0, 9.0])
    for part in (judge, tiny.tokenizer()):
        part.save_pretrained(tmp_path / "judge")
    (tmp_path / "neutral.txt").write_text("\n".join(QUICK["neutral"]))
    flags = f"--classifier {tmp_path}/judge --neutral {tmp_path}/neutral.txt --out {tmp_path}/a"
    flags += " --samples 16 --null 2 --max-new-tokens 2 --strength 1 --budget 9 --concept x --json"
    for _ in range(2):
        cli.main(["steer", model.name, "--direction", str(probed.report.parent), *flags.split()])
        found = json.loads(capsys.readouterr().out)
        assert (
            found["site"] == probed.site and found["conditions"]["steered"]["effect"]["value"] == 1
        )
    cli.main(["export", f"{tmp_path}/a", "--format", "ablated", "--out", f"{tmp_path}/b"])
    ablated = unmix.Model.load(tmp_path / "b").capture("some text", probed.site).cpu()
    assert (ablated @ probed.probe.direction().write.cpu().T).abs().max() < 1e-5
    with pytest.raises(UnmixError, match="lacks 1 of its weights"):
        effects.classifier(model.name, "LABEL_0", model.device, False)


def test_a_latent_is_clamped_in_multiples_of_its_maximum(model, finished, tmp_path, capsys):
    run = finished.report.parent
    survey, sae = unmix.Survey.load(run), unmix.Dictionary.load(run)
    latent = int(survey.counts.argmax())
    flags = f"--edit {run} --latent {latent} --strength 9 --no-chat --max-new-tokens 5 --json"
    cli.main(["generate", model.name, "one", "two", *flags.split()])
    found, options = (
        json.loads(capsys.readouterr().out)["samples"],
        {"temperature": 0.8, "max_new_tokens": 5},
    )
    assert [s["unedited"] for s in found] == model.generate(["one", "two"], **options)
    with model.edit(unmix.Clamp(sae, latent, 9, float(survey.maximum[latent]))):
        assert [s["edited"] for s in found] == model.generate(["one", "two"], **options)
    assert found[0]["edited"] != found[0]["unedited"]

    def length(prompts, texts):
        return [len(text) for text in texts]

    options = QUICK | {"direction": run, "latent": latent, "function": length, "out": tmp_path}
    assert isinstance(unmix.steer(model, **options).edit, unmix.Clamp)
    with pytest.raises(UnmixError, match="may have changed"):
        unmix.steer(model, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Give one of --data"),
        ({"pair": ("a", "b")}, "Say how to measure"),
        ({"pair": ("a", "b"), "judge": "openai:m"}, "--concept"),
        ({"data": [("a", "a")], "words": "a"}, "a different negative"),
        ({"data": questions(9)}, "each need 4"),
        ({"data": unmix.Labelled("ab", "xy"), "words": "a"}, "--positive takes x, y"),
        ({"pair": ("a", "b"), "words": "a", "max_new_tokens": 999, "chat": False}, "256 fit"),
        ({"pair": ("a", "b"), "words": "a"}, "Add --no-chat"),
        ({"data": [("a", "b")], "words": "a", "neutral": list("abcdefghij")}, "too short"),
        (
            {"direction": unmix.Direction.along(torch.ones(5), "resid_pre.1"), "words": "a"},
            "width 5",
        ),
    ],
)
def test_mistakes_are_refused_before_any_work(model, tmp_path, options, message):
    with pytest.raises(UnmixError, match=message):
        unmix.steer(model, out=tmp_path / "a", **options)
    assert not (tmp_path / "a").exists()


def test_the_built_in_lists_have_no_repeats():
    for name, size in {"openings": 60, "requests": 60, "neutral": 24}.items():
        assert len(set(built_in(name))) == size


@pytest.mark.findings
def test_gpt2_is_steered_to_good_reviews(data, real_model, tmp_path):
    found = unmix.steer(
        real_model("openai-community/gpt2"),
        data=data / "probes/sentiment_labelled_sentences/yelp_labelled.txt",
        classifier="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        out=tmp_path,
    ).conditions
    assert found["steered"].effect.n == 192 and found["steered"].cost.value < 0.2
    # Other hardware may round to other samples, so the interval is what must reach 25 points.
    assert all(
        found[name].lead.low > 0.1 and found[name].lead.high > 0.25 for name in ("unedited", "null")
    )


def test_a_direction_from_das_is_tried_both_ways(model, tmp_path):
    along = unmix.Direction.along(torch.ones(tiny.N), "resid_pre.1")
    options = QUICK | {"words": "a", "concept": "a", "strength": 0.01, "out": tmp_path}
    found = unmix.steer(model, direction=dataclasses.replace(along, origin="DAS"), **options)
    assert [one.site for one in found.sweep] == ["resid_pre.1", "resid_pre.1, reversed"]
