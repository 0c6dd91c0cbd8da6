"""What erasing a concept or a direction does to a model, beside random erasures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from unmix.causal.erasure import Erasers, removed
from unmix.causal.passes import Passes, chunks
from unmix.causal.scores import Contest
from unmix.core.display import progress
from unmix.core.edits import Edit, Erase
from unmix.core.stats import Ratio
from unmix.inputs import endings
from unmix.inputs.endings import NOTHING
from unmix.inputs.model import Model

NULLS = 20


@dataclass(frozen=True)
class Removal:
    """`variance` is what the random erasures remove, as a multiple of what the real one does."""

    contest: Contest
    variance: float


def _with_nulls(erasers: Erasers, erase: Erase, x: Tensor, seed: int) -> tuple[list[Erase], float]:
    chance, x = torch.Generator().manual_seed(seed), x[:: 1 + len(x) // 2048].cpu()
    nulls = [erasers.like(erase, x, chance) for _ in range(NULLS)]
    return [erase, *nulls], float(
        np.mean([removed(n, x) for n in nulls]) / (removed(erase, x) or 1)
    )


def from_answers(
    model: Model,
    erasers: Erasers,
    erase: Erase,
    x: Tensor,
    asked: tuple[list[list[int]], np.ndarray],
    positive: np.ndarray,
    clusters: np.ndarray,
    seed: int,
) -> Removal:
    """The share that is lost of the gap in logit difference between positive and negative prompts,
    when their last token, whose activations are x, is erased."""
    (prompts, answers), site, found = asked, erasers.site, []
    erasures, variance = _with_nulls(erasers, erase, x, seed)
    edits: list[Edit] = [NOTHING, *(one.at("reply") for one in erasures)]
    with progress("Erasing", len(prompts)) as advance:
        for part in chunks(model, prompts):
            passes = Passes(model, prompts[part], answers[part], [site], 1)
            found.append(torch.stack([passes.differences(edit, site) for edit in edits]))
            advance(len(prompts[part]))
    before, *after = (gap(one, positive) for one in torch.cat(found, 1).cpu().numpy())
    ours, *nulls = (Ratio.of(before - one, before, clusters) for one in after)
    return Removal(Contest.of(ours, nulls), variance)


def gap(differences: np.ndarray, positive: np.ndarray) -> np.ndarray:
    """Terms whose mean is the positives' mean less the negatives', whatever bias they share."""
    weights = np.where(positive, 1 / positive.mean(), -1 / (1 - positive.mean()))
    return weights * (differences - np.mean(np.abs(weights) * differences) / 2)


def from_text(
    model: Model, erasers: Erasers, erase: Erase, x: Tensor, texts: Sequence[np.ndarray], seed: int
) -> Removal:
    """The rise in next-token loss, in nats, when every token of the texts is erased."""
    erasures, variance = _with_nulls(erasers, erase, x, seed)
    framed, first = (model.tokenizer.framed(ids).tolist() for ids in texts), model.tokenizer.bos + 1
    pairs = [(ids[:first], ids[first:]) for ids in framed]
    with progress("Erasing", len(pairs) * (NULLS + 2)) as advance:
        before, *after = endings.summed_losses(model, pairs, [NOTHING, *erasures], advance)
    lengths = [len(ending) for _, ending in pairs]
    ours, *nulls = (Ratio.of(one - before, lengths, range(len(pairs))) for one in after)
    return Removal(Contest.of(ours, nulls), variance)
