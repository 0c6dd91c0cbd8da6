"""From a tally to a survey: what the weights alone say, and token ids turned into text."""

from functools import cache

import torch
from torch import Tensor

from unmix.core import nearest
from unmix.core.dictionary import Dictionary
from unmix.core.site import Site
from unmix.inputs.model import Model
from unmix.inputs.tokenizer import Tokenizer
from unmix.surveys.firings import BEFORE
from unmix.surveys.survey import BINS, NEIGHBOURS, Survey
from unmix.surveys.tally import Tally

PROMOTED = 10
WINDOWS_AT_ONCE = 2**18


def finish(tally: Tally, model: Model, dictionary: Dictionary | None, text: str) -> Survey:
    """Uses up the tally. With no dictionary, there are no neighbours or promoted tokens."""
    vars(tally).update({name: t.cpu() for name, t in tally.state().items()})
    cosines, neighbours, promoted = (torch.zeros(len(tally.maximum), 0) for _ in range(3))
    if dictionary:
        cosines, neighbours = dictionary.neighbours(NEIGHBOURS)
        site = dictionary.origin.output_site or dictionary.site
        if factors := unembedded(model, dictionary.decoder, site):
            vectors, unembedding = factors
            known = unembedding[: len(model.tokenizer.wrapped)]  # the rest is padding
            promoted = nearest.ranked(vectors, known, PROMOTED)[1]
    pieces: dict[str, int] = {}
    windows, random_windows, promoted = (
        _spell(ids.int(), model.tokenizer, pieces)
        for ids in (tally.ids, tally.random_windows, promoted[..., None])
    )
    peaks = tally.values[..., BEFORE].clone()
    return Survey(
        tokens=int(tally.tokens),
        text=text,
        pieces=list(pieces),
        counts=tally.histogram.sum(1),
        maximum=tally.maximum,
        bin_width=tally.span / BINS,
        histogram=tally.histogram,
        windows=windows,
        strengths=tally.values.div_(tally.maximum.clamp(min=1e-30)[:, None, None]).half(),
        peaks=peaks,
        documents=tally.documents,
        random_windows=random_windows,
        neighbours=neighbours.int(),
        cosines=cosines,
        promoted=promoted[..., 0],
    )


@torch.no_grad()
def unembedded(model: Model, vectors: Tensor, site: Site) -> tuple[Tensor, Tensor] | None:
    """Two factors whose product, a @ b.T, is the direct effect of `vectors` on the logits.

    Later blocks are ignored, and so is the scale. None if the route is not known.
    """
    family = model.sites.family
    if not (family and family.final_norm and model.causal):
        return None
    if site.layer is None or site.name == "mlp_in":
        return None
    route = [model.module.base_model.get_submodule(family.final_norm)]
    if site.name in ("heads", "mlp_hidden"):
        outlet = Site("attn_out" if site.name == "heads" else "mlp_out", site.layer)
        projection, after = (model.sites.find(s)[1].module for s in (site, outlet))
        route = [projection, *([] if projection in after.modules() else [after]), *route]
    vectors = vectors.to(model.device, model.module.dtype)
    for step in route:
        vectors = step(vectors) - step(torch.zeros_like(vectors[:1]))  # leaves out the bias
    return vectors.float(), model.module.get_output_embeddings().weight.float()


def _spell(ids: Tensor, tokenizer: Tokenizer, pieces: dict[str, int]) -> Tensor:
    """Overwrite windows of ids with numbers in `pieces`, which grows as needed."""

    @cache
    def numbers(*window: int) -> list[int]:
        found = iter(tokenizer.pieces([token for token in window if token >= 0]))
        return [pieces.setdefault(next(found), len(pieces)) if t >= 0 else -1 for t in window]

    table = torch.full((tokenizer.vocabulary + 1,), -1, dtype=torch.int32)  # -1 stays -1
    for flat in ids.flatten(0, -2).split(WINDOWS_AT_ONCE):
        used = (flat.flatten() + 1).bincount(minlength=1)[1:].nonzero()[:, 0]
        used = used[table[used] < 0]
        table[used] = table.new_tensor([numbers(token)[0] for token in used.tolist()])
        spelled = table[flat]
        # Only a window with part of a character in it needs decoding as a whole.
        partial = torch.tensor(["\ufffd" in piece for piece in pieces] + [False])
        rows = partial[spelled].any(1)
        if rows.any():
            spelled[rows] = table.new_tensor([numbers(*window) for window in flat[rows].tolist()])
        flat.copy_(spelled)
    return ids
