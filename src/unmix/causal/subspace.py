"""Patching a subspace at one position: learning it, and asking how it works."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.causal.passes import Passes, chunks
from unmix.causal.scores import Contest, Outcome, Unpatched
from unmix.causal.task import Task
from unmix.core.direction import Direction
from unmix.core.display import progress, track
from unmix.core.edits import Patch
from unmix.core.errors import UnmixError
from unmix.core.hardware import require_memory
from unmix.core.site import Site
from unmix.core.stats import Ratio
from unmix.inputs.model import Model

STEPS, BATCH = 160, 32  # of DAS
NULLS = 20
LEAST = 0.1  # the smallest share of the way to the source that counts as an effect


def orthonormal(vectors: Tensor) -> Tensor:
    """Rows that span the same space, with none for what is only rounding."""
    _, sizes, rows = torch.linalg.svd(vectors.float().cpu(), full_matrices=False)
    return rows[sizes > 1e-4 * sizes[0]].to(vectors.device)


class Exchange:
    """Some pairs, ready to have a site patched at `position`, counted back from the end."""

    def __init__(self, model: Model, task: Task, part: slice, site: Site, position: int) -> None:
        self.site, self.position = site, position
        self.passes = Passes(model, task.bases[part], task.answers[part], [site], -position)
        self.sources = model.tokenize(model.tokenizer.padded(task.sources[part], "left"))
        self.source = model.capture(self.sources, site)[:, position:]

    def patch(self, basis: Tensor | None) -> Patch:
        mask = torch.arange(self.position, 0, device=self.source.device) == self.position
        return Patch(self.site, self.source, basis, mask[None, :, None])


def _exchanges(
    model: Model, task: Task, site: Site, position: int, most: int
) -> Iterator[Exchange]:
    if (shortest := min(map(len, task.bases + task.sources))) < -position:
        raise UnmixError(f"--position {position} is before the start of a {shortest}-token prompt.")
    for part in chunks(model, task.bases, most):
        yield Exchange(model, task, part, site, position)


def das(model: Model, task: Task, site: Site, rank: int, position: int, seed: int) -> Direction:
    """Distributed alignment search (Geiger et al. 2023): the subspace whose interchange gives the
    source's answer the least cross-entropy, with the model frozen."""
    if rank >= (width := model.width(site)):
        raise UnmixError(f"--das {rank} is not below the width of {site}, which is {width}.")
    cached = 8 * len(model.sites.blocks) * model.width(model.sites.embeddings)
    require_memory(cached * sum(map(len, task.bases)), model.device, "DAS", "Lower --examples.")
    total = len(list(chunks(model, task.bases, BATCH)))
    batches = list(track(_exchanges(model, task, site, position, BATCH), "Reading pairs", total))
    chance = torch.Generator().manual_seed(seed)
    free = F.normalize(torch.randn(rank, width, generator=chance)).to(model.device).requires_grad_()
    optimiser = torch.optim.Adam([free], 0.3 / width**0.5)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, STEPS)

    def basis() -> Tensor:
        return torch.linalg.qr(free.T.cpu())[0].T.to(free)

    for step in track(range(STEPS), "Learning the subspace", STEPS):
        batch = batches[step % len(batches)]
        with torch.enable_grad():
            logits = batch.passes.logits(batch.patch(basis()), site, grad=True)
            loss = F.cross_entropy(logits, batch.passes.answers[:, 1])
            (free.grad,) = torch.autograd.grad(loss, free)
        optimiser.step()
        schedule.step()
    found = basis().detach().cpu()
    return Direction(site, found, found, torch.zeros(rank), "DAS", model.id)


@dataclass(frozen=True)
class Illusion:
    """The test of Makelov et al. 2023. `norm` is how much of the subspace lies in the rowspace.

    An MLP's output ignores the nullspace of its matrix. If the rowspace part alone does far less
    than the whole, the patch reads its variable in one place and writes it in another.
    """

    rowspace: Outcome
    nullspace: Outcome | None
    norm: float
    verdict: str


@dataclass(frozen=True)
class Subspace:
    """`illusion` is None outside an MLP."""

    site: str
    position: int
    rank: int
    origin: str
    none: Outcome
    whole: Outcome
    own: Outcome
    random: Outcome
    contest: Contest
    illusion: Illusion | None

    @property
    def verdict(self) -> str:
        return self.illusion.verdict if self.illusion else "not tested"

    @classmethod
    def of(
        cls,
        model: Model,
        task: Task,
        before: Unpatched,
        direction: Direction,
        position: int,
        seed: int,
    ) -> "Subspace":
        assert direction.site
        site, own = model.site(direction.site), orthonormal(direction.write.to(model.device))
        chance = torch.Generator().manual_seed(~seed)
        nulls = [orthonormal(torch.randn(own.shape, generator=chance)) for _ in range(NULLS)]
        parts = _parts(model, site, own) if site.name == "mlp_hidden" else []
        bases = [None, own, *nulls, *(orthonormal(part) for part in parts)]
        whole, patched, *rest = _patched(model, task, site, position, bases)
        random, illusion = rest[:NULLS], None
        contest = Contest.of(before.moved(patched), [before.moved(one) for one in random])
        if parts:
            rowspace, *nullspace = rest[NULLS:]
            illusion = Illusion(
                before.outcome(rowspace),
                before.outcome(nullspace[0]) if nullspace else None,
                float(parts[0].norm() / own.norm()),
                _verdict(contest, before.moved(patched), before.moved(rowspace)),
            )
        none, entire, ours, others = map(
            before.outcome, (before.base, whole, patched, np.array(random))
        )
        where = str(site), position, len(own), direction.origin
        return cls(*where, none, entire, ours, others, contest, illusion)


def _patched(
    model: Model, task: Task, site: Site, position: int, bases: Sequence[Tensor | None]
) -> np.ndarray:
    """Logit differences [basis, pair]."""
    found = []
    with progress("Patching", len(task.bases)) as advance:
        for batch in _exchanges(model, task, site, position, 128):
            found.append(
                torch.stack([batch.passes.differences(batch.patch(b), site) for b in bases])
            )
            advance(len(batch.source))
    return torch.cat(found, 1).cpu().numpy()


@torch.no_grad()
def _parts(model: Model, site: Site, basis: Tensor) -> list[Tensor]:
    """Its parts in the rowspace of the MLP's output matrix and, if it has one, in the nullspace."""
    projection = model.sites.find(site)[1].module
    units = torch.eye(basis.shape[1], dtype=model.module.dtype, device=model.device)
    rows = orthonormal((projection(units) - projection(0 * units[:1])).T)
    seen = basis @ rows.T @ rows
    seen, unseen = (part * (part.norm() > 1e-4) for part in (seen, basis - seen))
    return [seen, unseen] if unseen.any() else [seen]


def _verdict(contest: Contest, whole: Ratio, rowspace: Ratio) -> str:
    """An illusion, if the rowspace part clearly has under half of an effect that is clearly
    there."""
    if contest.answer(LEAST) != "yes":
        return "no clear effect"
    lacking = Ratio.of(whole.top / 2 - rowspace.top, whole.bottom, whole.clusters).estimate()
    return "illusion" if lacking.low > 0 else "no illusion" if lacking.high < 0 else "unclear"
