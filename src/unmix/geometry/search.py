"""Finding features that are not lines, among the clusters of a dictionary (Engels et al. 2024)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array, csc_array
from scipy.sparse.csgraph import connected_components

from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.geometry.indices import Indices, Plane, irreducibility, principal

CUT, SMALLEST, LARGEST = 0.5, 3, 48  # the cosine that links two latents; latents in a cluster
LEAST, MOST = 200, 1000  # tokens on which a cluster must fire, and that are scored


def clusters(dictionary: Dictionary) -> Iterator[np.ndarray]:
    """Latents that are linked through their two nearest neighbours. The cut rises where too many
    are."""
    cosines, neighbours = (part.cpu().numpy() for part in dictionary.neighbours(2))

    def split(members: np.ndarray, cut: float) -> Iterator[np.ndarray]:
        rows, ranks = np.nonzero(cosines[members] > cut)
        links = np.ones(len(rows)), (members[rows], neighbours[members[rows], ranks])
        parts = connected_components(coo_array(links, (dictionary.width,) * 2), directed=False)[1][
            members
        ]
        order = parts.argsort(kind="stable")
        for some in np.split(members[order], np.flatnonzero(np.diff(parts[order])) + 1):
            if len(some) > LARGEST:
                yield from split(some, cut + 0.05)
            elif len(some) >= SMALLEST:
                yield some

    return split(np.arange(dictionary.width), CUT)


@dataclass(frozen=True)
class Shape:
    """A cluster of latents, on the `tokens` where any of them fires, in its best plane."""

    latents: list[int]
    tokens: int
    plane: Plane


class _Cloud:
    """What a cluster's latents write, on a sample of its tokens, in the space that they span."""

    def __init__(
        self, latents: np.ndarray, decoder: np.ndarray, codes: csc_array, seed: int
    ) -> None:
        own, self.latents, self.chance = codes[:, latents], latents, np.random.default_rng(seed)
        self.count = len(fired := np.unique(own.indices))
        self.rate = self.count / codes.shape[0]
        self.places = np.sort(self.chance.permutation(fired)[:MOST])
        self.codes = own.tocsr()[self.places].toarray()
        self.writes = np.linalg.qr(decoder[latents].T).R.T

    @cached_property
    def axes(self) -> np.ndarray:
        return principal(self.codes @ self.writes)[1]

    def planes(self, shuffled: bool = False) -> list[np.ndarray]:
        """The null is seen on the same axes as the cloud."""
        points = (self._shuffled() if shuffled else self.codes) @ self.writes
        points = (points - points.mean(0)) @ self.axes.T
        return [points[:, i : i + 2] for i in range(points.shape[1] - 1)]

    def _shuffled(self) -> np.ndarray:
        """The null: each latent fires as often and as strongly, on tokens drawn on its own.

        They are drawn from all tokens. Drawn only from the cluster's, independent latents would
        fire together far more often than they do.
        """
        latents, rows = np.nonzero(self.codes.T)
        tokens = round(len(self.codes) / self.rate)
        drawn = [self.chance.choice(tokens, n, replace=False) for n in np.bincount(latents)]
        places = np.unique(np.concatenate(drawn), return_inverse=True)[1]
        codes = np.zeros((places.max() + 1, self.codes.shape[1]))
        codes[places, latents] = self.codes[rows, latents]
        return self.chance.permutation(codes)[: len(self.codes)]


def search(
    dictionary: Dictionary,
    codes: csc_array,
    label: Callable[[int], str],
    documents: np.ndarray,
    top: int,
    seed: int,
) -> tuple[list[Shape], int, int]:
    """The `top` shapes among codes [token, latent]; the numbers of clusters scored, and found."""
    decoder, found, scored = (
        dictionary.decoder.cpu().double().numpy(),
        list(clusters(dictionary)),
        [],
    )
    for latents in track(found, "Scoring clusters", len(found)):
        if (cloud := _Cloud(latents, decoder, codes, seed)).count >= LEAST:
            pairs = zip(cloud.planes(), cloud.planes(shuffled=True), strict=True)
            if scores := [irreducibility(own) - irreducibility(null) for own, null in pairs]:
                scored.append((max(scores), int(np.argmax(scores)), cloud))
    shapes = []
    for _, best, cloud in sorted(scored, key=lambda one: -one[0])[:top]:
        points, nulls = cloud.planes()[best], (cloud.planes(shuffled=True)[best] for _ in range(10))
        indices = Indices.of(points, documents[cloud.places], nulls, seed)
        plane = Plane(best + 1, indices, points.round(4).tolist(), list(map(label, cloud.places)))
        shapes.append(Shape(cloud.latents.tolist(), cloud.count, plane))
    return sorted(shapes, key=lambda shape: -shape.plane.indices.score), len(scored), len(found)
