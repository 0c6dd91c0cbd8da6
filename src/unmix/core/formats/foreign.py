"""What every format is read into, and the ways in which their conventions are folded away."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from unmix.core.errors import UnmixError

# TransformerLens's short names, by how they start, and their owners on the hub.
_OWNERS = {
    "gpt2": "openai-community",
    "distilgpt2": "distilbert",
    "pythia-": "EleutherAI",
    "gemma-": "google",
}


@dataclass(frozen=True)
class Foreign:
    """The weights as `Dictionary` has them, and what the files say of their origin."""

    kind: str
    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor
    k: int | None = None
    threshold: Tensor | None = None
    model: str | None = None
    site: str | None = None
    output_site: str | None = None  # "" for a transcoder that does not name it
    context: int | None = None
    bos: bool = True
    l0: float | None = None  # as published
    mean_free: bool = False
    needs_scale: bool = False

    def check(self) -> None:
        width, n = self.decoder.shape
        each = [self.encoder_bias] + ([] if self.threshold is None else [self.threshold])
        fits = self.encoder.ndim == 2 and len(self.encoder) == width and width * n > 0
        if not fits or self.decoder_bias.shape != (n,) or {t.shape for t in each} != {(width,)}:
            raise ValueError("its tensors' shapes do not fit together")
        if not all(
            t.sum().isfinite() for t in (self.encoder, self.decoder, self.decoder_bias, *each)
        ):
            raise ValueError("its weights hold NaN or infinity")
        if self.threshold is None and not (type(self.k) is int and 0 < self.k <= width):
            raise ValueError(f"its k is {self.k}")

    def centred(self, centred: bool = True) -> Self:
        """It subtracted the decoder's bias from its input."""
        if not centred:
            return self
        return replace(self, encoder_bias=self.encoder_bias - self.encoder @ self.decoder_bias)

    def scaled(self, scale: float) -> Self:
        """It was trained on scale · h."""
        return replace(
            self,
            encoder=self.encoder * scale,
            decoder=self.decoder / scale,
            decoder_bias=self.decoder_bias / scale,
        )

    @property
    def unit_decoder(self) -> bool:
        return bool((self.decoder.norm(dim=1) - 1).abs().max() < 1e-5)

    def with_unit_decoder(self) -> Self:
        """Its tool multiplies the pre-activations by the decoder's norms, and divides them out."""
        if self.unit_decoder:
            return self
        norms = self.decoder.norm(dim=1, keepdim=True).clamp(min=1e-30)
        return replace(
            self,
            encoder=self.encoder * norms,
            encoder_bias=self.encoder_bias * norms[:, 0],
            decoder=self.decoder / norms,
        )

    def without_mean(self) -> Self:
        """Its input had each token's mean over dimensions removed."""
        encoder = self.encoder - self.encoder.mean(1, keepdim=True)
        return replace(self, encoder=encoder, mean_free=True)


def read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8-sig"))


def only(tensors: dict[str, Tensor], *names: str) -> dict[str, Tensor]:
    """In float32. A tensor that we do not know of may change what the others mean."""
    if extra := sorted(set(tensors) - set(names)):
        raise UnmixError(f"unmix cannot import a dictionary with the tensor {extra[0]}.")
    return {name: tensor.float() for name, tensor in tensors.items()}


def refuse(what: str) -> UnmixError:
    return UnmixError(f"unmix cannot import {what}. docs/formats.md lists the kinds that it can.")


def hub_name(name: str | None) -> str | None:
    name = "gpt2" if name == "gpt2-small" else name
    owners = (owner for start, owner in _OWNERS.items() if name and name.startswith(start))
    return next((f"{owner}/{name}" for owner in owners), name)


def lens_name(name: str) -> str:
    return name.removeprefix("openai-community/").removeprefix("distilbert/")
