"""The keys with the largest dot products: exactly, or roughly where there are very many."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core import ops
from unmix.core.hardware import products

CELL = 256  # vectors, on average
SEARCHED = 24  # cells for each vector


@torch.no_grad()
def ranked(queries: Tensor, keys: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each query, its largest dot products with the keys and those keys' numbers, best first.

    Both are [queries, count], on the CPU.
    """
    values, indices = [], []
    for z in products(queries, keys.contiguous(), keys.new_zeros(len(keys))):
        columns = ops.largest(z, count)
        best, order = z.gather(1, columns).sort(descending=True)
        values.append(best)
        indices.append(columns.gather(1, order))
    return torch.cat(values).cpu(), torch.cat(indices).cpu()


@torch.no_grad()
def roughly_ranked(unit: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """As `ranked(unit, unit, count)`, looking only in the cells whose centres are closest.

    The centres come from a few rounds of k-means on a sample. Close pairs are rarely missed.
    """
    order = torch.randperm(len(unit), generator=torch.Generator().manual_seed(0))
    centres, sample = unit[order[: len(unit) // CELL]], unit[order[: len(unit) // 4]].cpu()
    for _ in range(3):
        owners = ranked(sample.to(unit), centres, 1)[1][:, 0]
        centres = F.normalize(centres.cpu().index_add(0, owners, sample), dim=1).to(unit)
    cells = ranked(unit, centres, min(SEARCHED, len(centres)))[1]
    cosines = torch.full((len(unit), count), -1.0)
    found = torch.arange(len(unit))[:, None].repeat(1, count)
    for members, askers in zip(
        _by_cell(cells[:, :1], len(centres)), _by_cell(cells, len(centres)), strict=True
    ):
        if len(members):
            values, columns = ranked(unit[askers], unit[members], min(count, len(members)))
            cosines[askers], kept = torch.cat([cosines[askers], values], 1).topk(count)
            found[askers] = torch.cat([found[askers], members[columns]], 1).gather(1, kept)
    return cosines, found


def _by_cell(cells: Tensor, count: int) -> tuple[Tensor, ...]:
    """For each cell, the rows that name it."""
    rows = cells.flatten().argsort(stable=True) // cells.shape[1]
    return rows.split(cells.flatten().bincount(minlength=count).tolist())
