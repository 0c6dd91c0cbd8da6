"""How many tokens each step reads, and whether the machine can hold the job."""

from dataclasses import dataclass
from pathlib import Path

import torch

from unmix.core import ranks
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
    imported: bool = False

    @property
    def calibration(self) -> int:
        return max(2**14, 0 if self.imported else self.width + self.width // 8)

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

    def training_memory(self, weights: list[int], widths: list[int], *, together: bool) -> float:
        """`weights` has each dictionary's bytes, and `widths` each site's n."""
        # Weights, gradients, two Adam moments and a copy; whitening; samples and the shuffle.
        memory = (2 if self.imported else 5) * (
            sum(weights) if together else max(weights)
        ) + 16 * self.n**2
        memory += (4 * 4 * min(self.calibration, self.tokens) + 2 * GROUP * BLOCK) * sum(widths)
        return memory + 2**13 * self.width

    def training_disk(self, weights: list[int], characters: float) -> float:
        # Each one's checkpoint and two dictionaries, a checkpoint being replaced, the tokens.
        text = min(2 * CHARACTERS * self.tokens, characters) + 8 * min(self.tokens, characters / 3)
        return 5 * sum(weights) + 3 * max(weights) + text

    @property
    def survey_memory(self) -> float:
        """The dictionary and its baseline, each with its tally."""
        return 2 * self.width * (BYTES_PER_LATENT + 8 * self.n)

    @property
    def survey_disk(self) -> float:
        """Finished surveys, and each rank's checkpoint while it is being replaced."""
        return self.width * BYTES_PER_LATENT * (0.8 * self.dictionaries + 2 * ranks.count())

    def check_training(
        self,
        device: torch.device,
        out: Path,
        characters: float,
        weights: list[int],
        widths: list[int],
    ) -> None:
        memory = self.training_memory(weights, widths, together=False)
        require_memory(memory, device, "Training", "Lower --width.")
        fix = "Lower --width or --tokens, or move --out."
        begun = "**/checkpoint.safetensors", "tokens/*.bin"
        require_disk(self.training_disk(weights, characters), out, "Training", fix, *begun)

    def check_splicing(self, device: torch.device, vocabulary: int) -> None:
        logits = 4 * self.context * vocabulary
        require_memory(5 * logits, device, "The spliced loss", "Lower --context.")

    def check_survey(self, out: Path) -> None:
        fix = "Use a narrower dictionary."
        require_memory(self.survey_memory, torch.device("cpu"), "The survey", fix)
        require_disk(self.survey_disk, out, "The survey", "Free some space.", "tallies/[!.]*")
