"""Training any number of dictionaries on one pass over the input, each into its own run folder."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from unmix.core import ranks, store
from unmix.core.display import FOLLOWS, note
from unmix.core.errors import UnmixError
from unmix.core.hardware import fast_dtype, waves
from unmix.core.options import from_file
from unmix.evals.fidelity import measure
from unmix.inputs.stream import Calibration
from unmix.reports.results import Training
from unmix.studies.budget import Budget
from unmix.studies.folder import RunFolder
from unmix.studies.groups import alike
from unmix.studies.material import Data, FromFile, FromText
from unmix.studies.plan import Plan
from unmix.training import baselines
from unmix.training.engine import Diverged, Trainer, fit
from unmix.training.metrics import CurvePoint, Metrics
from unmix.training.recipes.topk import TopK
from unmix.training.recipes.topk_fixed import TopKFixed


@dataclass(frozen=True)
class _Reached:
    """How a saved dictionary was trained, kept until it is measured."""

    tokens: int = 0
    coefficient: float | None = None
    curve: list[CurvePoint] = field(default_factory=list)


def snapshot_name(name: str, plan: Plan, step: int) -> str:
    return f"{name}-at-{step * plan.settings.batch}".lstrip("-")


class Job:
    """Each plan trains into the member of `home` with its name, or into `home` if its name is "".

    Of several ranks, all train, and the leader alone saves and measures.
    """

    def __init__(self, source: FromText | FromFile, home: RunFolder, plans: Mapping[str, Plan]):
        self.source, self.home, self.plans, self.alone = source, home, plans, "" in plans
        every = plans.values()
        self.sites = list(dict.fromkeys(s for p in every for s in (p.origin.site, p.origin.target)))
        self.widths = [source.width(site) for site in self.sites]
        self.sizes = [plan.size for plan in every for _ in range(1 + len(plan.snapshots))]
        leading = [plan for plan in every if plan.recipe] or every  # baselines may join later
        widest, longest = max(p.settings.width for p in leading), max(p.tokens for p in leading)
        sizes = max(self.widths), widest, longest, source.context, len(self.sizes)
        self.budget = Budget(*sizes, imported=any(plan.given for plan in every))
        given = None if FOLLOWS else source.options.callback
        self.callback = from_file(given, "callback") if isinstance(given, str) else given
        if given is not None and not callable(self.callback):
            raise UnmixError("The callback must be a function of one argument.")

    def check(self) -> None:
        """Everything that can be checked without writing or computing much."""
        source, budget = self.source, self.budget
        if left := [plan.size for run, plan in self._outputs() if not run.training.exists()]:
            budget.check_training(source.device, self.home.path, source.size, left, self.widths)
            if isinstance(source, FromText):
                budget.check_splicing(source.device, source.model.tokenizer.vocabulary)

    def folder(self, name: str) -> RunFolder:
        return self.home.member(name) if name else self.home

    def _outputs(self) -> Iterator[tuple[RunFolder, Plan]]:
        for name, plan in self.plans.items():
            for one in (name, *(snapshot_name(name, plan, step) for step in plan.snapshots)):
                yield self.folder(one), plan

    def run(self) -> dict[str, str]:
        """Train and measure what is not done yet. Returns a message for each that diverged."""
        identity, failures = self.source.identity(), {}
        asked = identity, {name: plan.choices() for name, plan in self.plans.items()}
        if ranks.anywhere(asked != ranks.agreed(asked)):
            raise UnmixError("Every rank must be given the same model, text and settings.")
        with self.home.writing():
            if ranks.led(partial(self._claim, identity)):
                done = "imported" if self.budget.imported else "trained"
                note(f"{self.home.path} is already {done}.")
            else:
                self.home.require_shared(self.source.device)
                data = ranks.leader_first(
                    lambda: self.source.open(self.home, self.budget, self.sites)
                )
                notes = self._check(data)
                failures = ranks.agreed(dict(self._train(data)))
                ranks.led(partial(self._measure, data, notes))
            for run, _ in self._outputs():
                if run.training.exists() and ranks.leads():
                    run.checkpoint.unlink(missing_ok=True)
                    run.reached.unlink(missing_ok=True)
        return failures

    def _claim(self, identity: dict[str, Any]) -> bool:
        """Returns whether all is done already."""
        if not self.alone:
            sizes = {"width": self.budget.width, "tokens": self.budget.tokens}
            self.home.claim_training(identity | sizes)
        for run, plan in self._outputs():
            with run.writing():
                run.claim_training(identity | plan.choices())
        return all(run.training.exists() for run, _ in self._outputs())

    def _check(self, data: Data) -> list[str]:
        budget = self.budget
        enough, held = (
            max(budget.width * (not budget.imported), 500),
            data.heldout.documents(budget.spliced),
        )
        if data.train.tokens < min(enough, budget.tokens) or held < 2:
            raise UnmixError(
                f"There is too little text: {data.train.tokens:,} tokens to train on, and "
                f"{data.heldout.tokens:,} held out in {held} document(s). {' '.join(data.notes)}\n"
                f"This job needs at least {enough:,} to train on, and two documents held out."
            )
        notes = list(data.notes)
        if data.train.tokens < budget.tokens and not budget.imported:
            notes.append(
                f"The input has {data.train.tokens:,} tokens to train on, so a budget of "
                f"{budget.tokens:,} repeats it: {budget.tokens / data.train.tokens:,.1f} passes."
            )
        for line in notes:
            note(line)
        return notes

    def _train(self, data: Data) -> Iterator[tuple[str, str]]:
        runs = {name: self.folder(name) for name in self.plans}
        left = [name for name, r in runs.items() if not (r.reached.exists() or r.training.exists())]
        if not (left := ranks.agreed(left)):
            return
        keep_outliers = self.source.options.keep_outliers
        calibration = Calibration(data.train, self.budget.calibration, keep_outliers)
        for name in left:
            if not self.plans[name].recipe:
                self._keep(name, self.plans[name], calibration)
        twins = self._twins(left)
        trained = (name for name in left if self.plans[name].recipe and name not in twins.values())
        fitting = waves(trained, lambda name: 5 * self.plans[name].size, self.source.device)
        for wave in ranks.agreed(list(fitting)):
            trainers = {self._logged(name, self._trainer(name, calibration)): name for name in wave}
            with closing(fit(list(trainers), data.train)) as stopping:
                for trainer, failure in stopping:
                    name = trainers.pop(trainer)
                    trainer.pauses.clear()  # they refer to it, and its memory is wanted
                    trainer.release()
                    if ranks.leads():
                        yield from self._conclude(
                            name, twins.get(name), trainer, calibration, failure
                        )

    def _conclude(
        self,
        name: str,
        twin: str | None,
        trainer: Trainer,
        calibration: Calibration,
        failure: Diverged | None,
    ) -> Iterator[tuple[str, str]]:
        if failure:
            yield name, self._salvage(name, calibration, failure)
            if twin:
                yield twin, f"It trains as {name}, which diverged."
            return
        if twin:
            other = self._trainer(twin, calibration)
            other.recipe.load_state_dict(trainer.recipe.state_dict())
            other.position = trainer.position
            self._keep(twin, self.plans[twin], calibration, self._logged(twin, other))
        self._keep(name, self.plans[name], calibration, trainer)

    def _logged(self, name: str, trainer: Trainer) -> Trainer:
        if ranks.leads():
            file = self.folder(name).metrics
            trainer.log = log = Metrics(file, name or self.plans[name].name, self.callback)
            log.restart(trainer.position.curve)
        return trainer

    def _twins(self, names: list[str]) -> dict[str, str]:
        """For a `topk` run, the `topk-fixed` one that would repeat its every step."""
        plain, fixed = (
            {
                (p.origin, p.settings): name
                for name in names
                if (p := self.plans[name]).recipe is recipe and not p.snapshots
            }
            for recipe in (TopK, TopKFixed)
        )
        return {plain[key]: name for key, name in fixed.items() if key in plain}

    def _trainer(self, name: str, calibration: Calibration) -> Trainer:
        plan = self.plans[name]
        assert plan.recipe
        reads, writes = (calibration.frames[s] for s in (plan.origin.site, plan.origin.target))
        h, output = calibration.sample(reads.site, writes.site)
        x = reads(h)
        recipe = plan.recipe(plan.settings, x, x if output is h else writes(output))
        trainer = Trainer(recipe, reads, writes, self.folder(name).checkpoint)
        trainer.pauses = {
            step: partial(self._keep, snapshot_name(name, plan, step), plan, calibration, trainer)
            for step in plan.snapshots
        }
        return trainer

    def _keep(
        self, name: str, plan: Plan, calibration: Calibration, trainer: Trainer | None = None
    ) -> None:
        """Save a dictionary as it stands, with its random baseline."""
        run, settings = self.folder(name), plan.settings
        if run.training.exists() or not ranks.leads():
            return
        h, output = calibration.sample(plan.origin.site, plan.origin.target)
        if plan.origin.mean_free and output is h:
            h = output = plan.origin.wanted(h)
        random = partial(baselines.random, h, output, settings.width, seed=self._baseline_seed)
        if trainer:
            found, at = trainer.dictionary(h), trainer.position
            reached = _Reached(at.tokens, trainer.coefficient, at.curve)
        elif plan.given:
            found, reached = plan.given, _Reached()
        else:
            made = {"neurons": partial(baselines.neurons, h), "pca": partial(baselines.pca, h)}
            found, reached = made.get(plan.name, random)(settings.l0), _Reached()
        l0 = max(1.0, float(found.encode(h[:8192], fast=True).l0().float().mean()))
        if self.alone:
            baseline = random(found.k or l0, thresholded=found.k is None)
        else:  # few enough kinds for many dictionaries to share them
            on_target = found.k or not (settings.coefficient or settings.misses(l0))
            baseline = random(settings.l0 if on_target else 2 ** round(math.log2(l0)))
        both = replace(found, recipe=plan.name), baseline
        for one, path in zip(both, run.dictionaries, strict=True):
            replace(one, origin=calibration.bound(plan.origin)).save(path)
        store.save_json(run.reached, reached)
        run.checkpoint.unlink(missing_ok=True)

    @property
    def _baseline_seed(self) -> int:
        return min(plan.settings.seed for plan in self.plans.values())

    def _salvage(self, name: str, calibration: Calibration, failure: Diverged) -> str:
        """Save the last checkpoint, or the start if there is none, as a dictionary."""
        plan, path = self.plans[name], self.folder(name).path / "last-good.safetensors"
        good = self._trainer(name, calibration)
        found = good.dictionary(calibration.sample(plan.origin.site, plan.origin.target)[0])
        replace(found, recipe=plan.name, origin=calibration.bound(plan.origin)).save(path)
        message = (
            f"{failure} Its last good checkpoint, from step {good.position.step:,}, is {path.name}."
        )
        if not self.alone:
            note(f"{name}: {message} The others go on.")
        return message

    def _measure(self, data: Data, notes: list[str]) -> None:
        plans = {r: p for r, p in self._outputs() if r.reached.exists() and not r.training.exists()}
        for group in alike(plans, self.source.device):
            origin = group.origin
            heldout = data.heldout.only([origin.site, origin.target])
            measured = measure(list(group.distinct.values()), heldout, self.budget.spliced)
            for run, (ours, random) in group.shared_out(measured):
                reached = store.load_json(run.reached, _Reached)
                result = Training(
                    origin=origin,
                    input=self.source.name,
                    recipe=plans[run].name,
                    settings=plans[run].settings,
                    precision=str(fast_dtype(self.source.device)).removeprefix("torch."),
                    heldout=ours,
                    heldout_baseline=random,
                    notes=notes,
                    imported=self.budget.imported,
                    **vars(reached),
                )
                store.save_json(run.training, result)
