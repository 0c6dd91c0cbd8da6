from collections import defaultdict
from dataclasses import replace
from itertools import combinations

import pytest
import tiny
import torch
import torch.nn.functional as F

import unmix
from unmix import Dictionary, Model, Survey
from unmix.core.example import Example
from unmix.evals.agreement import agreements
from unmix.evals.fidelity import measure
from unmix.evals.scores import compare
from unmix.evals.sort import Sort
from unmix.evals.task import Task
from unmix.evals.trial import Features, Trial
from unmix.inputs.activations import Captured
from unmix.inputs.corpus import Corpus
from unmix.judges.local import ENCODER, LocalJudge
from unmix.judges.question import Question, Verdict
from unmix.surveys.firings import Firings


class Answers(unmix.Judge):
    def __init__(self, name, answer):
        self.name, self.answer = name, answer

    def __call__(self, questions):
        return [Verdict(self.answer(i)) for i in range(len(questions))]


@pytest.fixture
def heldout(finished, model_folder):
    rows = Corpus.open(finished.report.parent / "tokens").heldout
    return Captured(Model.load(model_folder), [finished.dictionary.site], rows)


def test_fidelity_equals_the_definitions(finished, heldout):
    model, ids = heldout.model, heldout.text.take(list(range(heldout.rows)))[0].to(tiny.DEVICE)
    h = model.capture(ids, finished.dictionary.site)
    sae = finished.dictionary
    sae = replace(sae, origin=replace(sae.origin, cutoff=float(h.norm(dim=-1).quantile(0.9))))
    (found,) = measure([sae], heldout, 10**6)
    content = ids != 0
    usual, codes = content & sae.origin.usual(h), sae.encode(h).to_dense()
    again = sae.decode(codes)

    def fvu(where):
        return (h - again)[where].square().sum() / (h[where] - h[where].mean(0)).square().sum()

    def predict(replacement, where):
        hook = model.sites.blocks[1].register_forward_pre_hook(
            lambda _, args: (replacement.where(where[..., None], h), *args[1:])
        )
        with hook, torch.no_grad():
            return model.module(ids).logits[:, :-1][scored].log_softmax(-1)

    scored = content[:, :-1] & content[:, 1:]
    passes = [(h, usual), (again, usual), (again, content), (h[usual].mean(0), usual)]
    log_p = [predict(*one) for one in passes]
    clean, spliced, every, _ = (F.nll_loss(one, ids[:, 1:][scored]) for one in log_p)
    expected = [
        (found.fvu, fvu(usual)),
        (found.fvu_all_tokens, fvu(content)),
        (found.mse, (h - again)[usual].square().sum(1).mean()),
        (found.l1, codes[usual].sum(1).mean() / h[usual].var(0, correction=0).mean().sqrt()),
        (found.l0, (codes[usual] > 0).sum() / usual.sum()),
        (found.dead, (codes[usual].sum(0) == 0).float().mean()),
        (found.dense, ((codes[usual] > 0).float().mean(0) > 0.1).float().mean()),
        (found.shrinkage, again[usual].square().sum() / (h * again)[usual].sum()),
        (found.loss.clean, clean),
        (found.loss.increase, spliced - clean),
        (found.loss.increase_all_tokens, every - clean),
        (found.loss.kl, F.kl_div(log_p[1], log_p[0], reduction="batchmean", log_target=True)),
    ]
    for estimate, value in expected:
        assert estimate.value == pytest.approx(float(value), rel=1e-3, abs=1e-5)
        assert estimate.low <= estimate.value <= estimate.high
    error, variance = torch.tensor(found.folds).sum(0)
    assert error / variance == pytest.approx(found.fvu.value, rel=1e-4)
    assert (found.tokens, found.outliers) == (usual.sum(), (content & ~usual).sum())


