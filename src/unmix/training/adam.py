"""Adam and the decoder constraint, applied to a few rows at a time.

With sparse products, a step is bound by passes over the weights. Finishing every pass on some
rows while they are in the cache reads each weight from memory once, not five times.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from unmix.core.hardware import chunk_bytes


class Adam:
    """The rows of `unit` stay at length 1, and the gradient along them is dropped."""

    def __init__(self, module: nn.Module, unit: Tensor | None) -> None:
        self.weights = {name: w for name, w in module.named_parameters() if w.requires_grad}
        self.unit = unit
        for weight in self.weights.values():  # so that a resumed step rounds as any other does
            weight.grad = torch.zeros_like(weight) if weight.is_cpu else None
        self.state = {
            f"{name}.{moment}": torch.zeros_like(weight)
            for name, weight in self.weights.items()
            for moment in ("mean", "square")
        }

    @torch.no_grad()
    def step(self, rate: float, steps_done: int) -> None:
        """Update the weights and clear their gradients.

        A CPU's are zeroed, and `ops` reuses their memory. A GPU's allocator does that for free.
        """
        for name, whole in self.weights.items():
            for weight, grad, mean, square in self._chunks(name):
                if whole is self.unit:
                    grad.addcmul_(weight, (weight * grad).sum(1, keepdim=True), value=-1)
                count = weight.new_full((), steps_done)
                adam(
                    [weight], [grad], [mean], [square], [], [count],
                    lr=rate, beta1=0.9, beta2=0.99, eps=6.25e-10, weight_decay=0.0,
                    fused=True, amsgrad=False, maximize=False,
                )  # fmt: skip
                if whole is self.unit:
                    weight.div_(weight.norm(dim=1, keepdim=True))
                if whole.is_cpu:
                    grad.zero_()
            if not whole.is_cpu:
                whole.grad = None

    def _chunks(self, name: str) -> Iterator[tuple[Tensor, ...]]:
        weight = self.weights[name]
        grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        parts = weight, grad, self.state[f"{name}.mean"], self.state[f"{name}.square"]
        count = 1 + 4 * weight.nbytes // chunk_bytes(weight.device)
        return zip(*(torch.atleast_1d(part).chunk(count) for part in parts), strict=True)
