"""Whether a list of words lies on a circle, in its order, and whether the model uses that
circle."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import pdist, squareform

from unmix.causal.passes import Passes
from unmix.causal.task import Decision
from unmix.core.edits import Patch
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.core.stats import Estimate, Ratio, Z
from unmix.geometry.indices import AXES, Indices, Plane, principal
from unmix.inputs.labelled import Labelled
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded, View
from unmix.steering.material import Style

ORDERS, SCATTERS = 2000, 10  # random orders for a ring; random places for a plane's indices
SHUFFLES, PLANES = 8, 3  # the nulls of an intervention
MOVES = 256  # most for a question


def encoded(model: Model, words: Sequence[str], frames: Sequence[str]) -> Encoded:
    """Each word in each frame, in place of its {}."""
    parts = [(*frame.split("{}"), word) for frame in frames for word in words]
    texts = [before + word + after for before, after, word in parts]
    spans = [[(len(before), len(before + word))] for before, _, word in parts]
    return Encoded.of(
        model, Labelled(texts, ["?"] * len(texts), words=spans, name="The words"), None
    )


def activations(model: Model, items: Encoded, site: Site, words: int) -> np.ndarray:
    """[frame, word, n], at each word's last token."""
    found = items.read(model, View(site, "last"), torch.Tensor.cpu).double().numpy()
    return found.reshape(-1, words, found.shape[1])


def circle(count: int, turns: int = 1) -> np.ndarray:
    """[word, 2]: equally spaced, going round `turns` times."""
    angles = 2 * np.pi * turns * np.arange(count) / count
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def circular_share(gram: np.ndarray, turns: int = 1) -> float:
    """The share of the variance between words that a circle in their order explains."""
    around = circle(len(gram), turns)
    return float(np.trace(around.T @ gram @ around) * 2 / len(gram) / np.trace(gram))


def in_order(points: np.ndarray) -> bool:
    """Whether points [word, 2] go once round their centre, always the same way."""
    angles = np.arctan2(*(points - points.mean(0)).T)
    steps = (np.roll(angles, -1) - angles) % (2 * np.pi)
    return round(steps.sum() / (2 * np.pi)) in (1, len(points) - 1)


@dataclass(frozen=True)
class Ring:
    """`share` is what a circle in the list's order explains, and `chance` how often a random order
    does as well. `closing` is the distance from the last word to the first: 0 up to the longest
    other step, and 1 from the mean of other pairs on. `planes` are ranked; `ordered` names those
    in which the words go round in order."""

    share: Estimate
    null_share: float
    chance: float
    closing: float
    planes: list[Plane]
    ordered: list[int]

    @property
    def shape(self) -> str:
        if self.chance > 0.05 or not self.ordered:
            return "no circle"
        return "a circle" if self.closing < 0.5 else "an open curve"

    @classmethod
    def of(cls, h: np.ndarray, words: Sequence[str], seed: int) -> "Ring":
        """From activations [frame, word, n]. What a frame adds to all its words is taken out."""
        h, chance = h - h.mean(1, keepdims=True), np.random.default_rng(seed)
        (frames, count, _), means = h.shape, h.mean(0)
        points, _ = principal(h.reshape(frames * count, -1))
        if points.shape[1] < 2:
            raise UnmixError("At this site the words differ along one line at most. Try another.")
        gram, points = means @ means.T, points.reshape(frames, count, -1)
        share, orders = circular_share(gram), (chance.permutation(count) for _ in range(ORDERS))
        shuffled = np.array([circular_share(gram[np.ix_(order, order)]) for order in orders])
        drawn = (h[chance.integers(frames, size=frames)].mean(0) for _ in range(200))
        half = Z * float(np.std([circular_share(one @ one.T) for one in drawn]))
        distances = squareform(pdist(means))
        near = distances.diagonal(1).max()
        far = distances[np.triu_indices(count, 2)]
        far = (far.sum() - distances[0, -1]) / (len(far) - 1)
        planes = [
            _plane(points[..., i : i + 2], i + 1, words, chance) for i in range(points.shape[2] - 1)
        ]
        return cls(
            Estimate(share, max(0, share - half), min(1, share + half), frames),
            float(shuffled.mean()),
            (1 + int((shuffled >= share - 1e-9).sum())) / (1 + ORDERS),
            float(np.interp(distances[0, -1], [near, max(near, far)], [0, 1])),
            sorted(planes, key=lambda plane: -plane.indices.own),
            [p.first for p in planes if in_order(points[..., p.first - 1 : p.first + 1].mean(0))],
        )


def _plane(
    points: np.ndarray, first: int, words: Sequence[str], chance: np.random.Generator
) -> Plane:
    """The null keeps each word's own scatter, and moves it to a random place."""
    centres, flat = points.mean(0), points.reshape(-1, 2)
    nulls = (
        (points - centres + chance.normal(size=centres.shape) * centres.std(0)).reshape(-1, 2)
        for _ in range(SCATTERS)
    )
    indices = Indices.of(flat, np.arange(len(points)).repeat(len(words)), nulls, first)
    return Plane(first, indices, flat.round(4).tolist(), [*words] * len(points))


