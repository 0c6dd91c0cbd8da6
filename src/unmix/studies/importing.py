"""`unmix import`: another tool's dictionary as a run folder, if it fits its model."""

import math
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmix.core import formats, store
from unmix.core.dictionary import Dictionary, Origin
from unmix.core.display import note
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed, count, positive
from unmix.core.site import KINDS, Site
from unmix.evals.pairs import read_pairs
from unmix.explanations import neuronpedia
from unmix.inputs.activations import BLOCK
from unmix.inputs.corpus import first_rows
from unmix.inputs.model import Model
from unmix.inputs.sources import Src, Texts
from unmix.inputs.stream import Frame
from unmix.reports.results import Training
from unmix.steering.material import built_in
from unmix.studies.folder import Device, RunFolder
from unmix.studies.job import Job
from unmix.studies.material import FromText
from unmix.studies.options import MAX_TOKENS, DataOptions
from unmix.studies.plan import Plan
from unmix.studies.train import finish
from unmix.training import baselines
from unmix.training.settings import Settings

POOR = 0.5  # an FVU that is worth a warning; a random dictionary's is refused
L0_OFF = 4  # times the published L0, or one over this, is refused


def import_(
    path: str | Path,
    *,
    out: str | Path,
    model: str | Path | Model | None = None,
    site: str | None = None,
    output_site: str | None = None,
    text: Src | None = None,
    labels: str | Path | Sequence[str | Path] | None = None,
    scale: float | None = None,
    tokens: int | str = "1M",
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Training:
    """Bring in a dictionary from SAELens, sparsify, Gemma Scope or dictionary_learning.

    `model` and `site` are needed where its files do not name them. It is measured on `text`, of
    which `tokens` are kept for a survey, or else on a little built-in text. `labels` are
    Neuronpedia's exported explanations. `options` are column, context and dtype, as for `train`.
    """
    run, data = RunFolder(out), DataOptions(**options)
    tokens, seed = count(tokens, "tokens", MAX_TOKENS, 1000), as_seed(seed)
    positive(scale, "scale")
    run.check_writable()
    found = formats.read(path, scale)
    labelled = labels and neuronpedia.read(labels, len(found.encoder))
    model, site = model or found.model, site or found.site
    if output_site and found.output_site is None:
        raise UnmixError("This dictionary is not a transcoder, so leave out --output-site.")
    output_site = output_site or found.output_site
    for flag, value in {"model": model, "site": site, "output-site": output_site != ""}.items():
        if not value:
            raise UnmixError(f"The files do not say which {flag} this is for. Pass --{flag}.")
    assert model
    until, bos = [output_site or site], found.bos
    data = replace(data, context=data.context or min(found.context or 128, 128))
    if text is None:
        source: FromText = _BuiltIn(model, device, data, until, bos)
    else:
        source = FromText(model, text, device, data, until, bos)
    origin = replace(source.origin(site, output_site), mean_free=found.mean_free)
    dictionary = replace(Dictionary.imported(found), origin=origin).to(source.device)
    l0 = _check_fit(dictionary, source, found.l0)

    n, size = dictionary.encoder.shape[1], dictionary.encoder.nbytes + dictionary.decoder.nbytes
    settings = Settings.derive(n=n, width=dictionary.width, l0=l0, tokens=tokens, seed=seed)
    plan = Plan(found.kind, None, origin, settings, tokens, [], size, dictionary)
    result = finish(Job(source, run, {"": plan}))
    if labelled:
        with run.writing():
            store.save_json(run.imported_labels, labelled)
    return result


class _BuiltIn(FromText):
    """Model-written sentences, run together. Enough to check a dictionary, but not to survey it."""

    def __init__(self, model: Any, device: Device, options: DataOptions, *rest: Any) -> None:
        sentences = built_in("neutral") + [pair.positive for pair in read_pairs()]
        texts = [" ".join(sentences[i::48]) for i in range(48)]
        kept, held = (Texts(part, "built-in text") for part in (texts[:12], texts[12:]))
        options = replace(options, heldout=options.heldout or held)  # type: ignore[arg-type]
        super().__init__(model, kept, device, options, *rest)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"text": None}


def _check_fit(dictionary: Dictionary, source: FromText, published: float | None) -> int:
    """Refuse a dictionary that plainly belongs elsewhere. Returns roughly its L0."""
    model, origin = source.model, dictionary.origin
    sites = [dictionary.site, origin.target or dictionary.site]
    for site, weights in zip(sites, (dictionary.encoder, dictionary.decoder), strict=True):
        if source.width(site) != weights.shape[1]:
            raise UnmixError(
                f"This dictionary has width {weights.shape[1]:,}, and {site} of {model.id.short} "
                f"has {source.width(site):,}. Check --model and --site."
            )
    with tempfile.TemporaryDirectory() as scratch:
        file, text = Path(scratch, "rows"), source.heldout or source.text
        rows = first_rows(text, model.tokenizer, file, source.context, BLOCK)
        ids = rows.take(list(range(rows.count)))[0]
    content = model.tokenize(ids).content
    x, h = _usual(origin, *(h[content] for h in model.capture(ids, sites)))
    (fvu, l0), fitted = _fit(dictionary, x[::2], h[::2]), x[1::2]
    random = baselines.random(
        fitted, h[1::2] if origin.transcodes else fitted, dictionary.width, min(l0, x.shape[1]), 0
    )
    bar = min(1, _fit(random, x[::2], h[::2])[0])
    figures = (
        f"at {sites[0]} of {model.id.short}, FVU is {fvu:.3g} (random: {bar:.2g}) and L0 {l0:.3g}"
    )
    if published and not 1 / L0_OFF < l0 / published < L0_OFF:
        figures, fvu = f"{figures}, against {published:g} as published", math.inf
    if not (fvu < bar and l0 > 0):
        advice = _better_site(dictionary, model, ids[:4]) or "Check --model and --site."
        raise UnmixError(f"This dictionary does not fit: {figures}.\n{advice}")
    if fvu > POOR:
        note(f"This dictionary fits poorly: {figures}. {_better_site(dictionary, model, ids[:4])}")
    return dictionary.k or max(1, round(l0))


def _usual(origin: Origin, x: Tensor, h: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs and targets, without outliers."""
    usual = Frame.of(None, x, False).usual(x) & Frame.of(None, h, False).usual(h)
    return origin.wanted(x[usual]), origin.wanted(h[usual])


@torch.no_grad()
def _fit(dictionary: Dictionary, x: Tensor, h: Tensor) -> tuple[float, float]:
    """FVU and L0."""
    error = firings = 0.0
    for part, wanted in zip(x.split(128), h.split(128), strict=True):  # a misfit is not sparse
        codes = dictionary.encode(part)
        error += float((dictionary.decode(codes) - wanted).square().sum())
        firings += len(codes.values)
    return error / float((h - h.mean(0)).square().sum()), firings / len(x)


def _better_site(dictionary: Dictionary, model: Model, ids: Tensor) -> str:
    origin: Origin = dictionary.origin
    if origin.transcodes or not model.sites.family:
        return ""
    kinds = [k for k in KINDS if model.width(Site(k, 0)) == dictionary.encoder.shape[1]]
    sites = [Site(kind, i) for kind in kinds for i in range(len(model.sites.blocks))]
    content = model.tokenize(ids).content
    fvus = [
        _fit(dictionary, *_usual(origin, h[content], h[content]))[0]
        for h in model.capture(ids, sites)
    ]
    fvu, site = min(zip(fvus, map(str, sites), strict=True))
    return f"Try --site {site}, where FVU is {fvu:.2g}." * (fvu < POOR and site != str(origin.site))
