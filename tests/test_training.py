import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import unmix
from unmix.inputs.arrays import Stored
from unmix.inputs.stream import calibrate
from unmix.training import engine
from unmix.training.adam import Adam
from unmix.training.engine import Trainer
from unmix.training.recipes import RECIPES, TopK
from unmix.training.settings import Settings


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Three of 48 known directions in each token, far from the origin."""
    torch.manual_seed(0)
    truth = F.normalize(torch.randn(48, 32), dim=1)
    codes = torch.zeros(40_000, 48).scatter(1, torch.rand(40_000, 48).topk(3).indices, 1)
    path = tmp_path_factory.mktemp("planted") / "h.npy"
    np.save(path, (100 + 7 * (codes * (1 + torch.rand_like(codes))) @ truth).numpy())
    return path, truth


def trainer(path, recipe=TopK, **changes):
    stored = Stored(path, "all", torch.device("cpu"))
    frame, sample = calibrate(stored, 4000, keep_outliers=False)
    settings = replace(Settings.derive(n=32, width=64, l0=3, tokens=20_000), **changes)
    return Trainer(recipe(settings, frame(sample)), frame), stored, sample


@pytest.mark.parametrize("recipe", RECIPES)
def test_planted_features_are_recovered(planted, tmp_path, recipe):
    path, truth = planted
    found = unmix.train(
        activations=path, out=tmp_path, recipe=recipe, width=96, l0=3, tokens="300k"
    )

    def recovered(dictionary):
        return ((truth @ F.normalize(dictionary.decoder, dim=1).T).amax(1) > 0.9).float().mean()

    assert recovered(found.dictionary) > 0.9
    assert recovered(unmix.Dictionary.load(tmp_path / "baseline.safetensors")) == 0
    assert found.fvu < 0.25 and found.heldout_baseline.fvu.value > 0.5
    assert found.l0 == pytest.approx(3, rel=0.1)
    assert (found.dictionary.k is None) == (recipe == "topk-fixed")
    assert any("repeats it" in note for note in found.notes)
    assert_close(found.dictionary.decoder.norm(dim=1), torch.ones(96))


def test_topk_with_auxk_matches_the_formulas(planted, exact):
    recipe = trainer(planted[0], auxk=True)[0].recipe
    recipe.decoder_bias.data += 0.3  # which AuxK must leave out
    x, dead = torch.randn(50, 32), torch.arange(64) % 2 == 0

    def decode_largest(z, k):
        top = z.topk(k)
        return torch.zeros_like(z).scatter(1, top.indices, top.values.relu()) @ recipe.decoder

    z = x @ recipe.encoder.T + recipe.encoder_bias
    error = x - decode_largest(z, 3) - recipe.decoder_bias
    missed = error.detach() - decode_largest(z.where(dead, -torch.inf), 16)
    variance = (error - error.mean(0)).detach().square().sum()
    expected = error.square().mean() + missed.square().sum() / variance / 32
    loss, weights = recipe(x, dead).loss, list(recipe.parameters())
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))


def test_chunked_adam_equals_torchs(monkeypatch):
    monkeypatch.setattr("unmix.training.adam.chunk_bytes", lambda _: 500)
    ours = torch.nn.Linear(8, 30)
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours, unit=ours.weight)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99), 6.25e-10)
    for step, x in enumerate(torch.randn(5, 20, 8)):
        reference.zero_grad()
        for layer in (ours, theirs):
            layer(x).sin().sum().backward()
        optimizer.step(0.01, step)
        rows = theirs.weight.data
        theirs.weight.grad -= (theirs.weight.grad * rows).sum(1, keepdim=True) * rows
        reference.step()
        theirs.weight.data = F.normalize(rows, dim=1)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_folding_the_frame_changes_no_reconstruction(planted, exact):
    one, stored, sample = trainer(planted[0])
    one.fit(stored)
    inside = one.recipe(one.frame(sample), one.dead).reconstruction
    sae = one.dictionary(sample)
    outside = one.frame(sae.decode(sae.encode(sample)))
    assert (inside - outside).norm(dim=1).quantile(0.99) < 1e-3  # a near tie may flip


def test_silent_latents_count_as_dead(planted):
    one, stored, _ = trainer(planted[0])
    one.recipe.encoder_bias.data[:16] = -1000
    one.fit(stored)
    assert one.dead[:16].all() and one.position.curve[0].dead == 0
    assert 0.25 <= one.position.curve[-1].dead < 0.5


def test_a_resumed_run_is_bit_exact(planted, tmp_path, monkeypatch):
    whole, stored, _ = trainer(planted[0], auxk=True)
    whole.fit(stored)

    class Stop(TopK):
        def forward(self, x, dead):
            if first.position.step == 57:
                raise KeyboardInterrupt
            return super().forward(x, dead)

    monkeypatch.setattr(engine, "CHECKPOINT_SECONDS", 0)
    first, second = (trainer(planted[0], recipe, auxk=True)[0] for recipe in (Stop, TopK))
    with pytest.raises(KeyboardInterrupt):
        first.fit(stored, tmp_path / "checkpoint")
    second.load(tmp_path / "checkpoint")
    assert 0 < second.position.step <= 57
    second.fit(stored, tmp_path / "checkpoint")
    assert_close(second.recipe.state_dict(), whole.recipe.state_dict(), atol=0, rtol=0)
    assert second.position == whole.position


@pytest.mark.parametrize("tokens", [1000, 400_000, 400_000_000])
def test_derived_settings_fit_the_budget(tokens):
    s = Settings.derive(n=768, width=4096, l0=32, tokens=tokens)
    assert tokens <= s.steps * s.batch < tokens + s.batch
    assert s.dead_after_steps < s.steps
    assert s.rate_at(s.warmup_steps) == s.rate > s.rate_at(s.steps - 1) > 0
