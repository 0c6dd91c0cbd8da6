"""Logistic regression with an L2 penalty, along a path of penalties."""

import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.core.hardware import chunk_bytes

ROUNDS, STEPS = 20, 50  # after each round of steps, the curvature is measured again


class Logistic:
    """Minimises Σ cross-entropy + l2 · |W|² / 2 on centred x: scikit-learn's loss at C = 1 / l2.

    Activations are so correlated that plain L-BFGS takes hundreds of steps. The Hessian is close
    to A ⊗ C + l2 · I, where C is the covariance of x and A is the mean curvature of the softmax,
    so L-BFGS runs in coordinates in which that matrix is the identity.
    """

    def __init__(self, x: Tensor) -> None:
        self.x = x
        n, width = x.shape
        if n < width:  # the solution lies in the span of the rows
            variances, mixes = torch.linalg.eigh((x @ x.T / n).cpu())
            kept = variances > 1e-6 * variances[-1]
            variances, axes = variances[kept], F.normalize(x.cpu().T @ mixes[:, kept], dim=0)
        else:
            sample = x[:: 1 + n // (16 * width)]
            variances, axes = torch.linalg.eigh((sample.T @ sample / len(sample)).cpu())
        self.variances, self.axes = variances.clamp(min=0).to(x), axes.to(x)

    def fit(
        self, y: Tensor, classes: int, l2: float, start: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Weights [class, n] and biases. A `start` from a nearby penalty saves steps."""
        # Two softmax rows are ±w / 2, and the penalty is meant for w.
        penalty = l2 / len(y) * (2 if classes == 2 else 1)
        prior = (y.bincount(minlength=classes) + 1e-3).log().to(self.x)
        weight, bias = start or (self.x.new_zeros(classes, self.x.shape[1]), prior - prior.mean())
        for _ in range(ROUNDS):
            weight, bias, converged = self._descend(y, penalty, weight, bias)
            if converged:
                break
        return weight, bias

    def _descend(
        self, y: Tensor, penalty: float, weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor, bool]:
        p = F.linear(self.x[:: 1 + len(y) // 8192], weight, bias).softmax(1)
        curvatures, turn = torch.linalg.eigh((p.mean(0).diag() - p.T @ p / len(p)).cpu())
        curvatures, turn = curvatures.clamp(min=0).to(p)[:, None], turn.to(p)
        scale = torch.cat([curvatures * self.variances + penalty, curvatures + penalty], 1).rsqrt()
        moved = torch.zeros_like(scale, requires_grad=True)
        losses: list[float] = []

        def point() -> tuple[Tensor, Tensor]:
            step = turn @ (scale * moved.detach())
            return weight + step[:, :-1] @ self.axes.T, bias + step[:, -1]

        def measure() -> float:
            loss, by_weight, by_bias = self._loss(y, penalty, *point())
            moved.grad = scale * (turn.T @ torch.cat([by_weight @ self.axes, by_bias[:, None]], 1))
            losses.append(loss)
            return loss

        optimiser = torch.optim.LBFGS(
            [moved],
            max_iter=STEPS,
            history_size=10,
            # With few rows, each prediction matters more and each step costs less. With a weak
            # penalty, small steps add up to more.
            tolerance_change=max(1e-7, min(1e-4, 1e-9 * len(y), 2 * penalty)),
            line_search_fn="strong_wolfe",
        )
        optimiser.step(measure)
        return *point(), len(losses) < STEPS

    def _loss(
        self, y: Tensor, penalty: float, weight: Tensor, bias: Tensor
    ) -> tuple[float, Tensor, Tensor]:
        """The mean loss and its gradients. Both products use a chunk while it is in the cache."""
        rows = max(256, chunk_bytes(self.x.device) // (8 * self.x.shape[1]))
        losses, by_bias = [], torch.zeros_like(bias)
        by_weight = weight.new_zeros(weight.T.shape)
        for x, labels in zip(self.x.split(rows), y.split(rows), strict=True):
            logs = F.linear(x, weight, bias).T.log_softmax(0)
            losses.append(-logs.gather(0, labels[None]).sum())
            errors = logs.clamp_(min=-40).exp_()  # smaller numbers would turn denormal, and slow
            errors.scatter_(0, labels[None], errors.gather(0, labels[None]) - 1)
            by_weight.addmm_(x.T, errors.T)
            by_bias += errors.sum(1)
        loss = torch.stack(losses).sum() / len(y) + penalty * weight.square().sum() / 2
        return float(loss), by_weight.T / len(y) + penalty * weight, by_bias / len(y)
