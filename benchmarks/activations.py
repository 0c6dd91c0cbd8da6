"""Activations held in memory, for benchmarks that time or tune training alone."""

import itertools
import tempfile
from pathlib import Path

import torch

import unmix
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.corpus import tokenise
from unmix.inputs.sources import Source
from unmix.inputs.stream import Calibration, Frame
from unmix.training.engine import Trainer
from unmix.training.settings import Settings

MODEL = "EleutherAI/pythia-70m"


def capture(text, site, tokens, heldout_tokens=2**16):
    """Shuffled training tokens and held-out ones: normalised float16, without BOS and outliers."""
    model = unmix.Model.load(MODEL)
    site = model.site(site)
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"context": 128, "tokens": tokens, "heldout_tokens": heldout_tokens}
        corpus = tokenise(Source(text), None, model.tokenizer, Path(folder), key="", **sizes)
        train = Captured(model, [site], corpus.train, cache=Cache(Path(folder), 0))
        frame = Calibration(train, 2**14, keep_outliers=False).frames[site]

        def everything(blocks):
            found = (block.at[site][block.content] for block in blocks)
            x = torch.cat([frame(h[frame.usual(h)]).half() for h in found])
            return x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))]

        return everything(train), everything(
            Captured(model, [site], corpus.heldout, heldout_tokens)
        )


def trained(recipe, x, *, width, l0, tokens):
    """A dictionary from the settings that unmix derives, on tokens held in memory."""
    n = x.shape[1]
    settings = Settings.derive(
        n=n, width=width, l0=l0, tokens=tokens, rate_factor=recipe.rate_factor
    )
    frame, sample = Frame(None, torch.zeros(n), 1.0, None), x[: 2**14].float()
    trainer = Trainer(recipe(settings, sample, sample), frame, frame)
    for batch in itertools.islice(itertools.cycle(x.split(settings.batch)), settings.steps):
        batch = batch.float()
        trainer.step(batch, batch)
    return trainer.dictionary(sample)


def fvu(again, x):
    return float((again - x).square().sum() / (x - x.mean(0)).square().sum())
