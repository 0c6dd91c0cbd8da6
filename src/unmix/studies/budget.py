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
    n: int
    width: int
    tokens: int
    context: int = 0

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
        return max(min(max(2**12, self.tokens // 500), 2**16), 8 * self.context)

    @property
    def survey(self) -> int:
        return max(2**20, 1000 * self.width)

    def check_training(self, device: torch.device, out: Path, characters: float) -> None:
        weights = 2 * self.width * self.n * 4
        # Weights, gradients, two Adam moments and a copy; samples; the shuffle; whitening.
        memory = 5 * weights + (4 * 4 * self.calibration + 2 * GROUP * BLOCK + 16 * self.n) * self.n
        require_memory(memory + 2**13 * self.width, device, "Training", "Lower --width.")
        # Two checkpoints while one replaces the other, two dictionaries, the tokens and shuffle.
        text = min(2 * CHARACTERS * self.tokens, characters) + 8 * min(self.tokens, characters / 3)
        require_disk(
            8 * weights + text, out, "Training", "Lower --width or --tokens, or move --out."
        )

    def check_splicing(self, device: torch.device, vocabulary: int) -> None:
        logits = 4 * self.context * vocabulary
        require_memory(5 * logits, device, "The spliced loss", "Lower --context.")

    def check_survey(self, out: Path) -> None:
        memory = 2 * self.width * BYTES_PER_LATENT
        require_memory(memory, torch.device("cpu"), "The survey", "Use a narrower dictionary.")
        require_disk(memory / 4, out, "The survey", "Free some space.")
