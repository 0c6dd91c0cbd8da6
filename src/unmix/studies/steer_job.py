"""The work of `unmix steer`: choose a setting on validation prompts, then test it beside others."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from unmix.core.display import track
from unmix.core.edits import Edit
from unmix.core.errors import UnmixError
from unmix.core.stats import Estimate, Ratio
from unmix.inputs.endings import NOTHING
from unmix.reports.steering import CONDITIONS, Condition, Setting, Steering
from unmix.steering.cost import LENGTH, OPENING, Fluency, Neutral
from unmix.steering.effects import Effect
from unmix.steering.levers import Lever
from unmix.steering.material import Style
from unmix.steering.trials import ANSWERS, Sampling, Trial, Trials, null_ceiling, shown
from unmix.studies.steer_plan import SteerPlan

# In multiples of the strength that spends the budget: at every site, and also at the best one.
COARSE, FINE = (0.5, 1), (0.25, 0.75, 1.5, 2)
MATCH, MATCHABLE = 0.12, 0.01  # how near a null's cost must come; the least cost worth matching
SAMPLES_SHOWN = 12


class NoSetting(UnmixError):
    pass


@dataclass(eq=False)
class Candidate:
    lever: Lever
    strength: float
    cost: float
    trial: Trial
    fluency: Fluency | None = None
    verdict: str = ""


class SteerJob:
    def __init__(
        self,
        plan: SteerPlan,
        style: Style,
        effect: Effect | None,
        leads: list[str],
        sampling: Sampling,
    ) -> None:
        self.plan, self.style, self.leads, self.options = plan, style, leads, plan.options
        (validation, test), samples = plan.sides(style), plan.options.samples
        self.validation = Trials(style, validation, max(8, samples // 4), effect, sampling)
        self.test = Trials(style, test, samples, effect, sampling)
        for trials in (self.validation, self.test):
            for lead in ("", *leads):
                trials.check(lead)
        # A pair's vectors act on as many tokens of the prompt as it has, and all must be priced.
        encode = style.model.tokenizer.encode
        self.opening = max([OPENING, *map(len, encode(plan.source.pair or []))])
        for text, ids in zip(plan.neutral, encode(plan.neutral), strict=True):
            if len(ids[:LENGTH]) <= self.opening:
                raise UnmixError(
                    f"The neutral text {text[:40]!r} is too short: it needs over {self.opening} "
                    f"tokens{', the length of --pair' * (self.opening > OPENING)}."
                )
        self.measure, self.seed = effect.name if effect else ANSWERS, sampling.seed

    def run(self) -> tuple[Edit, Steering]:
        levers, unedited = self.plan.levers(self.style), Trial(NOTHING)
        points = self._sweep(levers, unedited)
        chosen = self._choose(points, self.validation.fluency(unedited))
        edit, lead = chosen.trial.edit, self._best_lead()
        trials = {"unedited": Trial(NOTHING), "steered": Trial(edit)}
        trials |= {"prompted": Trial(NOTHING, lead), "both": Trial(edit, lead)}
        conditions, nulls, ceiling = self._test(chosen, trials)
        written = {name: self.test.texts(trial) for name, trial in trials.items()}
        result = Steering(
            site=chosen.lever.name,
            strength=chosen.strength,
            conditions=conditions,
            model=self.style.model.id.short,
            source=self.plan.name,
            measure=self.measure,
            positions=self.plan.positions,
            budget=self.options.budget,
            prompt=lead,
            null=chosen.lever.null,
            nulls=nulls,
            null_ceiling=ceiling,
            unedited=_estimate(self._scored(self.validation, unedited)),
            sweep=[self._setting(point) for point in points],
            samples=[
                {"prompt": shown(prompt)} | {name: texts[i] for name, texts in written.items()}
                for i, prompt in enumerate(self.test.prompts[:SAMPLES_SHOWN])
            ],
            notes=[*self.plan.notes, *self._degenerate(conditions), *_unmatched(nulls, conditions)],
        )
        return edit, replace(result, conclusion=result.concluded())

    def _sweep(self, levers: list[Lever], unedited: Trial) -> list[Candidate]:
        budget, given, points = self.options.budget, self.options.strength, list[Candidate]()
        edits = {lever.name: lever.edit.at(self.plan.positions) for lever in levers}
        texts = [text for i, text in enumerate(self.plan.neutral) if i % 5 < 2]
        neutral, full, guess = (
            Neutral(self.style, texts, list(edits.values()), self.opening),
            {},
            1.0,
        )

        def point(lever: Lever, strength: float, cost: float | None = None) -> Candidate:
            edit = edits[lever.name].scaled(strength)
            return Candidate(
                lever, strength, neutral.cost(edit) if cost is None else cost, Trial(edit)
            )

        for lever in track(levers, "Finding strengths", len(levers)):
            if given:
                points += [point(lever, strength) for strength in given]
                continue
            most, cost = neutral.strength_at(
                edits[lever.name], 0.85 * budget, budget, guess * lever.start
            )
            full[lever.name], guess = most, most / lever.start
            if cost < budget / 2:
                self.plan.notes.append(f"No strength at {lever.name} spends even half the budget.")
                guess = 1.0
            points += [point(lever, times * most, cost if times == 1 else None) for times in COARSE]
        with self.validation.showing("Sweeping", 1 + len(points) + len(FINE) * (not given)):
            self.validation.measure([unedited, *(p.trial for p in points)])
            self._scored(self.validation, unedited)
            if not given:
                best = max(points, key=self._merit).lever
                points += (more := [point(best, times * full[best.name]) for times in FINE])
                self.validation.measure([p.trial for p in more])
        return sorted(points, key=lambda p: (list(edits).index(p.lever.name), p.strength))

    def _choose(self, points: list[Candidate], unedited: Fluency) -> Candidate:
        limits = self.options.max_perplexity, self.options.max_repetition
        for point in points:
            point.verdict = "" if point.cost <= self.options.budget else "over budget"
        for point in sorted((p for p in points if not p.verdict), key=self._merit, reverse=True):
            point.fluency = self.validation.fluency(point.trial)
            point.verdict = point.fluency.fault(unedited, *limits) or "chosen"
            if point.verdict == "chosen":
                return point
        least = min(points, key=lambda point: point.cost)
        raise NoSetting(
            f"No setting is both affordable and fluent. The mildest, strength {least.strength:.3g} "
            f"at {least.lever.name}, costs {least.cost:.2f} nats: {least.verdict}.\n"
            "Give a lower --strength, or loosen --budget, --max-perplexity or --max-repetition."
        )

    def _best_lead(self) -> str:
        if len(self.leads) == 1:
            return self.leads[0]
        prompted = [Trial(NOTHING, lead) for lead in self.leads]
        for trial in prompted:
            self.validation.measure([trial])
        return max(prompted, key=self._value).lead

    def _test(
        self, chosen: Candidate, trials: dict[str, Trial]
    ) -> tuple[dict[str, Condition], list[tuple[float, float]], float]:
        """Every condition; each null direction's cost and effect; and their ceiling."""
        texts = [text for i, text in enumerate(self.plan.neutral) if i % 5 >= 2]
        neutral = Neutral(self.style, texts, [chosen.trial.edit], self.opening)
        prices = {k: neutral.priced(t.edit, t.lead) for k, t in trials.items() if k != "unedited"}
        nulls = self._nulls(chosen, neutral, prices["steered"][0].value)
        with self.test.showing("Testing", 9 if self.test.effect else 6 + len(nulls)):
            self.test.measure([trials["unedited"], trials["steered"], *(t for t, _ in nulls)])
            self.test.measure([trials["prompted"], trials["both"]])
            self.test.write(list(trials.values()))
            ours = self._scored(self.test, trials["steered"])
            found = {k: self._condition(t, ours, prices.get(k)) for k, t in trials.items()}
        found["steered"] = replace(found["steered"], lead=None)
        found["null"], each = self._null_condition(nulls, ours)
        ceiling = null_ceiling([np.asarray(t.effects) for t, _ in nulls], bool(self.test.effect))
        return {name: found[name] for name in CONDITIONS}, each, ceiling

    def _nulls(self, chosen: Candidate, neutral: Neutral, cost: float) -> list[tuple[Trial, float]]:
        """Each at the cost of steering; at its size, if that cost is too near zero to match."""
        chance, count, found = np.random.default_rng([self.seed, 1]), self.options.null, []
        strengths, each = [abs(chosen.strength)], max(8, -(-self.test.samples // count))
        for i in track(range(count), "Matching the null", count):
            twin = chosen.lever.twin(chance).at(self.plan.positions)
            if cost < MATCHABLE:
                strength, price = strengths[0], neutral.cost(twin.scaled(strengths[0]))
            else:
                start = float(np.median(strengths[1:] or strengths))
                strength, price = neutral.strength_at(
                    twin, (1 - MATCH) * cost, (1 + MATCH) * cost, start
                )
                strengths.append(strength)
            found.append(
                (Trial(twin.scaled(strength), draws=range(i * each, (i + 1) * each)), price)
            )
        return found

    def _null_condition(
        self, nulls: list[tuple[Trial, float]], ours: Ratio
    ) -> tuple[Condition, list[tuple[float, float]]]:
        """Its intervals are the wider of two: by prompt, and by direction."""
        scored = [(r, cost) for trial, cost in nulls if (r := self.test.ratio(trial))]
        if len(scored) < 2:
            raise UnmixError("The null's samples got no score. Is the judge or function working?")
        ratios, costs = zip(*scored, strict=True)
        by_prompt = Ratio.pooled(ratios, paired=True)
        numbers = np.repeat(range(len(ratios)), [len(ratio.top) for ratio in ratios])
        by_direction = replace(by_prompt, clusters=numbers)
        effect = _wider(_estimate(by_prompt), _estimate(by_direction))
        lead = _wider(ours.minus(by_prompt, paired=True), ours.minus(by_direction, paired=False))
        cost = Ratio.of(costs, 1, range(len(costs))).estimate()
        unscored = sum(_unscored(trial) for trial, _ in nulls)
        each = [(cost, ratio.value) for ratio, cost in scored]
        return Condition(effect, lead, cost, None, None, unscored), each

    def _condition(
        self, trial: Trial, ours: Ratio, price: tuple[Estimate, Estimate] | None
    ) -> Condition:
        ratio, (cost, kl) = self._scored(self.test, trial), price or (None, None)
        lead = ours.minus(ratio, paired=True)
        return Condition(
            _estimate(ratio), lead, cost, kl, self.test.fluency(trial), _unscored(trial)
        )

    def _degenerate(self, found: dict[str, Condition]) -> list[str]:
        limits, usual = (
            (self.options.max_perplexity, self.options.max_repetition),
            found["unedited"].fluency,
        )
        titles = {"steered": "Steering", "prompted": "The prompt", "both": "Prompt and steering"}
        return [
            f"{title} gives degenerate text on the test prompts: it {fault}."
            for name, title in titles.items()
            if usual and (own := found[name].fluency) and (fault := own.fault(usual, *limits))
        ]

    def _setting(self, point: Candidate) -> Setting:
        ratio = self.validation.ratio(point.trial)
        effect = _estimate(ratio) if ratio else None
        return Setting(
            point.lever.name,
            point.strength,
            min(point.cost, 1e6),
            effect,
            point.fluency,
            point.verdict,
        )

    def _value(self, trial: Trial) -> float:
        ratio = self.validation.ratio(trial)
        return ratio.value if ratio else -np.inf

    def _merit(self, point: Candidate) -> Any:
        return point.cost <= self.options.budget, self._value(point.trial), -point.cost

    def _scored(self, trials: Trials, trial: Trial) -> Ratio:
        if not (ratio := trials.ratio(trial)):
            raise UnmixError(f"No sample got a score from: {self.measure}. Is it working?")
        return ratio


def _estimate(ratio: Ratio) -> Estimate:
    return ratio.accuracy() if np.isin(ratio.top, [0, 1]).all() else ratio.estimate()


def _unmatched(nulls: list[tuple[float, float]], found: dict[str, Condition]) -> list[str]:
    assert found["steered"].cost
    if (cost := found["steered"].cost.value) < MATCHABLE:
        return ["Steering costs next to nothing, so the null directions match its size instead."]
    missed = sum(abs(price / cost - 1) > 1.01 * MATCH for price, _ in nulls)
    return [f"{missed} null direction(s) could not be brought to the cost of steering."] * bool(
        missed
    )


def _wider(first: Estimate, second: Estimate) -> Estimate:
    return replace(first, low=min(first.low, second.low), high=max(first.high, second.high))


def _unscored(trial: Trial) -> int:
    return int(np.count_nonzero(~np.isfinite(np.asarray(trial.effects))))
