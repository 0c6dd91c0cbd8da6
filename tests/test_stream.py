"""From documents to training batches."""

import tracemalloc
from itertools import islice

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from unmix import Site, Texts, UnmixError
from unmix.inputs import activations, stream
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.arrays import Stored
from unmix.inputs.corpus import tokenise
from unmix.inputs.sources import Source

SITE, CPU = Site("resid_pre", 1), torch.device("cpu")


def corpus(folder, src, heldout=None, tokens=10**6, heldout_tokens=10**4):
    source = Source(Texts(src) if isinstance(src, list) else src)
    heldout = heldout and Source(Texts(heldout))
    sizes = {"context": 16, "tokens": tokens, "heldout_tokens": heldout_tokens}
    return tokenise(source, heldout, tiny.model().tokenizer, folder, key="", **sizes)


def ids(rows):
    return rows.take(list(range(rows.count)))[0]


def numbered(count):
    """Document i is token i + 2, twenty times."""
    return [[i + 2] * 20 for i in range(count)]


def test_documents_are_shuffled_packed_and_split(tmp_path):
    found = corpus(tmp_path, numbered(400) * 2)
    train, held = ids(found.train), ids(found.heldout)
    assert set(train.unique().tolist()) & set(held.unique().tolist()) == {0}
    assert len(held.unique()) - 1 == pytest.approx(20, abs=2)
    assert found.summary.duplicates == 400
    assert (train[:, 0] == 0).all() and (train[:, 1] != 0).all()
    order = train[train > 0].unique_consecutive(return_counts=True)
    assert (order[1][:-1] == 20).all()
    assert abs(np.corrcoef(order[0], range(len(order[0])))[0, 1]) < 0.2


def test_the_pieces_of_a_long_text_stay_on_one_side(tmp_path):
    books = [f" {word}" * 2000 + f" {word}." * 900 for word in tiny.WORDS[:40]]
    found = corpus(tmp_path, books)
    words = set(tiny.tokenizer()(" " + " ".join(tiny.WORDS[:40]))["input_ids"][1:])
    train, held = (
        words & set(ids(rows).unique().tolist()) for rows in (found.train, found.heldout)
    )
    assert held and train and not held & train


def test_sampling_a_large_corpus_does_not_bias_the_heldout_part(tmp_path):
    short = [[2] * 200 + [10 + i % 500, 10 + i // 500] for i in range(5000)]
    long = [[t for j in range(5) for t in [3] * 998 + [10 + i, 10 + j]] for i in range(400)]
    found = corpus(tmp_path, short + long, tokens=150_000, heldout_tokens=5000)
    train, held = ((ids(rows) == 3).float().mean() for rows in (found.train, found.heldout))
    assert abs(train - held) < 0.2


def test_given_heldout_documents_are_never_trained_on(tmp_path):
    found = corpus(tmp_path, numbered(100), heldout=numbered(10))
    assert found.summary.overlap == 10
    assert ids(found.train).unique()[1] == 12


def test_a_small_budget_samples_the_whole_corpus_in_flat_memory(tmp_path):
    peaks = []
    for count in (5_000, 50_000):
        path = tmp_path / f"{count}.jsonl"
        lines = (
            f'{{"input_ids": {[2 + 500 * i // count] * 9 + [i % 97 + 520, i // 97 % 50 + 520]}}}'
            for i in range(count)
        )
        path.write_text("\n".join(lines))
        tracemalloc.start()
        found = ids(corpus(tmp_path / str(count), path, tokens=2000, heldout_tokens=100).train)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert found[(found > 0) & (found < 520)].float().mean() == pytest.approx(250, abs=40)
    assert peaks[1] < peaks[0] + 4e6  # the 1 MB that the encoding is judged on, and its copies


def test_ids_of_another_tokenizer_are_refused(tmp_path):
    with pytest.raises(UnmixError, match="another model's tokenizer"):
        corpus(tmp_path, [[10**5 + i] for i in range(50)])


@pytest.fixture
def rows(tmp_path, monkeypatch):
    monkeypatch.setattr(activations, "BLOCK", 256)
    monkeypatch.setattr(stream, "GROUP", 3)
    return corpus(tmp_path / "tokens", tiny.documents(40)).train


def test_blocks_cover_every_row_once(rows):
    captured = Captured(tiny.model(), [SITE], rows)
    members = [row for block in range(len(captured)) for row in captured.members(block)]
    assert sorted(members) == list(range(rows.count)) != members


def test_the_cache_keeps_to_its_budget_and_changes_no_result(rows, tmp_path, exact):
    model, folder = tiny.model(), tmp_path / "cache"

    def everything(cache, model=model):
        return torch.cat([block.at[SITE] for block in Captured(model, [SITE], rows, cache=cache)])

    first = everything(Cache(folder, 60_000))
    files = sorted(folder.iterdir())
    assert 30_000 < sum(file.stat().st_size for file in files) <= 60_000
    files[0].write_bytes(b"cut short")
    assert torch.equal(first, everything(Cache(folder, 60_000)))
    assert torch.equal(first, everything(Cache(tmp_path / "none", 0)))
    assert_close(first, everything(None), atol=5e-3, rtol=0)
    assert not torch.allclose(first[0], everything(Cache(folder, 0), tiny.model(seed=1))[0])


def batches(source, site, size, step=0):
    frames = stream.Calibration(source, 10**6, keep_outliers=False).frames
    dealer = stream.Stream(source, list(frames.values()))
    while True:
        for x, _ in dealer.batches(site, site, size, 0, step):
            step += 1
            yield x


def test_a_batch_is_a_function_of_its_step(rows):
    captured = Captured(tiny.model(), [SITE], rows)
    sample = stream.Calibration(captured, 10**6, keep_outliers=False).sample(SITE, SITE)[0]
    whole = list(islice(batches(captured, SITE, 128), 50))
    for start in (4, 6, 37):
        assert torch.equal(next(batches(captured, SITE, 128, start)), whole[start])
    epoch = torch.cat(whole[: -(-captured.tokens // 128)])
    assert len(epoch) == len(sample) == (ids(rows) != 0).sum()
    assert epoch.mean(0).abs().max() < 1e-3
    assert epoch.square().mean().item() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("shape", [(3001, 4), (300, 10, 4)])
@pytest.mark.parametrize("suffix", ["npy", "safetensors"])
def test_stored_activations_split_without_loss(tmp_path, shape, suffix):
    h, path = torch.randn(shape), tmp_path / f"h.{suffix}"
    np.save(path, h.numpy()) if suffix == "npy" else save_file({"h": h}, path)
    parts = [
        b.at[None][b.content] for part in ("train", "heldout") for b in Stored(path, part, CPU)
    ]
    assert torch.equal(torch.cat(parts).sort(0).values, h.view(-1, 4).sort(0).values)


def test_outliers_never_reach_training(tmp_path):
    h = torch.randn(4000, 16)
    h[::100] *= 100
    np.save(tmp_path / "h.npy", h.numpy())
    stored = Stored(tmp_path / "h.npy", "all", CPU)
    sample = stream.Calibration(stored, 4000, keep_outliers=False).sample(None, None)[0]
    assert len(sample) == len(next(batches(stored, None, 5000))) == 3960
    assert stream.Calibration(stored, 4000, keep_outliers=True).frames[None].cutoff is None
