"""The settings that follow from width, L0 and the token budget. docs/training.md gives reasons."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Settings:
    width: int
    l0: int
    seed: int
    auxk: bool
    batch: int
    steps: int
    rate: float
    warmup_steps: int
    decay_steps: int
    dead_after_steps: int
    coefficient: float | None = None  # λ if it is fixed; `l0` is then only where training starts

    @classmethod
    def derive(
        cls,
        *,
        n: int,
        width: int,
        l0: int,
        tokens: int,
        seed: int = 0,
        auxk: bool = False,
        coefficient: float | None = None,
        rate_factor: float = 1.0,
    ) -> "Settings":
        """Short runs need many small steps at a high rate; long ones near the papers' values."""
        batch = min(max(2 ** round(math.log2(math.sqrt(tokens) / 1.5)), 128), 4096)
        steps = math.ceil(tokens / batch)
        rate = 2.6e-3 * (1000 / max(steps, 50)) ** (1 / 3) * math.sqrt(512 / max(n, 64))
        rate *= rate_factor * (4096 / max(width, 256)) ** 0.25
        dead_after = min(tokens // 10, 10_000_000)
        return cls(
            width=width,
            l0=l0,
            seed=seed,
            auxk=auxk,
            batch=batch,
            steps=steps,
            rate=float(f"{rate:.2g}"),
            warmup_steps=max(1, min(steps // 50, 1000)),
            decay_steps=max(1, steps // 2),
            dead_after_steps=math.ceil(dead_after / batch),
            coefficient=coefficient,
        )

    def misses(self, l0: float) -> bool:
        """Whether there is a target, and a measured L0 is over 10% from it."""
        return self.coefficient is None and abs(l0 / self.l0 - 1) > 0.1

    def rate_at(self, step: int) -> float:
        """Up in a line, level, then down in a line to zero."""
        up, down = (step + 1) / self.warmup_steps, (self.steps - step) / self.decay_steps
        return self.rate * min(1.0, up, down)
