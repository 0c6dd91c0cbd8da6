"""Many runs at a time: those that read the same activations, with each dictionary held once."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from unmix.core.dictionary import Dictionary, Origin
from unmix.core.hardware import waves
from unmix.studies.folder import RunFolder
from unmix.surveys.tally import BYTES_PER_LATENT

T = TypeVar("T")

MOST_BYTES = 2**31  # at once; a stopped job loses at most one group's work


@dataclass(frozen=True)
class Group:
    """`digests` names each run's dictionary and baseline among the `distinct` ones."""

    origin: Origin
    distinct: dict[str, Dictionary]
    digests: dict[RunFolder, list[str]]

    def shared_out(self, results: Iterable[T]) -> Iterator[tuple[RunFolder, list[T]]]:
        """From a result for each distinct dictionary, each run's two."""
        found = dict(zip(self.distinct, results, strict=True))
        return ((run, [found[one] for one in pair]) for run, pair in self.digests.items())


def alike(runs: Iterable[RunFolder], device: torch.device) -> Iterator[Group]:
    by_origin: dict[Origin, list[tuple[str, int, RunFolder]]] = defaultdict(list)
    for run in runs:
        baseline = Dictionary.load(run.dictionaries[1], "cpu")
        size = run.dictionaries[0].stat().st_size + baseline.width * BYTES_PER_LATENT
        by_origin[baseline.origin].append((baseline.digest, size, run))
    for origin, found in by_origin.items():
        found.sort(key=lambda one: one[0])  # keeps the runs that share a baseline together
        for wave in waves(found, lambda one: one[1], torch.device("cpu"), MOST_BYTES):
            group = Group(origin, {}, {})
            for *_, run in wave:
                pair = run.load_dictionaries(device)
                group.distinct.update({one.digest: one for one in pair})
                group.digests[run] = [one.digest for one in pair]
            yield group
