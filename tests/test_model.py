import pytest
import tiny
import torch
import transformers
from torch.testing import assert_close

from unmix import Ablate, Add, Apply, Direction, Model, Site, Splice, UnmixError
from unmix.core.site import KINDS
from unmix.surveys.finishing import unembedded

TEXTS = ["a long text with many tokens", "short"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(params=tiny.DECODERS)
def model(request):
    return tiny.model(request.param)


def direction(site="resid_pre.1"):
    return Direction.along(torch.randn(tiny.N, generator=torch.Generator().manual_seed(0)), site)


def test_sites_add_up_as_their_names_say(model):
    pre, post, attn, mlp_in, mlp, hidden, heads = model.capture(
        TEXTS[0], [f"{kind}.1" for kind in KINDS]
    )
    assert_close(pre + attn + mlp, post, **CLOSE)
    assert_close(post, model.capture(TEXTS[0], "resid_pre.2"))
    ids = model.tokenize(TEXTS[0]).ids
    assert_close(pre, model.module(ids, output_hidden_states=True).hidden_states[1])
    assert hidden.shape[-1] == 48
    # Each inner site determines the output that follows it.
    for inner, value, outer in (
        ("mlp_hidden.1", hidden, "mlp_out.1"),
        ("mlp_in.1", mlp_in, "mlp_out.1"),
        ("heads.1", heads, "attn_out.1"),
    ):
        with model.edit(Apply(inner, lambda h, value=value: value[:, :1].expand_as(h))):
            assert model.capture(TEXTS[0], outer).std(1).max() < 1e-5


def test_padding_changes_nothing(model):
    alone = model.logits(TEXTS[1])[0]
    assert_close(model.logits(TEXTS)[1, : len(alone)], alone, **CLOSE)
    left = model.tokenize(TEXTS, for_generation=True)
    assert_close(model.logits(left)[1, -len(alone) :], alone, **CLOSE)
    assert not model.capture(TEXTS, "mlp_out.1")[1, len(alone) :].any()


@pytest.mark.parametrize("layer", [0, 2])
def test_resuming_gives_the_same_logits(model, layer):
    resume = layer, model.capture(TEXTS[0], f"resid_pre.{layer}")
    with model.edit(Add(direction("resid_pre.2"))):
        assert_close(model.logits(TEXTS[0], resume=resume), model.logits(TEXTS[0]), **CLOSE)


def test_edits_reach_scores_and_generation_alike_and_then_leave(model):
    plain, edit = model.logits(TEXTS), Add(direction(), 3.0)
    with model.edit(Add(direction(), 0.0)):
        assert torch.equal(model.logits(TEXTS), plain)
    with model.edit(edit):
        assert not torch.allclose(model.logits(TEXTS), plain)
        ids = model.tokenize(TEXTS[1]).ids
        for _ in range(4):
            ids = torch.cat([ids, model.logits(ids)[:, -1:].argmax(-1)], 1)
        expected = "".join(model.tokenizer.pieces(ids[0, -4:].tolist()))
        assert model.generate(TEXTS, max_new_tokens=4)[1] == expected
    assert torch.equal(model.logits(TEXTS), plain)


def test_promoted_tokens_are_those_whose_logits_rise(model):
    for kind in ("resid_post", "mlp_hidden"):
        site = Site(kind, 2)
        vector = torch.randn(1, model.width(site)).to(model.device)
        a, b = unembedded(model, vector, site)
        # With all else removed from the stream, the direct effect is the only one.
        silence = [Apply(other, torch.zeros_like) for other in ("resid_pre.2", "attn_out.2")]
        with model.edit(*silence, Apply(site, lambda h, vector=vector: vector.expand_as(h))):
            assert model.logits("a")[0, -1].argmax() == (a @ b.T).argmax()


def test_capture_stops_at_the_deepest_site():
    model, ran = tiny.model(), []
    for layer, block in enumerate(model.sites.blocks):
        block.register_forward_hook(lambda *_, layer=layer: ran.append(layer))
    model.capture(TEXTS, ["resid_post.1", "mlp_out.0"])
    assert ran == [0, 1]


def test_the_wrapped_model_is_left_as_found_even_after_an_error():
    model = tiny.model()
    model.module.train()
    assert torch.equal(model.capture(TEXTS, "resid_post.1"), model.capture(TEXTS, "resid_post.1"))
    with (
        pytest.raises(UnmixError, match="must return shape"),
        model.edit(Apply("mlp_out.1", torch.sum)),
    ):
        model.logits(TEXTS, resume=(1, model.capture(TEXTS, "resid_pre.1")))
    for module in model.module.modules():
        assert module.training and "forward" not in vars(module)
        assert not module._forward_hooks and not module._forward_pre_hooks


@pytest.mark.parametrize(
    ("family", "given", "usual"),
    [
        ("gpt2", "blocks.1.hook_resid_pre", "resid_pre.1"),
        ("gpt2", "blocks.1.attn.hook_z", "heads.1"),
        ("gpt2", "transformer.h.2", "resid_post.2"),
        ("gpt2", "h.0.mlp.c_proj:input", "mlp_hidden.0"),
        ("llama", "layers.1.mlp", "mlp_out.1"),
        ("gemma2", "layers.1.mlp", "layers.1.mlp"),
    ],
)
def test_every_name_of_a_site_is_the_same_value(family, given, usual):
    assert tiny.model(family).site(given) == Site.parse(usual)


@pytest.mark.parametrize("site", ["resid_pre.3", "resid.1", "", "h.7"])
def test_an_unknown_site_lists_the_valid_ones(site):
    with pytest.raises(UnmixError, match=r"resid_pre\.N.*from 0 to 2"):
        tiny.model().site(site)


def test_other_models_work_by_module_path():
    model = tiny.model(
        "phi", hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=4
    )
    assert model.capture(TEXTS, "layers.1.mlp.fc1").shape[-1] == 48
    with pytest.raises(UnmixError, match=r"model\.layers\.N"):
        model.site("resid_pre.1")


def test_an_encoder_is_captured_but_not_scored():
    config = transformers.BertConfig(
        hidden_size=32, num_hidden_layers=2, num_attention_heads=4, vocab_size=999
    )
    model = Model(transformers.BertModel(config), tiny.tokenizer())
    assert model.capture(TEXTS, "encoder.layer.1").shape[-1] == 32
    with pytest.raises(UnmixError, match="does not predict"):
        model.logits(TEXTS)
    with pytest.raises(UnmixError, match="not one vector for each token"):
        model.capture(TEXTS, "pooler")


def test_a_hook_that_never_fires_is_an_error():
    model = tiny.model()
    with pytest.raises(UnmixError, match="never reached"):
        model.capture(TEXTS, "transformer.h")
    with pytest.raises(UnmixError, match="never reached"), model.edit(Apply("h", lambda h: h)):
        model.logits(TEXTS)


@pytest.mark.parametrize("bos", [True, False])
def test_there_is_exactly_the_bos_asked_for(bos):
    model = Model(tiny.model().module, tiny.tokenizer(), bos=bos)
    tokens = model.tokenize(["plain", "<s>marked", [{"role": "user", "content": "hi"}]])
    assert ((tokens.ids == 0) & tokens.mask).sum(1).tolist() == [bos] * 3
    assert tokens.content[:, 0].tolist() == [not bos] * 3


def test_every_form_of_input():
    model, chat = tiny.model(), [{"role": "user", "content": "hi"}]
    expected = model.logits("some text")
    encoded = tiny.tokenizer()("some text", return_tensors="pt")
    for form in (encoded, encoded.input_ids, encoded.input_ids[0].tolist()):
        assert torch.equal(model.logits(form), expected)
    assert torch.equal(model.logits(chat), model.logits([chat]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_models(dtype):
    model = tiny.model()
    before, expected = model.id, model.capture(TEXTS, "resid_pre.1")
    model.module.to(dtype)
    assert_close(model.capture(TEXTS, "resid_pre.1", fast=True), expected, atol=0.05, rtol=0.05)
    assert model.id.fingerprint != before.fingerprint


def test_pieces_join_to_the_text_with_characters_whole():
    model, text = tiny.model(), "é 😀😀 x\n  y"
    ids = model.tokenize(text).ids[0, 1:].tolist()
    pieces = model.tokenizer.pieces(ids)
    assert len(pieces) == len(ids) and "".join(pieces) == text
    assert pieces.count("😀") == 2


def test_gradients_pass_through_edits_capture_and_encode():
    model, strength = tiny.model(), torch.zeros(2, requires_grad=True)
    with model.edit(Add(direction(), strength)):
        h = model.capture(TEXTS, "resid_post.2", grad=True)
    tiny.dictionary().encode(h[0]).values.sum().backward()
    assert strength.grad[0] != 0 and strength.grad[1] == 0
    assert not model.capture(TEXTS, "resid_post.2").requires_grad


def test_ablation_worked_example():
    edit = Ablate(Direction.along(torch.tensor([3.0, 4.0]), "resid_pre.0"))
    assert_close(edit(torch.tensor([[[2.0, 1.0]]]), None), torch.tensor([[[0.8, -0.6]]]))


def test_splicing_spares_bos_and_outliers():
    model = tiny.model()
    h = model.capture(TEXTS[0], "resid_pre.1")
    cutoff = float(h.norm(dim=-1).median())
    with model.edit(Splice(tiny.dictionary(site=Site("resid_pre", 1), cutoff=cutoff))):
        same = (model.capture(TEXTS[0], "resid_pre.1") == h).all(-1)[0]
    assert same[0] and torch.equal(same[1:], h[0, 1:].norm(dim=-1) > cutoff)


def test_sampling_is_seeded_and_leaves_the_global_generator():
    model = tiny.model()
    state = torch.get_rng_state()
    samples = [model.generate("a", temperature=1.0, seed=seed) for seed in (0, 0, 1)]
    assert samples[0] == samples[1] != samples[2]
    assert torch.equal(state, torch.get_rng_state())


def test_a_real_model_matches_plain_transformers(real_model):
    model = real_model("distilbert/distilgpt2")
    text = "The President of the United States of"
    assert model.generate(text, max_new_tokens=1) == " America"
    ids = model.tokenize(text).ids
    assert ids[0, 0] == 50256
    h = model.module(ids, output_hidden_states=True).hidden_states[3]
    assert_close(model.capture(text, "resid_pre.3"), h)
    error = (model.capture(text, "resid_pre.3", fast=True) - h).norm(dim=-1) / h.norm(dim=-1)
    assert error.max() < 0.05
