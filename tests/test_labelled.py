"""Reading labelled data, splitting it, and pooling its activations."""

import json
import re

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from unmix import Labelled, UnmixError
from unmix.core import hardware
from unmix.inputs import label_files
from unmix.inputs.kernels import quick_products, replaced
from unmix.inputs.label_files import Columns, read_all, read_texts
from unmix.inputs.pooling import Encoded, Spool, View
from unmix.probes.control import control_task
from unmix.probes.split import Split

TEXTS, LABELS = ['Say "hi', "b, c", "é\x85d", "e"], ["1", "0", "1", "0"]
TREEBANK = """\
# newdoc id = one
1-2 don't _ _ _ _ _ _ _ _
1 do do AUX VB Mood=Imp 3 aux _ _
2 n't not PART RB _ 3 advmod _ _
3 go go VERB VB _ 0 root _ SpaceAfter=No
3.1 went go VERB VB _ _ _ _ _
4 _ _ SYM NFP _ 3 punct _ _

1-2 du _ _ _ _ _ _ _ _
1 de de ADP _ _ 3 case _ _
2 le le DET _ _ 3 det _ _
3 # # SYM _ _ 0 root _ _
"""


def read(tmp_path, name, content, encoding="utf-8", **columns):
    (tmp_path / name).write_bytes(content.encode(encoding))
    return read_all(tmp_path / name, Columns(**columns))[0]


def treebank(text=TREEBANK):
    return "\n".join(s if s[:1] == "#" else s.replace(" ", "\t") for s in text.split("\n"))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"Say ""hi",1\n"b, c",0\né\x85d,1\ne,0\n'),
        (
            "a.CSV",
            'Films\r\n\r\n Label ;TEXT\r\n1.0;"Say ""hi"\r\n;\r\n0,0;b, c\r\n1;é\x85d\r\n0e+00; e',
        ),
        ("a.txt", 'Say "hi  \t1\nb, c  \t0\n\né\x85d  \t1\ne  \t0\n'),
        ("a.tsv", '1\tSay "hi\n0\tb, c\n1\té\x85d\n0\te\n'),
        (
            "a.jsonl",
            "\n".join(
                json.dumps({"statement": t, "label": int(y)})
                for t, y in zip(TEXTS, LABELS, strict=True)
            ),
        ),
    ],
)
def test_tables_as_people_save_them_read_alike(tmp_path, name, content):
    found = read(tmp_path, name, content)
    assert (found.texts, found.labels) == (TEXTS, LABELS)
    assert [text.strip() for text in read_texts(tmp_path / name, Columns())] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\na,1\nb,\n", r"1 of the labels are missing, first in row 2 \('b'\)"),
        ("a.csv", "text,label\na,1\nb,NA\n", "If 'NA' is a class, rename it"),
        ("a.csv", "text,label\na,1\n,0\n", "have no text, first row 2"),
        (
            "a.csv",
            "review,stars\na,1\nb,1\nc,1\nd,1\n",
            "It has: review, stars.\nName yours with --column",
        ),
        ("a.csv", "text,stars\na,1\n", "Name yours with --label"),
        ("a.csv", "text,label,Label\na,1,0\n", "two columns named label"),
        ("a.csv", "text,label\n", "is empty"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "single value"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "missing"),
        ("a.conllu", "one two three\n", "sentence 1, is not CoNLL-U"),
        ("a.conllu", treebank(TREEBANK.replace("\n\n", "\n")), "not numbered"),
        ("a.conllu", treebank(TREEBANK.replace("ADP", "_")), "missing, first in sentence 2"),
        ("a.xlsx", "PK", "not a table"),
    ],
)
def test_bad_files_name_their_fault(tmp_path, name, content, message):
    with pytest.raises(UnmixError, match=message):
        read(tmp_path, name, content)


def test_too_many_labels_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(label_files, "MAX_LABELS", 3)
    for name, content in {"a.csv": "text,label\n" + "a,1\n" * 4, "a.conllu": treebank()}.items():
        with pytest.raises(UnmixError, match="over 3 labels"):
            read(tmp_path, name, content)


