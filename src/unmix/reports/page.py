"""The report: one HTML file that opens from disk and asks the network for nothing."""

from collections.abc import Iterator

import jinja2

import unmix
from unmix.core.display import Table, cell
from unmix.evals.scores import SCORES, Evaluation
from unmix.evals.task import Controls
from unmix.explanations.selves import SelfExplanations
from unmix.reports import browser, figures
from unmix.reports.results import Surveyed, Training
from unmix.surveys.survey import BANDS

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("unmix.reports", "assets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(training: Training, found: browser.Findings, beside: str | None) -> Iterator[str]:
    """The page, a piece at a time. `beside` is the address of its shards, if they are files."""
    surveys, evaluations = found.surveys, found.evaluations
    evaluation = evaluations[0] if evaluations else None
    name = training.origin.model.short if training.origin.model else training.input
    return TEMPLATES.get_template("report.html").generate(
        name=name,
        version=unmix.__version__,
        training=training,
        surveys=surveys,
        surveyed=Surveyed.of(surveys[0], surveys[1]) if surveys else None,
        evaluation=evaluation,
        others=evaluations[1:],
        controls=_controls(evaluation) if evaluation else None,
        bands=_bands(evaluation) if evaluation else None,
        second_looks=found.second_looks,
        explained_links=[f"#{latent}" for latent in found.explained],
        label_sets=found.labels,
        explained=SelfExplanations([*found.explained.values()]),
        settings=_settings(name, training),
        titles={key: title for key, (_, title) in SCORES.items()},
        figures=figures,
        beside=beside,
        shards=browser.shards(found) if surveys and not beside else [],
    )


def _controls(evaluation: Evaluation) -> Table:
    rows = [
        [
            title,
            *(f"{n:,}" for n in (c.questions, c.unanswered, c.skipped)),
            *(cell(rate, ".2f") for rate in (c.chose_first, c.orders_agree, c.no_examples)),
        ]
        for title, c in _each_task(evaluation)
    ]
    columns = [
        "Eval",
        "Asked",
        "Failed",
        "Skipped",
        "Chose option 1",
        "Orders agree",
        "No examples",
    ]
    return Table("Controls", columns, rows)


def _bands(evaluation: Evaluation) -> Table:
    rows = [[title, *(cell(b, ".2f") for b in c.bands)] for title, c in _each_task(evaluation)]
    edges = [f"{band / BANDS:.0%} to {(band + 1) / BANDS:.0%}" for band in range(BANDS)]
    return Table("By activation", ["Of the maximum", *edges], rows)


def _each_task(evaluation: Evaluation) -> Iterator[tuple[str, Controls]]:
    for task, controls in evaluation.controls.items():
        yield SCORES[task][1], controls
        yield "\u2003random dictionary", evaluation.baseline_controls[task]


def _settings(name: str, training: Training) -> dict[str, str]:
    origin, settings = training.origin, training.settings
    found: dict[str, object] = {
        "Model": origin.model and name,
        "Revision": origin.model and origin.model.revision and origin.model.revision[:12],
        "Site": origin.site,
        "Output site": origin.output_site if origin.transcodes else None,
        "Input": training.input,
        "Context": origin.context and f"{origin.context} tokens",
        "Recipe": training.recipe + " with AuxK" * settings.auxk,
        "Latents": f"{settings.width:,}",
        "Target L0": None if settings.coefficient or training.imported else settings.l0,
        "Coefficient": settings.coefficient,
        "Outliers": f"norm above {origin.cutoff:.4g}" if origin.cutoff else "kept",
        "Seed": settings.seed,
    }
    if training.tokens:
        found |= {
            "Tokens trained on": f"{training.tokens:,}",
            "Batch": f"{settings.batch:,} tokens",
            "Steps in the schedule": f"{settings.steps:,}",
            "Peak learning rate": settings.rate,
            "Training precision": training.precision,
        }
    return {key: str(value) for key, value in found.items() if value is not None}
