"""What the model loses when its activations are replaced by their reconstruction."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.core.display import track
from unmix.core.edits import Apply, Edit, Splice
from unmix.core.site import Site
from unmix.core.stats import Estimate, Ratio
from unmix.evals.buffers import Buffers
from unmix.inputs.activations import Captured
from unmix.inputs.model import Model


@dataclass(frozen=True)
class Loss:
    """Next-token loss in nats, with the reconstruction spliced into the model."""

    clean: Estimate
    spliced: Estimate
    increase: Estimate
    increase_all_tokens: Estimate
    recovered: Estimate | None  # None where ablating the site does not clearly hurt
    kl: Estimate


def spliced_losses(
    dictionaries: Sequence[Dictionary], heldout: Captured, mean: Tensor, tokens: int
) -> list[Loss]:
    """On the first `tokens` held-out tokens. Ablating the site means setting it to `mean`."""
    model, origin = heldout.model, dictionaries[0].origin
    reads, site = dictionaries[0].site, Splice(dictionaries[0]).where
    members = heldout.first(tokens)
    size = max(
        1,
        (2**23 if model.device.type == "cpu" else 2**27)
        // heldout.length
        // model.tokenizer.vocabulary,
    )
    batches = [members[i : i + size] for i in range(0, len(members), size)]
    common, each = Buffers(), [Buffers() for _ in dictionaries]
    for batch in track(batches, "Splicing", len(batches)):
        ids, documents = heldout.text.take(batch)
        passes = _Passes(model, [reads, site], ids)
        usual = origin.usual(*passes.captured) | ~passes.content
        keep = (usual & passes.content)[..., None]
        ablated, _ = passes.under(Apply(site, lambda h, keep=keep: mean.where(keep, h)))  # type: ignore[misc]
        common.add(
            clean=passes.clean, ablated=ablated, document=documents[:, :-1][passes.scored.cpu()]
        )
        for dictionary, columns in zip(dictionaries, each, strict=True):
            loss, kl = passes.under(Splice(dictionary))
            every = loss if usual.all() else passes.under(Splice(dictionary, outliers=True))[0]
            columns.add(loss=loss, kl=kl, every=every)

    def ratio(top: Tensor, bottom: Tensor | int = 1) -> Estimate:
        return Ratio.of(top, bottom, common["document"]).estimate()

    clean, ablated = common["clean"], common["ablated"]
    matters = ratio(ablated - clean).low > 0
    return [
        Loss(
            clean=ratio(clean),
            spliced=ratio(c["loss"]),
            increase=ratio(c["loss"] - clean),
            increase_all_tokens=ratio(c["every"] - clean),
            recovered=ratio(ablated - c["loss"], ablated - clean) if matters else None,
            kl=ratio(c["kl"]),
        )
        for c in each
    ]


class _Passes:
    """Forward passes on some rows, which share the work of the blocks before the sites."""

    def __init__(self, model: Model, sites: list[Site], ids: Tensor) -> None:
        self.model, self.tokens, self.resume = model, model.tokenize(ids), None
        layer = sites[0].layer
        if layer is None or sites[-1].layer is None:
            self.captured = model.capture(ids, sites)
        else:
            *self.captured, start = model.capture(ids, [*sites, Site("resid_pre", layer)])
            self.resume = layer, start
        self.content = self.tokens.content
        self.scored = self.content[:, :-1] & self.content[:, 1:]  # neither from BOS nor of BOS
        self.log_p, self.clean = self._predict()
        self.p = self.log_p.exp()

    def under(self, edit: Edit) -> tuple[Tensor, Tensor]:
        """Each scored token's cross-entropy under an edit, and its KL from the clean model."""
        with self.model.edit(edit):
            log_q, loss = self._predict()
        return loss, log_q.neg_().add_(self.log_p).mul_(self.p).sum(-1)[:, :-1][self.scored]

    def _predict(self) -> tuple[Tensor, Tensor]:
        log_p = self.model.logits(self.tokens, resume=self.resume)
        torch.log_softmax(log_p, -1, out=log_p)
        return log_p, -log_p[:, :-1].gather(2, self.tokens.ids[:, 1:, None])[..., 0][self.scored]
