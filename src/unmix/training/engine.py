"""The training loop: optimiser, constraints, dead latents, curves and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.inputs.activations import Activations
from unmix.inputs.stream import Frame, Stream
from unmix.training.adam import Adam
from unmix.training.penalty import PenaltyRecipe
from unmix.training.recipe import Recipe

CHECKPOINT_SECONDS = 30.0
CURVE_POINTS = 100
BLOWN_UP = 1e4  # a batch's FVU at which training has diverged


class Diverged(UnmixError):
    pass


@dataclass(frozen=True)
class CurvePoint:
    """Averages over the training batches since the previous point."""

    tokens: int
    fvu: float
    l0: float
    dead: float
    coefficient: float | None = None


@dataclass
class _Position:
    step: int = 0
    tokens: int = 0
    curve: list[CurvePoint] = field(default_factory=list)
    sums: tuple[float, ...] = (0, 0, 0, 0)  # tokens, squared error, squared target, firings


class Trainer:
    """One recipe, which reads in one frame and writes in another, and continues its checkpoint.

    `pauses` maps a step to a function to call on reaching it.
    """

    def __init__(
        self, recipe: Recipe, reads: Frame, writes: Frame, checkpoint: Path | None = None
    ) -> None:
        self.recipe, self.settings, self.checkpoint = recipe, recipe.settings, checkpoint
        self.reads, self.writes = reads, writes
        self.optimizer = Adam(recipe, recipe.decoder if recipe.unit_decoder else None)
        self.position = _Position()
        self.last_fired = reads.mean.new_zeros(self.settings.width, dtype=torch.long)
        self.pauses: dict[int, Callable[[], None]] = {}
        if checkpoint and checkpoint.exists():
            self.load(checkpoint)

    @property
    def dead(self) -> Tensor:
        return self.position.step - self.last_fired > self.settings.dead_after_steps

    @property
    def coefficient(self) -> float | None:
        return self.recipe.coefficient if isinstance(self.recipe, PenaltyRecipe) else None

    def step(self, x: Tensor, y: Tensor) -> None:
        """Learn from one normalised batch."""
        at = self.position
        if len(x):
            self.recipe.dead = self.dead
            with torch.enable_grad():
                loss, codes, again = self.recipe(x, y)
                loss.backward()
            with torch.no_grad():
                figures = torch.stack([again.sub_(y).norm(), y.norm(), loss]).tolist()
                error, total = figures[0] ** 2, figures[1] ** 2
                if not (math.isfinite(figures[2]) and error <= BLOWN_UP * max(total, y.numel())):
                    raise Diverged(f"Training diverged at step {at.step:,}.")
                self.optimizer.step(self.settings.rate_at(at.step), at.step)
                self.recipe.after_step(at.step, len(codes.values) / len(x))
                self.last_fired.index_fill_(0, codes.latents, at.step)
            added = len(x), error, total, len(codes.values)
            at.sums = tuple(a + b for a, b in zip(at.sums, added, strict=True))
        at.step += 1
        at.tokens += len(x)

    def take_turn(self, stream: Stream) -> Iterator[None]:
        """Train on what is left of the stream's current group, yielding after each step."""
        settings, at = self.settings, self.position
        sites = self.reads.site, self.writes.site
        for x, y in stream.batches(*sites, settings.batch, settings.seed, at.step):
            self.step(x, y)
            if (settings.steps - at.step) % max(1, settings.steps // CURVE_POINTS) == 0:
                self._record()
            if at.step in self.pauses or at.step == settings.steps:
                self._check_weights()
            if at.step in self.pauses:
                self.pauses[at.step]()
            if at.step == settings.steps:
                return
            yield

    def _record(self) -> None:
        at = self.position
        tokens, error, total, firings = at.sums
        if total:
            dead = float(self.dead.float().mean())
            at.curve.append(
                CurvePoint(at.tokens, error / total, firings / tokens, dead, self.coefficient)
            )
        at.sums = _Position().sums

    def _check_weights(self) -> None:
        if not all(weight.sum().isfinite() for weight in self.recipe.parameters()):
            raise Diverged(f"Training diverged at step {self.position.step:,}.")

    @torch.no_grad()
    def dictionary(self, sample: Tensor) -> Dictionary:
        """The result, for raw activations such as `sample`: both frames are folded in."""
        reads, writes = self.reads, self.writes
        found = self.recipe.finish(reads(sample))
        encoder = found.encoder * (reads.scale / writes.scale)
        return replace(
            found,
            encoder=encoder,
            encoder_bias=found.encoder_bias / writes.scale - encoder @ reads.mean,
            decoder=found.decoder.detach().clone(),
            decoder_bias=found.decoder_bias / writes.scale + writes.mean,
            threshold=None if found.threshold is None else found.threshold / writes.scale,
        )

    def save(self) -> None:
        self._check_weights()
        if self.checkpoint:
            store.save_tensors(self.checkpoint, self._state(), self.position)

    def load(self, path: Path) -> None:
        tensors, self.position = store.load_tensors(path, _Position)
        for name, tensor in self._state().items():
            tensor.copy_(tensors[name])

    def _state(self) -> dict[str, Tensor]:
        return self.recipe.state_dict() | self.optimizer.state | {"last_fired": self.last_fired}


def fit(
    trainers: Sequence[Trainer], activations: Activations
) -> Iterator[tuple[Trainer, Diverged | None]]:
    """Train side by side on one pass over the activations. Yields each trainer as it stops.

    Checkpoints are spaced so that, all together, they take at most a thirtieth of the time.
    """
    stream = Stream(activations, [frame for t in trainers for frame in (t.reads, t.writes)])
    total = sum(t.settings.steps * t.settings.batch for t in trainers)
    done = sum(t.position.step * t.settings.batch for t in trainers)
    running = list(trainers)
    due = dict.fromkeys(running, time.monotonic() + CHECKPOINT_SECONDS)
    del trainers  # so that each one's memory is freed when it stops
    with progress("Training", total, done) as advance:
        while running:
            behind = min(running, key=lambda t: stream.locate(t.position.step, t.settings.batch)[0])
            failure = None
            try:
                for _ in behind.take_turn(stream):
                    advance(behind.settings.batch)
                    if (now := time.monotonic()) >= due[behind]:
                        behind.save()
                        spent = (time.monotonic() - now) * len(running)
                        due[behind] = now + max(CHECKPOINT_SECONDS, 30 * spent)
            except Diverged as error:
                failure = error
            if failure or behind.position.step == behind.settings.steps:
                running.remove(behind)
                del due[behind]
                yield behind, failure
