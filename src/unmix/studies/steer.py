"""`unmix steer`: the strongest steering within a budget, beside a null and a prompt."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from unmix.chat.options import ChatOptions
from unmix.core import store
from unmix.core.edits import Add, Clamp
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed
from unmix.inputs.kernels import quick_products, replaced
from unmix.inputs.label_files import Columns
from unmix.inputs.model import Model
from unmix.reports.steering import Steering
from unmix.steering.material import Style
from unmix.steering.trials import Sampling
from unmix.studies.folder import Device, RunFolder, model_for
from unmix.studies.options import SamplingOptions
from unmix.studies.report import report_steering
from unmix.studies.steer_job import SteerJob
from unmix.studies.steer_options import EffectOptions, SourceOptions, SteerOptions
from unmix.studies.steer_plan import SteerPlan, choose_effect


def steer(
    model: str | Path | Model,
    *,
    chat: bool | None = None,
    column: str | None = None,
    label: str | None = None,
    out: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Steering:
    """Find a direction, or take yours; tune it on validation prompts; and test it on others.

    `options` are the flags of `unmix steer`. In Python, `data` may also be a `Labelled` or a list
    of tuples, `direction` a `Direction`, `prompts`, `heldout` and `neutral` lists, and `function`
    a function.
    """
    source, measuring = SourceOptions.take(options), EffectOptions.take(options)
    asking, sampling = ChatOptions.take(options), SamplingOptions.take(options)
    wanted, seed = SteerOptions(**options), as_seed(seed)
    if out:
        RunFolder(out).check_writable()
    plan = SteerPlan.of(source, wanted, Columns(column, label), seed)
    ways = measuring.classifier, measuring.words, measuring.judge, measuring.function
    if not (any(ways) or plan.answered):
        raise UnmixError(
            "Say how to measure the effect: --classifier, --words, --judge or --function, or give "
            "questions with two answers as --prompts."
        )
    model = model_for(model, device, source.direction).unedited()
    if not model.causal:
        raise UnmixError("Steering needs a model that writes text.")
    if plan.given:
        with model.edit(edit := plan.given if isinstance(plan.given, Clamp) else Add(plan.given)):
            model.width(edit.where)  # refuses another model's, site's or width's
    style = Style.of(model, chat)
    if source.pair and style.chat:
        raise UnmixError("--pair would edit the chat template's first tokens. Add --no-chat.")
    leads = plan.leads(style, measuring.concept)

    given = (
        plan.given.dictionary[plan.given.latents[0]]
        if isinstance(plan.given, Clamp)
        else plan.given
    )
    texts = plan.examples, source.pair, given and given.write.tolist(), plan.prompts, plan.neutral
    settings = vars(wanted) | vars(measuring) | vars(sampling)
    settings = {k: v for k, v in settings.items() if k not in ("prompts", "heldout", "neutral")} | {
        "chat": style.chat,
        "model": model.identity,
        "data": store.file_name("", (texts, source.pooling, source.heads, source.context)),
        "site": [str(site) for site in ([given.site] if given else plan.sites(model))],
        "function": measuring.function and time.time_ns(),  # what it does may have changed
        "seed": seed,
    }
    run = RunFolder(out or Path("runs", store.file_name("steer", settings)))
    effect = choose_effect(measuring, asking, style, run.replies)
    job = SteerJob(plan, style, effect, leads, Sampling(**vars(sampling), seed=seed))
    with run.writing():
        if measuring.function and run.steering.exists():
            raise UnmixError(
                f"{run.path} holds a result, and a function may have changed since. "
                "Give --out a new folder, or see it with `unmix report`."
            )
        run.claim_study("steer", settings, has_work=run.steering.exists())
        if not run.steering.exists():
            with replaced(quick_products(model.module)):
                chosen, found = job.run()
            chosen.save(run.path)
            store.save_json(run.steering, found)
        return replace(
            store.load_json(run.steering, Steering), report=report_steering(run, run.report)
        )
