"""Choosing a probe's regularisation on validation data. The test labels choose nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from unmix.probes.classifier import Classifier
from unmix.probes.kinds import Kind
from unmix.probes.split import TEST, TRAIN, VALIDATION


@dataclass(frozen=True, eq=False)
class Fit:
    """A classifier, how it did on the validation data, and which test labels it got right."""

    classifier: Classifier
    strength: float
    validation: float
    loss: float
    right: np.ndarray
    control_right: np.ndarray | None = None

    @property
    def merit(self) -> tuple[float, float]:
        return self.validation, -self.loss


class Search:
    """Fits one kind of probe to one view. `x`, and all labels, have a part for each side."""

    def __init__(self, kind: Kind, x: Sequence[Tensor]) -> None:
        self.kind, self.x = kind, x

    def path(self, y: Sequence[np.ndarray], strengths: Sequence[float], whole: bool) -> list[Fit]:
        """Unless `whole`, it ends at the first fit that is worse in both accuracy and loss."""
        labels = [torch.from_numpy(part).to(self.x[TRAIN].device) for part in y]
        fits: list[Fit] = []
        for strength, fitted in zip(
            strengths, self.kind.fit(labels[TRAIN], strengths), strict=True
        ):
            logits, truth = fitted(self.x[VALIDATION]), labels[VALIDATION]
            accuracy = int((logits.argmax(1) == truth).sum()) / len(truth)
            loss = float(F.cross_entropy(logits, truth, ignore_index=-1))
            right = (fitted(self.x[TEST]).argmax(1) == labels[TEST]).cpu().numpy()
            fits.append(Fit(fitted, strength, accuracy, loss, right))
            if not whole and any(f.validation > accuracy and f.loss < loss for f in fits):
                break
        return fits

    def best(self, y: Sequence[np.ndarray], strengths: Sequence[float]) -> Fit:
        return max(self.path(y, strengths, whole=False), key=lambda fit: fit.merit)

    def controlled(self, fits: list[Fit], control: Sequence[np.ndarray] | None) -> list[Fit]:
        """The fits, with what an identical probe gets right of the control task."""
        if control is None:
            return fits
        twins = self.path(control, [fit.strength for fit in fits], whole=True)
        return [replace(f, control_right=twin.right) for f, twin in zip(fits, twins, strict=True)]
