"""What a dictionary learns from: a model reading text, or a file of activations."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unmix.core.dictionary import Origin
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.hardware import free_disk, pick_device
from unmix.core.site import Site
from unmix.inputs import files
from unmix.inputs.activations import Activations, Cache, Captured
from unmix.inputs.arrays import Stored
from unmix.inputs.corpus import tokenise
from unmix.inputs.model import Model
from unmix.inputs.sources import Source, Src
from unmix.studies.budget import Budget
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import TrainOptions


@dataclass(frozen=True)
class Data:
    train: Activations
    heldout: Activations
    notes: list[str]


class FromText:
    def __init__(self, model: str | Path | Model, text: Src, device: Device, options: TrainOptions):
        self.text = Source(text, options.column)
        self.heldout = Source(options.heldout, options.column) if options.heldout else None
        for source in filter(None, (self.text, self.heldout)):
            source.check()
        self.model = model = model if isinstance(model, Model) else Model.load(model, device=device)
        if options.site is None and not model.sites.family:
            raise UnmixError(f"{model.name} needs --site.\n{model.sites.choices()}")
        self.site = model.site(options.site or Site("resid_pre", len(model.sites.blocks) // 2))
        self.context = int(options.context or min(128, model.max_context))
        if self.context > model.max_context:
            raise UnmixError(f"--context is at most {model.max_context:,} for {model.name}.")
        self.name, self.size = self.text.name, self.text.size
        self.n, self.device = model.width(self.site), model.device
        self.origin = Origin(model.id, self.site, self.site, self.context, model.tokenizer.bos)
        self.cache_bytes = options.cache_gb * 1e9

    def identity(self) -> dict[str, Any]:
        return {
            "model": self.model.id.fingerprint,
            "site": str(self.site),
            "context": self.context,
            "bos": self.origin.bos,
            "text": self.text.digest,
            "heldout": self.heldout and self.heldout.digest,
        }

    def open(self, folder: RunFolder, budget: Budget) -> Data:
        corpus = tokenise(
            self.text,
            self.heldout,
            self.model.tokenizer,
            folder.tokens,
            key=repr((self.identity(), budget)),
            context=self.context,
            tokens=budget.tokens,
            heldout_tokens=budget.heldout,
        )
        repeats = corpus.train.count * self.context < budget.tokens
        reused = math.inf if repeats else budget.survey * (2 * self.n + 8)
        cache = Cache(folder.cache, min(self.cache_bytes, reused, free_disk(folder.path) / 2))
        return Data(
            Captured(self.model, self.site, corpus.train, cache=cache),
            Captured(self.model, self.site, corpus.heldout, budget.heldout),
            corpus.summary.notes(),
        )


class FromFile:
    def __init__(self, path: str | Path, device: Device, options: TrainOptions) -> None:
        if options.site or options.context or options.column:
            raise UnmixError("--site, --context and --column do not apply to --activations.")
        heldout = options.heldout if isinstance(options.heldout, list) else [options.heldout]
        if len(heldout) > 1:
            raise UnmixError("With --activations, --heldout takes one file of activations.")
        self.paths = [Path(file).expanduser() for file in (path, *heldout) if file]
        self.name, self.size, self.origin = self.paths[0].name, 0.0, Origin()
        self.device = pick_device(device)
        widths = [Stored(file, "all", self.device).width for file in self.paths]
        if widths[0] != widths[-1]:
            raise UnmixError(f"--activations has width {widths[0]} and --heldout {widths[-1]}.")
        self.n = widths[0]

    def identity(self) -> dict[str, Any]:
        return dict(zip(("text", "heldout"), [*map(files.digest, self.paths), None], strict=False))

    def open(self, folder: RunFolder, budget: Budget) -> Data:
        parts = ("all", "all") if len(self.paths) == 2 else ("train", "heldout")
        train = Stored(self.paths[0], parts[0], self.device, budget.tokens)
        heldout = Stored(self.paths[-1], parts[1], self.device, budget.heldout)
        for part in (train, heldout):  # reading a block refuses NaN
            for _ in track(part, "Checking", len(part)):
                pass
        return Data(train, heldout, [])
