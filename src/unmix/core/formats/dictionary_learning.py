"""dictionary_learning, which SAEBench's suites use: ae.pt and config.json."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmix.core import ops
from unmix.core.formats.foreign import Foreign, hub_name, only, read_json, refuse

_LINEAR = ("encoder.weight", "encoder.bias", "decoder.weight")
_PLAIN = ("W_enc", "b_enc", "W_dec", "b_dec")
# Each class's encoder, encoder bias, decoder and decoder bias, and whether it centres its input.
CLASSES = {
    "AutoEncoder": ((*_LINEAR, "bias"), True),
    "AutoEncoderNew": ((*_LINEAR, "decoder.bias"), False),
    "AutoEncoderTopK": ((*_LINEAR, "b_dec"), True),
    "BatchTopKSAE": ((*_LINEAR, "b_dec"), True),
    "MatryoshkaBatchTopKSAE": (_PLAIN, True),
    "JumpReluAutoEncoder": (_PLAIN, False),
    "GatedAutoEncoder": (("encoder.weight", "gate_bias", "decoder.weight", "decoder_bias"), True),
}


def read(file: Path) -> Foreign:
    config = read_json(file.with_name("config.json"))
    trainer, buffer = config["trainer"], config.get("buffer", {})
    if (named := trainer["dict_class"]) not in CLASSES:
        raise refuse(f"dictionary_learning's class {named}")
    names, centred = CLASSES[named]
    stored = torch.load(file, "cpu", weights_only=True)  # tensors and plain values, never code
    t = only(stored.get("ae", stored), *names, "k", "threshold", "group_sizes", "r_mag", "mag_bias")
    encoder, bias, decoder, decoder_bias = (t[name] for name in names)
    encoder, decoder = (encoder.T, decoder) if names is _PLAIN else (encoder, decoder.T)
    k, threshold = _rule(named, t, trainer, bias)
    if named == "GatedAutoEncoder":
        encoder, bias, threshold = ops.ungated(encoder, bias, t["r_mag"], t["mag_bias"])
    found = Foreign(
        f"dictionary_learning {named}",
        *(encoder.contiguous(), bias, decoder.contiguous(), decoder_bias, k, threshold),
        model=hub_name(trainer.get("lm_name")),
        site=_site(trainer) if buffer.get("io", "out") == "out" else None,
        context=buffer.get("ctx_len"),
    ).centred(centred)
    if named == "AutoEncoder":
        found = found.with_unit_decoder()
    # A backup from the middle of training still expects normalised activations.
    return found.scaled(1 / stored["norm_factor"]) if stored.get("norm_factor") else found


def _rule(
    named: str, t: dict[str, Tensor], trainer: dict[str, Any], bias: Tensor
) -> tuple[int | None, Tensor | None]:
    """A threshold of −1 has not been estimated yet."""
    threshold = t.get("threshold", torch.zeros(()))
    if named == "AutoEncoderTopK" or ("TopK" in named and threshold < 0):
        return int(t["k"] if "k" in t else trainer["k"]), None
    return None, threshold.relu().expand_as(bias).clone()


def _site(trainer: dict[str, Any]) -> str | None:
    """The submodule's name is free text. None unless it is plainly a block's output."""
    name, layer = trainer.get("submodule_name") or "resid_post", trainer.get("layer")
    plain = layer is not None and re.fullmatch(r"resid(_post|_out)?(_layer)?_?\d*", name)
    return f"resid_post.{layer}" if plain else None
