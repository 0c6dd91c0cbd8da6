"""The training loop: optimiser, constraints, dead latents, curves and checkpoints."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from unmix.core import ops, ranks, store
from unmix.core.checkpoints import checkpointed
from unmix.core.dictionary import Dictionary
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.inputs.activations import Activations
from unmix.inputs.stream import Frame, Stream
from unmix.training.adam import Adam
from unmix.training.metrics import CurvePoint
from unmix.training.penalty import PenaltyRecipe
from unmix.training.recipe import Recipe

CURVE_POINTS = 100
BLOWN_UP = 1e4  # a batch's FVU at which training has diverged


class Diverged(UnmixError):
    pass


@dataclass
class _Position:
    step: int = 0
    tokens: int = 0
    curve: list[CurvePoint] = field(default_factory=list)
    sums: tuple[float, ...] = (0, 0, 0, 0)  # tokens, squared error, squared target, firings


class Trainer:
    """One recipe, which reads in one frame and writes in another, and continues its checkpoint.

    `pauses` maps a step to a function to call on reaching it, and `log` gets each point of the
    curve. Ranks share out the one dense product, and each repeats the rest of the step.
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
        self.log: Callable[[CurvePoint], None] = lambda _: None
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
            with torch.enable_grad(), ops.split_among_ranks():
                loss, codes, again = self.recipe(x, y)
                loss.backward()
            with torch.no_grad():
                figures = torch.stack([again.sub_(y).norm(), y.norm(), loss]).tolist()
                error, total = figures[0] ** 2, figures[1] ** 2
                sound = math.isfinite(figures[2]) and error <= BLOWN_UP * max(total, y.numel())
                if ranks.anywhere(not sound):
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
        self._align()
        for x, y in stream.batches(*sites, settings.batch, settings.seed, at.step):
            self.step(x, y)
            if (settings.steps - at.step) % max(1, settings.steps // CURVE_POINTS) == 0:
                self._record()
            if at.step in self.pauses or at.step == settings.steps:
                if ranks.anywhere(not self._finite()):
                    raise Diverged(f"Training diverged at step {at.step:,}.")
            if at.step in self.pauses:
                self.pauses[at.step]()
            if at.step == settings.steps:
                return
            yield

    def _record(self) -> None:
        at = self.position
        tokens, error, total, firings = at.sums
        if total:
            means = error / total, firings / tokens, float(self.dead.float().mean())
            rate = self.settings.rate_at(at.step - 1)
            at.curve.append(CurvePoint(at.tokens, *means, self.coefficient, at.step, rate))
            self.log(at.curve[-1])
        at.sums = _Position().sums

    def _finite(self) -> bool:
        return all(weight.sum().isfinite() for weight in self.recipe.parameters())

    def _align(self) -> None:
        """Ranks on unlike hardware round differently, and must not drift apart."""
        if ranks.count() > 1:
            sums = [float(weight.detach().sum()) for weight in self.recipe.parameters()]
            if ranks.anywhere(sums != ranks.agreed(sums)):
                for tensor in self._state().values():
                    ranks.share(tensor)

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

    def release(self) -> None:
        """Free what only further steps would need."""
        self.optimizer.state.clear()
        self.recipe.zero_grad()

    def save(self) -> None:
        if self.checkpoint and ranks.leads() and self._finite():
            store.save_tensors(self.checkpoint, self._state(), self.position)

    def load(self, path: Path) -> None:
        tensors, self.position = store.load_tensors(path, _Position)
        for name, tensor in self._state().items():
            tensor.copy_(tensors[name])

    def _state(self) -> dict[str, Tensor]:
        return self.recipe.state_dict() | self.optimizer.state | {"last_fired": self.last_fired}


def fit(
    trainers: Sequence[Trainer], activations: Activations
) -> Generator[tuple[Trainer, Diverged | None], None, None]:
    """Train side by side on one pass over the activations. Yields each trainer as it stops."""
    frames = [frame for t in trainers for frame in (t.reads, t.writes)]
    total = sum(t.settings.steps * t.settings.batch for t in trainers)
    done = sum(t.position.step * t.settings.batch for t in trainers)
    running = list(trainers)
    del trainers  # so that each one's memory is freed when it stops

    def save() -> None:
        for trainer in running:
            trainer.save()

    with checkpointed(save) as tick, progress("Training", total, done) as advance:
        stream = Stream(activations, frames, tick)
        while running:
            behind = min(running, key=lambda t: stream.locate(t.position.step, t.settings.batch)[0])
            failure = None
            try:
                for _ in behind.take_turn(stream):
                    advance(behind.settings.batch)
                    tick()
            except Diverged as error:
                failure = error
            if failure or behind.position.step == behind.settings.steps:
                running.remove(behind)
                yield behind, failure
