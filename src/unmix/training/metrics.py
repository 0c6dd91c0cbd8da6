"""The training curve, written as JSON Lines while it grows."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmix.core import store

Callback = Callable[[dict[str, Any]], object]


@dataclass(frozen=True)
class CurvePoint:
    """Averages over the training batches since the previous point."""

    tokens: int
    fvu: float
    l0: float
    dead: float
    coefficient: float | None = None
    step: int = 0
    rate: float = 0.0


@dataclass(frozen=True)
class Metrics:
    """`name` tells the callback which of a job's dictionaries a point belongs to."""

    file: Path
    name: str
    callback: Callback | None

    def restart(self, curve: Sequence[CurvePoint]) -> None:
        """Drop the lines that came after the checkpoint, since those steps are taken again."""
        with store.atomic(self.file, durable=False) as scratch:
            scratch.write_text("".join(json.dumps(self._row(p)) + "\n" for p in curve), "utf-8")

    def __call__(self, point: CurvePoint) -> None:
        with self.file.open("a", encoding="utf-8") as file:
            print(json.dumps(self._row(point)), file=file)
        if self.callback:
            self.callback(self._row(point))

    def _row(self, point: CurvePoint) -> dict[str, Any]:
        return {"name": self.name} | {k: v for k, v in vars(point).items() if v is not None}
