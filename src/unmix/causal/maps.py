"""Patching whole sites, one layer and position, or one head, at a time."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.causal.passes import Passes, chunks
from unmix.causal.scores import Unpatched
from unmix.causal.task import Task
from unmix.core.display import progress
from unmix.core.edits import Patch
from unmix.core.errors import UnmixError
from unmix.core.site import Site
from unmix.inputs.model import Model

MAX_COLUMNS = 64  # a map's cost grows with the square of the length


def unpatched(model: Model, task: Task) -> Unpatched:
    def differences(prompts: list[list[int]]) -> np.ndarray:
        found = [
            Passes(model, prompts[part], task.answers[part], []).differences()
            for part in chunks(model, prompts)
        ]
        return torch.cat(found).cpu().numpy()

    base = differences(task.bases)
    return Unpatched(
        base, -base if task.counterfactual else differences(task.sources), task.clusters
    )


def lined_up(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """[pair, position], counted so that the prompts' ends line up: where the two have tokens that
    correspond, and where their activations can differ.

    Prompts of different lengths correspond only in their common ending, or their last token.
    """
    length = max(map(len, task.bases))
    usable, changed = np.zeros((2, len(task.bases), length), bool)
    for i, (base, source) in enumerate(zip(task.bases, task.sources, strict=True)):
        if len(base) == len(source):
            usable[i, -len(base) :] = True
            changed[i, -len(base) :] = np.not_equal(base, source).cumsum() > 0
        else:
            ending = np.cumprod([a == b for a, b in zip(base[::-1], source[::-1], strict=False)])
            usable[i, -max(1, ending.sum()) :] = changed[i, -max(1, ending.sum()) :] = True
    return usable, changed


def patch_maps(
    model: Model, task: Task, kinds: Sequence[str], base: np.ndarray
) -> list[np.ndarray]:
    """For each kind of site, logit differences [layer, column, pair]; NaN where nothing lines up.

    A column is one of the last positions, or for "heads" one head at every position. `base` has
    the unpatched differences, which stand wherever a patch would change nothing.
    """
    if not model.sites.family:
        raise UnmixError(f"A map needs a model whose blocks are known.\n{model.sites.choices()}")
    usable, changed = lined_up(task)
    layers, heads = (
        range(len(model.sites.blocks)),
        model.module.config.get_text_config().num_attention_heads,
    )
    starts = np.where(usable, base[:, None], np.nan).T[-MAX_COLUMNS:]
    found = [
        np.tile(np.tile(base, (heads, 1)) if kind == "heads" else starts, (len(layers), 1, 1))
        for kind in kinds
    ]
    with progress("Patching", len(kinds) * len(layers) * len(base)) as advance:
        for part in chunks(model, [*task.bases, *task.sources], 32):
            if not (prompts := task.bases[part]):
                break
            for kind, values in zip(kinds, found, strict=True):
                sites = [Site(kind, layer) for layer in layers]
                passes = Passes(model, prompts, task.answers[part], sites)
                sources = model.capture(model.tokenizer.padded(task.sources[part], "left"), sites)
                live = torch.from_numpy(changed[part, -max(map(len, prompts)) :]).to(model.device)
                for site, source, layer in zip(sites, sources, values, strict=True):
                    source = F.pad(source, (0, 0, live.shape[1] - source.shape[1], 0))
                    cells = (
                        _heads(live, heads, source.shape[2])
                        if kind == "heads"
                        else _positions(live)
                    )
                    _fill(layer[:, part], passes, site, source, *cells)
                    advance(len(prompts))
    return found


# Each cell's pair and column, and a function from some of those to their mask.
Cells = tuple[Tensor, Tensor, Callable[[Tensor, Tensor], Tensor]]


def _positions(live: Tensor) -> Cells:
    pairs, columns = live[:, -MAX_COLUMNS:].nonzero().T
    back = torch.arange(-live.shape[1], 0, device=live.device)
    columns = columns - min(MAX_COLUMNS, live.shape[1])
    return pairs, columns, lambda _, some: (back == some[:, None])[..., None]


def _heads(live: Tensor, heads: int, width: int) -> Cells:
    pairs, columns = live.new_ones(len(live), heads).nonzero().T
    owner = torch.arange(width, device=live.device) // (width // heads)
    return pairs, columns, lambda rows, some: live[rows, :, None] & (owner == some[:, None, None])


def _fill(
    values: np.ndarray,
    passes: Passes,
    site: Site,
    source: Tensor,
    pairs: Tensor,
    columns: Tensor,
    mask: Callable[[Tensor, Tensor], Tensor],
) -> None:
    size = max(1, (1024 if source.is_cpu else 16384) // source.shape[1])
    parts = max(1, -(-len(pairs) // size))
    for rows, some in zip(pairs.tensor_split(parts), columns.tensor_split(parts), strict=True):
        if len(rows):
            patch = Patch(site, source[rows], mask=mask(rows, some))
            values[some.tolist(), rows.tolist()] = (
                passes.differences(patch, site, rows).cpu().numpy()
            )
