"""What a dictionary learns from: a model reading text, or a file of activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from unmix.core.dictionary import Origin
from unmix.core.display import track
from unmix.core.errors import UnmixError
from unmix.core.hardware import PRECISIONS, free_disk, pick_device
from unmix.core.site import Site
from unmix.inputs import files
from unmix.inputs.activations import Activations, Cache, Captured
from unmix.inputs.arrays import Stored
from unmix.inputs.corpus import tokenise
from unmix.inputs.model import Model
from unmix.inputs.placement import Until
from unmix.inputs.sources import Source, Src
from unmix.studies.budget import Budget
from unmix.studies.folder import Device, RunFolder
from unmix.studies.options import DataOptions


@dataclass(frozen=True)
class Data:
    train: Activations
    heldout: Activations
    notes: list[str]


class FromText:
    """`until` has the sites that will be read."""

    def __init__(
        self,
        model: str | Path | Model,
        text: Src,
        device: Device,
        options: DataOptions,
        until: Until = (),
        bos: bool = True,
    ) -> None:
        self.text, self.options = Source(text, options.column), options
        self.heldout = Source(options.heldout, options.column) if options.heldout else None
        for source in filter(None, (self.text, self.heldout)):
            source.check()
        self.model = model = Model.of(
            model, device, dtype=PRECISIONS.get(options.dtype or ""), until=until, bos=bos
        )
        self.context = int(options.context or min(128, model.max_context))
        if self.context > model.max_context:
            raise UnmixError(f"--context is at most {model.max_context:,} for {model.name}.")
        self.name, self.size, self.device = self.text.name, self.text.size, model.device
        self.width, self._id = cache(model.width), model.id

    def origin(self, site: str | None, output_site: str | None) -> Origin:
        model = self.model
        if site is None and output_site:
            raise UnmixError("--output-site needs --site, the input: mlp_in.3 for mlp_out.3.")
        reads = model.site(site or model.sites.middle())
        writes = model.site(output_site or reads)
        if writes != reads and not model.feeds(reads, writes):
            raise UnmixError(
                f"--output-site must come after --site, and {writes} is before {reads}."
            )
        return Origin(self._id, reads, writes, self.context, model.tokenizer.bos)

    def identity(self) -> dict[str, Any]:
        return {
            "model": self._id.fingerprint,
            "dtype": None if self._id.dtype == "float32" else self._id.dtype,
            "context": self.context,
            "bos": self.model.tokenizer.bos,
            "text": self.text.digest,
            "heldout": self.heldout and self.heldout.digest,
            "keep_outliers": self.options.keep_outliers,
        }

    def open(self, folder: RunFolder, budget: Budget, sites: Sequence[Site | None]) -> Data:
        corpus = tokenise(
            self.text,
            self.heldout,
            self.model.tokenizer,
            folder.tokens,
            key=repr((self.identity(), budget.tokens, budget.heldout)),
            context=self.context,
            tokens=budget.tokens,
            heldout_tokens=budget.heldout,
        )
        # One dictionary that reads its text once needs only what the survey will read again.
        again = corpus.train.count * self.context < budget.tokens or budget.dictionaries > 1
        reused = math.inf if again else budget.survey * (2 * budget.n + 8) * len(set(sites))
        room = min(self.options.cache_gb * 1e9, reused, free_disk(folder.path) / 2)
        return Data(
            Captured(self.model, sites, corpus.train, cache=Cache(folder.cache, room)),
            Captured(self.model, sites, corpus.heldout, budget.heldout),
            corpus.summary.notes(),
        )


class FromFile:
    def __init__(self, path: str | Path, device: Device, options: DataOptions) -> None:
        if options.context or options.column or options.dtype:
            raise UnmixError("--context, --column and --dtype do not apply to --activations.")
        heldout = options.heldout if isinstance(options.heldout, list) else [options.heldout]
        if len(heldout) > 1:
            raise UnmixError("With --activations, --heldout takes one file of activations.")
        self.paths = [Path(file).expanduser() for file in (path, *heldout) if file]
        self.name, self.size, self.context, self.options = self.paths[0].name, 0.0, 0, options
        self.device = pick_device(device)
        widths = [Stored(file, "all", self.device).width for file in self.paths]
        if widths[0] != widths[-1]:
            raise UnmixError(f"--activations has width {widths[0]} and --heldout {widths[-1]}.")
        self._n = widths[0]

    def width(self, site: Site | None) -> int:
        return self._n

    def origin(self, site: str | None, output_site: str | None) -> Origin:
        if site or output_site:
            raise UnmixError("--site and --output-site do not apply to --activations.")
        return Origin()

    def identity(self) -> dict[str, Any]:
        text, heldout, *_ = *map(files.digest, self.paths), None
        return {"text": text, "heldout": heldout, "keep_outliers": self.options.keep_outliers}

    def parts(self, budget: Budget) -> tuple[Stored, Stored]:
        parts = ("all", "all") if len(self.paths) == 2 else ("train", "heldout")
        train = Stored(self.paths[0], parts[0], self.device, budget.tokens)
        return train, Stored(self.paths[-1], parts[1], self.device, budget.heldout)

    def open(self, folder: RunFolder, budget: Budget, sites: Sequence[Site | None]) -> Data:
        train, heldout = self.parts(budget)
        for part in (train, heldout):  # reading a block refuses NaN
            for _ in track(part, "Checking", len(part)):
                pass
        return Data(train, heldout, [])
