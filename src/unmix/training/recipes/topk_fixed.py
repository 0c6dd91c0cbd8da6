"""TopK swapped after training for one threshold (Anthropic, Circuits Updates, August 2024)."""

from torch import Tensor

from unmix.core.dictionary import Dictionary
from unmix.training.recipes.topk import TopK


class TopKFixed(TopK):
    """Trained as TopK; then f = z · H(z − θ), with θ set so that k latents fire on average."""

    name = "topk-fixed"

    def finish(self, x: Tensor) -> Dictionary:
        return super().finish(x).thresholded(x, self.settings.l0)
