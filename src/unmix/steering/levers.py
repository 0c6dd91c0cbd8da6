"""Ways to find an edit that moves a model towards a concept, each with its meaningless twins."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmix.core.direction import Direction
from unmix.core.display import track
from unmix.core.edits import Add, AddInTurn, Clamp, Edit, Together
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_memory
from unmix.core.site import Site
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded, View, widths
from unmix.probes.kinds import FitSettings, Linear
from unmix.probes.search import Search
from unmix.steering.material import Classes, Examples, Question, Style

SHUFFLED, RANDOM = "shuffled-label", "random"


@dataclass(frozen=True)
class Lever:
    """An edit at strength 1. `twin` draws another like it that has no meaning."""

    name: str
    edit: Edit
    null: str
    twin: Callable[[np.random.Generator], Edit]
    start: float = 1.0  # a first guess at a useful strength


class Contrast:
    """Activations [example, n] at some sites, with the concept and without it."""

    def __init__(
        self,
        style: Style,
        examples: Examples,
        sites: Sequence[Site],
        pooling: str | None,
        context: int | None = None,
    ) -> None:
        self.model, self.paired = style.model, not isinstance(examples, Classes)
        self.id = self.model.id
        if isinstance(examples, Classes):
            self.count, texts = len(examples.positives), examples.positives + examples.negatives
        else:
            self.count, texts = len(examples), [one[side] for side in (-2, -1) for one in examples]
        if isinstance(examples, list) and isinstance(examples[0], Question):
            encoded, usual = _answered(style, examples), "last"
        else:
            encoded, usual = Encoded.of_texts(self.model, texts, context), "mean"
            encoded.checked(self.model, texts, "The examples", can_cut=True)
        self.cut = int(encoded.cut.sum())
        views = [View(site, pooling or usual) for site in sites]
        size = 8 * len(encoded.ids) * sum(widths(self.model, views))
        require_memory(size, torch.device("cpu"), "Finding directions", "Lower --examples.")
        with encoded.reading(self.model, "Reading examples") as advance:
            found = [
                (advance(n), [x.cpu() for x in xs]) for n, xs in encoded.pooled(self.model, views)
            ]
        order = torch.cat([numbers for numbers, _ in found]).argsort()
        self.x = {
            site: torch.cat([xs[i] for _, xs in found])[order] for i, site in enumerate(sites)
        }
        self.negatives = len(order) - self.count

    def weights(self, chance: np.random.Generator | None = None) -> Tensor:
        """`weights @ x` is μ₊ − μ₋. With `chance`, exactly half of each side changes its label.

        A plain shuffle would leave some of the concept in the result, with either sign.
        """
        sizes = self.count, self.negatives
        signs = [np.ones(size) for size in sizes]
        if chance:
            signs = [np.sign(chance.permutation(size) - (size - 1) / 2) for size in sizes]
            signs[1] = signs[0] if self.paired else signs[1]
        return torch.from_numpy(np.concatenate([signs[0] / sizes[0], -signs[1] / sizes[1]])).float()

    def direction(self, site: Site) -> Direction:
        """It reads 0 halfway between the means, and ±½ at them."""
        weights, x = self.weights(), self.x[site]
        if not (gap := weights @ x).any():
            raise UnmixError(
                f"The two sides have the same mean at {site}, so there is no direction."
            )
        found = Direction.along(gap, site)
        offset = -found.read @ (weights.abs() @ x) / 2
        return replace(found, offset=offset, origin="a difference of means", model=self.id)

    def lever(self, site: Site) -> Lever:
        direction, x = self.direction(site), self.x[site]
        start = float(0.25 * (x - x.mean(0)).norm(dim=1).median() / direction.write.norm())
        if min(self.count, self.negatives) < 8:
            return along(direction, start)

        def twin(chance: np.random.Generator) -> Edit:
            return Add(_turned(direction, (self.weights(chance) @ x)[None]))

        return Lever(str(site), Add(direction), SHUFFLED, twin, start)

    def head_levers(self, counts: Sequence[int], seed: int) -> list[Lever]:
        """ITI (Li et al. 2023): σ · θ for each of the heads whose probes are the most accurate."""
        if min(self.count, self.negatives) < 8:
            raise UnmixError(
                "Choosing heads needs at least 8 examples with the concept and without."
            )
        heads = self.model.module.config.get_text_config().num_attention_heads
        by_head = {site: x.unflatten(1, (heads, -1)) for site, x in self.x.items()}
        numbers = np.random.default_rng(seed).permutation(max(self.count, self.negatives))
        held = np.concatenate(
            [numbers[numbers < n].argsort() % 4 == 0 for n in (self.count, self.negatives)]
        )
        y = np.repeat([1, 0], [self.count, self.negatives])

        def merit(head: tuple[Site, int]) -> tuple[float, float]:
            x = by_head[head[0]][:, head[1]]
            search = Search(Linear(x[~held], FitSettings(2)), [x[~held], x[held], x[:0]])
            return search.best([y[~held], y[held], y[:0]], [10]).merit

        every = list(itertools.product(by_head, range(heads)))
        ranked = sorted(
            zip(map(merit, track(every, "Probing heads", len(every))), every, strict=True),
            key=lambda one: one[0],
            reverse=True,
        )

        def edit(count: int, chance: np.random.Generator | None = None) -> Edit:
            weights, shifts = self.weights(chance), dict[Site, Tensor]()
            for _, (site, head) in ranked[:count]:
                x = by_head[site][:, head]
                theta = torch.nn.functional.normalize(weights @ x, dim=0)
                shifts.setdefault(site, torch.zeros_like(by_head[site][0]))[head] = (
                    x @ theta
                ).std() * theta
            origin = f"heads, with σ from their {len(y):,} examples"
            found = (Direction.along(shift, site) for site, shift in shifts.items())
            return Together([Add(replace(one, origin=origin, model=self.id)) for one in found])

        sizes = dict.fromkeys(min(count, len(every)) for count in counts)
        return [Lever(f"{k} heads", edit(k), SHUFFLED, partial(edit, k)) for k in sizes]


def mean_difference(
    model: Model,
    positives: Sequence[Any],
    negatives: Sequence[Any],
    site: str | Site,
    pooling: str = "mean",
) -> Direction:
    """μ₊ − μ₋ at a site, where each text counts once: its last token, or its mean or maximum."""
    site, examples = model.site(site), Classes("The texts", list(positives), list(negatives))
    if not (examples.positives and examples.negatives) or pooling not in ("last", "mean", "max"):
        raise UnmixError("Give texts for both sides, and pool by last, mean or max.")
    return Contrast(Style(model, False), examples, [site], pooling).direction(site)


def along(direction: Direction, start: float = 1.0) -> Lever:
    def twin(chance: np.random.Generator) -> Edit:
        return Add(_random(direction, chance))

    return Lever(str(Add(direction).where), Add(direction), RANDOM, twin, start)


def clamping(clamp: Clamp) -> Lever:
    direction = clamp.dictionary[clamp.latents[0]]

    def twin(chance: np.random.Generator) -> Edit:
        return Add(_random(direction, chance), clamp.maximum)

    return Lever(f"latent {clamp.latent}", clamp, RANDOM, twin)


def from_pair(model: Model, pair: Sequence[str], sites: Sequence[Site]) -> list[Lever]:
    """ActAdd (Turner et al. 2023): the shorter prompt is padded with spaces."""
    *encoded, space = model.tokenizer.encode([*pair, " "])
    length = max(map(len, encoded))
    padded = [[model.tokenizer.marker, *ids, *space[-1:] * (length - len(ids))] for ids in encoded]
    if padded[0] == padded[1] or len(padded[0]) != len(padded[1]):
        raise UnmixError("--pair needs two prompts that differ, and can be padded with spaces.")
    levers, identity = [], model.id
    for site, h in zip(sites, model.capture(padded, list(sites)), strict=True):
        write = h[0] - h[1]
        read = write / write.square().sum(1, keepdim=True).clamp(min=1e-12)
        origin = f"{pair[0]!r} less {pair[1]!r}"
        direction = Direction(site, read, write, write.new_zeros(len(write)), origin, identity)

        def twin(chance: np.random.Generator, direction: Direction = direction) -> Edit:
            return AddInTurn(_random(direction, chance))

        levers.append(Lever(str(site), AddInTurn(direction), RANDOM, twin))
    return levers


def _answered(style: Style, questions: Any) -> Encoded:
    """Each question with each answer, up to where the two last differ: CAA's answer letter."""
    found = []
    for question in questions:
        prompt, answers = (
            style.prompt(question)[style.model.tokenizer.bos :],
            style.answers(question),
        )
        while min(map(len, answers)) > 1 and answers[0][-1] == answers[1][-1]:
            answers = [answer[:-1] for answer in answers]
        found.append([(prompt, prompt + answer) for answer in answers])
    both = [one[side] for side in range(2) for one in found]
    items = [np.array([[len(prompt), len(ids)]]) for prompt, ids in both]
    encoded = Encoded(
        [np.array(ids, np.int32) for _, ids in both], items, np.zeros(len(both), bool)
    )
    return encoded.checked(style.model, [q[0] for q in questions] * 2, "The questions", False)


def _turned(direction: Direction, towards: Tensor) -> Direction:
    """Each of its vectors keeps its length."""
    lengths = direction.write.norm(dim=1, keepdim=True)
    return replace(direction, write=torch.nn.functional.normalize(towards.to(lengths)) * lengths)


def _random(direction: Direction, chance: np.random.Generator) -> Direction:
    return _turned(direction, torch.from_numpy(chance.normal(size=direction.write.shape)))
