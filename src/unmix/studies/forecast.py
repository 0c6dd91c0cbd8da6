"""`--dry-run`: a job's time, memory and disk, from a few seconds of the real work."""

import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from unmix.core.dictionary import ALL_PAIRS, Dictionary, Origin
from unmix.core.hardware import free_disk, free_memory, used_memory
from unmix.core.site import Site
from unmix.inputs.activations import BLOCK, Activations, Block, Cache, Captured
from unmix.inputs.corpus import Rows, first_rows
from unmix.inputs.model import Model
from unmix.inputs.sources import Source
from unmix.inputs.stream import Frame
from unmix.reports.forecast import Forecast
from unmix.studies.budget import Budget
from unmix.studies.job import Job
from unmix.studies.material import FromText
from unmix.studies.plan import Plan
from unmix.surveys.firings import Firings
from unmix.surveys.tally import Tally
from unmix.training import baselines
from unmix.training.engine import Trainer

WIDEST = 2**13  # latents that are timed; time is taken to grow in proportion beyond them
PROSE = 4  # characters in a token


def training(job: Job, survey: int = 0) -> Forecast:
    """For a job, and then a survey of up to `survey` tokens for each of its dictionaries."""
    source, budget, plans = job.source, job.budget, list(job.plans.values())
    text = source if isinstance(source, FromText) else None
    with _pace(job) as pace:
        steps = sum(plan.settings.steps * pace.step(plan) for plan in plans if plan.recipe)
        length = min(budget.tokens, source.size / PROSE if text else budget.tokens)
        cached = min(length, source.options.cache_gb * 1e9 / (2 * sum(job.widths)))
        captured = budget.tokens - cached * (budget.tokens / length - 1)
        latents = sum(2 * plan.settings.width * (1 + len(plan.snapshots)) for plan in plans)
        measuring = budget.heldout * (pace.capture + latents * pace.encode)
        if text and text.model.causal:
            measuring += budget.spliced * pace.whole_model() * (1.5 + budget.dictionaries)
        stages = {
            "Tokenising": length * pace.tokenise,
            "Running the model" if text else "Reading": captured * pace.capture,
            "Training steps": steps,
            "Measuring": measuring,
        }
        memory = budget.training_memory(job.sizes, job.widths, together=True)
        disk = budget.training_disk(job.sizes, source.size) + 2 * cached * sum(job.widths)
        if survey := min(survey, int(length)):
            stages["Surveying"] = pace.survey(budget, latents, survey, max(0, survey - cached))
            memory, disk = max(memory, budget.survey_memory), disk + budget.survey_disk
    return pace.forecast(stages, memory, disk, job.home.path)


def surveying(
    model: Model, origin: Origin, budget: Budget, text: Source | Rows, limit: int, out: Path
) -> Forecast:
    tokens = min(limit, text.count * text.context if isinstance(text, Rows) else text.size / PROSE)
    new = tokens * isinstance(text, Source)
    with _reading(model, [origin.site], text, budget.context) as pace:
        seconds = pace.survey(budget, 2 * budget.width, tokens, tokens)
    stages = {"Tokenising": new * pace.tokenise, "Surveying": seconds}
    return pace.forecast(stages, budget.survey_memory, budget.survey_disk + 8 * new, out)


class _Pace:
    """Seconds for one token: to `tokenise`, to `capture`, and to `encode` with one latent."""

    def __init__(self, activations: Activations, device: torch.device, tokenise: float) -> None:
        self.activations, self.device, self.tokenise = activations, device, tokenise
        blocks: list[Block] = []
        seconds = self._time(lambda: blocks.append(activations.block(0)))
        self.block, self.held = blocks[0], used_memory(device)
        self.tokens = self.block.content.numel()
        self.capture = seconds / self.tokens
        self.raw = {site: h[self.block.content] for site, h in self.block.at.items()}
        site, h = next(iter(self.raw.items()))
        self.random = replace(baselines.random(h, h, WIDEST, 32, 0), origin=Origin(site=site))
        self.encode = self._time(partial(self.random.encode, h)) / len(h) / WIDEST

    def step(self, plan: Plan) -> float:
        assert plan.recipe
        width = max(plan.settings.l0, min(plan.settings.width, WIDEST))
        frames = [Frame.of(s, self.raw[s], False) for s in (plan.origin.site, plan.origin.target)]
        usual = torch.stack([frame.usual(self.raw[frame.site]) for frame in frames]).all(0)
        x, y = (frame(self.raw[frame.site][usual]) for frame in frames)
        recipe = plan.recipe(replace(plan.settings, width=width), x, y)
        rows = torch.arange(plan.settings.batch) % len(x)
        step = partial(Trainer(recipe, frames[0], frames[1]).step, x[rows], y[rows])
        return self._time(step) * plan.settings.width / width

    def whole_model(self) -> float:
        assert isinstance(self.activations, Captured)
        ids = self.block.ids[: max(1, 256 // self.block.ids.shape[1])]
        return self._time(partial(self.activations.model.logits, ids)) / ids.numel()

    def survey(self, budget: Budget, latents: int, tokens: float, captured: float) -> float:
        assert isinstance(self.activations, Captured)
        found: list[Firings] = []
        one: Sequence[Dictionary] = [self.random]
        firing = self._time(lambda: found.extend(Firings.of(one, [self.block]))) / WIDEST
        tallying = self._time(partial(Tally(WIDEST, torch.device("cpu")).add, found[0], [0]))
        seconds = tokens / self.tokens * (firing * latents + tallying * latents / budget.width)
        compared = self.activations.model.tokenizer.vocabulary + min(budget.width, ALL_PAIRS)
        return seconds + captured * self.capture + compared * self.encode * latents / 2

    def forecast(self, stages: dict[str, float], memory: float, disk: float, out: Path) -> Forecast:
        stages, device = {name: s for name, s in stages.items() if s}, self.device
        free = used_memory(device) + free_memory(device), free_disk(out)
        return Forecast(stages, self.held + memory, disk, str(device), *free)

    def _time(self, work: Callable[[], object]) -> float:
        """Quick work is repeated, since its first run is the slowest."""
        times: list[float] = []
        while sum(times) < 1 and len(times) < 3:
            start = time.perf_counter()
            work()
            torch.ones(1, device=self.device).item()  # waits for an accelerator
            times.append(time.perf_counter() - start)
        return min(times)


@contextmanager
def _pace(job: Job) -> Iterator[_Pace]:
    if isinstance(source := job.source, FromText):
        with _reading(source.model, job.sites, source.text, source.context) as pace:
            yield pace
    else:
        yield _Pace(source.parts(job.budget)[0], source.device, 0)


@contextmanager
def _reading(
    model: Model, sites: Sequence[Site | None], text: Source | Rows, context: int
) -> Iterator[_Pace]:
    with tempfile.TemporaryDirectory() as scratch:
        start = time.perf_counter()
        if isinstance(text, Source):
            text = first_rows(text, model.tokenizer, Path(scratch, "rows"), context, 16 * BLOCK)
        tokenise = (time.perf_counter() - start) / (text.count * context)
        yield _Pace(
            Captured(model, sites, text, None, Cache(Path(scratch), 0)), model.device, tokenise
        )
