import json
from dataclasses import replace

import pytest
import tiny
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from unmix import Dictionary, Site, UnmixError
from unmix.training import baselines


def test_codes_keep_the_leading_shape_and_decode_like_dense():
    sae, h = tiny.dictionary(), torch.randn(2, 5, tiny.N).to(tiny.DEVICE)
    codes = sae.encode(h)
    dense = codes.to_dense()
    assert dense.shape == (2, 5, 64)
    assert_close(codes.latent(7), dense[..., 7])
    assert_close(sae.decode(codes), sae.decode(dense))
    assert_close(sae[7](h)[..., 0][dense[..., 7] > 0], dense[..., 7][dense[..., 7] > 0])
    assert sae.decode(sae.encode(h[:0])).shape == (0, 5, tiny.N)


@pytest.mark.parametrize("by_threshold", [False, True])
def test_a_saved_dictionary_reloads_to_the_same_codes(tmp_path, by_threshold):
    sae, h = tiny.dictionary(site=Site("mlp_out", 1), cutoff=9.0), torch.randn(50, tiny.N)
    sae = sae.thresholded(h.to(tiny.DEVICE), 4) if by_threshold else sae
    sae.save(tmp_path)
    again = Dictionary.load(tmp_path)
    assert again.origin == sae.origin
    assert torch.equal(again.decode(again.encode(h)), sae.decode(sae.encode(h)))


def test_foreign_newer_and_damaged_files_are_named(tmp_path):
    path = tmp_path / "a.safetensors"
    for header, message in [({}, "not written by unmix"), ({"format": 99}, "newer unmix")]:
        save_file({"w": torch.zeros(1)}, path, {"unmix": json.dumps(header)})
        with pytest.raises(UnmixError, match=message):
            Dictionary.load(path)
    path.write_bytes(b"junk")
    with pytest.raises(UnmixError, match="Cannot read"):
        Dictionary.load(path)


def test_the_threshold_is_exact_on_its_sample_and_close_elsewhere():
    torch.manual_seed(0)
    sample, other = torch.nn.functional.normalize(torch.randn(2, 3000, tiny.N), dim=2)
    sae = tiny.dictionary(width=4096).thresholded(sample.to(tiny.DEVICE), 4)
    assert abs(len(sae.encode(sample).values) - 4 * 3000) <= 1
    assert sae.encode(other).l0().float().mean().item() == pytest.approx(4, rel=0.15)


@pytest.mark.parametrize("by_threshold", [False, True])
def test_the_random_baseline_has_equal_l0_and_beats_the_mean(by_threshold):
    sample = 3 + torch.randn(2000, tiny.N)
    twin = baselines.random(sample, sample, 64, 4, seed=0, thresholded=by_threshold)
    codes = twin.encode(sample)
    assert codes.l0().float().mean() == pytest.approx(4, abs=0.01)
    assert 0.3 < (twin.decode(codes) - sample).square().mean() < 0.9


def test_pca_and_neurons_known_answers():
    torch.manual_seed(0)
    turn = torch.linalg.qr(torch.randn(4, 4))[0]
    sample = 5 + (torch.randn(5000, 4) * torch.tensor([9, 3, 1, 0.1])) @ turn
    pca = baselines.pca(sample, 4)
    assert_close((pca.decoder[::2] @ turn.T).abs(), torch.eye(4), atol=0.03, rtol=0)
    assert_close(pca.decode(pca.encode(sample)), sample, atol=1e-4, rtol=0)
    codes = baselines.neurons(sample, 2).encode(torch.tensor([1.0, -4, 3, 2]))
    assert codes.to_dense().tolist() == [0, 0, 3, 2]


def test_fast_encoding_survives_a_large_mean(monkeypatch):
    monkeypatch.setenv("UNMIX_PRECISION", "bfloat16")
    sae, h = tiny.dictionary(), 1000 + torch.randn(200, tiny.N)
    sae = replace(sae, encoder_bias=-1000 * sae.encoder.sum(1))
    fast, exact = (sae.encode(h, fast=fast).to_dense().amax(1) for fast in (True, False))
    assert_close(fast, exact, rtol=0.02, atol=0)


def test_neighbours_exclude_the_latent_even_beside_its_twin():
    sae = tiny.dictionary()
    sae.decoder[9] = 2 * sae.decoder[3]
    cosines, latents = sae.neighbours(2)
    assert (latents[3, 0], latents[9, 0]) == (9, 3)
    assert cosines[3, 0] == pytest.approx(1)
    assert (latents != torch.arange(64)[:, None]).all()


def test_wrong_activations_are_refused():
    with pytest.raises(UnmixError, match=r"width 32.*width 5"):
        tiny.dictionary().encode(torch.zeros(3, 5))
    with pytest.raises(UnmixError, match="NaN"):
        tiny.dictionary().encode(torch.full((3, tiny.N), torch.nan))


def test_a_wide_dictionary_finds_close_neighbours_without_comparing_all_pairs(monkeypatch):
    monkeypatch.setattr("unmix.core.dictionary.ALL_PAIRS", 1000)
    monkeypatch.setattr("unmix.core.nearest.CELL", 16)
    sae = tiny.dictionary(width=4000)
    sae.decoder[1::2] = sae.decoder[::2] + 0.5 * sae.decoder[1::2]
    (cosines, latents), exact = sae.neighbours(4), sae.neighbours(4, range(4000))
    assert (exact[1][:, 0] == torch.arange(4000) ^ 1).float().mean() > 0.99
    assert (latents[:, 0] == exact[1][:, 0]).float().mean() > 0.98
    assert not torch.equal(latents, exact[1]) and (cosines <= exact[0] + 1e-6).all()
