"""`unmix patch`: where in a model does the difference between two prompts matter?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from unmix.causal import maps
from unmix.causal.ioi import ioi
from unmix.causal.scores import Unpatched
from unmix.causal.subspace import Subspace, das
from unmix.causal.task import Interchange, Task, halves, read_interchanges
from unmix.core import store
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed
from unmix.inputs.model import Model
from unmix.reports.patching import Map, Patching
from unmix.steering.material import Style
from unmix.studies import saved
from unmix.studies.causal_options import DirectionOptions, PatchOptions
from unmix.studies.folder import Device, RunFolder, model_for
from unmix.studies.sheets import named, study

MAPPED = 16  # pairs


def patch(
    model: str | Path | Model,
    *,
    out: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Patching:
    """Run base prompts with activations from their sources: whole sites, or a subspace.

    `options` are the flags of `unmix patch`. In Python, `pairs` and `heldout` may be lists of
    (base, source, base answer, source answer), and `direction` a `Direction`.
    """
    given, wanted = DirectionOptions.take(options), PatchOptions(**options)
    seed, notes = as_seed(seed), list[str]()
    if given.direction is not None and wanted.das:
        raise UnmixError("Give --direction or --das, not both.")
    direction = None if given.direction is None else saved.load_direction(*vars(given).values())
    kinds = wanted.maps or ([] if direction or wanted.das else ["resid_pre", "heads"])
    most = wanted.examples or (512 if direction or wanted.das else MAPPED)
    sides = None if wanted.pairs is None else _sides(wanted, most, seed, notes)

    style = Style.of(model := model_for(model, device).unedited(), wanted.chat)
    if sides is None:
        sides = [
            ioi(model, most, learning=side, counterfactual=wanted.counterfactual, seed=seed)
            for side in (True, False)
        ]
    task, site = (
        Task.of(style, sides[1], wanted.counterfactual),
        wanted.site and model.site(wanted.site),
    )
    learning = Task.of(style, sides[0]) if wanted.das else None
    settings = vars(wanted) | {
        "pairs": None,
        "heldout": None,
        "data": store.file_name("", sides),
        "direction": direction and saved.identity(direction, model),
        "site": site and str(site),
        "seed": seed,
    }

    def work(run: RunFolder) -> Patching:
        before, subspace = maps.unpatched(model, task), direction
        notes.extend([*task.notes, *before.check(), *lining_up(task, bool(kinds), wanted.position)])
        if learning and site and wanted.das:
            (subspace := das(model, learning, site, wanted.das, wanted.position, seed)).save(
                run.path
            )
        mapped, unmapped = task, before
        if kinds and not wanted.examples and len(sides[1]) > MAPPED:
            mapped = Task.of(style, sampled(sides[1], MAPPED, seed, []), wanted.counterfactual)
            unmapped = maps.unpatched(model, mapped)
        found = maps.patch_maps(model, mapped, kinds, unmapped.base) if kinds else []
        return Patching(
            model=model.id.short,
            task=named(
                wanted.pairs, "indirect-object prompts" if wanted.pairs is None else "pairs"
            ),
            example=list(sides[1][0]),
            base=before.outcome(before.base),
            source=None if wanted.counterfactual else before.outcome(before.source),
            maps=[_map(model, mapped, unmapped, *one) for one in zip(kinds, found, strict=True)],
            subspace=Subspace.of(model, task, before, subspace, wanted.position, seed)
            if subspace
            else None,
            notes=notes,
        )

    return study("patch", settings, out, work, model)


def sampled(pairs: Sequence[Any], most: int, seed: int, notes: list[str]) -> list[Any]:
    if len(pairs) > most:
        notes.append(f"Used a sample of {most:,} of the {len(pairs):,} pairs.")
    return [pairs[i] for i in sorted(np.random.default_rng(seed).permutation(len(pairs))[:most])]


def _sides(wanted: PatchOptions, most: int, seed: int, notes: list[str]) -> list[list[Interchange]]:
    """The pairs to learn from, and those to score."""
    pairs = read_interchanges(wanted.pairs)
    if wanted.heldout is not None:
        test = read_interchanges(wanted.heldout)
        asked = {prompt for pair in test for prompt in pair[:2]}
        if not (new := [pair for pair in pairs if asked.isdisjoint(pair[:2])]):
            raise UnmixError(
                "Every pair shares a prompt with --heldout, so none is left to learn from."
            )
        if len(new) < len(pairs):
            notes.append(
                f"Left out {len(pairs) - len(new):,} pair(s) that share a prompt with --heldout."
            )
        sides = [new, test]
    else:
        sides = halves(pairs, seed) if wanted.das else [[], pairs]
    order = np.random.default_rng(seed).permutation(len(sides[0]))[:most]
    return [[sides[0][i] for i in order], sampled(sides[1], most, seed, notes)]


def lining_up(task: Task, mapped: bool, position: int) -> list[str]:
    usable, notes = maps.lined_up(task)[0], []
    if -position <= usable.shape[1] and not usable[:, position].all():
        raise UnmixError(
            f"In {np.sum(~usable[:, position]):,} pair(s) no tokens correspond at --position "
            f"{position}: the prompts are shorter, or differ in length and in their endings."
        )
    uneven = sum(len(a) != len(b) for a, b in zip(task.bases, task.sources, strict=True))
    if mapped and uneven:
        notes.append(
            f"In {uneven:,} pair(s) the prompts differ in length. They are patched only in their "
            "common ending, or at their last token, and count in no other cell."
        )
    if mapped and len(set(map(len, task.bases))) > 1:
        notes.append("The pairs differ in length, so a column is a distance from the end.")
    if mapped and usable.shape[1] > maps.MAX_COLUMNS:
        notes.append(f"Only the last {maps.MAX_COLUMNS} positions are mapped.")
    return notes


def _map(model: Model, task: Task, before: Unpatched, kind: str, values: np.ndarray) -> Map:
    columns = [str(head) for head in range(values.shape[1])]
    if kind != "heads":
        pieces = ["BOS"] * model.tokenizer.bos + model.tokenizer.pieces(
            task.bases[0][model.tokenizer.bos :]
        )
        pieces = [""] * len(columns) + [repr(piece)[1:-1].strip()[:12] for piece in pieces]
        columns = [f"{back} {pieces[back]}".strip() for back in range(-len(columns), 0)]

    def effect(patched: np.ndarray) -> Any:
        moved = before.moved(patched)
        return moved.estimate() if moved.bottom.sum() > 0 else None

    return Map(kind, columns, [[effect(cell) for cell in layer] for layer in values])
