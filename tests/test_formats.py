"""Importing and exporting. test_peers.py checks the same against the real packages."""

import gzip
import json
import pickle
from dataclasses import replace

import duckdb
import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

import unmix
from unmix import Dictionary, Survey, UnmixError

M, N = 48, tiny.N
_random = torch.Generator().manual_seed(0)
W_ENC, W_DEC, X = (torch.randn(shape, generator=_random) for shape in [(N, M), (M, N), (50, N)])
B_ENC, OTHER, R, B_DEC = (torch.randn(size, generator=_random) for size in (M, M, M, N))
PLAIN = {"W_enc": W_ENC, "b_enc": B_ENC, "W_dec": W_DEC, "b_dec": B_DEC}
LINEAR = {"encoder.weight": W_ENC.T, "encoder.bias": B_ENC, "decoder.weight": W_DEC.T}
Z, CENTRED = X @ W_ENC + B_ENC, (X - B_DEC) @ W_ENC + B_ENC


def largest(z, k):
    return z.relu() * (z >= z.topk(k).values[:, -1:])


def saelens(folder, tensors=PLAIN, **cfg):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: t.contiguous() for name, t in tensors.items()}, folder / "sae_weights.safetensors"
    )
    (folder / "cfg.json").write_text(json.dumps(cfg))
    return folder


def agrees(path, codes, again=None, **options):
    sae = Dictionary.load(path, "cpu", **options)
    assert_close(sae.encode(X).to_dense(), codes, atol=1e-4, rtol=1e-4)
    wanted = codes @ W_DEC + B_DEC if again is None else again
    assert_close(sae.decode(sae.encode(X)), wanted, atol=1e-3, rtol=1e-4)
    return sae


def test_an_old_topk_file_says_standard_and_is_centred_unless_it_says_not(tmp_path):
    old = {
        "architecture": "standard",
        "activation_fn_str": "topk",
        "activation_fn_kwargs": {"k": 5},
    }
    sae = agrees(saelens(tmp_path, hook_name="blocks.2.attn.hook_z", **old), largest(CENTRED, 5))
    assert str(sae.site) == "heads.2"
    agrees(saelens(tmp_path, apply_b_dec_to_input=False, **old), largest(Z, 5))


def test_a_scale_outside_the_weights_is_folded_in_or_asked_for(tmp_path):
    saelens(tmp_path, normalize_activations="expected_average_only_in")
    codes = ((3 * X - B_DEC) @ W_ENC + B_ENC).relu()
    with pytest.raises(UnmixError, match="Pass --scale"):
        Dictionary.load(tmp_path)
    agrees(tmp_path, codes, (codes @ W_DEC + B_DEC) / 3, scale=3)
    (tmp_path / "activation_scaler.json").write_text('{"scaling_factor": 3}')
    agrees(tmp_path, codes, (codes @ W_DEC + B_DEC) / 3)
    with pytest.raises(UnmixError, match="leave out --scale"):
        Dictionary.load(tmp_path, scale=3)


def test_the_first_gpt2_dictionaries_saw_no_mean(tmp_path):
    place = {"model_name": "gpt2-small", "hook_point": "blocks.1.hook_resid_pre"}
    codes = ((X - X.mean(1, keepdim=True) - B_DEC) @ W_ENC + B_ENC).relu()
    assert agrees(saelens(tmp_path, **place), codes).origin.mean_free
    agrees(saelens(tmp_path, **place | {"model_name": "gemma-2b"}), CENTRED.relu())


def test_gemma_scope_is_placed_by_its_path(tmp_path):
    folder = tmp_path / "gemma-scope-2b-pt-mlp/layer_20/width_16k/average_l0_71"
    folder.mkdir(parents=True)
    np.savez(folder / "params.npz", threshold=OTHER.abs(), **PLAIN)
    assert str(agrees(folder / "params.npz", Z * (OTHER.abs() < Z)).site) == "mlp_out.20"
    with pytest.raises(UnmixError, match=r"1 folder.*layer_20/width_16k/average_l0_71"):
        Dictionary.load(tmp_path / "gemma-scope-2b-pt-mlp")


GATE = {"gate_bias": B_ENC, "mag_bias": OTHER, "r_mag": R, "decoder_bias": B_DEC}
TOP = {"b_dec": B_DEC, "k": torch.tensor(5), "threshold": torch.tensor(2.0)}


