"""What every kind of probe becomes once it is fitted."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Classifier:
    """logits = x @ weight.T + bias, on raw features: any scaling is folded in.

    An MLP first applies its hidden layer, and a sparse probe first picks its `columns`.
    """

    weight: Tensor
    bias: Tensor
    hidden_weight: Tensor | None = None
    hidden_bias: Tensor | None = None
    columns: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.columns is not None:
            x = x[..., self.columns.to(x.device)]
        if self.hidden_weight is not None and self.hidden_bias is not None:
            x = F.linear(x, self.hidden_weight.to(x), self.hidden_bias.to(x)).relu()
        return F.linear(x, self.weight.to(x), self.bias.to(x))

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if value is not None}


def log_odds(logits: Tensor, label: int) -> Tensor:
    """Of one class against all the others."""
    others = torch.arange(logits.shape[-1], device=logits.device) != label
    return logits[..., label] - logits[..., others].logsumexp(-1)
