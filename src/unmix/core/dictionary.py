"""The one class that every recipe, and every baseline, becomes."""

import hashlib
import operator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import ops, store
from unmix.core.codes import Codes
from unmix.core.direction import Direction, ModelId
from unmix.core.errors import UnmixError
from unmix.core.hardware import fast_dtype, pick_device
from unmix.core.site import Site

FILE = "dictionary.safetensors"


@dataclass(frozen=True)
class Origin:
    """The activations that a dictionary is meant for.

    A transcoder reads `site` and predicts another `output_site`. Tokens whose norm exceeds `cutoff`
    at the one, or `output_cutoff` at the other, are outliers: never trained on, scored or replaced.
    """

    model: ModelId | None = None
    site: Site | None = None
    output_site: Site | None = None
    context: int | None = None
    bos: bool = True
    cutoff: float | None = None
    output_cutoff: float | None = None

    @property
    def transcodes(self) -> bool:
        return self.output_site not in (None, self.site)

    @property
    def target(self) -> Site | None:
        """The site that the decoder writes to."""
        return self.output_site or self.site

    def usual(self, h: Tensor, output: Tensor | None = None) -> Tensor:
        """Which tokens of h [..., n] are not outliers, there or in a transcoder's `output`."""
        usual = h.norm(dim=-1) <= (self.cutoff or torch.inf)
        if output is not None and self.output_cutoff:
            usual &= output.norm(dim=-1) <= self.output_cutoff
        return usual


@dataclass(frozen=True)
class Header:
    k: int | None
    recipe: str
    origin: Origin