def test_a_perfect_dictionary_loses_nothing(finished, heldout):
    both = torch.cat([torch.eye(tiny.N), -torch.eye(tiny.N)])
    origin = finished.dictionary.origin
    sae = Dictionary(both, torch.zeros(64), both, torch.zeros(tiny.N), k=tiny.N, origin=origin)
    (found,) = measure([sae.to(tiny.DEVICE)], heldout, 1000)
    assert (found.fvu.value, found.loss.kl.value, found.shrinkage.value) == pytest.approx(
        (0, 0, 1), abs=1e-6
    )


def test_a_trained_dictionary_is_readable_and_reconstructs_better(finished):
    assert finished.scores["sort_random"].low > 0.6
    assert finished.training.heldout.fvu.high < finished.training.heldout_baseline.fvu.low


@pytest.mark.parametrize("nearest", [False, True])
def test_sort_queries_do_not_leak(finished, heldout, exact, nearest):
    sae, model = finished.dictionary, heldout.model
    features = Features(Survey.load(finished.report.parent))
    sort = Sort(sae, features, Firings.of([sae], heldout)[0], model.tokenizer)
    trials, _ = sort.trials(70, seed=0, nearest=nearest)
    assert len(trials) == 70 and sum(trial.answer == 1 for trial in trials) == 35

    ids = heldout.text.take(list(range(heldout.rows)))[0]
    codes = sae.encode(model.capture(ids, sae.site)).to_dense().cpu()
    windows = defaultdict(list)
    for row, tokens in enumerate(ids.tolist()):
        for start, end in combinations(range(33), 2):
            if end - start <= 17:
                windows["".join(model.tokenizer.pieces(tokens[start:end]))].append(
                    (row, start, end)
                )
    for trial in trials:
        (text,) = trial.texts
        firing, silent = trial.latents if trial.answer == 1 else trial.latents[::-1]
        peaks = [codes[row, start:end].amax(0) for row, start, end in windows[text]]
        assert any(peak[firing] > 0 and peak[silent] == 0 for peak in peaks)
        assert all(text != e.text for latent in trial.latents for e in features[latent])
        if nearest:
            a, b = trial.latents
            assert a in features.survey.neighbours[b] or b in features.survey.neighbours[a]


def test_contrastive_answers_and_weights_are_true(finished, heldout):
    sae, survey = finished.dictionary, Survey.load(finished.report.parent)
    trials = finished.evaluation.tasks["contrastive"].trials
    assert len({trial.cluster for trial in trials}) == 30
    for trial in trials[::5]:
        (latent,) = trial.latents
        peaks = [
            sae.encode(heldout.model.capture(t, sae.site)[0, 1:]).latent(latent).max()
            for t in trial.texts
        ]
        assert peaks[2 - trial.answer] == 0
        assert trial.strength == pytest.approx(
            float(peaks[trial.answer - 1] / survey.maximum[latent]), rel=1e-3
        )


def test_a_judge_that_always_says_one_scores_chance_and_is_called_out(folder, pairs_file):
    found = unmix.evaluate(
        folder, judge=Answers("first", lambda _: 1), pairs=pairs_file, questions=100
    )
    for task in ("sort_random", "sort_nearest", "contrastive"):
        assert found.scores[task].value == 0.5 and found.controls[task].chose_first.value == 1
        assert found.verdict(task) == "NOT clear of baseline"
        assert found.controls[task].orders_agree.value == 0


def test_unanswered_questions_are_counted_and_not_scored(folder, pairs_file):
    some, none = Answers("some", lambda i: 1 if i % 4 else None), Answers("none", lambda _: None)
    found = unmix.evaluate(folder, judge=some, pairs=pairs_file, questions=100, one_order=True)
    assert found.controls["sort_random"].unanswered + found.scores["sort_random"].n == 100
    assert f"{found.unanswered} questions unscored" in str(found) and 130 < found.unanswered < 170
    found = unmix.evaluate(folder, judge=none, pairs=pairs_file, questions=100)
    assert found.scores["sort_random"] is None and found.verdict("contrastive") == "too few answers"
    assert unmix.report(folder).exists()
    recovered = Answers("none", lambda _: 1)
    assert not unmix.evaluate(folder, judge=recovered, pairs=pairs_file, questions=100).unanswered


