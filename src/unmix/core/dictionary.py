"""The one class that every recipe, and every baseline, becomes."""

import hashlib
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import formats, nearest, ops, store
from unmix.core.codes import Codes
from unmix.core.direction import Direction, ModelId
from unmix.core.errors import UnmixError
from unmix.core.formats.foreign import Foreign
from unmix.core.hardware import fast_dtype, pick_device
from unmix.core.site import Site

FILE = "dictionary.safetensors"
ALL_PAIRS = 2**15  # the most latents among which every pair is compared


@dataclass(frozen=True)
class Origin:
    """The activations that a dictionary is meant for.

    A transcoder reads `site` and predicts another `output_site`. Tokens whose norm exceeds `cutoff`
    at the one, or `output_cutoff` at the other, are outliers: never trained on, scored or replaced.
    One that is `mean_free` ignores each token's mean over dimensions, as LayerNorm does.
    """

    model: ModelId | None = None
    site: Site | None = None
    output_site: Site | None = None
    context: int | None = None
    bos: bool = True
    cutoff: float | None = None
    output_cutoff: float | None = None
    mean_free: bool = field(default=False, repr=False)

    @property
    def transcodes(self) -> bool:
        return self.output_site not in (None, self.site)

    @property
    def target(self) -> Site | None:
        """The site that the decoder writes to."""
        return self.output_site or self.site

    def wanted(self, h: Tensor) -> Tensor:
        """The part of the target that the dictionary is meant to give back."""
        return h - h.mean(-1, keepdim=True) if self.mean_free else h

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
                "This dictionary has no model or site, as when it is from a file of activations."
                "\nTrain with a model and --text, or import it with --model and --site."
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

    def neighbours(self, count: int, of: Sequence[int] | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and numbers [latent, rank] of the closest other decoder rows.

        For all the latents of a dictionary wider than `ALL_PAIRS`, the search is approximate.
        """
        unit, count = F.normalize(self.decoder, dim=1), min(count + 1, self.width)
        own = torch.arange(self.width) if of is None else torch.tensor(of)
        if of is None and self.width > ALL_PAIRS:
            cosines, latents = nearest.roughly_ranked(unit, count)
        else:
            cosines, latents = nearest.ranked(unit[own], unit, count)
        itself = latents == own[:, None]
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
    def load(
        cls,
        path: str | Path,
        device: str | torch.device | None = None,
        *,
        scale: float | None = None,
    ) -> "Dictionary":
        """Read a run folder's dictionary or a saved file, to the accelerator if there is one.

        Other tools' folders and hub repositories open too; only `unmix.import_` checks their fit.
        """
        file = store.tensor_file(path, FILE)
        if file.exists() and file.name not in formats.READERS:
            return cls.of(*store.load_tensors(file, Header)).to(pick_device(device))
        return cls.imported(formats.read(path, scale)).to(pick_device(device))

    @classmethod
    def imported(cls, found: Foreign) -> "Dictionary":
        site, output = (Site.parse(s) if s else None for s in (found.site, found.output_site))
        origin = Origin(None, site, output, found.context, found.bos, mean_free=found.mean_free)
        weights = found.encoder, found.encoder_bias, found.decoder, found.decoder_bias
        return cls(*weights, found.k, found.threshold, found.kind, origin)

    def exported(self) -> Foreign:
        origin = self.origin
        return Foreign(
            self.recipe,
            *(self.encoder, self.encoder_bias, self.decoder, self.decoder_bias),
            *(self.k, self.threshold),
            model=origin.model.short if origin.model else None,
            site=str(origin.site) if origin.site else None,
            output_site=str(origin.output_site) if origin.transcodes else None,
            context=origin.context,
            bos=origin.bos,
            mean_free=origin.mean_free,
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
