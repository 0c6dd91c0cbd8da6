"""Does every recipe land on its L0, with few latents silent? Pythia-70M, 4,096 latents, 2M tokens.

Usage: python benchmarks/sparsity.py TRAIN HELDOUT OUT [L0...]
Exits with status 1 if a recipe is over 10% from its L0, or one other than L1 has 20% or more of
its latents silent on 500k held-out tokens.
"""

import sys
from pathlib import Path

import torch
from activations import MODEL

import unmix
from unmix.inputs.activations import Cache, Captured
from unmix.inputs.corpus import Corpus
from unmix.training.recipes import RECIPES

text, heldout, out, *l0s = sys.argv[1:]
model = unmix.Model.load(MODEL)
plans = {f"{r}-{l0}": {"recipe": r, "l0": l0} for r in RECIPES for l0 in l0s or (16, 32, 64)}
options = {"heldout": [heldout], "site": "resid_pre.3", "width": 4096, "tokens": "2M"}
trained = unmix.train_many(model, text, plans, out=out, **options)

saes = {name: result.dictionary.to(model.device) for name, result in trained.items()}
fired = {name: torch.zeros(4096, dtype=torch.bool) for name in saes}
site, rows, tokens = model.site(options["site"]), Corpus.open(Path(out, "tokens")).heldout, 0
for block in Captured(model, [site], rows, 500_000, Cache(Path(out, "cache"), 0)):
    h = block.at[site][block.content]
    tokens += len(h)
    for name, sae in saes.items():
        fired[name][sae.encode(h[sae.origin.usual(h)], fast=True).latents.cpu()] = True

met = True
print(f"{'':20}{'L0':>6}{'FVU':>8}{'silent':>8}  on {tokens:,} tokens")
for name, result in trained.items():
    silent = 1 - float(fired[name].float().mean())
    print(f"{name:20}{result.l0:6.1f}{result.fvu:8.3f}{silent:8.1%}")
    met &= not result.missed_l0 and (silent < 0.2 or result.recipe == "l1")
sys.exit(not met)
