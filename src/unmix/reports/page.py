"""The report: one HTML file that opens from disk and asks the network for nothing."""

from collections.abc import Iterator, Sequence

import jinja2

import unmix
from unmix.core.display import Table, cell
from unmix.evals.scores import SCORES, Evaluation
from unmix.reports import browser, figures
from unmix.reports.results import Surveyed, Training
from unmix.surveys.survey import Survey

TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("unmix.reports", "assets"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(
    training: Training, surveys: Sequence[Survey], evaluations: Sequence[Evaluation]
) -> Iterator[str]:
    """The page, a piece at a time.

    `surveys` is empty, or the dictionary's and the baseline's. The first evaluation leads.
    """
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
        settings=_settings(name, training),
        titles={key: title for key, (_, title) in SCORES.items()},
        figures=figures,
        shards=browser.shards(surveys[0], evaluation) if surveys else [],
    )


def _controls(evaluation: Evaluation) -> Table:
    sides = {"": evaluation.controls, " (random)": evaluation.baseline_controls}
    rows = [
        [
            SCORES[task][1] + suffix,
            *(f"{n:,}" for n in (c.questions, c.unanswered, c.skipped)),
            cell(c.chose_first, ".2f"),
        ]
        for task in evaluation.controls
        for suffix, controls in sides.items()
        for c in [controls[task]]
    ]
    columns = ["Eval", "Questions", "Unanswered", "Pairs skipped", "Chose option 1"]
    return Table("Controls", columns, rows)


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
        "Target L0": None if settings.coefficient else settings.l0,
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
