"""`unmix generate`: sampling with edits that have been found."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from unmix.core.direction import Direction
from unmix.core.edits import Ablate, Edit, Together
from unmix.core.errors import UnmixError
from unmix.core.options import as_seed, count
from unmix.inputs import endings
from unmix.inputs.endings import NOTHING
from unmix.inputs.model import Model
from unmix.probes.probe import as_list
from unmix.reports.steering import Generated, Sample
from unmix.steering.material import Style
from unmix.steering.trials import shown
from unmix.studies.folder import Device, model_for
from unmix.studies.options import SamplingOptions
from unmix.studies.saved import Saved, directions_of, load_edit, scaled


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
    chat: bool | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Generated:
    """Continue prompts with edits and without. `options` are max_new_tokens and temperature."""
    sampling, prompts = SamplingOptions(**options), as_list(prompts)
    samples, seed = count(samples, "samples", 10**4), as_seed(seed)
    given = [edit] if isinstance(edit, Saved) else list(edit)
    if not prompts or not given:
        raise UnmixError("Give a prompt, and an --edit to try on it.")
    found = scaled(Together([load_edit(one, latent, positive) for one in given]), strength)
    found = (_ablation(directions_of(found)) if ablate else found).at(positions)
    model = model_for(model, device, *given)
    style, asked = Style.of(model, chat), [p for p in prompts for _ in range(samples)]
    jobs = [(one, style.prompt(p), i) for one in (NOTHING, found) for i, p in enumerate(asked)]
    texts = list(
        map(model.tokenizer.text, endings.continued(model, jobs, seed=seed, **vars(sampling)))
    )
    return Generated(list(map(Sample, map(shown, asked), texts, texts[len(asked) :])))


def _ablation(directions: list[Direction]) -> Edit:
    """Those in one space go together: projected out in turn, each would bring back the others."""
    spaces: dict[Any, Direction] = {}
    for one in directions:
        space = bool(one.site and one.site.in_stream) or one.site, one.write.shape[1], one.model
        others = [spaces[space].write] if space in spaces else []
        spaces[space] = replace(one, write=torch.cat([*others, one.write.cpu()]))
    return Together([Ablate(one, everywhere=space[0] is True) for space, one in spaces.items()])