@pytest.mark.parametrize(
    ("name", "state", "codes"),
    [
        ("AutoEncoder", LINEAR | {"bias": B_DEC}, CENTRED.relu()),
        ("AutoEncoderNew", LINEAR | {"decoder.bias": B_DEC}, Z.relu()),
        ("AutoEncoderTopK", LINEAR | TOP, largest(CENTRED, 5)),
        ("BatchTopKSAE", LINEAR | TOP, CENTRED * (CENTRED > 2)),
        ("BatchTopKSAE", LINEAR | TOP | {"threshold": torch.tensor(-1.0)}, largest(CENTRED, 5)),
        ("MatryoshkaBatchTopKSAE", PLAIN | TOP, CENTRED * (CENTRED > 2)),
        ("JumpReluAutoEncoder", PLAIN | {"threshold": OTHER}, Z.relu() * (Z > OTHER)),
        (
            "GatedAutoEncoder",
            {"encoder.weight": W_ENC.T, "decoder.weight": W_DEC.T} | GATE,
            (CENTRED > 0) * (R.exp() * (CENTRED - B_ENC) + OTHER).relu(),
        ),
    ],
)
def test_dictionary_learning(tmp_path, name, state, codes):
    (tmp_path / "config.json").write_text(json.dumps({"trainer": {"dict_class": name, "layer": 3}}))
    for stored in (state, {"step": 9, "ae": state}):
        torch.save(stored, tmp_path / "ae.pt")
        gain = W_DEC.norm(dim=1) if name == "AutoEncoder" else 1
        assert str(agrees(tmp_path, codes * gain, codes @ W_DEC + B_DEC).site) == "resid_post.3"


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (tmp_path / "config.json").write_text('{"trainer": {"dict_class": "AutoEncoder"}}')
    torch.save({"bias": Touch()}, tmp_path / "ae.pt", pickle_protocol=pickle.HIGHEST_PROTOCOL - 3)
    with pytest.raises(UnmixError, match="would run code"):
        Dictionary.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("tensors", "cfg", "message"),
    [
        (PLAIN, {"architecture": "matching_pursuit"}, "architecture matching_pursuit"),
        (PLAIN, {"normalize_activations": "layer_norm"}, "normalize_activations = layer_norm"),
        (PLAIN, {"activation_fn_str": "tanh-relu"}, "tanh-relu"),
        (PLAIN, {"metadata": {"hook_head_index": 0}}, "single attention head"),
        (PLAIN, {"architecture": "topk", "k": 99}, "its k is 99"),
        (PLAIN | {"log_threshold": OTHER}, {"architecture": "jumprelu"}, "tensor log_threshold"),
        (PLAIN, {"architecture": "gated"}, "tensor b_enc"),
        ({"W_enc": W_ENC}, {}, "it has no 'W_dec'"),
        (PLAIN | {"b_enc": B_DEC.clone()}, {"apply_b_dec_to_input": False}, "shapes do not fit"),
        (PLAIN | {"b_enc": B_ENC / 0}, {}, "NaN or infinity"),
    ],
)
def test_other_kinds_are_refused_by_name(tmp_path, tensors, cfg, message):
    with pytest.raises(UnmixError, match=message):
        Dictionary.load(saelens(tmp_path, tensors, **cfg))


def test_a_hub_repository_is_read_through_the_hubs_cache(tmp_path, monkeypatch):
    repository = tmp_path / "models--owner--saes"
    saelens(repository / "snapshots" / ("a" * 40) / "layer/wide")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    agrees("owner/saes/layer/wide", CENTRED.relu())
    with pytest.raises(UnmixError, match="no dictionary at owner/other/layer"):
        Dictionary.load("owner/other/layer")


@pytest.fixture
def exported(finished, tmp_path):
    return unmix.export(finished.report.parent, format="saelens", out=tmp_path / "theirs").path


def test_an_import_is_a_run_like_any_other(
    command, exported, finished, model_folder, text_file, pairs_file, tmp_path
):
    rows = [{"index": str(i), "description": f"<b>about {i}", "layer": "1-res"} for i in (7, 3, 7)]
    (labels := tmp_path / "batch-0.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, rows)).encode())
    )
    out, inputs = tmp_path / "run", ["--model", model_folder, "--text", text_file]
    flags = "--out", out, "--tokens", "60k", "--labels", labels, "--json"
    found = json.loads(command("import", exported, *inputs, *flags))
    assert found["fvu"] == pytest.approx(finished.fvu, rel=1e-4) and found["imported"]
    assert found["heldout"]["loss"] == finished.to_dict()["heldout"]["loss"]
    assert unmix.survey(out).survey.counts.equal(Survey.load(finished.report.parent).counts)
    scoring = {"judge": tiny.WordJudge(), "pairs": pairs_file, "questions": 300}
    assert unmix.evaluate(out, **scoring).scores == finished.scores
    page = unmix.report(out).read_text("utf-8")
    assert "An imported SAELens topk" in page and "Labels by Neuronpedia: 2" in page
    latent = int(Survey.load(out).counts.argmax())
    assert unmix.generate(model_folder, "a", edit=out, latent=latent).samples
    unmix.survey(out, tokens="4k", out=tmp_path / "second")
    assert "Labels by Neuronpedia: 2" in unmix.report(tmp_path / "second").read_text("utf-8")


