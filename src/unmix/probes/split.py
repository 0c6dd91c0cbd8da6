"""Training, validation and test data, such that related texts never straddle two of them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from unmix.core.errors import UnmixError
from unmix.inputs.labelled import Labelled, numbered

SIDES = ("training", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
SHARE = 0.2  # for each of validation and test
LEAST = 10  # unrelated texts on each side
MAX_CLASSES = 1000


def related(data: Labelled) -> np.ndarray:
    """A number for each text, shared by duplicates, by a group, and by whatever they link."""
    identities, links = np.unique(data.identities, return_inverse=True)
    if data.groups is None:
        return links
    groups = (
        len(identities) + np.unique([g.casefold() for g in data.groups], return_inverse=True)[1]
    )
    graph = coo_array((np.ones(len(links)), (links, groups)), shape=(groups.max() + 1,) * 2)
    return connected_components(graph, directed=False)[1][links]


@dataclass(frozen=True, eq=False)
class Split:
    """`sides` and `clusters` have an entry for each text; `y` and `items` speak of labels."""

    data: Labelled
    sides: np.ndarray
    clusters: np.ndarray
    notes: list[str]

    @classmethod
    def of(cls, parts: Sequence[Sequence[Labelled]], seed: int) -> "Split":
        """`parts` has the data, and any that the user set aside for validation and for testing."""
        data = Labelled.joined([one for part in parts for one in part])
        data = replace(data, name=" + ".join(one.name for one in parts[TRAIN]))
        data.refuse_strays()
        sides = np.repeat(range(3), [sum(len(one.texts) for one in part) for part in parts])
        clusters, notes = related(data), []
        latest = np.zeros(clusters.max() + 1, int)
        np.maximum.at(latest, clusters, sides)
        if not (kept := sides == latest[clusters]).all():
            notes.append(
                f"Left out {np.count_nonzero(~kept):,} training or validation text(s) that repeat "
                "a text set aside, or share its group."
            )
            data, sides, clusters = data.only(kept), sides[kept], clusters[kept]
        if wanted := [side for side in (VALIDATION, TEST) if not parts[side]]:
            free = sides == TRAIN
            sides[free] = _deal(clusters[free], _strata(data)[free], wanted, seed)
        split = cls(data, sides, clusters, notes)
        split._check()
        return split

    @cached_property
    def items(self) -> list[np.ndarray]:
        """The numbers of the labels on each side."""
        return [np.flatnonzero(self.sides[self.data.owners] == side) for side in range(3)]

    @cached_property
    def classes(self) -> list[str]:
        """Those that occur in training, each in its commonest spelling."""
        counts = Counter(self.data.labels[i] for i in self.items[TRAIN])
        spellings = {name.casefold(): name for name, _ in reversed(counts.most_common())}
        return [spellings[key] for key in sorted(spellings)]

    @cached_property
    def y(self) -> list[np.ndarray]:
        """Each side's classes, by number; −1 for one that training lacks."""
        numbers = numbered(self.data.labels, self.classes)
        return [numbers[items] for items in self.items]

    @property
    def test_clusters(self) -> np.ndarray:
        return self.clusters[self.data.owners[self.items[TEST]]]

    def _check(self) -> None:
        name, labels = self.data.name, self.data.labels
        counts = Counter(label.casefold() for label in labels)
        if len(counts) == 1:
            raise UnmixError(
                f"Every label in {name} is '{labels[0][:40]}'. A probe needs two classes or more."
            )
        if len(counts) > min(MAX_CLASSES, max(LEAST, len(labels) / 3)):
            raise UnmixError(
                f"{name} has {len(counts):,} different labels among {len(labels):,}. A probe needs "
                f"classes that recur, {MAX_CLASSES:,} at most. Name their column with --label."
            )
        sizes = [len(np.unique(self.clusters[self.sides == side])) for side in range(3)]
        if min(sizes) < LEAST:
            raise UnmixError(
                f"{name} has too few rows: its {len(self.sides):,} texts leave {min(sizes)} "
                f"unrelated one(s) for {SIDES[np.argmin(sizes)]}, and each side needs {LEAST}.\n"
                f"Give about {LEAST / SHARE:.0f} or more; duplicates count once, as does a group."
            )
        for side, y in zip(SIDES, self.y, strict=True):
            if len(np.unique(y[y >= 0])) < 2:
                common = ", ".join(f"{label[:30]} ({n:,})" for label, n in counts.most_common(5))
                raise UnmixError(
                    f"The {side} side of {name} has fewer than two of the classes: {common}.\n"
                    "Each class needs several rows, in several groups if there are groups."
                )
        if len(set(labels)) > len(counts):
            self.notes.append("Labels that differ only in letter case count as one class.")
        if rare := [label for label in self.classes if counts[label.casefold()] < 5]:
            self.notes.append(f"Classes with under five labels: {', '.join(rare)[:200]}.")
        if unknown := np.count_nonzero(self.y[TEST] < 0):
            self.notes.append(
                f"{unknown:,} test label(s) are of a class that training lacks: all errors."
            )


def _strata(data: Labelled) -> np.ndarray:
    """Each text's class, numbered from the rarest; all alike if the labels are words'."""
    if data.words:
        return np.zeros(len(data.texts), int)
    folded = [label.casefold() for label in data.labels]
    _, classes, counts = np.unique(folded, return_inverse=True, return_counts=True)
    return counts.argsort(kind="stable").argsort()[classes]


def _deal(clusters: np.ndarray, strata: np.ndarray, wanted: list[int], seed: int) -> np.ndarray:
    """A side for each text. Clusters are shuffled and cut into shares, class by class.

    A cluster counts with the rarest class in it. A class's first cluster is always for training.
    """
    _, members, sizes = np.unique(clusters, return_inverse=True, return_counts=True)
    rarest = np.full(len(sizes), strata.max(initial=0))
    np.minimum.at(rarest, members, strata)
    order, sides = np.random.default_rng(seed).permutation(len(sizes)), np.zeros(len(sizes), int)
    edges = 1 - SHARE * np.arange(len(wanted), 0, -1)
    for stratum in np.unique(rarest):
        own = order[rarest[order] == stratum]
        middles = (sizes[own].cumsum() - sizes[own] / 2) / sizes[own].sum()
        sides[own] = np.array([TRAIN, *wanted])[np.searchsorted(edges, middles)]
    return sides[members]
