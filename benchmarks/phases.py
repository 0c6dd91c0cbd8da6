"""The phase diagram's models in one batch, beside a sample of them trained one by one.

Exits with status 1 if the target is missed.
"""

import sys
import time

import torch

from unmix.geometry.superposition import Toys, World
from unmix.studies.toy import DEFAULTS, phase_world

SAMPLE, RATIO = 10, 20

grid, steps, starts = DEFAULTS["phases"].values()
world = phase_world(grid, torch.device("cpu"))


def seconds(world, starts):
    start = time.perf_counter()
    Toys.train(world, 1, steps=steps, starts=starts)
    return time.perf_counter() - start


cells = range(0, grid**2, grid**2 // SAMPLE)
each = [seconds(World(world.density[[i]], world.importance[[i]]), 1) for i in cells]
together, apart = seconds(world, starts), min(each) * grid**2 * starts
print(
    f"{grid**2 * starts:,} models: {together:.0f} s in one batch; {min(each):.2f} s for the "
    "quickest alone,"
)
print(f"so {apart:.0f} s one by one: {apart / together:.0f}x (target {RATIO}x)")
sys.exit(apart / together < RATIO)