def test_the_order_of_questions_gives_nothing_away(folder, pairs_file):
    judge = Answers("alternating", lambda i: 1 + i % 2)
    found = unmix.evaluate(folder, judge=judge, pairs=pairs_file, questions=300)
    assert all(0.4 < score.value < 0.6 for score in found.scores.values())


def test_a_giveaway_in_the_sentences_shows_without_examples(folder, tmp_path):
    class Longer(unmix.Judge):
        name = "longer"

        def __call__(self, questions):
            return [Verdict(1 + (len(q.texts[0]) < len(q.texts[-1]))) for q in questions]

    rows = (f"{word} {' '.join(tiny.WORDS[:9])},{word}\n" for word in tiny.WORDS[9:39])
    (pairs := tmp_path / "pairs.csv").write_text("positive,negative\n" + "".join(rows))
    found = unmix.evaluate(folder, judge=Longer(), pairs=pairs, questions=60)
    assert found.controls["contrastive"].no_examples.value == 1
    assert "give part of the answer away" in found.notes()[-1]


def test_agreement_known_answer():
    trials = [Trial((i, 0), ("a",), 1, 1.0, str(i)) for i in range(4)]
    ours, theirs = (
        {"t": Task(trials, [*map(Verdict, c)], 0)} for c in ([1, 1, 1, 2], [1, 2, None, 2])
    )
    (found,) = agreements(ours, "other", theirs)
    assert (found.same.value, found.expected, found.lead.value) == pytest.approx(
        (2 / 3, 4 / 9, 1 / 3)
    )


def test_a_judge_that_changes_with_the_order_agrees_with_itself():
    trials = [Trial((i, 0), ("a",), 1, 1.0, str(i)) for i in range(4)]
    tasks = {"t": Task(trials, [Verdict(1)] * 4, 0, [Verdict(2)] * 4)}
    (found,) = agreements(tasks, "itself", tasks)
    assert (found.same.value, found.expected) == (1, 0.5)


def test_weighted_accuracy_known_answer():
    trials = [Trial((0,), ("a", "b"), 1, weight, str(weight)) for weight in (0.9, 0.1)]
    tasks = dict.fromkeys(
        ["sort_random", "sort_nearest", "contrastive"], Task(trials, [Verdict(1), Verdict(2)], 0)
    )
    scores, _, gain = compare([tasks, tasks])
    assert (scores["contrastive"].value, scores["contrastive_weighted"].value) == (0.5, 0.9)
    assert gain["contrastive"] is None


@pytest.mark.parametrize(
    ("right", "verdict"),
    [(160, "clear of baseline"), (130, "NOT clear of baseline"), (80, "BELOW baseline")],
)
def test_the_verdict_against_a_baseline_of_120_in_200(finished, right, verdict):
    def tasks(right):
        trials = [Trial((0, 1), ("a",), 1, 1.0, str(i)) for i in range(200)]
        task = Task(trials, [Verdict(1 if i < right else 2) for i in range(200)], 0)
        return dict.fromkeys(finished.evaluation.tasks, task)

    gain = compare([tasks(right), tasks(120)])[2]
    assert replace(finished.evaluation, gain=gain).verdict("sort_random") == verdict


def test_the_local_judge_reads_meaning_in_either_order(real_model):
    real_model(ENCODER)

    def feature(*words):
        return tuple(
            Example(("we", " saw", " the", word, " there"), (0, 0, 0, 1, 0)) for word in words
        )

    animals, breaks = feature(" horse", " sheep", " goat"), feature("\n", "\n\n")
    months = feature(" January", " March", " October")
    questions = [
        Question((animals, months), ("It opened in September.",)),
        Question((months, animals), ("It opened in September.",)),
        Question((animals,), ("He sold the van.", "He sold the cow.")),
        Question((breaks,), ("one line only", "one line\nonly")),
        Question((feature(" "),), (" ", "\u200b")),
    ]
    verdicts = LocalJudge(tiny.DEVICE)(questions)
    assert [verdict.choice for verdict in verdicts] == [2, 1, 2, 2, 1]
    assert "'September'" in verdicts[0].reason
