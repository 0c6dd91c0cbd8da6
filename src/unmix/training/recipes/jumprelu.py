"""JumpReLU (Rajamanoharan et al. 2024, arXiv 2407.14435)."""

from torch import Tensor, nn

from unmix.core.dictionary import Dictionary
from unmix.training.penalty import PenaltyRecipe
from unmix.training.recipe import Outcome, squared_error


class JumpReLU(PenaltyRecipe):
    """f = z · H(z − θ);  L = ‖y − y′‖² + λ Σ H(z_i − θ_i).

    The step H has no gradient, so within ε/2 of θ it is given that of a ramp, 1/ε. Here that
    gradient reaches θ and, through z, the encoder.
    """

    name = "jumprelu"
    unit_decoder = True
    rate_factor = 0.5
    typical_coefficient = 1.0
    bandwidth = 1.0  # ε
    reaches_encoder = True

    def start_at(self, cuts: Tensor) -> None:
        # More latents fire more faintly, and θ, which stays above ε/2, must be able to follow.
        self.bandwidth = min(self.bandwidth, 64 / self.settings.l0)
        self.threshold = nn.Parameter(cuts.clamp(min=self.bandwidth / 2))

    def forward(self, x: Tensor, y: Tensor) -> Outcome:
        near = self.above(x, self.threshold - self.bandwidth / 2)
        z, threshold = near.values, near.each(self.threshold)
        fires = z > threshold
        ramp = (((z if self.reaches_encoder else z.detach()) - threshold) / self.bandwidth).clamp(
            max=0.5
        )
        slope = ramp - ramp.detach()  # zero, with the ramp's gradient
        f = near.with_values(z * fires + threshold.detach() * slope)
        fired = f.only(fires)
        again = self.decode(f, nonzero=fired)
        l0 = (fires + slope).sum() / len(x)
        return Outcome(squared_error(again, y) + self.coefficient * l0, fired, again)

    def after_step(self, step: int, l0: float) -> None:
        super().after_step(step, l0)
        self.threshold.clamp_(min=self.bandwidth / 2)  # keeps the ramp above zero

    def finish(self, x: Tensor) -> Dictionary:
        return self.dictionary(threshold=self.threshold)


class JumpReLUPaper(JumpReLU):
    """The paper's form: the ramp's gradient reaches θ alone."""

    name = "jumprelu-paper"
    bandwidth = 2.0
    reaches_encoder = False
