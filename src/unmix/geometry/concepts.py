"""Concepts as directions of the unembedding, under the causal inner product (Park et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core.direction import Direction
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_memory
from unmix.core.stats import Estimate, auroc, share
from unmix.evals.pairs import Pair
from unmix.inputs.model import Model

BUILT_IN = Path(__file__).with_name("word_pairs.csv")  # model-written
LEAST = 3  # pairs for a concept


@dataclass(frozen=True)
class Concept:
    """Each pair is left out in turn. `projection` is the AUROC with which it goes further along
    the others' direction than a random pair of the words does. An analogy adds their mean
    difference to its first word, and is right if the nearest other token is its second."""

    name: str
    projection: Estimate
    analogies: dict[str, Estimate]


class Unembedding:
    """⟨u, v⟩ = uᵀC⁻¹v, for the covariance C of the unembedding's rows."""

    def __init__(self, model: Model, pairs: Sequence[Pair]) -> None:
        if not model.causal:
            raise UnmixError(f"{model.id.short} predicts no next token, so it has no unembedding.")
        self.model, found = model, dict[str, list[list[int]]]()
        start = len(model.tokenizer.encode(["a"])[0])
        for pair in pairs:
            both = [
                ids[start:]
                for ids in model.tokenizer.encode([f"a {pair.negative}", f"a {pair.positive}"])
            ]
            if len(both[0]) == len(both[1]) == 1 and both[0] != both[1]:
                found.setdefault(pair.concept, []).append(both[0] + both[1])
        self.pairs = {name: torch.tensor(ids) for name, ids in found.items() if len(ids) >= LEAST}
        self.left_out = len(pairs) - sum(map(len, self.pairs.values()))
        if not 0 < len(self.pairs) <= 100:
            raise UnmixError(
                f"Give 1 to 100 concepts, in a column named concept, each with {LEAST} pairs of "
                f"words that are one token for {model.id.short}. These make {len(self.pairs)}."
            )

    def measure(self, seed: int) -> tuple[list[Concept], dict[str, Tensor], dict[str, Direction]]:
        """Each concept's checks; their cosines in both geometries; their steering directions."""
        # Rows past the tokenizer's are padding, which training never saw as an answer.
        weight = self.model.module.get_output_embeddings().weight[
            : len(self.model.tokenizer.wrapped)
        ]
        require_memory(
            16 * weight.numel(), torch.device("cpu"), "The unembedding", "Choose a smaller model."
        )
        rows = weight.detach().float().cpu()
        rows = rows - rows.mean(0)
        variances, axes = torch.linalg.eigh((rows.T @ rows / len(rows)).double())
        whiten = (axes * variances.clamp(min=1e-7 * variances[-1]).rsqrt()).float()
        spaces = {"causal": rows @ whiten, "Euclidean": rows}
        gaps = torch.stack([rows[ids].diff(dim=1).mean((0, 1)) for ids in self.pairs.values()])
        units = {"causal": F.normalize(gaps @ whiten), "Euclidean": F.normalize(gaps)}
        words = torch.cat(list(self.pairs.values())).unique()
        random = words[
            torch.randint(len(words), (1000, 2), generator=torch.Generator().manual_seed(seed))
        ]
        concepts = [_checked(name, ids, spaces, random) for name, ids in self.pairs.items()]
        writes, site, identity = (
            gaps @ whiten @ whiten.T,
            self.model.sites.unembedding(),
            self.model.id,
        )
        directions = {
            name: Direction(
                site, gap[None], (write / (gap @ write))[None], torch.zeros(1), name, identity
            )
            for name, gap, write in zip(self.pairs, gaps, writes, strict=True)
        }
        return concepts, {name: unit @ unit.T for name, unit in units.items()}, directions


def _checked(name: str, ids: Tensor, spaces: dict[str, Tensor], random: Tensor) -> Concept:
    def left_out(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's difference, and the mean of the others'."""
        gaps = rows[ids].diff(dim=1)[:, 0]
        return gaps, (gaps.sum(0) - gaps) / (len(gaps) - 1)

    def analogies(rows: Tensor, offset: Tensor | float) -> Estimate:
        scores = (rows[ids[:, 0]] + offset) @ rows.T / rows.norm(dim=1).clamp(min=1e-12)
        nearest = scores.scatter(1, ids[:, :1], -torch.inf).argmax(1)
        return share(int((nearest == ids[:, 1]).sum()), len(ids))

    gaps, others = left_out(rows := spaces["causal"])
    own = (gaps * F.normalize(others)).sum(1)
    chance = rows[random].diff(dim=1)[:, 0] @ F.normalize(gaps.mean(0), dim=0)
    scores = torch.cat([own, chance]).numpy()
    projection = auroc(scores, np.arange(len(scores)) < len(own), range(len(scores)))
    assert projection
    found = {space: analogies(rows, left_out(rows)[1]) for space, rows in spaces.items()}
    return Concept(name, projection, found | {"no offset": analogies(spaces["causal"], 0)})
