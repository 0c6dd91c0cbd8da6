"""Whole training runs beside the peers', on Pythia-70M's activations for the demo's text.

First each recipe on one token budget. Then a race: how soon does TopK reach the held-out FVU that
the better peer has after two minutes? Capture is not timed; setting up and finishing are. Peers get
unmix's normalised inputs and its shape of schedule. Exits with status 1 if the race is lost.
"""

import itertools
import sys
import time
from functools import partial

import activations
import peers
import torch

from unmix.studies.demo import demo_text
from unmix.training.recipes import RECIPES
from unmix.training.settings import Settings

WIDTH, K, TOKENS = 4096, 32, 300_000
RACE, TRIAL, SHARE = 120, 12, 0.25  # seconds; the target
COEFFICIENTS = {"l1": 2.0, "gated": 2.0, "jumprelu": 1.0}  # near where unmix's steering ends
CPU = torch.device("cpu")


def ours(recipe, tokens):
    start = time.perf_counter()
    sae = activations.trained(RECIPES[recipe], x, width=WIDTH, l0=K, tokens=tokens)
    seconds, codes = time.perf_counter() - start, sae.encode(heldout)
    return seconds, activations.fvu(sae.decode(codes), heldout), len(codes.values) / len(heldout)


def theirs(build, batch, rate, *, tokens=None, seconds=None):
    torch.manual_seed(0)
    start, peer = time.perf_counter(), build(x.shape[1], WIDTH, K, CPU)
    for step, rows in enumerate(itertools.cycle(x.split(batch))):
        spent = time.perf_counter() - start
        if (done := step * batch / tokens if tokens else spent / seconds) >= 1:
            break
        peer.step(rows.float(), rate * min(1, 0.05 + 50 * done, 2 * (1 - done)))
    with torch.no_grad():
        again, l0s = zip(*map(peer.run, heldout.split(4096)), strict=True)
    return spent, activations.fvu(torch.cat(again), heldout), sum(l0s) / len(l0s)


def show(name, found):
    print("  {:52}{:6.1f} s  FVU {:.4f}  L0 {:.1f}".format(name, *found), flush=True)
    return found[1]


def whole_runs():
    derived, fast = (
        Settings.derive(n=512, width=WIDTH, l0=K, tokens=TOKENS),
        peers.precisions(CPU)[-1],
    )
    print(f"{TOKENS:,} tokens; SAELens in {fast}, at unmix's batch and rate")
    for recipe in peers.SAELENS:
        show(f"{recipe}, unmix", ours(recipe, TOKENS))
        options = {"sparse": recipe == "topk", "coefficient": COEFFICIENTS.get(recipe)}
        build = partial(peers.saelens, precision=fast, recipe=recipe, **options)
        show(f"{recipe}, SAELens", theirs(build, derived.batch, derived.rate, tokens=TOKENS))


def tuned(tool):
    """One choice at a time, on short trials. Returns the best trial's FVU, and how to run more."""
    builds = peers.choices(tool, CPU)
    names = [name for name in builds if tool == "sparsify" or "sparse" in name][::-1][:2]
    best, tried = {"setting": names[0], "batch": 512, "rate": 4e-3}, {}

    def run(seconds, setting, batch, rate):
        name = f"{tool}, {setting}, batch {batch}, rate {rate:g}"
        try:
            return show(name, theirs(builds[setting], batch, rate, seconds=seconds))
        except RuntimeError:
            return float("inf")

    for key, values in {
        "setting": names,
        "rate": (2e-3, 4e-3, 8e-3),
        "batch": (256, 512, 1024),
    }.items():
        for value in values:
            if (trial := tuple((best | {key: value}).values())) not in tried:
                tried[trial] = run(TRIAL, *trial)
        best = dict(zip(best, min(tried, key=tried.get), strict=True))
    return min(tried.values()), best, run


def race():
    print(f"Tuning the peers' TopK on {TRIAL} s trials")
    _, best, run = min(map(tuned, ("sparsify", "SAELens")), key=lambda found: found[0])
    print(f"The better peer for {RACE} s; longer runs favour larger batches and lower rates")
    longer = {"batch": 2 * best["batch"], "rate": best["rate"] / 2}
    goal = min(run(RACE, **best | change) for change in ({"batch": longer["batch"]}, longer))
    print("unmix, on growing budgets")
    for tokens in (400_000, 600_000, 800_000, 1_200_000, 1_600_000, 2_400_000):
        found = ours("topk", tokens)
        if show(f"{tokens:,} tokens", found) <= goal:
            print(
                f"Reached FVU {goal:.4f} in {found[0] / RACE:.0%} of the time (target {SHARE:.0%})"
            )
            return found[0] <= SHARE * RACE
    return False


x, heldout = activations.capture(demo_text(), "resid_pre.3", 2_000_000, 2**15)
heldout = heldout.float()
print(f"{torch.get_num_threads()} threads; {peers.VERSIONS}; {len(x):,} tokens, {WIDTH:,} latents")
whole_runs()
sys.exit(not race())
