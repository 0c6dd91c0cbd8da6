"""BatchTopK (Bussmann et al. 2024, arXiv 2412.06410)."""

from torch import Tensor

from unmix.core import ops
from unmix.core.codes import Codes
from unmix.training.recipes.topk_fixed import TopKFixed
from unmix.training.settings import Settings


class BatchTopK(TopKFixed):
    """As TopK, keeping the k · N largest entries of a batch of N tokens; afterwards one threshold.

    The paper's threshold is a running mean over batches. This one is fitted to the final weights.
    """

    name = "batchtopk"
    rate_factor = 1.4
    smallest: Tensor  # kept in the last batch: a guide to where to look in the next

    def __init__(self, settings: Settings, x: Tensor, y: Tensor) -> None:
        super().__init__(settings, x, y)
        self.register_buffer("smallest", x.new_zeros(()))

    def encode(self, x: Tensor) -> Codes:
        guess = 0.9 * float(self.smallest)
        top = ops.batch_top_k(x, self.selector(), self.encoder_bias, self.settings.l0, guess)
        self.smallest.fill_(top.values.min() if len(top.values) else 0)
        return self.attach(top, x)