def test_a_treebank_gives_its_sentences_as_written(tmp_path):
    found = read(tmp_path, "a.conllu", treebank(), group="newdoc id")
    assert found.texts == ["don't go_", "du #"] and found.groups == ["one", "one"]
    assert found.items == ["do", "n't", "go", "_", "du", "du", "#"]
    assert found.labels == ["AUX", "PART", "VERB", "SYM", "ADP", "DET", "SYM"]
    assert read(tmp_path, "a.conllu", treebank(), label="mood").labels[:2] == ["Imp", "none"]
    with pytest.raises(UnmixError, match="has a feature named Colour"):
        read(tmp_path, "a.conllu", treebank(), label="Colour")


def test_every_published_file_loads_whole(data):
    rows = {"cities": 1496, "sp_en": 354, "than": 1980, "companies": 1200, "claim": 4450}
    rows |= {"labelled": 1000, "train": 204_577, "dev": 25_147, "test": 25_094}
    files = sorted((data / "probes").rglob("*.*"))
    for file in files:
        (found,) = read_all(file, Columns())
        assert len(found.labels) == next(n for part, n in rows.items() if part in file.name)
        assert len(set(found.labels)) == (17 if found.words else 2)
    assert len(files) == 14


@given(st.integers(0, 99), st.integers(1, 3))
def test_duplicates_and_groups_never_straddle_the_split(seed, size):
    chance = np.random.default_rng(seed)
    numbers = chance.integers(4000, size=400)
    texts = [f"Text  {n}" if i % 2 else f"text {n}" for i, n in enumerate(numbers)]
    groups = np.arange(400) // size
    split = Split.of([[Labelled(texts, chance.integers(3, size=400), groups)], [], []], seed)
    for keys in (numbers, groups):
        assert len(set(zip(keys, split.sides, strict=True))) == len(set(keys))
    assert np.abs(np.bincount(split.sides) / 400 - [0.6, 0.2, 0.2]).max() < 0.08


def test_a_rare_class_reaches_every_side():
    split = Split.of([[Labelled(range(300), ["Rare"] * 4 + ["rare"] + ["b"] * 295)], [], []], 0)
    assert split.classes == ["b", "Rare"] and [y.sum() for y in split.y] == [3, 1, 1]


def test_training_rows_that_repeat_given_test_data_are_left_out_with_a_note():
    data, heldout = (Labelled(r, [i % 2 for i in r]) for r in (range(100), range(90, 120)))
    split = Split.of([[data], [], [heldout]], 0)
    assert [split.data.texts[i] for i in split.items[2]] == heldout.texts
    assert len(split.sides) == 120 and "Left out 10" in split.notes[0]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((range(99), ["a"] * 99), "Every label .* is 'a'"),
        ((range(20), [0, 1] * 10), "too few rows"),
        ((range(99), [0, 1, 1] * 33, [0, 1, 2] * 33), "too few rows"),
        ((range(99), [0] * 98 + [1]), "fewer than two of the classes"),
        ((range(99), [0, 1] * 49 + [49]), r"only row 99 \('98'\) has the label '49'"),
        ((range(99), range(99)), "99 different labels"),
    ],
)
def test_data_that_cannot_be_split_says_why(data, message):
    with pytest.raises(UnmixError, match=message):
        Split.of([[Labelled(*data)], [], []], 0)


def test_a_control_needs_keys_that_recur():
    def control(keys):
        data = Labelled([f"{i} w{key}." for i, key in enumerate(keys)], [0, 0, 0, 1] * 250)
        return control_task(split := Split.of([[data], [], []], 0), None, 0), split

    (found, labels), split = control(keys := np.arange(1000) % 101)
    pairs = set(zip(keys[np.concatenate(split.items)], np.concatenate(labels), strict=True))
    assert len(pairs) == 101 and not found.not_applicable
    assert 0.1 < np.concatenate(labels).mean() < 0.4
    for keys, reason in ((range(1000), "only 0%"), ([0, 1] * 500, "only 2 different")):
        (found, labels), _ = control(keys)
        assert labels is None and re.search(f"not applicable: {reason}", str(found))


