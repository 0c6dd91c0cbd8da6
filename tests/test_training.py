import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny import DEVICE
from torch.testing import assert_close

import unmix
from unmix.inputs.arrays import Stored
from unmix.inputs.stream import Calibration
from unmix.training import engine
from unmix.training.adam import Adam
from unmix.training.engine import Trainer
from unmix.training.recipes import RECIPES
from unmix.training.recipes.topk import TopK
from unmix.training.settings import Settings


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """Three of 48 known directions in each token, far from the origin."""
    torch.manual_seed(0)
    truth = F.normalize(torch.randn(48, 32), dim=1)
    codes = torch.zeros(40_000, 48).scatter(1, torch.rand(40_000, 48).topk(3).indices, 1)
    path = tmp_path_factory.mktemp("planted") / "h.npy"
    np.save(path, (100 + 7 * (codes * (1 + torch.rand_like(codes))) @ truth).numpy())
    return path, truth.to(DEVICE)


def trainer(path, recipe=TopK, checkpoint=None, **changes):
    stored = Stored(path, "all", DEVICE)
    calibration = Calibration(stored, 4000, keep_outliers=False)
    frame = calibration.frames[None]
    x = frame(calibration.sample(None, None)[0])
    settings = replace(Settings.derive(n=32, width=64, l0=3, tokens=20_000), **changes)
    return Trainer(recipe(settings, x, x), frame, frame, checkpoint), stored


