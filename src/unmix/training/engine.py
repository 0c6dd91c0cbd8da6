"""The training loop: optimiser, constraints, dead latents, curves and checkpoints."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from unmix.core import store
from unmix.core.dictionary import Dictionary
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.inputs.activations import Activations
from unmix.inputs.stream import Frame, batches
from unmix.training.adam import Adam
from unmix.training.recipe import Recipe

CHECKPOINT_SECONDS = 30.0
CURVE_POINTS = 100


@dataclass(frozen=True)
class CurvePoint:
    """Averages over the training batches since the previous point."""

    tokens: int
    fvu: float
    l0: float
    dead: float


@dataclass
class _Position:
    step: int = 0
    tokens: int = 0
    curve: list[CurvePoint] = field(default_factory=list)


class Trainer:
    def __init__(self, recipe: Recipe, frame: Frame) -> None:
        self.recipe, self.frame, self.settings = recipe, frame, recipe.settings
        self.optimizer = Adam(recipe, recipe.decoder if recipe.unit_decoder else None)
        self.position = _Position()
        self.last_fired = frame.mean.new_zeros(self.settings.width, dtype=torch.long)
        self.sums = frame.mean.new_zeros(4)  # tokens, squared error, squared input, firings

    @property
    def dead(self) -> Tensor:
        return self.position.step - self.last_fired > self.settings.dead_after_steps

    def step(self, x: Tensor) -> None:
        """Learn from one normalised batch [tokens, n]."""
        if len(x):
            with torch.enable_grad():
                loss, codes, again = self.recipe(x, self.dead)
                loss.backward()
            with torch.no_grad():
                self.optimizer.step(self.settings.rate_at(self.position.step), self.position.step)
                self.last_fired.index_fill_(0, codes.latents, self.position.step)
                squares = [float(t.norm()) ** 2 for t in (again.sub_(x), x)]
                self.sums += x.new_tensor([len(x), *squares, len(codes.values)])
        self.position.step += 1
        self.position.tokens += len(x)

    def fit(self, activations: Activations, checkpoint: Path | None = None) -> None:
        """Train to the last step, from the checkpoint if there is one."""
        if checkpoint and checkpoint.exists():
            self.load(checkpoint)
        settings, at = self.settings, self.position
        stream = batches(activations, self.frame, settings.batch, settings.seed, at.step)
        due = time.monotonic() + CHECKPOINT_SECONDS
        with progress("Training", settings.steps, at.step) as advance:
            while at.step < settings.steps:
                self.step(next(stream))
                advance(1)
                if (settings.steps - at.step) % max(1, settings.steps // CURVE_POINTS) == 0:
                    self._record()
                if checkpoint and ((now := time.monotonic()) >= due or at.step == settings.steps):
                    self.save(checkpoint)
                    due = now + max(CHECKPOINT_SECONDS, 30 * (time.monotonic() - now))

    def _record(self) -> None:
        if not self.sums.isfinite().all():
            raise UnmixError(f"Training diverged by step {self.position.step}: the loss is NaN.")
        tokens, error, total, firings = self.sums.tolist()
        if total:
            dead = float(self.dead.float().mean())
            point = CurvePoint(self.position.tokens, error / total, firings / tokens, dead)
            self.position.curve.append(point)
        self.sums.zero_()

    @torch.no_grad()
    def dictionary(self, sample: Tensor) -> Dictionary:
        """The result, for raw activations such as `sample`: the frame is folded into the biases."""
        found, mean, scale = (
            self.recipe.finish(self.frame(sample)),
            self.frame.mean,
            self.frame.scale,
        )
        return replace(
            found,
            encoder_bias=found.encoder_bias / scale - found.encoder @ mean,
            decoder_bias=found.decoder_bias / scale + mean,
            threshold=None if found.threshold is None else found.threshold / scale,
        )

    def save(self, path: Path) -> None:
        store.save_tensors(
            path, self._state(), _Header(self.position, self.frame.scale, self.frame.cutoff)
        )

    def load(self, path: Path) -> None:
        tensors, header = store.load_tensors(path, _Header)

        for name, tensor in self._state().items():
            tensor.copy_(tensors[name])
        self.frame = Frame(self.frame.mean, header.scale, header.cutoff)
        self.position = header.position

    def _state(self) -> dict[str, Tensor]:
        counters = {"last_fired": self.last_fired, "sums": self.sums, "mean": self.frame.mean}
        return self.recipe.state_dict() | self.optimizer.state | counters


@dataclass(frozen=True)
class _Header:
    position: _Position
    scale: float
    cutoff: float | None
