"""Given the same weights, TopK here computes what it does in sparsify and SAELens."""

import pytest
import torch
from torch.testing import assert_close

from unmix.training.recipes import TopK
from unmix.training.settings import Settings

pytestmark = pytest.mark.peers


@pytest.fixture
def ours(exact):
    torch.manual_seed(0)
    x = torch.randn(200, 32)
    recipe = TopK(Settings.derive(n=32, width=512, l0=8, tokens=10**5), x)
    recipe.encoder_bias.data = 0.1 * torch.randn(512)
    outcome = recipe(x, torch.zeros(512, dtype=torch.bool))
    outcome.loss.backward()
    return x, recipe, outcome.reconstruction


def test_sparsify(ours):
    from sparsify import SparseCoder, SparseCoderConfig

    x, recipe, reconstruction = ours
    sae = SparseCoder(32, SparseCoderConfig(num_latents=512, k=8))
    pairs = [
        (sae.encoder.weight, recipe.encoder),
        (sae.encoder.bias, recipe.encoder_bias),
        (sae.W_dec, recipe.decoder),
    ]
    for theirs, mine in pairs:
        theirs.data = mine.data.clone()
    out = sae(x, total_variance=torch.tensor(float(x.numel())))
    out.fvu.backward()
    assert_close(out.sae_out, reconstruction)
    for theirs, mine in pairs:
        assert_close(theirs.grad, mine.grad, atol=1e-7, rtol=1e-4)


def test_saelens(ours):
    from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig

    x, recipe, reconstruction = ours
    config = TopKTrainingSAEConfig(
        d_in=32, d_sae=512, k=8, apply_b_dec_to_input=False, rescale_acts_by_decoder_norm=False
    )
    sae = TopKTrainingSAE(config)
    weights = {
        "W_enc": recipe.encoder.T,
        "b_enc": recipe.encoder_bias,
        "W_dec": recipe.decoder,
        "b_dec": recipe.decoder_bias,
    }
    sae.load_state_dict(weights)
    out = sae(x)
    (out - x).square().mean().backward()
    assert_close(out, reconstruction)
    theirs = [sae.W_enc.grad.T, sae.W_dec.grad, sae.b_enc.grad, sae.b_dec.grad]
    assert_close(theirs, [weight.grad for weight in recipe.parameters()], atol=1e-7, rtol=1e-4)
