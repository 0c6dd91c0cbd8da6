"""Self-explanation: put a latent's direction in place of a word, and let the model explain it.

After Kharlapenko et al. (2024). Their scales and their test for failure belong to one model, so
here scales follow the residual norm, and the test is calibrated on random directions.
docs/explain.md gives the other two departures.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core.display import Result, Table, link, track
from unmix.core.edits import Apply
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.inputs.model import Model

PLACEHOLDER = "X"
# What a chat model is asked, and how its reply is begun. A base model gets only the beginning.
PROMPTS = {
    "define": ('What does the word "X" mean?', 'In short, the meaning of the word "X" is "'),
    "repeat": ('Say the word "X" four times.', 'The word "X", four times: "X", "X", "X", "'),
}
SCALES = torch.logspace(-3, 1, 32, base=2)  # times the usual norm where the vector goes in
NEW_TOKENS = 10
LAYER, LATE = 2, 16 / 18  # where it goes in; the share of the depth at which it is looked for
RANDOM = 39  # directions; one in twenty beats all but the best of them
USUAL = 64  # tokens, averaged to stand for no word in particular


@dataclass(frozen=True)
class Sweep:
    """One prompt at every scale. `best` is an index."""

    prompt: str
    scales: list[float]
    similarity: list[float]
    completions: list[str]
    best: int


@dataclass(frozen=True)
class SelfExplanation:
    """`text` is None unless `evidence`, the self-similarity in standard deviations of random
    directions', passes the `threshold` that one random direction in twenty does."""

    latent: int
    text: str | None
    evidence: float
    threshold: float
    sweeps: list[Sweep]  # the one with the most evidence first
    label: str | None = None  # from the examples, to compare


@dataclass(frozen=True, repr=False)
class SelfExplanations(Result):
    explanations: list[SelfExplanation]
    report: Path | None = None

    def tables(self) -> list[Table]:
        rows = [
            [
                str(one.latent),
                "no explanation" if one.text is None else f"“{one.text}”",
                f"{one.sweeps[0].prompt}, {one.sweeps[0].scales[one.sweeps[0].best]:.3g}",
                f"{one.evidence:.1f} ({one.threshold:.1f})",
                one.label or "n/a",
            ]
            for one in self.explanations
        ]
        columns = [
            "Latent",
            "The model says",
            "Prompt, scale",
            "Evidence (needed)",
            "From examples",
        ]
        notes = [
            "Evidence shows that the direction reached the answer, not that the answer is true."
        ]
        return [Table("Self-explanations", columns, rows, notes), *link(self.report)]


class Prompt:
    """Its placeholders become an average token plus a vector, a different one in each row."""

    def __init__(self, model: Model, name: str) -> None:
        question, text = PROMPTS[name]
        if model.tokenizer.wrapped.chat_template:
            text = model.tokenizer.render([{"role": "user", "content": question}], True) + text
        self.model, self.name, self.ids = model, name, model.tokenize(text).ids
        pieces = model.tokenizer.pieces(self.ids[0].tolist())
        self.places = [i for i, piece in enumerate(pieces) if piece.strip() == PLACEHOLDER]
        if not self.places:
            raise UnmixError(f"{model.name} has no token of its own for '{PLACEHOLDER}'.")
        depth = len(model.sites.blocks)
        self.site = Site("resid_pre", min(LAYER, depth // 3))
        self.late = Site("resid_post", round(LATE * depth) - 1)
        norms = model.capture(self.ids, self.site)[0, 1:].norm(dim=1)
        self.scales = SCALES.to(norms) * norms.median()
        # Tokens from the commoner half of the vocabulary, each in the placeholder's stead.
        others = self.ids.repeat(USUAL, 1)
        spaced = torch.linspace(0, model.tokenizer.vocabulary / 2, USUAL + 1)[1:, None]
        others[:, self.places] = spaced.to(others)
        self.usual = model.capture(others, self.site)[:, self.places].mean(0)
        self.empty = self._reached(torch.zeros_like(self.usual[:1]))

    def similarity(self, unit: Tensor) -> Tensor:
        """For each scale: the direction's cosine with the last position's late activation, less
        that at scale 0."""
        return self._similarity(unit, self._reached(self.scales[:, None] * unit))

    def sweep(self, unit: Tensor) -> Sweep:
        texts, late = self.complete(self.scales[:, None] * unit)
        similarity = self._similarity(unit, late)
        best = int(similarity.argmax())
        return Sweep(self.name, self.scales.tolist(), similarity.tolist(), texts, best)

    def complete(self, vectors: Tensor) -> tuple[list[str], Tensor]:
        """For each vector, the completion and the late activation that began it."""
        model, late = self.model, []

        def keep(h: Tensor) -> Tensor:
            late.append(h[:, -1])
            return h

        with model.edit(self._injecting(vectors), Apply(self.late, keep)):
            found = model.continue_ids(self.ids.expand(len(vectors), -1), NEW_TOKENS)
        return [*map(model.tokenizer.text, found)], late[0]

    def _similarity(self, unit: Tensor, late: Tensor) -> Tensor:
        return (F.normalize(late, dim=1) - F.normalize(self.empty, dim=1)) @ unit

    def _reached(self, vectors: Tensor) -> Tensor:
        with self.model.edit(self._injecting(vectors)):
            return self.model.capture(self.ids.expand(len(vectors), -1), self.late)[:, -1]

    def _injecting(self, vectors: Tensor) -> Apply:
        def inject(h: Tensor) -> Tensor:
            if h.shape[1] > 1:  # the prompt, and not a generated token
                h = h.clone()
                h[:, self.places] = self.usual + vectors[:, None]
            return h

        return Apply(self.site, inject)


class SelfExplainer:
    def __init__(self, model: Model, seed: int) -> None:
        self.prompts = [Prompt(model, name) for name in PROMPTS]
        n, chance = self.prompts[0].empty.shape[1], torch.Generator().manual_seed(seed)
        units = F.normalize(torch.randn(RANDOM, n, generator=chance), dim=1).to(model.device)
        peaks = torch.tensor(
            [
                [float(prompt.similarity(unit).max()) for prompt in self.prompts]
                for unit in track(units, "Calibrating", RANDOM)
            ]
        )
        self.mean, self.deviation = peaks.mean(0), peaks.std(0)
        self.threshold = float(self.evidence(peaks).amax(1).topk(2).values[1])

    def evidence(self, peaks: Tensor) -> Tensor:
        """From each prompt's highest self-similarity, [..., prompt]."""
        return (peaks - self.mean) / self.deviation

    def __call__(self, latent: int, vector: Tensor) -> SelfExplanation:
        sweeps = [prompt.sweep(F.normalize(vector, dim=0)) for prompt in self.prompts]
        evidence = self.evidence(torch.tensor([max(sweep.similarity) for sweep in sweeps]))
        sweeps = [sweeps[i] for i in evidence.argsort(descending=True)]
        text = answer(sweeps[0].completions[sweeps[0].best])
        most = float(evidence.max())
        return SelfExplanation(
            latent, text if text and most > self.threshold else None, most, self.threshold, sweeps
        )


def answer(completion: str) -> str:
    """Up to the closing quote."""
    return completion.partition('"')[0].strip()


def check_site(model: Model, site: Site | None) -> None:
    if not (model.causal and site and site.in_stream):
        raise UnmixError(
            "--self needs a model that generates, and latents that write to its residual stream. "
            f"These write to {site}."
        )
