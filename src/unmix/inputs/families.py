"""Where each kind of site lives in each architecture. A new family is a new row here."""

from dataclasses import dataclass, replace
from functools import partial


@dataclass(frozen=True)
class Family:
    """`blocks` and `final_norm` are paths from the base model; the rest are paths from a block.

    An encoder that normalises the stream itself, after each sublayer, has no `final_norm`.
    If attention follows the mask it is given and nothing else, texts can share their beginnings.
    """

    blocks: str
    final_norm: str | None
    attn_out: str
    mlp_out: str
    attn_projection: str
    mlp_projection: str
    mlp: str = "mlp"
    normalises_outputs: bool = False
    takes_any_mask: bool = False

    def locate(self, kind: str) -> tuple[str, bool]:
        """The module inside a block, and whether the site is its input rather than its output."""
        return {
            "resid_pre": ("", True),
            "resid_post": ("", False),
            "attn_out": (self.attn_out, False),
            "mlp_in": (self.mlp, True),
            "mlp_out": (self.mlp_out, False),
            "mlp_hidden": (self.mlp_projection, True),
            "heads": (self.attn_projection, True),
        }[kind]


_DECODER = partial(Family, takes_any_mask=True)
_LLAMA = _DECODER("layers", "norm", "self_attn", "mlp", "self_attn.o_proj", "mlp.down_proj")
# From Gemma 2 on, each sublayer's output is normalised before it joins the residual stream.
_GEMMA = replace(
    _LLAMA,
    attn_out="post_attention_layernorm",
    mlp_out="post_feedforward_layernorm",
    normalises_outputs=True,
)
_BERT = Family(
    "encoder.layer",
    final_norm=None,
    attn_out="attention.output.dense",
    mlp_out="output.dense",
    attn_projection="attention.output.dense",
    mlp_projection="output.dense",
    mlp="intermediate",
)

# Keyed by the `model_type` of the model's config.
FAMILIES = {
    "gpt_neo": Family("h", "ln_f", "attn", "mlp", "attn.attention.out_proj", "mlp.c_proj"),
    "gpt2": _DECODER("h", "ln_f", "attn", "mlp", "attn.c_proj", "mlp.c_proj"),
    "gpt_neox": _DECODER(
        "layers", "final_layer_norm", "attention", "mlp", "attention.dense", "mlp.dense_4h_to_h"
    ),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "gemma": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "gemma3": replace(_GEMMA, blocks="language_model.layers", final_norm="language_model.norm"),
    "bert": _BERT,
    "roberta": _BERT,
    "xlm-roberta": _BERT,
    "distilbert": Family(
        "transformer.layer", None, "attention", "ffn", "attention.out_lin", "ffn.lin2", "ffn"
    ),
}
