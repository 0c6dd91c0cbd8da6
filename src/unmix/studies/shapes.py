"""`unmix shapes`: features that are not lines, and concepts in the unembedding."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csc_array

from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed
from unmix.evals.pairs import read_pairs
from unmix.geometry import circles, concepts
from unmix.geometry.search import search
from unmix.geometry.words import FRAMES, LISTS
from unmix.inputs import files
from unmix.inputs.label_files import Columns, existing, read_texts
from unmix.inputs.labelled import as_document
from unmix.inputs.model import Model
from unmix.reports.shapes import ConceptShapes, FoundShapes, WordShapes
from unmix.reports.sheet import Sheet
from unmix.studies.folder import Device, RunFolder, model_for
from unmix.studies.geometry_options import ShapeOptions
from unmix.studies.sheets import named, study
from unmix.surveys.firings import Firings

MAX_WORDS, MAX_FRAMES = 200, 500


def shapes(
    model: str | Path | Model,
    *,
    out: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Sheet:
    """Look for a circle in a list of `words`, for shapes in a `dictionary`, or for the directions
    of word `pairs`. `options` are the flags of `unmix shapes`."""
    wanted, seed = ShapeOptions(**options), as_seed(seed)
    if wanted.words is not None:
        return _of_words(model, device, wanted, out, seed)
    if wanted.dictionary is not None:
        run = RunFolder(wanted.dictionary)
        return _of_dictionary(run.load_model(model, device).unedited(), run, wanted.top, out, seed)
    pairs = read_pairs(concepts.BUILT_IN if str(wanted.pairs) == "built-in" else wanted.pairs)
    space = concepts.Unembedding(model := model_for(model, device).unedited(), pairs)

    def work(run: RunFolder) -> ConceptShapes:
        found, cosines, directions = space.measure(seed)
        for name, direction in directions.items():
            direction.save(run.path / ConceptShapes.file(name))
        left = (
            f"Left out {space.left_out:,} pair(s): a word is not one token, or the concept has "
            "too few."
        )
        matrices = {name: matrix.tolist() for name, matrix in cosines.items()}
        return ConceptShapes(
            model=space.model.id.short,
            concepts=found,
            cosines=matrices,
            notes=[left] * bool(space.left_out),
        )

    return study("shapes", {"data": store.file_name("", pairs), "seed": seed}, out, work, model)


def _lines(given: Sequence[Any], flag: str, least: int, most: int) -> list[str]:
    """As given, or from the one file that is given."""
    if len(given) == 1 and files.kind(Path(given[0])) in (".txt", *files.TABLES):
        columns = Columns(flag.removesuffix("s"), borrowed=True)
        given = list(islice(read_texts(existing(given[0]), columns), most + 1))
    found = [str(as_document(one)) for one in given]
    if not least <= len(found) <= most or len(set(found) - {""}) < len(found):
        raise UnmixError(
            f"--{flag} takes {least} to {most}, each different; these are {len(found)}, of which "
            f"{len(set(found) - {''})} differ."
        )
    if flag != "words" and (bad := [one for one in found if one.count("{}") != 1]):
        raise UnmixError(
            f"Each of --{flag} needs one {{}} where the word goes, unlike {bad[0][:60]!r}."
        )
    return found


def _of_words(
    given: str | Path | Model,
    device: Device,
    wanted: ShapeOptions,
    out: str | Path | None,
    seed: int,
) -> WordShapes:
    listed, asked, name = list(wanted.words or ()), wanted.ask, "the words"
    if len(listed) == 1:
        name = named(listed[0], name)
        if known := LISTS.get(name.lower()):
            listed, asked = known[0].split(), asked or known[1]
    words, frames = (
        _lines(listed, "words", 5, MAX_WORDS),
        _lines(wanted.frames or FRAMES, "frames", 8, MAX_FRAMES),
    )
    asked = _lines(asked, "ask", 1, MAX_FRAMES) if asked else []
    steps = list(wanted.step or [1])
    if len(steps) not in (1, len(asked)) or (wanted.step and not wanted.ask):
        raise UnmixError("--step takes one number, or one for each of --ask.")
    model = model_for(given, device).unedited()
    layers = model.sites.layers() if wanted.site is None else []
    site = model.site(wanted.site or layers[(len(layers) - 1) * 7 // 12])
    if wanted.site is None and site.name == "resid_post":
        site = model.site(f"resid_pre.{site.needs_block}")
    items, questions = circles.encoded(model, words, frames), None
    with suppress(*[] if wanted.ask else [UnmixError]):  # the built-in questions may not suit
        if asked and (model.causal or wanted.ask):
            questions = circles.Questions(model, words, asked, steps * (len(asked) // len(steps)))

    def work(_: RunFolder) -> WordShapes:
        ring = circles.Ring.of(circles.activations(model, items, site, len(words)), words, seed)
        split = [w for w, item in zip(words, items.items, strict=False) if np.diff(item[0]) > 1]
        note = (
            f"{len(split)} word(s), such as {''.join(split[:1])!r}, have several tokens. Each is "
            "read, and moved, at its last."
        )
        use = questions.use(site, seed) if questions else None
        return WordShapes(
            model=model.id.short,
            site=str(site),
            name=name,
            words=words,
            ring=ring,
            use=use,
            notes=[note] * bool(split),
        )

    data = store.file_name("", (words, frames, asked, steps))
    return study("shapes", {"data": data, "site": str(site), "seed": seed}, out, work, model)


def _of_dictionary(
    model: Model, run: RunFolder, top: int, out: str | Path | None, seed: int
) -> FoundShapes:
    dictionary = Dictionary.load(run.path, model.device)

    def work(_: RunFolder) -> FoundShapes:
        heldout = run.heldout(model)
        (fired,) = Firings.of([dictionary], track(heldout, "Reading", len(heldout)))
        ids, entries = fired.text.ids.tolist(), (fired.places.numpy(), fired.latents.numpy())
        codes = csc_array((fired.values.numpy(), entries), (len(ids), dictionary.width))

        def label(place: int) -> str:
            return model.tokenizer.pieces([ids[place]])[0]

        found, scored, clusters = search(
            dictionary, codes, label, fired.text.documents.numpy(), top, seed
        )
        return FoundShapes(
            model=model.id.short,
            site=str(dictionary.origin.target),
            tokens=fired.tokens,
            clusters=clusters,
            scored=scored,
            shapes=found,
            links=[run.link(shape.latents[0]) for shape in found],
        )

    settings = {
        "dictionary": (dictionary.digest, run.link(0), run.settings("survey")),
        "top": top,
        "seed": seed,
    }
    return study("shapes", settings, out, work, model)
