"""Each recipe against a dense, literal transcription of its formula."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from tiny import DEVICE
from torch.testing import assert_close

from unmix.core import ops
from unmix.inputs.stream import Frame
from unmix.training.engine import Trainer
from unmix.training.recipes import RECIPES
from unmix.training.settings import Settings

WIDTH, K, LAMBDA = 128, 5, 0.7


def error(guess, y):
    return (y - guess).square().sum(1).mean()


def keep_largest(z, k):
    top = z.topk(k)
    return torch.zeros_like(z).scatter(-1, top.indices, top.values.relu())


def l1(p, x, y):
    f = (x @ p.encoder.T + p.encoder_bias).relu()
    penalty = (f * p.decoder.norm(dim=1)).sum(1).mean()
    return error(f @ p.decoder + p.decoder_bias, y) + LAMBDA * penalty, f


def tanh(p, x, y):
    f, b = (x @ p.encoder.T + p.encoder_bias).relu(), p.steepness
    penalty = (torch.tanh(b * f * p.decoder.norm(dim=1)) / b).sum(1).mean()
    return error(f @ p.decoder + p.decoder_bias, y) + LAMBDA * penalty, f


def gated(p, x, y):
    u = x @ p.encoder.T
    pi = u + p.encoder_bias
    f = (pi > 0) * (p.r.exp() * u + p.magnitude_bias).relu()
    penalty = (pi.relu() * p.decoder.norm(dim=1)).sum(1).mean()
    auxiliary = error(pi.relu() @ p.decoder + p.decoder_bias, y)
    return error(f @ p.decoder + p.decoder_bias, y) + LAMBDA * penalty + auxiliary, f


def jumprelu(p, x, y, to_encoder=True):
    class Jump(torch.autograd.Function):
        """f and H, with the table of pseudo-derivatives."""

        @staticmethod
        def forward(ctx, z, theta):
            ctx.save_for_backward(z, theta)
            return z * (z > theta), (z > theta).to(z)

        @staticmethod
        def backward(ctx, to_f, to_h):
            (z, theta), eps = ctx.saved_tensors, p.bandwidth
            h, k = (z > theta).to(z), ((z - theta).abs() < eps / 2).to(z)
            to_z = to_f * (h + theta * k / eps) + to_h * k / eps if to_encoder else to_f * h
            return to_z, (to_f * -theta * k / eps + to_h * -k / eps).sum(0)

    f, h = Jump.apply(x @ p.encoder.T + p.encoder_bias, p.threshold)
    return error(f @ p.decoder + p.decoder_bias, y) + LAMBDA * h.sum(1).mean(), f


def auxk(p, z, missed):
    e = missed.detach()
    again = keep_largest(z.where(p.dead, -torch.inf), 8) @ p.decoder
    return (e - again).square().sum() / (e - e.mean(0)).square().sum() / 32


def topk(p, x, y, batch=False, widths=(WIDTH,)):
    z = x @ p.encoder.T + p.encoder_bias
    f = keep_largest(z.flatten(), K * len(x)).view_as(z) if batch else keep_largest(z, K)
    nested = [f[:, :m] @ p.decoder[:m] + p.decoder_bias for m in widths]
    loss = sum(error(again, y) / y.shape[1] for again in nested) / len(widths)
    return loss + auxk(p, z, y - nested[-1]), f


FORMULAS = {
    "l1": l1,
    "topk": topk,
    "topk-fixed": topk,
    "gated": gated,
    "tanh": tanh,
    "jumprelu": jumprelu,
    "jumprelu-paper": lambda *given: jumprelu(*given, to_encoder=False),
    "batchtopk": lambda *given: topk(*given, batch=True),
    "matryoshka": lambda *given: topk(*given, batch=True, widths=(4, 12, 28, 60, 128)),
}


@pytest.fixture(params=["autoencoder", "transcoder"])
def case(request, name, exact):
    """A recipe moved well away from its start, in which biases and norms are special."""
    torch.manual_seed(0)
    x = torch.randn(300, 16).to(DEVICE)
    y = x if request.param == "autoencoder" else (x @ torch.randn(16, 24).to(x)).tanh()
    settings = Settings.derive(n=16, width=WIDTH, l0=K, tokens=1000, auxk=True, coefficient=LAMBDA)
    recipe = RECIPES[name](settings, x, y)
    for weight in recipe.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    recipe.dead, recipe.steepness = torch.arange(WIDTH).to(DEVICE) % 2 == 0, 1.7
    with torch.no_grad():
        recipe.after_step(settings.steps, K)  # past the ramp of λ
    return SimpleNamespace(recipe=recipe, x=x, y=y)


@pytest.mark.parametrize("crowded", [0, 1])
@pytest.mark.parametrize("name", RECIPES)
def test_loss_and_gradients_equal_the_formula(case, name, crowded, monkeypatch):
    monkeypatch.setattr(ops, "CROWDED", crowded)
    recipe, x, y = case.recipe, case.x, case.y
    expected, f = FORMULAS[name](recipe, x, y)
    weights = list(recipe.parameters())
    gradients = torch.autograd.grad(expected, weights)
    assert all(gradient.any() for gradient in gradients)
    for times in (1, 2):  # the second adds to the gradients in place
        loss, codes, again = recipe(x, y)
        assert_close((loss, codes.to_dense()), (expected, f))
        assert_close(again, f @ recipe.decoder + recipe.decoder_bias)
        assert len(codes.values) == f.count_nonzero() > len(x)
        loss.backward()
        assert_close([w.grad for w in weights], [times * g for g in gradients])


@pytest.mark.parametrize("name", RECIPES)
def test_the_folded_dictionary_encodes_as_the_trained_one(case, name):
    recipe, x, y = case.recipe, case.x, case.y
    reads = Frame(None, 3 * torch.randn(16).to(x), 0.2, None)
    writes = reads if y is x else replace(reads, mean=torch.randn(24).to(x), scale=1.5)
    h = x / reads.scale + reads.mean
    sae = Trainer(recipe, reads, writes).dictionary(h)
    _, f = FORMULAS["batchtopk" if name == "topk-fixed" else name](recipe, x, y)
    codes = sae.encode(h)
    lengths = 1 if recipe.unit_decoder else recipe.decoder.norm(dim=1)
    assert_close(codes.to_dense() * writes.scale, f * lengths, atol=1e-4, rtol=0)
    assert_close(
        writes(sae.decode(codes)), f @ recipe.decoder + recipe.decoder_bias, atol=1e-4, rtol=0
    )
