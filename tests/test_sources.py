import csv
import gzip
import io
import json

import duckdb
import pytest
from hypothesis import given
from hypothesis import strategies as st

from unmix import Texts, UnmixError
from unmix.evals.pairs import Pair, read_pairs
from unmix.inputs import files
from unmix.inputs.sources import PIECE, Source

TEXTS = [
    "The café on the corner opens at nine, and closes at five.",
    'She said "wait" and left.\nThen it rained; nobody minded.',
    "# It's 1,200 km from the naïve señor’s house to the sea.",
]


def read(src, column=None):
    return [document for work in Source(src, column).works(10**9) for document in work]


def table(header=("id", "text"), separator=",", above=""):
    file = io.StringIO()
    rows = [[i, text][-len(header) :] for i, text in enumerate(TEXTS)]
    csv.writer(file, delimiter=separator).writerows([header, rows[0], [], *rows[1:]])
    return above + file.getvalue()


JSONL = "\n\n".join(json.dumps({"Text": text}, ensure_ascii=False) for text in TEXTS)
SAVED = {
    "plain.csv": table().encode(),
    "one-column.csv": table(["text"]).encode(),
    "semicolons.csv": table(separator=";").encode("utf-8-sig"),
    "titled.csv": table(["ID", " Text "], above="My corpus, 2020\r\n\r\n").encode(),
    "excel.csv": table(separator=";", above="sep=;\r\n").encode("cp1252"),
    "unicode.tsv": table(separator="\t").encode("utf-16"),
    "zipped.CSV.gz": gzip.compress(table().encode()),
    "lines[1].jsonl": JSONL.encode(),
    "lines.jsonl.gz": gzip.compress(JSONL.encode()),
    "records.json": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(tmp_path / name) == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.txt", "Nefe 👩‍🎨 ✅", ["Nefe 👩‍🎨 ✅"]),
        ("a.csv", "text,n\n'Tis,1\nplain,0\nboys',1\n", ["'Tis", "plain", "boys'"]),
        ("a.tsv", 'text\tn\n"Great\t1\nplain\t0\n5"\t1\n', ['"Great', "plain", '5"']),
        ("a.csv", 'text;"Price (a, b,\nc)"\nx, y;1\n', ["x, y"]),
        ("a.csv", 'input_ids\n"[5, 6]"\n', [[5, 6]]),
        ("a.jsonl", '{"text": null, "input_ids": [5]}', [[5]]),
        ("a.csv", "text\nyes, and no\nmaybe\n", ["yes, and no", "maybe"]),
        (
            "a.tsv",
            'text\tlabel\n"open quote\t1\nplain\t0\nan "aside" here\t1\n',
            ['"open quote', "plain", 'an "aside" here'],
        ),
    ],
)
def test_text_that_guessers_get_wrong(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content, "utf-8")
    assert read(tmp_path / name) == expected


def test_texts_from_python_may_be_lazy_and_have_blanks():
    texts = Texts(iter(["a", None, float("nan"), "", "b"]))
    assert read(texts) == read(texts) == ["a", "b"] and Source(texts).size


def test_utf8_cut_by_the_sample_is_still_utf8(tmp_path):
    text = "a" + "é" * 2**19
    (tmp_path / "a.txt").write_text(text, "utf-8")
    assert "".join(read(tmp_path / "a.txt")) == text


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "json"])
@pytest.mark.parametrize(
    "row",
    [{"text": "hi"}, {"input_ids": [5, 6]}, {"messages": [{"role": "user", "content": "hi"}]}],
)
def test_rows_hold_text_ids_or_messages(tmp_path, suffix, row):
    path = tmp_path / f"a.{suffix}"
    path.write_text(json.dumps(row))
    if suffix == "parquet":
        (tmp_path / "b.json").write_text(json.dumps(row))
        duckdb.read_json(str(tmp_path / "b.json")).write_parquet(str(path))
    assert read(path) == list(row.values())


