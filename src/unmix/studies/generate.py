"""`unmix generate` and `unmix export`: using edits that have been found."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unmix.core.direction import Direction
from unmix.core.edits import Ablate, At, Clamp, Edit, Together
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_disk
from unmix.core.options import count, one_of
from unmix.inputs import endings, pretrained
from unmix.inputs.endings import NOTHING
from unmix.inputs.model import Model
from unmix.probes.probe import as_list
from unmix.reports.steering import Exported, Generated, Sample
from unmix.steering import export as formats
from unmix.steering.material import Style
from unmix.steering.trials import shown
from unmix.studies.folder import Device
from unmix.studies.options import MAX_SEED, SamplingOptions
from unmix.studies.saved import Saved, directions_of, load_edit, unlimited
from unmix.studies.steer_options import finite


def generate(
    model: str | Path | Model,
    prompts: Any,
    *,
    edit: Saved | Sequence[Saved],
    latent: int | None = None,
    positive: str | None = None,
    strength: float = 1.0,
    ablate: bool = False,
    positions: str = "all",
    samples: int = 1,
    plain: bool = False,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Generated:
    """Continue prompts with edits and without. `options` are max_new_tokens and temperature."""
    sampling, prompts = SamplingOptions(**options), as_list(prompts)
    samples, seed = count(samples, "samples", 10**4), count(seed, "seed", MAX_SEED, 0)
    given = [edit] if isinstance(edit, Saved) else list(edit)
    if not prompts or not given:
        raise UnmixError("Give a prompt, and an --edit to try on it.")
    found = _scaled(Together([load_edit(one, latent, positive) for one in given]), strength)
    found = (_ablation(directions_of(found)) if ablate else found).at(positions)
    model = Model.of(model, device)
    style, asked = Style.of(model, plain), [p for p in prompts for _ in range(samples)]
    jobs = [(one, style.prompt(p), i) for one in (NOTHING, found) for i, p in enumerate(asked)]
    texts = list(
        map(model.tokenizer.text, endings.continued(model, jobs, seed=seed, **vars(sampling)))
    )
    return Generated(list(map(Sample, map(shown, asked), texts, texts[len(asked) :])))


def export(
    edit: Saved,
    *,
    format: str,
    out: str | Path,
    latent: int | None = None,
    positive: str | None = None,
    strength: float = 1.0,
    model: str | Path | Model | None = None,
    device: Device = None,
) -> Exported:
    """Write a model with the edit's direction "ablated" from its weights, or a "gguf" vector."""
    one_of(format, "format", ("ablated", "gguf"))
    if (path := Path(out).expanduser()).exists():
        raise UnmixError(f"{path} exists already. Give --out a new name.")
    found = _scaled(load_edit(edit, latent, positive), strength)
    was, notes = next(filter(None, (part.model for part in unlimited(found))), None), []
    if model is None:
        if not was:
            raise UnmixError("This edit does not say which model it is for. Pass --model.")
        model = Model.recorded(was, True, None, device)
    model = Model.of(model, device)
    try:
        if format == "ablated":
            size = model.nbytes
            require_disk(1.5 * size, path, "The model", "Give --out a place with more room.")
            pretrained.save(
                formats.ablated(model, directions_of(found)), model.tokenizer.wrapped, path
            )
            notes.append("Load it with transformers as any other model. Its embeddings are untied.")
        else:
            added = unlimited(found)
            formats.write_gguf(model, formats.control_vectors(model, added), path)
            notes.append("Pass it to llama.cpp's --control-vector; the strength is folded in.")
            if any(isinstance(part, At | Clamp) for part in found.parts(list)):
                notes.append("It adds at every position, and never clamps, unlike the edit.")
    except OSError as error:
        raise UnmixError(f"Cannot write {path}: {error}") from error
    return Exported(path.resolve(), format, notes)


def _scaled(edit: Edit, strength: float) -> Edit:
    finite(strength)
    return edit if strength == 1 else edit.scaled(strength)


def _ablation(directions: list[Direction]) -> Edit:
    """Those in one space go together: projected out in turn, each would bring back the others."""
    spaces: dict[Any, Direction] = {}
    for one in directions:
        space = bool(one.site and one.site.in_stream) or one.site, one.write.shape[1], one.model
        others = [spaces[space].write] if space in spaces else []
        spaces[space] = replace(one, write=torch.cat([*others, one.write.cpu()]))
    return Together([Ablate(one, everywhere=space[0] is True) for space, one in spaces.items()])
