"""SAELens: cfg.json and sae_weights.safetensors, from version 6 or before."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from unmix.core import ops
from unmix.core.formats.foreign import Foreign, hub_name, lens_name, only, read_json, refuse
from unmix.core.site import KINDS, Site

# The architectures, and their tensors besides W_enc, W_dec and b_dec.
TENSORS = {
    "standard": ["b_enc"],
    "topk": ["b_enc"],
    "jumprelu": ["b_enc", "threshold"],
    "gated": ["b_gate", "b_mag", "r_mag"],
}
TRANSCODERS = {
    "transcoder": "standard",
    "topk_transcoder": "topk",
    "jumprelu_transcoder": "jumprelu",
}


def read(file: Path) -> Foreign:
    cfg = read_json(file.with_name("cfg.json"))
    cfg |= cfg.get("metadata") or {}  # before version 6, it is all at the top
    named, k = _architecture(cfg)
    kind, tensors = TRANSCODERS.get(named, named), load_file(file)
    # Some old files multiply the codes by this before decoding.
    gain = tensors.pop("scaling_factor", tensors.pop("finetuning_scaling_factor", torch.ones(1)))
    t = only(tensors, "W_enc", "W_dec", "b_dec", *TENSORS[kind])
    encoder, decoder = t["W_enc"].T.contiguous(), t["W_dec"] * gain.float()[:, None]
    bias, threshold = t["b_gate" if kind == "gated" else "b_enc"], None
    if kind == "gated":
        encoder, bias, threshold = ops.ungated(encoder, bias, t["r_mag"], t["b_mag"])
    elif kind != "topk":
        threshold = t.get("threshold", torch.zeros_like(bias)).relu()
    found = Foreign(
        f"SAELens {named}",
        *(encoder, bias, decoder, t["b_dec"], k, threshold),
        model=hub_name(cfg.get("model_name")),
        site=cfg.get("hook_name") or cfg.get("hook_point"),
        output_site=(cfg.get("hook_name_out") or "") if named in TRANSCODERS else None,
        context=cfg.get("context_size"),
        bos=cfg.get("prepend_bos") is not False,
    ).centred(cfg.get("apply_b_dec_to_input", named not in TRANSCODERS))
    if k and cfg.get("rescale_acts_by_decoder_norm"):
        found = found.with_unit_decoder()
    found = _normalised(found, cfg.get("normalize_activations"), file)
    return found.without_mean() if _saw_no_mean(found, cfg) else found


def _architecture(cfg: dict[str, Any]) -> tuple[str, int | None]:
    """An older TopK file says "standard", and only its activation function tells."""
    named, k = cfg.get("architecture", "standard"), cfg.get("k")
    function = cfg.get("activation_fn_str") or cfg.get("activation_fn") or "relu"
    if function == "topk":
        options = cfg["activation_fn_kwargs"]
        named, k = "abstopk" if options.get("signed") else "topk", options["k"]
    elif function != "relu":
        raise refuse(f"SAELens's activation function {function}")
    if named not in (*TENSORS, *TRANSCODERS):
        raise refuse(f"SAELens's architecture {named}")
    if any(cfg.get(key) is not None for key in ("hook_head_index", "hook_point_head_index")):
        raise refuse("a dictionary of a single attention head")
    return named, k if named.startswith("topk") else None


def _normalised(found: Foreign, how: object, file: Path) -> Foreign:
    if how in (None, False, "none"):
        return found
    if how not in (True, "expected_average_only_in"):
        raise refuse(f"SAELens's normalize_activations = {how}")
    scaler = file.with_name("activation_scaler.json")
    scale = read_json(scaler)["scaling_factor"] if scaler.exists() else None
    return found.scaled(scale) if scale else replace(found, needs_scale=True)


def _saw_no_mean(found: Foreign, cfg: dict[str, Any]) -> bool:
    """TransformerLens can centre the stream of a model with LayerNorm. The first versions of
    SAELens, which say `hook_point`, had it do so and did not record it."""
    stated = (cfg.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights")
    layer_norm = any(name in (found.model or "").lower() for name in ("gpt2", "pythia"))
    centred = "hook_point" in cfg if stated is None else stated
    return centred and layer_norm and Site.parse(found.site or "").in_stream


def write(ours: Foreign, folder: Path) -> None:
    """With nothing left to fold: it takes the model's raw activations."""
    tensors = {"W_enc": ours.encoder.T, "b_enc": ours.encoder_bias}
    tensors |= {"W_dec": ours.decoder, "b_dec": ours.decoder_bias}
    kind = "topk" if ours.k else "standard"
    if ours.threshold is not None and ours.threshold.any():
        kind, tensors["threshold"] = "jumprelu", ours.threshold
    sites = [Site.parse(site) for site in (ours.site, ours.output_site) if site]
    hooks = [f"blocks.{s.layer}.{KINDS[s.name]}" if s.layer is not None else s.name for s in sites]
    metadata = {
        "sae_lens_version": "6.0.0",  # without it, SAELens drops the rest
        "model_name": ours.model and lens_name(ours.model),
        **dict(zip(("hook_name", "hook_name_out"), hooks, strict=False)),
        "context_size": ours.context,
        "prepend_bos": ours.bos,
        "model_from_pretrained_kwargs": {"center_writing_weights": ours.mean_free},
    }
    cfg = {
        "architecture": kind,
        "d_in": ours.encoder.shape[1],
        "d_sae": len(ours.encoder),
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        "reshape_activations": "hook_z" if sites and sites[0].name == "heads" else "none",
        "metadata": metadata,
    }
    if ours.k:  # rescaling by norms of 1 changes nothing, and SAEDashboard fails without it
        cfg |= {"k": ours.k, "rescale_acts_by_decoder_norm": ours.unit_decoder}
    if ours.output_site:
        named = next(name for name, plain in TRANSCODERS.items() if plain == kind)
        cfg |= {"architecture": named, "d_out": ours.decoder.shape[1]}
    (folder / "cfg.json").write_text(json.dumps(cfg, indent=1), "utf-8")
    save_file(
        {k: t.cpu().contiguous() for k, t in tensors.items()}, folder / "sae_weights.safetensors"
    )
