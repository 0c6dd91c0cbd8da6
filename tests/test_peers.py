"""Given the same weights, unmix computes what sparsify, SAELens and TransformerLens do."""

import pytest
import torch
from torch.testing import assert_close

from unmix.causal import maps
from unmix.causal.ioi import ioi
from unmix.causal.task import Task
from unmix.steering.material import Style
from unmix.training.recipes import RECIPES
from unmix.training.recipes.matryoshka import Matryoshka
from unmix.training.recipes.topk import TopK
from unmix.training.settings import Settings

pytestmark = pytest.mark.peers


@pytest.fixture
def ours(exact):
    torch.manual_seed(0)
    x = torch.randn(200, 32)
    recipe = TopK(Settings.derive(n=32, width=512, l0=8, tokens=10**5), x, x)
    recipe.encoder_bias.data = 0.1 * torch.randn(512)
    outcome = recipe(x, x)
    outcome.loss.backward()
    return x, recipe, outcome.reconstruction


def test_a_patching_map_is_transformer_lenss(real_model):
    from transformer_lens import patching
    from transformer_lens.model_bridge import TransformerBridge

    model = real_model("distilbert/distilgpt2")
    task = Task.of(Style(model, False), ioi(model, 1))
    (found,) = maps.patch_maps(model, task, ["resid_pre"], maps.unpatched(model, task).base)
    lens = TransformerBridge.boot_transformers("distilbert/distilgpt2", device="cpu")
    with torch.no_grad():
        theirs = patching.get_act_patch_resid_pre(
            lens,
            torch.tensor(task.bases),
            lens.run_with_cache(torch.tensor(task.sources))[1],
            lambda logits: -logits[0, -1, task.answers[0]].diff()[0],
        )
    assert theirs.std() > 0.1
    assert_close(torch.tensor(found[..., 0]).float(), theirs.cpu(), atol=1e-3, rtol=0)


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


@pytest.mark.parametrize(
    "name", ["l1", "gated", "jumprelu", "jumprelu-paper", "batchtopk", "matryoshka"]
)
def test_other_recipes_have_saelenss_gradients(name, exact):
    import sae_lens
    from sae_lens.saes.sae import TrainStepInput

    torch.manual_seed(0)
    x = torch.randn(200, 32)
    recipe = RECIPES[name](
        Settings.derive(n=32, width=512, l0=8, tokens=100, coefficient=0.7), x, x
    )
    for weight in recipe.parameters():
        weight.data += 0.05 * torch.randn_like(weight)
    top = {"k": 8, "rescale_acts_by_decoder_norm": False}
    jump = {
        "jumprelu_bandwidth": getattr(recipe, "bandwidth", 0),
        "jumprelu_ste_to_input": name == "jumprelu",
    }
    widths = [round(512 * share) for share in (*Matryoshka.nested, 1)]
    # The last figure turns our loss into theirs, which sums over dimensions and nested widths.
    kind, options, factor = {
        "l1": ("Standard", {}, 1),
        "gated": ("Gated", {}, 1),
        "batchtopk": ("BatchTopK", top, 32),
        "matryoshka": ("MatryoshkaBatchTopK", top | {"matryoshka_widths": widths}, 32 * 5),
    }.get(name, ("JumpReLU", jump, 1))
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(
        32, 512, apply_b_dec_to_input=False, **options
    )
    sae = getattr(sae_lens, f"{kind}TrainingSAE")(config)
    names = {"W_dec": "decoder", "b_dec": "decoder_bias", "b_enc": "encoder_bias"}
    names |= {"b_gate": "encoder_bias", "b_mag": "magnitude_bias", "r_mag": "r"}
    for theirs, weight in sae.named_parameters():
        weight.data = (
            recipe.encoder.T if theirs == "W_enc" else getattr(recipe, names.get(theirs, theirs))
        ).data.clone()
    given = TrainStepInput(x, {"l1": 0.7, "l0": 0.7}, None, 0, False)
    losses = sae.training_forward_pass(given).loss, factor * recipe(x, x).loss
    assert_close(*losses)
    sum(losses).backward()
    assert_close(sae.W_enc.grad.T, recipe.encoder.grad, atol=1e-5, rtol=1e-4)
    assert_close(sae.W_dec.grad, recipe.decoder.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "llama"])
def test_steering_vectors(family):
    import copy

    import tiny
    from steering_vectors import train_steering_vector

    import unmix

    model, positives, negatives = tiny.model(family), *(tiny.documents(9, i, 4 + i) for i in (0, 1))
    pairs, tokenizer = list(zip(positives, negatives, strict=True)), copy.deepcopy(tiny.tokenizer())
    theirs = train_steering_vector(model.module, tokenizer, pairs, layers=[1], batch_size=4)
    ours = unmix.mean_difference(model, positives, negatives, "resid_post.1", "last")
    assert_close(ours.write[0], theirs.layer_activations[1].cpu(), atol=1e-5, rtol=1e-4)
    with theirs.apply(model.module, multiplier=2):
        expected = model.logits(positives)
    with model.edit(unmix.Add(ours, 2)):
        assert_close(model.logits(positives), expected, atol=1e-4, rtol=1e-4)
