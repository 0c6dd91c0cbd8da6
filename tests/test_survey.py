"""The one-pass survey against a dense computation that keeps everything."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import tiny
import torch
from torch.testing import assert_close

from unmix import Site, Survey, Texts
from unmix.inputs import activations
from unmix.inputs.activations import Captured
from unmix.inputs.corpus import tokenise
from unmix.inputs.sources import Source
from unmix.surveys.finishing import finish
from unmix.surveys.firings import BEFORE, Firings
from unmix.surveys.gathering import gather
from unmix.surveys.survey import BANDS, BINS, TOP
from unmix.surveys.tally import RUN_UP, Tally

SITE = Site("resid_pre", 1)


def surveyed(model, sae, rows, folder):
    (tally,) = gather([sae], Captured(model, [SITE], rows), 0, folder)
    return finish(tally, model, sae, "text")


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UNMIX_PRECISION", "float32")
        patch.setattr(activations, "BLOCK", 128)
        model, shared = tiny.model(), tiny.documents(1, seed=9, words=20)[0]
        texts = Texts([text + " é😀" + shared for text in tiny.documents(150, words=20)])
        sizes = {"context": 32, "tokens": 10**6, "heldout_tokens": 100}
        folder = tmp_path_factory.mktemp("survey")
        rows = tokenise(Source(texts), None, model.tokenizer, folder, key="", **sizes).train
        ids, documents = rows.take(list(range(rows.count)))
        h = model.capture(ids, SITE)
        sae = tiny.dictionary(site=SITE, cutoff=float(h.norm(dim=-1).quantile(0.9)))
        sae.encoder_bias[0] = -1000
        scored = (ids != 0) & sae.origin.usual(h).cpu()
        survey = surveyed(model, sae, rows, folder)
    codes = sae.encode(h).to_dense().cpu() * scored[..., None]
    return SimpleNamespace(**locals())


def test_counts_maxima_and_histograms_are_exact(case):
    survey, codes = case.survey, case.codes.flatten(0, 1)
    assert survey.tokens == case.scored.sum()
    assert torch.equal(survey.counts, (codes > 0).sum(0))
    assert_close(survey.maximum, codes.amax(0))
    for latent in survey.counts.nonzero()[:, 0]:
        values = codes[:, latent][codes[:, latent] > 0]
        expected = values.histc(BINS, 0, float(survey.bin_width[latent]) * BINS)
        assert (survey.histogram[latent] - expected).abs().sum() <= 2  # a value on an edge
        assert torch.equal(survey.peaks[latent, TOP:] > 0, survey.histogram[latent] > 0)


def test_top_examples_are_the_best_of_each_context_without_repeats(case):
    for latent in range(1, 64, 5):
        best = {}
        for ids, documents, values in zip(
            case.ids, case.documents, case.codes[..., latent], strict=True
        ):
            for document in documents.unique():
                own = (documents == document) & (ids != 0)
                if own.any() and (peak := values[own].max()) > 0:
                    run_up = tuple(ids[own][: values[own].argmax() + 1][-RUN_UP:].tolist())
                    best[run_up] = max(best.get(run_up, 0), float(peak))
        found = case.survey.peaks[latent, :TOP]
        assert found[found > 0].tolist() == pytest.approx(
            sorted(best.values())[::-1][:TOP], rel=1e-4
        )


def test_every_window_is_real_text_with_its_real_activations(case):
    survey = case.survey
    for latent in range(1, 64, 7):
        for slot in survey.peaks[latent].nonzero()[:, 0]:
            gap = (case.codes[..., latent] - survey.peaks[latent, slot]).abs()
            gap[case.documents != survey.documents[latent, slot]] = torch.inf
            row, position = divmod(int(gap.argmin()), 32)
            columns = (survey.windows[latent, slot] >= 0).nonzero()[:, 0]
            places = columns + position - BEFORE
            assert (case.documents[row, places] == survey.documents[latent, slot]).all()
            shown = survey.strengths[latent, slot, columns] * survey.maximum[latent]
            assert_close(shown.float(), case.codes[row, places, latent], rtol=2e-3, atol=1e-3)
            text = "".join(survey.pieces[i] for i in survey.windows[latent, slot, columns])
            assert text == tiny.tokenizer().decode(case.ids[row, places])


def test_band_samples_are_drawn_from_the_whole_corpus(case):
    documents = case.survey.documents[:, TOP:].float()
    assert documents[documents >= 0].mean() == pytest.approx(
        case.documents.float().mean().item(), rel=0.1
    )
    latent = int(case.survey.counts.argmax())
    for band in range(1, BANDS):
        for example in case.survey.band(latent, band):
            assert max(example.activations) > 0.99 * band / BANDS * case.survey.maximum[latent]
    assert len(case.survey.band(latent, 2, 3)) == 3


def test_a_dead_latent_has_no_examples(case):
    assert case.survey.top(0) == case.survey.band(0, 0) == case.survey.fires_on(0) == []


def test_a_dictionary_that_never_fires(case, tmp_path):
    silent = replace(case.sae, encoder_bias=case.sae.encoder_bias - 10**4)
    survey = surveyed(case.model, silent, case.rows, tmp_path)
    assert survey.counts.sum() == 0 and survey.top(5) == []


def test_merged_tallies_are_one_tally_of_all_the_text(case, exact, monkeypatch):
    monkeypatch.setattr(activations, "BLOCK", 128)
    whole, *parts = (Tally(64, torch.device("cpu")) for _ in range(4))
    for i, block in enumerate(Captured(case.model, [SITE], case.rows)):
        (firings,) = Firings.of([case.sae], [block])
        for tally in (whole, parts[0 if i < 2 else 1 + i % 2]):
            tally.add(firings, (0, i))
    assert (parts[0].span != parts[1].span).any()
    for part in parts[1:]:
        parts[0].merge(part)
    for name in ("tokens", "maximum", "span", "histogram", "tickets", "random_windows"):
        assert torch.equal(getattr(parts[0], name), getattr(whole, name))
    assert torch.equal(parts[0].values[..., BEFORE], whole.values[..., BEFORE])
    assert torch.equal(parts[0].ids[:, TOP:], whole.ids[:, TOP:])


def test_a_saved_survey_reloads(case, tmp_path):
    case.survey.save(tmp_path / "survey.safetensors")
    again = Survey.load(tmp_path)
    assert again.top(3) == case.survey.top(3) and again.promotes(3) == case.survey.promotes(3)
    assert len(again.random_windows) == 256
