"""Give each recipe the same five trials, and print the best: how the recipes' constants were set.

Usage: python benchmarks/tune.py TEXT [RECIPE...]
Three trials vary the learning rate. Two more vary the recipe's own constant at the best rate, or
the rate again if it has none. The lowest held-out FVU wins, of the trials that leave under 15% of
latents silent on 32k tokens. The site, budget and L0 are not those of the reported comparison.
"""

import sys

import activations

from unmix.training.recipes import RECIPES

WIDTH, L0, TOKENS = 4096, 16, 500_000
OWN = {  # the first value is used while the rate is chosen
    "tanh": ("steepness", 1.0, 0.25, 4.0),
    "jumprelu": ("bandwidth", 1.0, 0.5, 2.0),
    "jumprelu-paper": ("bandwidth", 1.0, 0.5, 2.0),
}


def tune(name, x, heldout):
    tried = []

    def trial(**constants):
        recipe = type(name, (RECIPES[name],), constants)
        sae = activations.trained(recipe, x, width=WIDTH, l0=L0, tokens=TOKENS)
        codes = sae.encode(heldout)
        fvu, l0 = activations.fvu(sae.decode(codes), heldout), len(codes.values) / len(heldout)
        silent = 1 - len(codes.latents.unique()) / WIDTH
        print(f"  {name} {constants}: FVU {fvu:.4f}, L0 {l0:.1f}, {silent:.1%} silent", flush=True)
        tried.append((max(silent, 0.15), fvu, len(tried), constants))

    key, *values = OWN.get(name, (None,))
    for factor in (0.5, 1.0, 2.0):
        trial(rate_factor=factor, **({key: values[0]} if key else {}))
    best = min(tried)[-1]
    for value in values[1:] or (best["rate_factor"] * 0.7, best["rate_factor"] * 1.4):
        trial(**best | {key or "rate_factor": value})
    print(f"{name}: {min(tried)[-1]}", flush=True)


if __name__ == "__main__":
    x, heldout = activations.capture(sys.argv[1], "resid_pre.2", 2 * TOKENS, 2**15)
    for name in sys.argv[2:] or RECIPES:
        tune(name, x, heldout.float())