@dataclass(frozen=True, eq=False, repr=False)
class Dictionary:
    """z = h @ encoder.T + encoder_bias;  h ≈ codes @ decoder + decoder_bias.

    The codes are the positive entries among each token's `k` largest z, or else the entries above
    their latent's `threshold`. Both matrices are [width, n]. Scale and centring are folded in, so
    h is the model's raw activation. A transcoder decodes to its output site's activation instead.
    """

    encoder: Tensor
    encoder_bias: Tensor
    decoder: Tensor
    decoder_bias: Tensor
    k: int | None = None
    threshold: Tensor | None = None
    recipe: str = "custom"
    origin: Origin = Origin()

    def __post_init__(self) -> None:
        if (self.k is None) == (self.threshold is None):
            raise UnmixError("A dictionary needs either k or a threshold for each latent.")

    @property
    def width(self) -> int:
        return len(self.encoder)

    @property
    def site(self) -> Site:
        if self.origin.site is None:
            raise UnmixError(
                "This dictionary was trained on a file of activations, so it has no model or site."
                "\nTrain with a model and --text to survey, evaluate or edit with it."
            )
        return self.origin.site

    def encode(self, h: Tensor, *, fast: bool = False) -> Codes:
        """Sparse codes [..., width] for activations [..., n]. Gradients flow back to h.

        `fast` selects in bfloat16 where the hardware has it: values are then good to about 1%,
        and a near tie may go the other way.
        """
        if h.shape[-1] != self.encoder.shape[1]:
            raise UnmixError(
                f"This dictionary reads activations of width {self.encoder.shape[1]}, but these "
                f"have width {h.shape[-1]}. It was trained at {self.origin.site or 'no site'}."
            )
        x = h.reshape(-1, h.shape[-1]).to(self.encoder)
        if not x.sum().isfinite():
            raise UnmixError("Cannot encode activations that hold NaN or infinity.")
        bias, dtype = self.encoder_bias, fast_dtype(x.device) if fast else x.dtype
        if dtype != x.dtype and len(x):  # a large mean would use up bfloat16's eight bits
            centre = x.detach().mean(0)
            x, bias = x - centre, bias + self.encoder @ centre
        if self.threshold is not None:
            codes = ops.above(x, self.encoder.to(dtype), bias, self.threshold)
        else:
            assert self.k is not None
            codes = ops.top_k(x, self.encoder.to(dtype), bias, self.k)
        codes = ops.attach(codes, x, self.encoder, bias)
        return Codes(replace(codes.pattern, shape=(*h.shape[:-1], self.width)), codes.values)

    def decode(self, codes: Codes | Tensor) -> Tensor:
        """Activations [..., n] from sparse or dense codes [..., width]."""
        if codes.shape[-1] != self.width:
            raise UnmixError(f"These codes have {codes.shape[-1]} latents, not {self.width}.")
        if isinstance(codes, Tensor):
            return codes.to(self.decoder) @ self.decoder + self.decoder_bias
        shape = (*codes.shape[:-1], self.decoder.shape[1])
        return ops.decode(codes, self.decoder).view(shape) + self.decoder_bias

    def __len__(self) -> int:
        return self.width

    def __getitem__(self, latent: int) -> Direction:
        """A latent's direction: it reads the pre-activation and writes the decoder row."""
        if not 0 <= (i := operator.index(latent)) < self.width:
            raise IndexError(f"There is no latent {i}: they run from 0 to {self.width - 1}.")
        origin = self.origin
        return Direction(
            origin.target,
            self.encoder[[i]],
            self.decoder[[i]],
            self.encoder_bias[[i]],
            f"latent {i}",
            origin.model,
        )

    @cached_property
    def digest(self) -> str:
        """Equal for dictionaries that are the same, so that work on one can serve for both."""
        hashed = hashlib.sha256(repr((self.k, self.origin)).encode())
        for tensor in self.tensors().values():
            hashed.update(tensor.detach().cpu().contiguous().numpy().data)
        return hashed.hexdigest()

    def neighbours(self, count: int) -> tuple[Tensor, Tensor]:
        """Each latent's closest others by decoder cosine; see `ranked` for the two tensors."""
        unit = F.normalize(self.decoder, dim=1)
        cosines, latents = ops.ranked(unit, unit, min(count + 1, self.width))
        itself = latents == torch.arange(self.width)[:, None]
        others = itself.int().argsort(dim=1, stable=True)[:, :-1]
        return cosines.gather(1, others), latents.gather(1, others)

    def thresholded(self, sample: Tensor, l0: float) -> "Dictionary":
        """A copy with the one threshold at which `l0` latents fire on the average sample token.

        Exact: it lies between the (l0 · N)-th and the next largest z of the N tokens.
        """
        wanted = round(l0 * len(sample))
        floor, pool = sample.new_zeros(()), sample.new_zeros(0)
        for part in sample.split(max(1, 2**22 // self.width)):
            pool = torch.cat([pool, ops.above(part, self.encoder, self.encoder_bias, floor).values])
            if len(pool) > 2 * wanted:
                pool = pool.topk(wanted + 1, sorted=False).values
                floor = pool.min()
        ordered = F.pad(pool, (0, wanted + 1)).topk(wanted + 1).values
        return replace(self, k=None, threshold=ordered[-2:].mean().repeat(self.width))

    def with_unit_decoder(self) -> "Dictionary":
        """The same reconstructions from decoder rows of length 1. For thresholds, not for k."""
        assert self.threshold is not None
        lengths = self.decoder.norm(dim=1)
        return replace(
            self,
            encoder=self.encoder * lengths[:, None],
            encoder_bias=self.encoder_bias * lengths,
            threshold=self.threshold * lengths,
            decoder=F.normalize(self.decoder, dim=1),
        )

    def to(self, device: str | torch.device) -> "Dictionary":
        moved = {name: tensor.to(device) for name, tensor in self.tensors().items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def save(self, path: str | Path) -> None:
        """Write a .safetensors file, or dictionary.safetensors inside a folder."""
        store.save_tensors(store.tensor_file(path, FILE), self.tensors(), self.header)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None) -> "Dictionary":
        """Read a run folder's dictionary or a saved file, to the accelerator if there is one."""
        if not store.tensor_file(path, FILE).exists():
            raise UnmixError(f"There is no dictionary at {path}. `unmix train` makes one.")
        return cls.of(*store.load_tensors(store.tensor_file(path, FILE), Header)).to(
            pick_device(device)
        )

    @classmethod
    def of(cls, tensors: dict[str, Tensor], header: Header) -> "Dictionary":
        return cls(**tensors, k=header.k, recipe=header.recipe, origin=header.origin)

    @property
    def header(self) -> Header:
        return Header(self.k, self.recipe, self.origin)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __repr__(self) -> str:
        rule = f"k={self.k}" if self.k else "thresholds"
        place = f", {self.origin.model.name} at {self.origin.site}" if self.origin.model else ""
        return f"Dictionary({self.recipe}, {self.width} latents, {rule}{place})"
