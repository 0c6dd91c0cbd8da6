"""How many tokens each step reads, and whether the machine can hold the job."""

from dataclasses import dataclass
from pathlib import Path

import torch

from unmix.core.hardware import require_disk, require_memory
from unmix.inputs.activations import BLOCK
from unmix.inputs.corpus import CHARACTERS
from unmix.inputs.stream import GROUP
from unmix.surveys.tally import BYTES_PER_LATENT


@dataclass(frozen=True)
class Budget:
    """Where several dictionaries train together, the sizes are the largest among them."""

    n: int
    width: int
    tokens: int
    context: int = 0
    dictionaries: int = 1

    @property
    def calibration(self) -> int:
        return max(2**14, self.width + self.width // 8)

    @property
    def heldout(self) -> int:
        """Enough for most latents to fire, since the sort eval draws its queries here."""
        per_latent = min(16 * self.width, max(2**16, self.tokens // 4))
        return min(max(2**15, self.tokens // 32, per_latent, self.spliced), 2**19)

    @property
    def spliced(self) -> int:
        """Few, since each takes several passes through the whole model."""
        least = 2**12 if self.dictionaries == 1 else 2**11
        return max(min(max(least, self.tokens // 500), 2**16), 8 * self.context)

    @property
    def survey(self) -> int:
        return max(2**20, 1000 * self.width)

    @property
    def short_survey(self) -> int:
        """For each of a comparison's many dictionaries."""
        return max(2**19, 128 * self.width)

    def check_training(
        self,
        device: torch.device,
        out: Path,
        characters: float,
        weights: list[int],
        widths: list[int],
    ) -> None:
        """`weights` has each dictionary's bytes, and `widths` each site's n."""
        # Weights, gradients, two Adam moments and a copy; samples; the shuffle; whitening.
        memory = 5 * max(weights) + 16 * self.n**2
        memory += (4 * 4 * self.calibration + 2 * GROUP * BLOCK) * sum(widths)
        require_memory(memory + 2**13 * self.width, device, "Training", "Lower --width.")
        # Each one's checkpoint and two dictionaries, a checkpoint being replaced, the tokens.
        text = min(2 * CHARACTERS * self.tokens, characters) + 8 * min(self.tokens, characters / 3)
        require_disk(
            5 * sum(weights) + 3 * max(weights) + text,
            out,
            "Training",
            "Lower --width or --tokens, or move --out.",
        )

    def check_splicing(self, device: torch.device, vocabulary: int) -> None:
        logits = 4 * self.context * vocabulary
        require_memory(5 * logits, device, "The spliced loss", "Lower --context.")

    def check_survey(self, out: Path) -> None:
        memory = 2 * self.width * BYTES_PER_LATENT
        require_memory(memory, torch.device("cpu"), "The survey", "Use a narrower dictionary.")
        require_disk(self.dictionaries * memory / 4, out, "The survey", "Free some space.")
