"""Our own parsers, on damaged files and odd text: a result or a clear error, and nothing else."""

import csv
import io
import json
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import unmix
from unmix.causal.task import read_interchanges
from unmix.chat.service import Reply
from unmix.core.options import count
from unmix.evals import pair_writing
from unmix.evals.pairs import read_pairs
from unmix.explanations import detection, labels, neuronpedia
from unmix.inputs import files
from unmix.inputs.label_files import Columns, read_all
from unmix.inputs.sources import Source
from unmix.judges import prompts
from unmix.judges.file import FileJudge
from unmix.steering import effects
from unmix.steering.material import read_examples, read_prompts

WORD = "{}\t{}\t_\t{}\t_\tNumber=Sing\t0\troot\t_\tSpaceAfter=No\n".format
CHAT = json.dumps({"messages": [{"role": "user", "content": "hi"}], "label": 1})
FILES = {
    "text.csv": ('id,text\n1,"a, b"\n2,c\n', lambda p: [[*w] for w in Source(p).works(99)]),
    "text.jsonl": (
        f'{{"text": "a"}}\n{{"input_ids": [1, 2]}}\n{CHAT}\n',
        lambda p: [[*w] for w in Source(p).works(99)],
    ),
    "labels.tsv": ("a\t1\nb\t0\nc\t1\nd\t0\n", lambda p: read_all(p, Columns())),
    "labels.jsonl": (f'{CHAT}\n{{"text": "a", "label": 0}}\n', lambda p: read_all(p, Columns())),
    "words.conllu": (
        "# a = b\n" + WORD("1-2", "du", "_") + WORD(1, "de", "ADP") + WORD(2, "le", "DET"),
        lambda p: read_all(p, Columns()),
    ),
    "pairs.csv": ("concept,positive,negative\nc,a b,a c\n", read_pairs),
    "patch.csv": ("base,source,base_answer,source_answer\na,b,c,d\n", read_interchanges),
    "questions.json": (
        '[{"question": "q", "positive": "a", "negative": "b"}]',
        lambda p: read_examples(p, Columns(), None),
    ),
    "prompts.txt": ("one\ntwo\n", lambda p: read_prompts(p, None)),
    "pedia.jsonl": ('{"index": "1", "description": "d"}\n', lambda p: neuronpedia.read(p, 9)),
    "answers.md": ("## 1 of 1 (qa)\nANSWER: 1\n", lambda p: [*FileJudge(str(p))._from_text()]),
}
PIECES = [*'",;|\t\r\n[]{}:-._#=01 ', "null", "[]", "{}", "1e999", "\0", "\\ud800", "\ufeff", "é"]
CHANGES = st.lists(
    st.tuples(
        st.floats(0, 1),
        st.integers(0, 6),
        st.sampled_from([piece.encode() for piece in PIECES]) | st.binary(max_size=2),
    ),
    min_size=1,
    max_size=4,
)


def damaged(data, changes):
    for place, removed, new in changes:
        data = data[: (at := int(place * len(data)))] + new + data[at + removed :]
    return data


@pytest.mark.parametrize("name", FILES)
@given(CHANGES)
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, name, changes):
    (text, read), path = FILES[name], tmp_path_factory.getbasetemp() / name
    path.write_text(text)
    assert read(path)
    path.write_bytes(damaged(text.encode(), changes))
    with suppress(unmix.UnmixError):
        read(path)


@given(CHANGES)
def test_a_damaged_edit_is_read_or_refused(tmp_path_factory, changes):
    path = tmp_path_factory.getbasetemp() / "edit.safetensors"
    unmix.Add(unmix.Direction.along(torch.ones(2), "resid_pre.1")).at([1]).save(path)
    assert unmix.Edit.load(path).positions == [1]
    whole = path.read_bytes()  # keep its length, or the header's own would refuse it
    path.write_bytes(damaged(whole, [(at, len(new), new) for at, _, new in changes]))
    with suppress(unmix.UnmixError):
        unmix.Edit.load(path)


CELL = st.text(st.characters(codec="utf-8", exclude_characters="\0\r"), min_size=1, max_size=9)


@settings(max_examples=settings().max_examples * 3)
@given(st.lists(st.tuples(CELL, CELL), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_what_a_csv_writer_wrote_is_read_back(tmp_path_factory, rows, separator):
    text, path = io.StringIO(), tmp_path_factory.getbasetemp() / "table.csv"
    csv.writer(text, delimiter=separator).writerows([("a", "b"), *rows])
    path.write_text(text.getvalue(), "utf-8", newline="")
    found = [row.values() for row in files.read_rows(path, files.columns(path, "ab"))]
    stripped = [[[cell.strip() for cell in row] for row in table] for table in (found, rows)]
    assert stripped[0] == stripped[1]


WORDS = [
    *PIECES,
    "ANSWER:",
    "LABEL:",
    "WITH:",
    "WITHOUT:",
    "2",
    "²",
    "and",
    "none",
    "**",
    "</think>",
]


@given(st.lists(st.sampled_from(WORDS), max_size=9).map("".join), st.booleans())
def test_any_reply_gives_a_value_or_none(text, tagged):
    reply, test = Reply("ANSWER:" * tagged + text, "done"), detection.Test([(), ()], [True, False])
    assert prompts.verdict(reply).choice in (1, 2, None)
    assert (score := labels._detected(test, reply)) is None or score.n == 2
    assert 0 <= (effects.overall(text) or 0) <= 2
    found = pair_writing.pair("c", reply)
    assert isinstance(found, str) or found.positive != found.negative


@given(st.text("0123456789.,_ekKmM+-²٣ ", max_size=8))
def test_a_count_is_whole_and_in_range_or_refused(text):
    with suppress(unmix.UnmixError):
        assert count(text, "n", 10**9) in range(1, 10**9 + 1)
