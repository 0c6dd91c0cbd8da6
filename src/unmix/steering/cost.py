"""What an edit costs: the rise in cross-entropy on neutral text, and whether samples degenerate."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from unmix.core.edits import Edit
from unmix.core.stats import Estimate, Ratio
from unmix.inputs import endings
from unmix.inputs.endings import NOTHING, Ids
from unmix.inputs.model import Model
from unmix.steering.material import Style

OPENING, LENGTH = 4, 128  # tokens of a neutral text that are its prompt, and that are read
REQUEST = "Write a few sentences about anything."  # what a neutral text replies to, in a chat


class Neutral:
    """Neutral texts as prompts and replies, so that an edit limited to either is priced as used."""

    def __init__(
        self, style: Style, texts: Sequence[str], edits: Sequence[Edit], opening: int = OPENING
    ) -> None:
        self.style, self.opening = style, opening
        self.encoded = [ids[:LENGTH] for ids in style.model.tokenizer.encode(texts)]
        self.batches = list(endings.batches(style.model, self._pairs(""), [*edits, NOTHING]))
        self.texts = np.concatenate([batch.owners for batch in self.batches])
        self.clean = self._losses(NOTHING)

    def _pairs(self, lead: str) -> list[tuple[Ids, Ids]]:
        if self.style.chat:
            return [(self.style.prompt(REQUEST, lead), ids) for ids in self.encoded]
        return [
            (self.style.prompt("", lead) + ids[: self.opening], ids[self.opening :])
            for ids in self.encoded
        ]

    def _losses(self, edit: Edit) -> np.ndarray:
        return np.concatenate([batch.losses(edit) for batch in self.batches])

    def cost(self, edit: Edit) -> float:
        """In nats a token."""
        found = float((self._losses(edit) - self.clean).mean())
        return found if math.isfinite(found) else math.inf

    def priced(self, edit: Edit, lead: str) -> tuple[Estimate, Estimate]:
        """The cost, and the KL divergence from the unedited model, with `lead` before the text."""
        pairs, rises, divergences = self._pairs(lead), [], []
        for batch in self.batches:
            led = endings.Endings(batch.model, batch.rows, pairs, False) if lead else batch
            p = batch.log_probabilities()
            gaps = led.log_probabilities(edit).neg_().add_(p)
            rises.append(gaps.gather(1, batch.targets[:, None])[:, 0].cpu())
            divergences.append(gaps.mul_(p.exp_()).nansum(1).cpu())
        cost, kl = (Ratio.of(np.concatenate(x), 1, self.texts) for x in (rises, divergences))
        return cost.estimate(), kl.estimate()

    def strength_at(self, edit: Edit, low: float, high: float, start: float) -> tuple[float, float]:
        """A strength whose cost lies in [low, high], and that cost; or else the nearest below.

        Cost grows about as a power of strength, so each step follows a line in their logarithms.
        """
        target, strength, tried = (low + high) / 2, start, dict[float, float]()
        for _ in range(12):
            tried[strength] = cost = self.cost(edit.scaled(strength))
            if low <= cost <= high:
                return strength, cost
            above = min((s for s, c in tried.items() if c > high), default=math.inf)
            below = max((s for s, c in tried.items() if c < low and s < above), default=0)
            power = 2.0
            if len(usable := [(s, c) for s, c in tried.items() if 0 < c < math.inf][-2:]) == 2:
                run, rise = np.log(usable[0]) - np.log(usable[1])
                power = float(np.clip(rise / run, 1, 5))
            guess = strength * min(10, max(0.05, (target / max(cost, target / 16)) ** (1 / power)))
            strength = guess if below < guess < above else math.sqrt(below * above)
            if strength in tried or not 0 < strength < math.inf:
                break
        within = [(s, c) for s, c in tried.items() if c <= high]
        return max(within) if within else min(tried.items())


@dataclass(frozen=True)
class Fluency:
    """Of samples: their perplexity under the unedited model, the share of their token trigrams
    that repeat within a sample, and their mean length."""

    perplexity: Estimate | None
    repetition: Estimate | None
    length: float

    @classmethod
    def of(
        cls, model: Model, pairs: Sequence[tuple[Ids, Ids]], prompts: Sequence[int]
    ) -> "Fluency":
        lengths, perplexity, repetition = np.array([len(new) for _, new in pairs]), None, None
        if lengths.any():
            (losses,) = endings.summed_losses(model, pairs, [NOTHING])
            loss = Ratio.of(losses, lengths, prompts).estimate()
            perplexity = Estimate(
                math.exp(loss.value), math.exp(loss.low), math.exp(loss.high), loss.n
            )
        if (trigrams := (lengths - 2).clip(0)).any():
            distinct = [len(set(zip(new, new[1:], new[2:], strict=False))) for _, new in pairs]
            repetition = Ratio.of(trigrams - distinct, trigrams, prompts).estimate()
        return cls(perplexity, repetition, float(lengths.mean()))

    def fault(self, unedited: "Fluency", perplexity: float, repetition: float) -> str | None:
        """What is degenerate about these samples, beside the unedited model's."""
        if self.length < unedited.length / 2:
            return "ends early"
        usual = unedited.repetition.value if unedited.repetition else 0
        if self.repetition and self.repetition.value > usual + repetition:
            return "repeats itself"
        if self.perplexity and unedited.perplexity:
            if self.perplexity.value > unedited.perplexity.value * perplexity:
                return "is not fluent"
        return None