def test_folders_and_globs_leave_out_hidden_files_and_runs(tmp_path):
    for name in ("a.txt", "sub/b.md", "c.png", ".git/d.txt", "run/unmix.json", "run/evals/e.json"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_text(name)
    assert read(tmp_path) == ["a.txt", "sub/b.md"]
    assert read(f"{tmp_path}/**/*.md") == ["sub/b.md"]
    assert read(f"{tmp_path}/**/*.*") == ["a.txt", "sub/b.md"]


def test_a_hub_data_set_streams_only_what_is_needed(tmp_path, monkeypatch):
    import datasets

    rows = (json.dumps({"text": f"document {i:04}"}) for i in range(500))
    (tmp_path / "test.jsonl").write_text("\n".join(rows))
    real, asked = datasets.load_dataset, []

    def load(name, config, **options):
        asked.append((name, config, options))
        return real(str(tmp_path), **options)

    monkeypatch.setattr(datasets, "load_dataset", load)
    found = [document for work in Source("owner/name:en:test").works(130) for document in work]
    assert asked == [("owner/name", "en", {"split": "test", "streaming": True})]
    assert len(set(found)) == 10 and found != sorted(found)


@given(
    st.lists(st.sampled_from(["word", " ", "\n", "\n\n", "x" * 3000, "a b " * 900]), max_size=30)
)
def test_cutting_loses_only_white_space(parts):
    text = "".join(parts)
    pieces = read(Texts([text]))
    assert "".join("".join(pieces).split()) == "".join(text.split())
    assert all(len(piece) <= 2 * PIECE for piece in pieces)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "is empty"),
        ("a.csv", b"text\n", "is empty"),
        ("a.json", b"", "is empty"),
        ("a.txt", bytes(range(256)) * 20, "binary"),
        ("a.txt", b"\0" * 1000, "binary"),
        ("a.txt.gz", b"not zipped", "Cannot read"),
        ("a.parquet", b"not parquet", "Cannot read"),
        ("a.docx", b"x", r"text comes as \.txt"),
        ("a.csv", b"id,body\n1,x\n", "no column named text.*It has: id, body"),
        ("a.csv", b"id,text\n1,yes, and no\n", "row 1: it has more cells"),
        ("a.csv", b"input_ids\n[5 6]\n", "in JSON a list of token ids"),
        ("a.csv", b'text\n"open\nmore\n', "row 1"),
        ("a.jsonl", b'{"body": "x"}', "no column named text.*It has: body"),
        ("a.jsonl", b'\n{"text": ', "line 2, is not JSON"),
        ("a.jsonl", b'{"text": {"a": 1}}', "Expected text"),
        ("a.jsonl", b"[" * 100_000, "Cannot read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UnmixError, match=message):
        Source(tmp_path / name).check()


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_an_overlong_row_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(files, "MAX_ROW", 2**20)
    (tmp_path / name).write_text('"text"\n' + json.dumps("x" * 2**20))
    with pytest.raises(UnmixError, match="line 2, is over 1 MB"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["nowhere.txt", "data/nowhere.jsonl", "Some prose. " * 500])
def test_a_missing_file_is_not_sent_to_the_hub(name):
    with pytest.raises(UnmixError, match="no file or folder"):
        Source(name)


def test_another_column_and_the_digest(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text("Body,text\nx,y\n")
    assert read(tmp_path / "a.csv", "body") == ["x"]
    a, b, body = (
        Source(tmp_path / "a.csv"),
        Source(tmp_path / "b.csv"),
        Source(tmp_path / "a.csv", "body"),
    )
    assert a.digest == b.digest != body.digest


def test_the_built_in_pairs():
    pairs = read_pairs()
    concepts = [pair.concept for pair in pairs]
    assert len(set(concepts)) >= 100 and all(concepts.count(c) == 3 for c in concepts)
    assert len({text for pair in pairs for text in (pair.positive, pair.negative)}) == 2 * len(
        pairs
    )


def test_the_users_pairs(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text("Mine\nNegative;Positive\nb;a\n;\n")
    assert read_pairs(path) == [Pair("a", "a", "b")]
    for content, message in [
        ("positive,negative\na,a\n", "two different"),
        ("a,b\n1,2\n", "positive, negative"),
    ]:
        path.write_text(content)
        with pytest.raises(UnmixError, match=message):
            read_pairs(path)
