"""Whole evals with a language model or a file as the judge, and what such judges are shown."""

import json
import re
import shutil
import zlib

import pytest
import tiny
from conftest import KEY, SMALL
from hypothesis import given
from hypothesis import strategies as st
from server import Fails, Says

import unmix
from unmix import UnmixError
from unmix.chat.service import Reply
from unmix.core.example import Example
from unmix.judges import prompts
from unmix.judges.overlap import OverlapJudge
from unmix.judges.question import Question


def reader(prompt):
    """Looks for the marked words in the text, as far as the prompt lets it."""
    marked = [set(re.findall(r"« ?(\w+)", part)) for part in prompt.split("Feature 2:")]
    texts = re.findall(r'^(?:New text:|\d\.) "(.*)"', prompt, re.MULTILINE)
    first, second = (sum(word in text for word in words) for words in marked for text in texts)
    return Says(f"I count {first} and {second}.\nANSWER: {1 if first >= second else 2}")


class Reader(unmix.Judge):
    """The same reading, with no service or file in between."""

    name = "reader"

    def __call__(self, questions):
        return [unmix.Verdict(int(reader(prompts.body(q)).text[-1])) for q in questions]


@pytest.fixture
def evaluate(folder, pairs_file):
    return lambda judge, **options: unmix.evaluate(
        folder, judge=judge, pairs=pairs_file, **{"questions": 40} | options
    )


@pytest.mark.parametrize(
    ("text", "choice"),
    [
        ("Reasons.\nANSWER: 2", 2),
        ("**Answer:** 1.", 1),
        ("ANSWER: 1\nNo, wait.\nanswer: [2]", 2),
        ("It is a month. Final answer: Feature 2 (months)", 2),
        ("ANSWER:\n1", 1),
        ("ANSWER: 2 (Feature 2)", 2),
        (prompts.ANSWER, None),
        ("ANSWER: 12", None),
        ("ANSWER: 1 or 2", None),
        ("ANSWER: 1\nANSWER: neither", None),
        ("Feature 1, I think.", None),
    ],
)
def test_answer_lines(text, choice):
    assert prompts.verdict(Reply(text, "done")).choice == choice


PARTS = ["ANS", "WER", "answer", ":", "**", " ", "\n", "\u2028", "\r", "2", '"', "<|im_end|>", "x"]


@given(st.lists(st.tuples(st.sampled_from(PARTS), st.sampled_from([0.0, 1.0])), min_size=1))
def test_corpus_text_cannot_forge_an_answer_or_a_turn(pieces):
    for example in (
        Example.of(pieces),
        Example.of([("\nANS", 1), ("WER", 0), (":", 1), (" 2\n", 0)]),
    ):
        body = prompts.body(Question(((example,), (example,)), (example.text,)))
        assert len(body.splitlines()) == 9 and "<|" not in body
        quoted_back = re.sub("[«»]", "", body).replace("⏎", "\n")
        assert prompts.verdict(Reply(f"ANSWER: 1\n{quoted_back}", "done")).choice == 1


def test_overlap_finds_the_word_that_a_token_is_part_of():
    cats, dogs = ((Example((" the", a, b), (0, 0, 1)),) for a, b in ((" c", "at"), (" d", "og")))
    questions = [Question((cats, dogs), ("The Dog sat.",)), Question((cats,), ("the bat", "a cat"))]
    assert [verdict.choice for verdict in OverlapJudge()(questions)] == [2, 2]


def test_the_prompts_hold_enough_to_answer(evaluate):
    assert evaluate(Reader(), questions=300).scores["sort_random"].low > 0.55


@pytest.mark.parametrize(
    ("judge", "batch"), [("openai:m", False), ("anthropic:claude-haiku-5-5", True)]
)
def test_a_language_model_is_quoted_asked_and_controlled(server, evaluate, folder, judge, batch):
    server.script = reader
    quote = evaluate(judge, dry_run=True, batch=batch)
    assert quote.questions == 2 * 40 * (3 * 2 + 1) and not server.asked
    found = evaluate(judge, batch=batch)
    assert len(server.asked) == quote.requests and len(server.batches) == batch
    controls = found.controls["sort_random"]
    assert found.scores["sort_random"].n == 40
    assert controls.chose_first.n == 80 and controls.orders_agree.value > 0.3
    assert sum(band.n for band in controls.bands if band) == 40
    assert found.controls["contrastive"].no_examples.value == 0.5
    assert {a.judge for a in found.agreement} == {"words"}
    assert "I count" in found.tasks["sort_random"].verdicts[0].reason

    shutil.rmtree(folder / "evals")
    assert evaluate(judge, model="nowhere").scores == found.scores
    assert len(server.asked) == quote.requests
    assert evaluate(Reader()).scores == found.scores
    assert not any(KEY.encode() in path.read_bytes() for path in folder.rglob("*.*"))


def test_failures_are_counted_by_kind_and_bound_the_score(server, evaluate):
    replies = [Says(None, "refused"), Says("So", "cut off"), Says("Hmm."), Says("ANSWER: 1")]
    server.script = lambda prompt: replies[zlib.crc32(prompt.encode()) % 4]
    found = evaluate("openai:m", one_order=True)
    controls, score = found.controls["sort_random"], found.scores["sort_random"]
    assert set(found.failures) == {"refused", "cut off", "unparsed"} and not controls.orders_agree
    assert sum(controls.failures.values()) == controls.unanswered == 40 - score.n
    right = score.value * score.n
    assert found.bounds["sort_random"] == pytest.approx((right / 40, 1 - (score.n - right) / 40))
    blind = found.controls["contrastive"]
    assert blind.no_examples_unanswered + blind.no_examples.n == 40 > blind.no_examples.n
    assert "all wrong, or all right" in str(found) and "--reply-tokens" in str(found)


