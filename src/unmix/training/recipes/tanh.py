"""ReLU with a tanh penalty (Anthropic, Circuits Updates, February 2024)."""

from torch import Tensor

from unmix.training.recipes.l1 import L1


class Tanh(L1):
    """As L1, with the penalty Σ tanh(B f_i ‖d_i‖) / B: slope 1 at zero, flat for large f."""

    name = "tanh"
    rate_factor = 0.5
    steepness = 1.0  # B

    def penalty(self, size: Tensor) -> Tensor:
        return (self.steepness * size).tanh() / self.steepness
