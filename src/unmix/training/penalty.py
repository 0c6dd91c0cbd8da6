"""Recipes that get their sparsity from a penalty, and the control that steers it to an L0."""

import math

import torch
from torch import Tensor

from unmix.training.recipe import Recipe
from unmix.training.settings import Settings

PROPORTIONAL = 2.0  # log λ moves at once by this many times the error in log L0,
INTEGRAL = 20.0  # and for good by this many, over a whole run at the peak rate
SMOOTHING = 0.2  # the newest batch's share in the L0 that is steered
RAMP = 0.05  # of the steps, over which a fixed λ rises from zero


class PenaltyRecipe(Recipe):
    """The loss is the squared error plus `self.coefficient`, λ, times a penalty.

    Latents start sparse, each firing on a share L0 / width of the sample. λ then follows a PI
    controller on log L0, unless the user fixes it.
    """

    unit_decoder = False
    typical_coefficient = 1.0  # where the controller starts
    control: Tensor

    def __init__(self, settings: Settings, x: Tensor, y: Tensor) -> None:
        super().__init__(settings, x, y)
        few = x[:4096]
        rank = min(len(few), 1 + round(len(few) * settings.l0 / settings.width))
        cuts = [(part @ few.T).topk(rank).values[:, -1] for part in self.encoder.data.split(1024)]
        self.start_at(torch.cat(cuts))
        start = math.log(self.typical_coefficient)
        self.register_buffer("control", torch.tensor([start, 0.0, 0.0], dtype=torch.float64))

    def start_at(self, cuts: Tensor) -> None:
        """Make each latent fire where its x W_enc exceeds its cut."""
        self.encoder_bias.data -= cuts

    @property
    def coefficient(self) -> float:
        level, error, steps = self.control.tolist()
        if (fixed := self.settings.coefficient) is not None:
            return fixed * min(1.0, (steps + 1) / (RAMP * self.settings.steps))
        return math.exp(level + PROPORTIONAL * error)

    def after_step(self, step: int, l0: float) -> None:
        settings, (level, error, _) = self.settings, self.control.tolist()
        newest = min(max(math.log(max(l0, 1e-3) / settings.l0), -1.0), 1.0)
        error += SMOOTHING * (newest - error)
        # As the learning rate falls the weights respond less, and λ must not run away.
        level += (
            INTEGRAL / min(settings.steps, 4000) * settings.rate_at(step) / settings.rate * error
        )
        self.control.copy_(self.control.new_tensor([min(max(level, -20), 20), error, step + 1]))
