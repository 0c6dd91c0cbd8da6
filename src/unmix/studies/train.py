"""`unmix train`: from a model and text, or saved activations, to a measured dictionary."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from unmix.core import store
from unmix.core.display import note
from unmix.core.errors import UnmixError
from unmix.core.hardware import fast_dtype
from unmix.evals.fidelity import measure
from unmix.inputs.model import Model
from unmix.inputs.sources import Src
from unmix.inputs.stream import calibrate
from unmix.reports.results import Training
from unmix.studies.budget import Budget
from unmix.studies.folder import Device, RunFolder
from unmix.studies.material import Data, FromFile, FromText
from unmix.studies.options import MAX_SEED, MAX_TOKENS, MAX_WIDTH, TrainOptions, check_l0, count
from unmix.training.engine import Trainer
from unmix.training.recipes import RECIPES
from unmix.training.settings import Settings


def train(
    model: str | Path | Model | None = None,
    text: Src | None = None,
    *,
    out: str | Path,
    activations: str | Path | None = None,
    seed: int = 0,
    device: Device = None,
    **options: Any,
) -> Training:
    """Train one dictionary into the folder `out`, and measure it on held-out tokens.

    `options` are the flags of `unmix train`: site, recipe, width, l0, tokens, context, heldout,
    column, auxk, keep_outliers and cache_gb. The same call again continues where it stopped.
    """
    return Job(model, text, activations, out, seed, device, TrainOptions(**options)).run()


class Job:
    """Making a Job checks everything that can be checked without writing or computing much."""

    def __init__(
        self,
        model: str | Path | Model | None,
        text: Src | None,
        activations: str | Path | None,
        out: str | Path,
        seed: int,
        device: Device,
        options: TrainOptions,
    ) -> None:
        if options.recipe not in RECIPES:
            raise UnmixError(f"There is no recipe '{options.recipe}'. Use {', '.join(RECIPES)}.")
        self.options, self.folder = options, RunFolder(out)
        seed = count(seed, "seed", MAX_SEED, 0)
        self.folder.check_writable()
        self.input: FromText | FromFile
        if model is not None and text is not None and activations is None:
            self.input = FromText(model, text, device, options)
        elif model is None and text is None and activations is not None:
            self.input = FromFile(activations, device, options)
        else:
            raise UnmixError("Give a model first and then --text, or else --activations alone.")
        n, l0 = self.input.n, count(options.l0, "l0", MAX_WIDTH)
        width = count(options.width or 2 ** int(math.log2(8 * n)), "width", MAX_WIDTH)
        check_l0(l0, width)
        tokens = count(options.tokens, "tokens", MAX_TOKENS)
        self.budget = Budget(n, width, tokens, self.input.origin.context or 0)
        self.settings = Settings.derive(
            n=n, width=width, l0=l0, tokens=tokens, seed=seed, auxk=options.auxk
        )
        if not self.folder.training.exists():
            self.budget.check_training(self.input.device, self.folder.path, self.input.size)
            if isinstance(self.input, FromText):
                self.budget.check_splicing(self.input.device, self.input.model.tokenizer.vocabulary)

    def run(self) -> Training:
        folder, options, settings = self.folder, self.options, self.settings
        chosen = self.input.identity() | {
            "recipe": options.recipe,
            "width": settings.width,
            "l0": settings.l0,
            "tokens": self.budget.tokens,
            "seed": settings.seed,
            "auxk": settings.auxk,
            "keep_outliers": options.keep_outliers,
        }
        with folder.writing():
            folder.claim_training(chosen)
            if folder.training.exists():
                note(f"{folder.path} is already trained.")
            else:
                store.save_json(folder.training, self._train(self.input.open(folder, self.budget)))
            folder.checkpoint.unlink(missing_ok=True)
        return Training.load(folder.training)

    def _train(self, data: Data) -> Training:
        folder, settings, budget = self.folder, self.settings, self.budget
        enough, held = max(settings.width, 500), data.heldout.documents(budget.spliced)
        if data.train.tokens < min(enough, budget.tokens) or held < 2:
            raise UnmixError(
                f"There is too little text: {data.train.tokens:,} tokens to train on, and "
                f"{data.heldout.tokens:,} held out in {held} document(s). {' '.join(data.notes)}\n"
                f"This job needs at least {enough:,} to train on, and two documents held out."
            )
        notes = list(data.notes)
        if data.train.tokens < budget.tokens:
            notes.append(
                f"The input has {data.train.tokens:,} tokens to train on, so a budget of "
                f"{budget.tokens:,} repeats it: {budget.tokens / data.train.tokens:,.1f} passes."
            )
        for line in notes:
            note(line)

        frame, sample = calibrate(data.train, budget.calibration, self.options.keep_outliers)
        trainer = Trainer(RECIPES[self.options.recipe](settings, frame(sample)), frame)
        trainer.fit(data.train, folder.checkpoint)
        origin = replace(self.input.origin, cutoff=trainer.frame.cutoff)
        dictionary = replace(trainer.dictionary(sample), recipe=self.options.recipe, origin=origin)
        dictionaries = [dictionary, dictionary.random_like(sample, settings.seed)]
        reached = trainer.position
        del trainer, sample  # frees the optimiser's memory for measuring
        for one, path in zip(dictionaries, folder.dictionaries, strict=True):
            one.save(path)

        heldout, baseline = measure(dictionaries, data.heldout, budget.spliced)
        return Training(
            origin=origin,
            input=self.input.name,
            recipe=self.options.recipe,
            settings=settings,
            precision=str(fast_dtype(self.input.device)).removeprefix("torch."),
            tokens=reached.tokens,
            heldout=heldout,
            heldout_baseline=baseline,
            curve=reached.curve,
            notes=notes,
        )
