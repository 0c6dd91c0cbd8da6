"""A fitted probe: it scores texts, gives directions, and saves."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from unmix.core import store
from unmix.core.dictionary import Dictionary, Header
from unmix.core.direction import Direction, ModelId
from unmix.core.errors import UnmixError
from unmix.core.hardware import pick_device
from unmix.core.site import Site
from unmix.inputs.labelled import Labelled, class_number
from unmix.inputs.model import Model
from unmix.inputs.pooling import Encoded, View
from unmix.inputs.tokenizer import is_chat
from unmix.probes.classifier import Classifier

FILE = "probe.safetensors"
_PREFIX = "dictionary."


@dataclass(frozen=True)
class Fitted:
    """What a probe is, and what it was fitted on."""

    kind: str
    classes: list[str]
    site: Site
    pooling: str
    words: bool
    context: int | None
    model: ModelId
    bos: bool
    dictionary: Header | None
    chats: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    fitted: Fitted
    classifier: Classifier
    dictionary: Dictionary | None = None

    @property
    def classes(self) -> list[str]:
        return self.fitted.classes

    @property
    def site(self) -> Site:
        return self.fitted.site

    @property
    def latents(self) -> list[int]:
        """Those that a sparse probe reads, in the order in which it chose them."""
        return [] if self.classifier.columns is None else self.classifier.columns.tolist()

    def view(self, model: Model) -> View:
        """Refuses any model but the one it was fitted on."""
        self.model(model)
        found = self.dictionary.to(model.device) if self.dictionary else None
        return View(self.site, self.fitted.pooling, found)

    def model(self, given: str | Path | Model | None = None, device: Any = None) -> Model:
        """The model that it was fitted on; `given` says where that is now."""
        return Model.recorded(self.fitted.model, self.fitted.bos, given, device)

    def logits(self, model: Model, texts: Any) -> Tensor:
        """[text, class]; for a probe of words, [word, class] from a `Labelled`."""
        data = as_labelled(texts)
        if self.fitted.words != bool(data.words):
            wanted = "words, such as a CoNLL-U file's" if self.fitted.words else "whole texts"
            raise UnmixError(f"This probe labels {wanted}, which {data.name} does not have.")
        encoded = Encoded.of(
            model, data.as_chats() if self.fitted.chats else data, self.fitted.context
        )
        return encoded.read(model, self.view(model), self.classifier).cpu()

    def predict(self, model: Model, texts: Any) -> list[str]:
        return [self.classes[i] for i in self.logits(model, texts).argmax(1).tolist()]

    def number(self, label: Any = None) -> int:
        return class_number(self.classes, label)

    def direction(self, label: Any = None) -> Direction:
        """Towards a class. It reads that class's logit less the mean of the others'.

        For two classes that is the log-odds, and one unit of the direction adds 1 to it. A sparse
        probe's is the weighted sum of its latents, as if they all fired.
        """
        classifier, count, own = self.classifier, len(self.classes), self.number(label)
        if classifier.hidden_weight is not None:
            raise UnmixError("An MLP probe has no direction. Fit a linear or mass-mean one.")
        contrast = (torch.eye(count)[[own]] * count - 1).to(classifier.weight) / (count - 1)
        write = read = contrast @ classifier.weight
        offset = contrast @ classifier.bias
        if found := self.dictionary:
            offset = offset + read @ found.encoder_bias[self.latents]
            weights, read = read, read @ found.encoder[self.latents]
            write = read if found.origin.transcodes else weights @ found.decoder[self.latents]
        if not (gain := float((read * write).sum())) > 0:
            raise UnmixError(f"The probe found no direction for '{self.classes[own]}'.")
        origin = f"the {self.fitted.kind} probe for '{self.classes[own]}'"
        return Direction(self.site, read, write / gain, offset, origin, self.fitted.model)

    def directions(self) -> dict[str, Direction]:
        return {label: self.direction(label) for label in self.classes}

    def save(self, path: str | Path) -> None:
        """Write a .safetensors file, or probe.safetensors inside a folder."""
        inner = self.dictionary.tensors() if self.dictionary else {}
        tensors = self.classifier.tensors() | {_PREFIX + k: t for k, t in inner.items()}
        store.save_tensors(store.tensor_file(path, FILE), tensors, self.fitted)

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device | None = None) -> "Probe":
        if not (file := store.tensor_file(path, FILE)).exists():
            raise UnmixError(f"There is no probe at {path}. `unmix probe` makes one.")
        tensors, fitted = store.load_tensors(file, Fitted)
        tensors = {name: tensor.to(pick_device(device)) for name, tensor in tensors.items()}
        inner = {k.removeprefix(_PREFIX): tensors.pop(k) for k in [*tensors] if _PREFIX in k}
        found = Dictionary.of(inner, fitted.dictionary) if fitted.dictionary else None
        return cls(fitted, Classifier(**tensors), found)

    def __repr__(self) -> str:
        where = f"{self.fitted.model.short} at {self.site}"
        return f"Probe({self.fitted.kind}, {len(self.classes)} classes, {where})"


def as_list(texts: Any) -> Sequence[Any]:
    return [texts] if isinstance(texts, str) or is_chat(texts) else list(texts)


def as_labelled(texts: Any) -> Labelled:
    if isinstance(texts, Labelled):
        return texts
    return Labelled(texts := as_list(texts), ["?"] * len(texts))