def fitted(h: np.ndarray, circles: int | None = None) -> tuple[np.ndarray, list[int]]:
    """Each word's place [word, n] by a circular probe on centred activations [frame, word, n];
    and how often each circle goes round.

    That is the strongest circle. Networks that add use several at once, so it is the strongest
    few if half of those possible, or fewer, hold 90% of the variance between the words.
    """
    (frames, count, _), gram = h.shape, h.mean(0) @ h.mean(0).T
    possible = [turns for turns in range(1, (count + 1) // 2) if math.gcd(turns, count) == 1]
    shares = {turns: circular_share(gram, turns) for turns in possible}
    ranked = sorted(shares, key=lambda turns: -shares[turns])
    if circles is None:
        needed = 1 + int(np.searchsorted(np.cumsum([shares[turns] for turns in ranked]), 0.9))
        circles = needed if needed <= len(ranked) / 2 else 1
    around = np.hstack([circle(count, turns) for turns in ranked[:circles]])
    coordinates, axes = principal(h.reshape(frames * count, -1), max(AXES, 2 * circles + 1))
    probe = np.linalg.lstsq(coordinates, np.tile(around, (frames, 1)))[0]
    return around @ np.linalg.pinv(probe) @ axes, ranked[:circles]


@dataclass(frozen=True)
class Use:
    """How often the answer is the one for another word, once the activation is moved to its place.

    `solved` is how often the unedited model is right, and `turns` how often each circle goes round.
    """

    questions: list[str]
    turns: list[int]
    solved: Estimate
    follows: dict[str, Estimate]
    lead: Estimate  # of the circle over those fitted to shuffled orders


class Questions:
    """Frames whose answer is the word `step` further round the list."""

    def __init__(
        self, model: Model, words: Sequence[str], frames: Sequence[str], steps: Sequence[int]
    ) -> None:
        self.model, self.frames, self.steps, self.count = model, frames, steps, len(words)
        self.encoded = encoded(model, words, frames)
        self.decisions = [
            Decision.of(Style(model, False), frame.replace("{}", words[0]), words)
            for frame in frames
        ]

    def use(self, site: Site, seed: int) -> Use:
        """The intervention of Engels et al. 2024, beside two nulls."""
        count, chance = self.count, np.random.default_rng(seed)
        h = activations(self.model, self.encoded, site, count)
        means = h.mean(1, keepdims=True)
        places, turns = fitted(h - means)
        orders = (chance.permutation(count) for _ in range(SHUFFLES))
        others = [fitted((h - means)[:, order], len(turns))[0][order.argsort()] for order in orders]
        flat = places @ np.linalg.svd(places, full_matrices=False).Vh[: 2 * len(turns)].T
        for _ in range(PLANES):
            others.append(flat @ np.linalg.qr(chance.normal(size=(h.shape[2], flat.shape[1]))).Q.T)

        moves = chance.permutation(np.argwhere(~np.eye(count, dtype=bool)))[:MOVES]
        (starts, ends), solved, hits = moves.T, [], []
        for frame, (own, mean) in enumerate(zip(h, means, strict=True)):
            moved = own[starts] + places[ends] - places[starts]
            tried = [
                own[starts],
                mean + places[ends],
                moved,
                own[ends],
                *(mean + plane[ends] for plane in others),
            ]
            answers, unedited = self._answers(frame, site, starts, tried)
            hits.append(answers == (ends + self.steps[frame]) % count)
            solved.append(unedited == (np.arange(count) + self.steps[frame]) % count)
        none, circled, kept, whole, *random = np.concatenate(hits, 1)
        # What an answer is depends mostly on the place moved to.
        clusters = np.concatenate([ends + count * frame for frame in range(len(h))])
        named = {
            "Round the circle, the rest set to its mean": circled,
            "Round the circle, the rest kept": kept,
            "Round a circle fitted to a shuffled order": np.mean(random[:SHUFFLES], 0),
            "Round a random plane": np.mean(random[SHUFFLES:], 0),
            "The whole site patched": whole,
            "No edit": none,
        }
        ratios = [Ratio.of(values, 1, clusters) for values in named.values()]
        right = Ratio.of(np.concatenate(solved), 1, range(count * len(h))).accuracy()
        follows = {name: ratio.accuracy() for name, ratio in zip(named, ratios, strict=True)}
        return Use(
            list(self.frames), turns, right, follows, ratios[0].minus(ratios[2], paired=True)
        )

    def _answers(
        self, frame: int, site: Site, starts: np.ndarray, tried: list[np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest word [trial, move] with each activation in place of the starting word's;
        and for each word, with no edit."""
        model, decision, own = (
            self.model,
            self.decisions[frame],
            range(frame * self.count, (frame + 1) * self.count),
        )
        ids, items = self.encoded.ids, self.encoded.items
        prompts = [model.tokenizer.framed(ids[i]).tolist() + decision.shared for i in own]
        after = torch.tensor([len(ids[i]) + len(decision.shared) - items[i][0, 1] for i in own])
        passes = Passes(model, prompts, np.zeros((self.count, 2)), [site])
        length, rows = passes.tokens.ids.shape[1], torch.from_numpy(starts)
        mask = (torch.arange(length) == length - 1 - after[rows, None])[..., None]
        found = []
        for values in tried:
            patch = Patch(site, torch.from_numpy(values)[:, None].expand(-1, length, -1), mask=mask)
            found.append(
                passes.logits(patch, site, rows.to(model.device))[:, decision.tokens].argmax(1)
            )
        return torch.stack(found).cpu().numpy(), passes.logits()[:, decision.tokens].argmax(
            1
        ).cpu().numpy()