def fit(one, stored):
    assert list(engine.fit([one], stored)) == [(one, None)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_planted_features_are_recovered(planted, tmp_path, recipe):
    path, truth = planted
    l0 = 4 if recipe in ("l1", "tanh", "gated") else 3  # a ReLU also lets interference through
    found = unmix.train(
        activations=path, out=tmp_path, recipe=recipe, width=96, l0=l0, tokens="300k"
    )

    def recovered(dictionary):
        return ((truth @ F.normalize(dictionary.decoder, dim=1).T).amax(1) > 0.9).float().mean()

    # Matryoshka's first prefixes are narrower than the truth, which makes them mix a few features.
    assert recovered(found.dictionary) > (0.8 if recipe == "matryoshka" else 0.9)
    assert recovered(unmix.Dictionary.load(tmp_path / "baseline.safetensors")) == 0
    assert found.fvu < 0.25 and found.heldout_baseline.fvu.value > 0.5
    assert found.l0 == pytest.approx(l0, rel=0.1) and not found.missed_l0
    assert (found.dictionary.k is None) == (recipe != "topk")
    assert any("repeats it" in note for note in found.notes)
    assert_close(found.dictionary.decoder.norm(dim=1).cpu(), torch.ones(96))


def test_chunked_adam_equals_torchs(monkeypatch):
    monkeypatch.setattr("unmix.training.adam.chunk_bytes", lambda _: 500)
    ours = torch.nn.Linear(8, 30, device=DEVICE)
    theirs = copy.deepcopy(ours)
    optimizer = Adam(ours, unit=ours.weight)
    reference = torch.optim.Adam(theirs.parameters(), 0.01, (0.9, 0.99), 6.25e-10)
    for step, x in enumerate(torch.randn(5, 20, 8, device=DEVICE)):
        reference.zero_grad()
        for layer in (ours, theirs):
            layer(x).sin().sum().backward()
        optimizer.step(0.01, step)
        rows = theirs.weight.data
        theirs.weight.grad -= (theirs.weight.grad * rows).sum(1, keepdim=True) * rows
        reference.step()
        theirs.weight.data = F.normalize(rows, dim=1)
    assert_close(ours.state_dict(), theirs.state_dict())


def test_silent_latents_count_as_dead(planted):
    one, stored = trainer(planted[0])
    one.recipe.encoder_bias.data[:16] = -1000
    fit(one, stored)
    assert one.dead[:16].all() and one.position.curve[0].dead == 0
    assert 0.25 <= one.position.curve[-1].dead < 0.5


@pytest.mark.parametrize("name", ["topk", "jumprelu", "gated", "matryoshka"])
def test_a_resumed_run_is_bit_exact(planted, tmp_path, monkeypatch, name):
    whole, stored = trainer(planted[0], RECIPES[name], auxk=True)
    fit(whole, stored)

    class Stop(RECIPES[name]):
        def forward(self, x, y):
            if first.position.step == 57:
                raise KeyboardInterrupt
            return super().forward(x, y)

    monkeypatch.setattr("unmix.core.checkpoints.SECONDS", 0)
    monkeypatch.setattr("unmix.core.checkpoints.SHARE", 1e9)
    first = trainer(planted[0], Stop, tmp_path / "checkpoint", auxk=True)[0]
    with pytest.raises(KeyboardInterrupt):
        fit(first, stored)
    second = trainer(planted[0], RECIPES[name], tmp_path / "checkpoint", auxk=True)[0]
    assert 0 < second.position.step <= 57
    fit(second, stored)
    assert_close(second.recipe.state_dict(), whole.recipe.state_dict(), atol=0, rtol=0)
    assert second.position == whole.position


@pytest.mark.parametrize("recipe", ["l1", "tanh", "gated", "jumprelu", "jumprelu-paper"])
def test_l0_falls_as_a_fixed_coefficient_rises(planted, tmp_path, recipe):
    options = {"activations": planted[0], "recipe": recipe, "width": 96, "tokens": "50k"}
    weak, strong = (unmix.train(out=tmp_path / str(c), coefficient=c, **options) for c in (0.03, 1))
    assert weak.l0 > 1.1 * strong.l0 and strong.coefficient == 1 and not strong.missed_l0


def test_jumprelus_floor_leaves_a_high_l0_within_reach(tmp_path):
    np.save(tmp_path / "h.npy", np.random.default_rng(0).normal(size=(20_000, 128)))
    options = {"recipe": "jumprelu-paper", "width": 1024, "l0": 128, "tokens": "100k"}
    assert not unmix.train(activations=tmp_path / "h.npy", out=tmp_path / "a", **options).missed_l0


def test_a_run_that_misses_its_l0_says_so(planted, tmp_path):
    class Deaf(RECIPES["l1"]):
        coefficient = 1e-4

    found = unmix.train(activations=planted[0], out=tmp_path, recipe=Deaf, l0=2, tokens="30k")
    assert found.missed_l0 and "MISSED its L0" in str(found) and found.recipe == "Deaf"
    assert "missed its target L0" in unmix.report(tmp_path).read_text("utf-8")


def test_a_diverging_run_keeps_its_last_good_checkpoint(planted, tmp_path, monkeypatch):
    class Fragile(TopK):
        def after_step(self, step, l0):
            if step == 100:
                self.decoder_bias[0] = torch.nan

    monkeypatch.setattr("unmix.core.checkpoints.SECONDS", 0)
    monkeypatch.setattr("unmix.core.checkpoints.SHARE", 1e9)
    with pytest.raises(
        unmix.UnmixError, match=r"diverged at step 10\d.*from step [1-9].*last-good"
    ):
        unmix.train(activations=planted[0], out=tmp_path, recipe=Fragile, l0=3, tokens="30k")
    assert unmix.Dictionary.load(tmp_path / "last-good.safetensors").decoder.isfinite().all()
    with pytest.raises(unmix.UnmixError, match="Try a --rate below 1000"):
        unmix.train(activations=planted[0], out=tmp_path.with_name("fast"), recipe="l1", rate=1e3)


@pytest.mark.parametrize("tokens", [1000, 400_000, 400_000_000])
def test_derived_settings_fit_the_budget(tokens):
    s = Settings.derive(n=768, width=4096, l0=32, tokens=tokens)
    assert tokens <= s.steps * s.batch < tokens + s.batch
    assert s.dead_after_steps < s.steps
    assert s.rate_at(s.warmup_steps) == s.rate > s.rate_at(s.steps - 1) > 0
