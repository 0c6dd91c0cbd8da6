"""Files that SAELens and sparsify write mean the same here, and ours mean the same in SAELens."""

import pytest
import tiny
import torch
from torch.testing import assert_close

import unmix
from unmix import Dictionary, UnmixError
from unmix.inputs.corpus import Corpus
from unmix.studies.demo import demo_text
from unmix.training.recipes import RECIPES

pytestmark = pytest.mark.peers
X = 2 + torch.randn(3, 20, 32, generator=torch.Generator().manual_seed(0))
CLOSE = {"atol": 2e-4, "rtol": 1e-4}


def shaken(sae):
    torch.manual_seed(0)
    for weight in sae.parameters():
        weight.data = 0.3 * torch.randn_like(weight)
    return sae


def alike(ours, theirs, x=X):
    codes = theirs.encode(x)
    assert codes.any() and not codes.all()
    assert_close(ours.encode(x.flatten(2)).to_dense(), codes, **CLOSE)
    assert_close(ours.decode(ours.encode(x.flatten(2))), theirs.decode(codes).flatten(2), **CLOSE)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(
            (kind, options | {"apply_b_dec_to_input": centred})
            for centred in (True, False)
            for kind, options in [
                ("StandardSAE", {}),
                ("GatedSAE", {}),
                ("JumpReLUSAE", {}),
                ("TopKSAE", {"k": 5}),
                ("TopKSAE", {"k": 5, "rescale_acts_by_decoder_norm": True}),
            ]
        ),
        ("StandardSAE", {"reshape_activations": "hook_z"}),
        *(
            (kind, options | {"d_out": 24, "apply_b_dec_to_input": False})
            for kind, options in [
                ("Transcoder", {}),
                ("JumpReLUTranscoder", {}),
                ("TopKTranscoder", {"k": 5}),
            ]
        ),
    ],
)
def test_saelenss_files(tmp_path, kind, options):
    import sae_lens

    config = getattr(sae_lens, f"{kind}Config")(d_in=32, d_sae=96, **options)
    config.metadata.hook_name, config.metadata.hook_name_out = "a.hook_z", "b"
    theirs = shaken(getattr(sae_lens, kind)(config))
    theirs.save_model(tmp_path)
    heads = "reshape_activations" in options
    alike(Dictionary.load(tmp_path, "cpu"), theirs, X.unflatten(2, (4, 8)) if heads else X)


@pytest.mark.parametrize("kind", ["BatchTopK", "MatryoshkaBatchTopK"])
def test_saelenss_batch_recipes_arrive_as_it_saves_them_for_use(tmp_path, kind):
    import sae_lens

    more = {"matryoshka_widths": [32, 96]} if "Matr" in kind else {}
    config = getattr(sae_lens, f"{kind}TrainingSAEConfig")(32, 96, k=5, **more)
    training = shaken(getattr(sae_lens, f"{kind}TrainingSAE")(config))
    training.topk_threshold.fill_(1.5)
    training.save_inference_model(tmp_path)
    alike(Dictionary.load(tmp_path, "cpu"), sae_lens.SAE.load_from_disk(tmp_path))


def test_a_file_from_before_saelens_6_is_read_as_saelens_reads_it(tmp_path):
    import sae_lens
    from test_formats import saelens

    old = {"d_in": 32, "d_sae": 48, "dtype": "torch.float32", "hook_point": "blocks.0.hook_mlp_out"}
    for more in ({}, {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 3}}):
        saelens(tmp_path, **old | more)
        alike(Dictionary.load(tmp_path, "cpu"), sae_lens.SAE.load_from_disk(tmp_path))


@pytest.mark.parametrize("transcode", [False, True])
def test_sparsifys_files(tmp_path, transcode):
    from sparsify import SparseCoder, SparseCoderConfig

    theirs = shaken(
        SparseCoder(32, SparseCoderConfig(expansion_factor=3, k=5, transcode=transcode))
    )
    theirs.save_to_disk(tmp_path / "h.1.mlp")
    ours, out = Dictionary.load(tmp_path / "h.1.mlp", "cpu"), theirs(X[0])
    codes = torch.zeros(20, 96).scatter(1, out.latent_indices, out.latent_acts)
    assert_close(ours.encode(X[0]).to_dense(), codes, **CLOSE)
    assert_close(ours.decode(ours.encode(X[0])), out.sae_out, **CLOSE)
    sites = [str(tiny.model().site(site)) for site in (ours.site, ours.origin.target)]
    assert sites == ["mlp_in.1" if transcode else "mlp_out.1", "mlp_out.1"]
    for name, value in {"skip_connection": True, "activation": "groupmax"}.items():
        SparseCoder(32, SparseCoderConfig(k=4, **{name: value})).save_to_disk(tmp_path / name)
        with pytest.raises(UnmixError, match=name):
            Dictionary.load(tmp_path / name)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, real_model):
    from sae_lens.analysis.sae_transformer_bridge import SAETransformerBridge

    model, out = real_model("distilbert/distilgpt2"), tmp_path_factory.mktemp("trained") / "all"
    plans = {name: {"recipe": name} for name in RECIPES} | {
        "heads": {"site": "heads.5"},
        "transcoder": {"site": "mlp_in.5", "output_site": "mlp_out.5"},
    }
    text = unmix.Texts(demo_text()[0].documents[-30:])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("unmix.studies.budget.Budget.spliced", 128)
        patch.setattr("unmix.studies.budget.Budget.heldout", 1024)
        sizes = {"width": 256, "l0": 8, "tokens": "4k", "context": 32, "keep_outliers": True}
        found = unmix.train_many(model, text, plans, out=out, site="resid_pre.5", **sizes)
    ids = Corpus.open(out / "tokens").heldout.take([0, 1])[0]
    return model, found, ids, SAETransformerBridge.boot_transformers("distilgpt2", device="cpu")


@pytest.mark.parametrize("name", [*RECIPES, "heads", "transcoder"])
@torch.no_grad()
def test_our_exports_have_the_same_codes_and_spliced_loss_in_saelens(trained, tmp_path, name):
    import sae_lens

    model, found, ids, lens = trained
    ours = found[name].dictionary
    unmix.export(found[name].folder, format="saelens", out=tmp_path / "sae")
    theirs, h = sae_lens.SAE.load_from_disk(tmp_path / "sae"), model.capture(ids, ours.site)[:, 1:]
    assert theirs.cfg.metadata.model_name == "distilgpt2" and theirs.cfg.metadata.context_size == 32
    alike(ours.to("cpu"), theirs, h.cpu().unflatten(2, (12, 64)) if name == "heads" else h.cpu())

    def loss(logits):
        return float(torch.nn.functional.cross_entropy(logits[:, :-1].mT.cpu(), ids[:, 1:]))

    # SAELens replaces BOS too, so here we do.
    read = model.capture(ids, ours.site)
    with model.edit(unmix.Apply(ours.origin.target, lambda _: ours.decode(ours.encode(read)))):
        expected = loss(model.logits(ids))
    assert abs(expected - loss(model.logits(ids))) > 0.01
    assert loss(lens.run_with_saes(ids, saes=[theirs])) == pytest.approx(expected, abs=1e-3)