def test_a_probe_follows_an_imports_precision_and_bos_rule(
    exported, model_folder, text_file, tmp_path
):
    cfg = json.loads((exported / "cfg.json").read_text())
    cfg["metadata"]["prepend_bos"] = False
    (exported / "cfg.json").write_text(json.dumps(cfg))
    given = {"model": model_folder, "text": text_file, "dtype": "bfloat16"}
    assert not unmix.import_(exported, out=tmp_path / "run", **given).origin.bos
    probed = unmix.probe(
        model_folder, tiny.labelled(200), dictionary=tmp_path / "run", out=tmp_path / "p"
    )
    assert probed.kind == "sparse"


def test_without_text_it_is_checked_on_our_own_and_a_survey_needs_some(
    exported, model_folder, text_file, tmp_path, monkeypatch
):
    monkeypatch.setattr("unmix.studies.importing.built_in", lambda _: tiny.documents(480, 5, 9))
    monkeypatch.setattr("unmix.studies.importing.read_pairs", list)
    found = unmix.import_(exported, model=model_folder, out=tmp_path / "run")
    assert found.input == "built-in text" and found.fvu < found.heldout_baseline.fvu.value
    with pytest.raises(UnmixError, match="keeps no text"):
        unmix.survey(tmp_path / "run")
    assert unmix.survey(tmp_path / "run", text_file, tokens="9k").tokens > 8000


def test_a_dictionary_that_does_not_fit_is_refused_and_nothing_is_written(
    exported, model_folder, text_file, tmp_path
):
    given = {"text": text_file, "out": tmp_path / "run"}
    with pytest.raises(UnmixError, match=r"(?s)does not fit: at mlp_out.2.*Try --site resid_p"):
        unmix.import_(exported, model=model_folder, site="mlp_out.2", **given)
    with pytest.raises(UnmixError, match="does not fit"):
        unmix.import_(exported, model=tiny.model(seed=1), **given)
    with pytest.raises(UnmixError, match=r"has width 32, and mlp_hidden.1 of tiny has 48"):
        unmix.import_(exported, model=model_folder, site="mlp_hidden.1", **given)
    with pytest.raises(UnmixError, match="Pass --model"):
        unmix.import_(saelens(tmp_path / "bare"), **given)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("index,description\n256.0,a", "labels latent 256,"),
        ("index,description\n,a", "index '' is no latent"),
        ("index,description,layer\n1,a,3-res\n2,b,4-res", "mix dictionaries: 3-res, 4-res"),
        ("id,text\n1,a", "index, description"),
    ],
)
def test_another_dictionarys_labels_are_refused(exported, tmp_path, table, message):
    (tmp_path / "labels.csv").write_text(table)
    with pytest.raises(UnmixError, match=message):
        unmix.import_(exported, labels=tmp_path / "labels.csv", out=tmp_path / "run")


@pytest.mark.parametrize("threshold", [None, 0.0, 0.5])
@pytest.mark.parametrize("output", [None, "mlp_out.1"])
def test_an_export_comes_back_the_same(tmp_path, threshold, output):
    sae = tiny.dictionary(
        site=unmix.Site("mlp_in", 1), output_site=output and unmix.Site.parse(output)
    )
    if threshold is not None:
        sae = replace(sae, k=None, threshold=torch.full_like(sae.encoder_bias, threshold))
    again = Dictionary.load(unmix.export(sae, format="saelens", out=tmp_path / "a").path)
    assert again.digest == sae.digest


def test_parquet_holds_the_statistics_labels_and_examples(command, folder, tmp_path):
    survey = Survey.load(folder)
    latent = int(survey.counts.argmax())
    labels = unmix.explain(folder, [latent]).labels
    command("export", folder, "--format", "parquet", "--out", out := tmp_path / "it's [1]")

    def rows(name, query):
        copy = (out / f"{name}.parquet").rename(tmp_path / f"{name}.parquet")
        return duckdb.read_parquet(str(copy)).query("t", query).fetchall()

    features = rows("features", "SELECT count, fires_on FROM t ORDER BY latent")
    assert features == [(int(survey.counts[i]), survey.fires_on(i)) for i in range(256)]
    top = rows("examples", f"SELECT text FROM t WHERE latent = {latent} AND kind = 'top'")
    assert top == [(example.text,) for example in survey.top(latent)] != []
    assert rows("labels", "SELECT label FROM t") == [(one.text,) for one in labels]
    assert "exists already" in command(
        "export", folder, "--format", "saelens", "--out", out, status=2
    )
