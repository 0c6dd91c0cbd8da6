"""Which latents an output comes from: estimated from one gradient, then checked by ablation."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array, vstack
from torch import Tensor

from unmix.causal.passes import Passes, chunks
from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.edits import Apply, Edit, Splice
from unmix.inputs.model import Model


@dataclass(frozen=True)
class Estimated:
    """For each prompt, its logit difference and the parts of it that a linear model gives to each
    latent, as a sparse [prompt, latent], and to the error. `where` is each one's main token."""

    differences: np.ndarray
    latents: coo_array
    error: np.ndarray
    where: dict[int, str]


class Attribution:
    """Of the logit differences on some prompts to a dictionary, BOS and outliers aside."""

    def __init__(
        self, model: Model, dictionary: Dictionary, prompts: list[list[int]], answers: np.ndarray
    ) -> None:
        self.model, self.dictionary, self.prompts, self.answers = (
            model,
            dictionary,
            prompts,
            answers,
        )
        self.reads, self.writes = dictionary.site, Splice(dictionary).where
        # A transcoder's input must be computed again, even if it is a block's output.
        self.start = None if dictionary.origin.transcodes else self.reads

    def _batches(self, what: str) -> Iterable[Passes]:
        parts = list(chunks(self.model, self.prompts, 32))
        sites = [self.reads, self.writes]
        found = (Passes(self.model, self.prompts[p], self.answers[p], sites) for p in parts)
        return track(found, what, len(parts))

    def estimated(self) -> Estimated:
        """Gradient times activation, summed over positions."""
        dictionary, where = self.dictionary, dict[int, tuple[float, str]]()
        differences, latents, errors = [], [], []
        for passes in self._batches("Attributing"):
            x, h = passes.at[self.reads], passes.at[self.writes]
            difference, gradient = self._gradient(passes, h)
            gradient = gradient * (passes.tokens.content & dictionary.origin.usual(x, h))[..., None]
            codes = dictionary.encode(x)
            pulls = (gradient.flatten(0, 1)[codes.tokens] * dictionary.decoder[codes.latents]).sum(
                1
            )
            parts, entries = (codes.values * pulls).cpu().numpy(), codes.latents.tolist()
            prompts = (codes.tokens // h.shape[1]).tolist()
            latents.append(coo_array((parts, (prompts, entries)), (len(h), dictionary.width)))
            errors.append((gradient * (h - dictionary.decode(codes))).sum((1, 2)).cpu().numpy())
            differences.append(difference.cpu().numpy())
            pieces = [
                p for ids in passes.tokens.ids.tolist() for p in self.model.tokenizer.pieces(ids)
            ]
            for latent, size, token in zip(
                entries, np.abs(parts), codes.tokens.tolist(), strict=True
            ):
                where[latent] = max(where.get(latent, (0, "")), (size, pieces[token]))
        tokens = {latent: piece for latent, (size, piece) in where.items() if size}
        return Estimated(
            np.concatenate(differences), vstack(latents), np.concatenate(errors), tokens
        )

    @torch.enable_grad()
    def _gradient(self, passes: Passes, h: Tensor) -> tuple[Tensor, Tensor]:
        nudge = torch.zeros_like(h, requires_grad=True)
        difference = passes.differences(
            Apply(self.writes, lambda h: h + nudge), self.start, grad=True
        )
        return difference.detach(), torch.autograd.grad(difference.sum(), nudge)[0]

    def under(self, edits: Sequence[Edit]) -> np.ndarray:
        """Logit differences [edit, prompt]."""
        found = [
            torch.stack([passes.differences(edit, self.start) for edit in edits])
            for passes in self._batches("Ablating")
        ]
        return torch.cat(found, 1).cpu().numpy()
