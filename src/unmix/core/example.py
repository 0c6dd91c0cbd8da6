"""A fragment of text with one latent's activation on each token."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Example:
    tokens: tuple[str, ...]
    activations: tuple[float, ...]

    @classmethod
    def of(cls, pairs: Iterable[tuple[str, float]]) -> "Example":
        """From (piece, activation). An empty piece, part of a character, joins the next one."""
        tokens, activations, carried = [], [], 0.0
        for piece, value in pairs:
            carried = max(carried, value)
            if piece:
                tokens.append(piece)
                activations.append(carried)
                carried = 0.0
        return cls(tuple(tokens), tuple(activations))

    @property
    def text(self) -> str:
        return "".join(self.tokens)

    @property
    def peak(self) -> int:
        """The position of the strongest token."""
        return self.activations.index(max(self.activations))

    def around_peak(self, reach: int) -> str:
        span = slice(max(0, self.peak - reach), self.peak + reach + 1)
        return str(Example(self.tokens[span], self.activations[span])).strip()

    def __str__(self) -> str:
        """The text, with «marks» round tokens that reach half of the peak."""
        peak = max(self.activations, default=0)
        pairs = zip(self.tokens, self.activations, strict=True)
        marked = (f"«{token}»" if value >= peak / 2 > 0 else token for token, value in pairs)
        return "".join(marked).replace("»«", "").replace("\n", "⏎")