ALIKE = [a[:-1] + b for a in tiny.documents(3, 0, 5) for b in ("", *tiny.documents(3, 1, 3))]
POOLS = {"last": lambda h: h[-1], "mean": lambda h: h.mean(0), "max": lambda h: h.amax(0)}


@pytest.mark.parametrize(
    "family", [*tiny.CONFIGS, "gemma3", "window", "gpt_neo", "bert", "roberta", "distilbert"]
)
def test_pooled_batches_equal_each_text_alone(family, tmp_path):
    if "bert" in family:
        model = tiny.encoder(family)
    elif family == "gpt_neo":
        sizes = {"hidden_size": 32, "num_layers": 2, "num_heads": 2}
        model = tiny.model(family, **sizes, attention_types=[[["global"], 2]])
    else:
        model = (
            tiny.model("mistral", sliding_window=4) if family == "window" else tiny.model(family)
        )
    sites, encoded = model.sites.layers(), Encoded.of_texts(model, ALIKE, None)
    views = [View(site, pooling) for site in sites for pooling in POOLS]
    spool, alone = Spool(tmp_path, model, encoded, views), [model.capture(t, sites) for t in ALIKE]
    for view in views:
        expected = [POOLS[view.pooling](h[sites.index(view.site)][0, 1:]) for h in alone]
        (found,) = spool.read(view, [np.arange(len(ALIKE))], model.device)
        torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)
    shares = any(batch.tokens.tree for batch in encoded.batches(model, 1, share=True))
    assert shares == (family in set(tiny.DECODERS) - {"gpt_neo"}) and len(sites) > 2


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert"])
def test_an_encoder_has_named_sites_and_reads_its_whole_context(family):
    model = tiny.encoder(family, max_position_embeddings=20)
    kinds = {"attn_out": 32, "mlp_in": 32, "mlp_hidden": 48, "mlp_out": 32, "heads": 32}
    assert {kind: model.width(f"{kind}.1") for kind in kinds} == kinds
    assert torch.equal(
        *model.capture(torch.full([model.max_context], 5), ["resid_post.0", "resid_pre.1"])
    )
    with pytest.raises(UnmixError, match="has no site"):
        model.site("nowhere")


def test_a_word_is_pooled_over_its_own_tokens():
    model, text = tiny.model(), f"{tiny.WORDS[0]} zzé {tiny.WORDS[1]}"
    data = Labelled([text], "abcd", words=[[(0, 4), (5, 8), (9, 11), (11, 13)]])
    encoded = Encoded.of(model, data, None)
    pieces = model.tokenizer.pieces(encoded.ids[0].tolist())
    spelt = ["".join(pieces[a:b]).strip() for a, b in encoded.items[0]]
    assert spelt == [tiny.WORDS[0], "zzé", tiny.WORDS[1], tiny.WORDS[1]] and encoded.shared == 1
    h, view = model.capture(text, "resid_post.1")[0, 1:], View(model.site("resid_post.1"), "mean")
    expected = torch.stack([h[a:b].mean(0) for a, b in encoded.items[0]])
    torch.testing.assert_close(encoded.read(model, view, lambda x: x), expected)


def test_long_texts_are_refused_unless_cutting_is_asked_for():
    model, data = tiny.model(), Labelled(["a", *tiny.documents(2, words=300)], "abc")
    with pytest.raises(UnmixError, match=r"(?s)read 2 of .* 255 fit.*--context 256"):
        Encoded.of(model, data, None)
    assert Encoded.of(model, data, 256).cut.tolist() == [False, True, True]
    with pytest.raises(UnmixError, match="keeps nothing"):
        Encoded.of(model, Labelled(["<s><s>"], "a"), None)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_quick_kernels_change_no_result_and_leave_no_trace(family, monkeypatch):
    monkeypatch.setattr(hardware, "_ONEDNN", torch.backends.mkldnn.is_available())
    model = tiny.model(family)
    with replaced(quick_products(model.module)):
        quick = model.logits(ALIKE)
    plain = model.module(model.tokenize(ALIKE).ids).logits
    real = model.tokenize(ALIKE).mask
    torch.testing.assert_close(quick[real], plain[real], atol=1e-4, rtol=1e-4)
    assert not any("forward" in vars(module) for module in model.module.modules())
