"""Are a recipe's high-density latents as readable as its others?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from unmix.core.stats import Estimate, Ratio
from unmix.evals.points import Measured
from unmix.evals.scores import MIN_CLUSTERS, Scores
from unmix.evals.task import Task


@dataclass(frozen=True)
class DenseLatents:
    """`counts` is the mean number at each target L0. Scores pool a recipe's runs."""

    setting: str
    recipe: str
    counts: dict[int, float]
    scores: Scores
    all_latents: Scores


def dense_latents(measured: Sequence[Measured]) -> Iterator[DenseLatents]:
    groups = defaultdict(list)
    for one in measured:
        if one.point.role == "recipe":
            groups[one.point.setting, one.point.recipe].append(one)
    for (setting, recipe), runs in groups.items():
        l0s = {one.point.l0 or 0 for one in runs}
        counts = {l0: fmean(one.dense for one in runs if one.point.l0 == l0) for l0 in sorted(l0s)}
        scored = [one.evaluation for one in runs if one.evaluation]
        dense, every = (
            {
                name: _pooled([side[name] for side in sides], name)
                for name in ("sort_random", "contrastive")
            }
            for sides in ([e.dense_tasks for e in scored], [e.tasks for e in scored])
        )
        yield DenseLatents(setting, recipe, counts, dense, every)


def _pooled(tasks: list[Task], name: str) -> Estimate | None:
    ratios = [ratio for task in tasks if (ratio := task.ratio(weighted=False))]
    pooled = Ratio.pooled(ratios, paired=name == "contrastive") if ratios else None
    return pooled.accuracy() if pooled and len(set(pooled.clusters)) >= MIN_CLUSTERS else None
