"""What `--dry-run` says of a long job."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from unmix.core.display import Result, Table


@dataclass(frozen=True, repr=False)
class Forecast(Result):
    """`stages` holds seconds; the sizes are bytes, at their peak."""

    stages: dict[str, float]
    memory: float
    disk: float
    device: str
    free_memory: int
    free_disk: int

    @property
    def seconds(self) -> float:
        return sum(self.stages.values())

    def to_dict(self) -> dict[str, Any]:
        return {"seconds": self.seconds} | super().to_dict()

    def tables(self) -> list[Table]:
        times = [*self.stages.items(), ("In all", self.seconds)]
        rows = [[name, str(timedelta(seconds=round(seconds)))] for name, seconds in times]
        sizes = {"Memory": (self.memory, self.free_memory), "Disk": (self.disk, self.free_disk)}
        notes = [
            f"{name}: about {needed / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB is free."
            + " IT MAY NOT FIT." * (needed > free)
            for name, (needed, free) in sizes.items()
        ]
        notes.append(
            "For the whole job on one device, without scoring and reports. Nothing was saved."
        )
        return [Table(f"Estimate, from a short trial on {self.device}", ["", "Time"], rows, notes)]