def test_an_account_that_runs_out_gives_no_score(server, evaluate, folder):
    before = set((folder / "evals").iterdir())
    server.script = lambda prompt: Says() if len(server.asked) < 100 else Fails(402)
    with pytest.raises(UnmixError, match="out of credit"):
        evaluate("openai:m")
    assert set((folder / "evals").iterdir()) == before


@pytest.mark.parametrize("judge", ["openai:m", "anthropic:claude-haiku-5-5"])
def test_a_bad_key_is_found_before_training(server, model_folder, text_file, tmp_path, judge):
    server.models = Fails(401)
    with pytest.raises(UnmixError, match="key was refused"):
        unmix.run(model_folder, text_file, out=tmp_path / "out", judge=judge, **SMALL)
    assert not (tmp_path / "out").exists()


def test_a_comparison_is_quoted_whole_and_sent_as_one_batch(server, compared, pairs_file, tmp_path):
    home = shutil.copytree(compared.report.parent, tmp_path / "home")
    options = {"judge": "anthropic:claude-haiku-5-5", "batch": True, "one_order": True}
    options |= {"pairs": pairs_file, "questions": 60}
    quote = unmix.evaluate(home, dry_run=True, **options)
    assert unmix.evaluate(home, **options).evaluation.judge == options["judge"]
    assert len(server.asked) == quote.requests > 2000 and len(server.batches) == 1


def test_another_system_answers_through_a_file(evaluate, tmp_path):
    path = tmp_path / "questions.jsonl"
    assert evaluate(f"file:{path}").questions == len(path.read_text().splitlines())
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert rows[0].keys() == {"id", "answer", "prompt", "features", "texts"}
    assert "wait in" in str(evaluate(f"file:{path}"))
    for row in rows:
        row["answer"] = int(reader(row["prompt"]).text[-1])
    path.write_text("\n".join(map(json.dumps, rows)))
    found = evaluate(f"file:{path}")
    assert found.scores == evaluate(Reader()).scores and not found.unanswered

    table = tmp_path / "answers.csv"
    table.write_text("Mine\nID;Answer\n" + "".join(f"{r['id']};{r['answer']}.0\n" for r in rows))
    assert evaluate(f"file:{table}").scores == found.scores
    for text, message in {
        f"id,answer\n{rows[0]['id']},maybe": "not 1 or 2",
        f"id,answer\n{rows[0]['id']},1\n{rows[0]['id']},2": "two different answers",
        "id,answer\nq123,1": "another question",
    }.items():
        table.write_text(text)
        with pytest.raises(UnmixError, match=message):
            evaluate(f"file:{table}")
        assert table.read_text() == text


def test_a_person_tries_the_misses_blind(folder, finished, tmp_path):
    path = tmp_path / "misses.md"
    unmix.evaluate(folder, judge=f"file:{path}", misses=True, questions=6)
    text = path.read_text("utf-8")
    assert text.count("\nANSWER: \n") == 18 and "atent" not in text
    path.write_text(
        text.replace("ANSWER: \n", "ANSWER: 1\n").replace("\n", "\r\n"), "utf-16", newline=""
    )
    found = unmix.evaluate(folder, judge=f"file:{path}", misses=True, questions=6)
    assert [score.value for score in found.scores.values()] == [0.5] * 3
    assert "file:misses.md on the misses of words" in unmix.report(folder).read_text("utf-8")
    again = unmix.evaluate(folder, judge=tiny.WordJudge(), misses=True)
    assert again.scores["sort_random"].value < 0.5  # a tie that was swapped comes out right


def test_written_pairs_are_checked_and_can_be_used(server, folder, tmp_path):
    replies = {
        "good": "WITH: She woke with: thirst.\n**WITHOUT:** She woke with: calm.",
        "same": "WITH: It rains.\nWITHOUT: It rains.",
        "apart": "WITH: It rains today.\nWITHOUT: Seven ships left the old port",
        "chatty": "Sure! Here you are.",
    }
    server.script = lambda prompt: Says(replies[re.search(r'"(\w+)"', prompt)[1]])
    (listed := tmp_path / "concepts.txt").write_text("same\n\napart\nchatty\n")
    options = {"judge": "openai:m", "out": tmp_path / "pairs.jsonl", "each": 2}
    assert unmix.write_pairs(["good", listed], dry_run=True, **options).requests == 8
    found = unmix.write_pairs(["good", listed], **options)
    assert found.rejected == {"the same twice": 2, "too different": 2, "unparsed": 2, "repeated": 1}
    assert found.missing == ["apart", "chatty", "same"]
    scored = unmix.evaluate(folder, judge="overlap", pairs=found.file, questions=10)
    assert set(scored.tasks["contrastive"].trials[0].texts) == {
        "She woke with: thirst.",
        "She woke with: calm.",
    }
    more = options | {"out": tmp_path / "more.jsonl", "each": 3}
    assert unmix.write_pairs(["good", listed], dry_run=True, **more).requests == 4
    with pytest.raises(UnmixError, match="must be a new file"):
        unmix.write_pairs("good", **options)
