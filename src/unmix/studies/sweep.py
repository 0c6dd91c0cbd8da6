"""Which dictionaries a comparison trains."""

import math
import re
from dataclasses import replace
from itertools import product
from typing import Any

from unmix.core.errors import UnmixError
from unmix.core.options import SEEDS, count
from unmix.core.site import Site
from unmix.evals.points import Point, Role
from unmix.studies.job import snapshot_name
from unmix.studies.material import FromText
from unmix.studies.options import MAX_DICTIONARIES, MAX_WIDTH, SweepOptions, TrainOptions
from unmix.studies.plan import Plan, find_recipe

SNAPSHOTS = 4  # the first, at a sixteenth of the steps, comes after λ has risen to its value
WIDTHS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)  # of the first width, in the sanity check


class Sweep:
    """`plans` are trained, and `points` are those and their snapshots, in the report's order.

    The sanity checks and baselines use the first site, width and budget.
    """

    def __init__(self, options: SweepOptions, source: FromText, seed: int) -> None:
        self.source, self.seed = source, seed
        self.plans: dict[str, Plan] = {}
        self.points: dict[str, Point] = {}
        l0s = sorted({count(l0, "l0", MAX_WIDTH) for l0 in options.l0})
        middle = l0s[(len(l0s) - 1) // 2]
        unset: list[Any] = [None]
        sites = options.site or unset
        places = list(zip(sites, options.output_site or unset * len(sites), strict=True))
        recipes = [cls or name for name, cls in map(find_recipe, options.recipe)]
        if baseline := next((r for r in recipes if isinstance(r, str)), None):
            raise UnmixError(
                f"{baseline} is among the baselines already. Leave it out of --recipe."
            )
        axes = places, options.width or unset, options.tokens, recipes, l0s
        if math.prod(map(len, axes)) * (options.seeds or 1) > MAX_DICTIONARIES:
            raise UnmixError(f"That is over {MAX_DICTIONARIES:,} dictionaries. Sweep fewer values.")
        settings: list[dict[str, Any]] = [
            {"site": site, "output_site": output_site, "width": width, "tokens": tokens}
            for (site, output_site), width, tokens in product(*axes[:3])
        ]
        for setting, recipe, l0 in product(settings, recipes, l0s):
            for replicate in range(options.seeds or 1 + (l0 == middle)):
                self._add("recipe", replicate, recipe=recipe, l0=l0, **setting)

        first, base = next(iter(self.plans.values())), settings[0]
        self.untrained: dict[str, Any] | None = None
        if "sanity" not in options.skip:
            fixed = base | {"recipe": "l1", "coefficient": options.coefficient}
            self._add("sanity", **fixed, snapshots=SNAPSHOTS)
            for width in (int(first.settings.width * factor) for factor in WIDTHS):
                if width >= 16:
                    self._add("sanity", **fixed | {"width": width})
        if "baselines" not in options.skip:
            self._add_baselines(first, base, l0s, middle)
            if "untrained" not in options.skip:
                self.untrained = base | {"recipe": "topk", "l0": middle}

    def _add_baselines(self, first: Plan, base: dict[str, Any], l0s: list[int], l0: int) -> None:
        for one in l0s:
            self._add("baseline", recipe="random", l0=one, **base)
        site = first.origin.site
        assert site
        for recipe, where, signs in (("pca", site, 2), ("neurons", _neurons_near(site), 1)):
            k = min(l0, signs * self.source.width(where) // 2)
            self._add("baseline", recipe=recipe, l0=k, site=str(where), tokens=base["tokens"])

    def _add(self, role: Role, replicate: int = 0, /, **options: Any) -> None:
        plan = Plan.of(TrainOptions(**options), self.source, (self.seed + replicate) % SEEDS)
        final, batch = point(plan, role, self.source), plan.settings.batch
        if self.plans.setdefault(final.name, plan).recipe is not plan.recipe:
            raise UnmixError(f"Two recipes are named {plan.name}. Rename one of the classes.")
        for step in plan.snapshots:
            name = snapshot_name(final.name, plan, step)
            self.points[name] = replace(final, name=name, role="snapshot", tokens=step * batch)
        self.points[final.name] = final


def point(plan: Plan, role: Role, source: FromText) -> Point:
    origin, settings = plan.origin, plan.settings
    parts = [
        plan.name,
        f"fixed{settings.coefficient:g}" if settings.coefficient else f"k{settings.l0}",
        origin.site,
        *[f"to-{origin.output_site}"] * origin.transcodes,
        f"w{settings.width}",
        f"t{plan.tokens}",
        f"seed{settings.seed}",
    ]
    return Point(
        name=re.sub(r"[^\w.-]", "_", "-".join(map(str, parts))),
        role=role,
        recipe=plan.name,
        site=f"{origin.site} → {origin.output_site}" if origin.transcodes else str(origin.site),
        n=source.width(origin.target),
        width=settings.width,
        tokens=plan.tokens,
        l0=None if settings.coefficient else settings.l0,
        coefficient=settings.coefficient,
        seed=settings.seed,
    )


def _neurons_near(site: Site) -> Site:
    """The units of the site's own MLP, or of the one that wrote to it last."""
    if site.layer is None:
        return site
    return Site("mlp_hidden", max(0, site.layer - (site.name == "resid_pre")))
