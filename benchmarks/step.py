"""Time one training step in unmix and its peers, side by side: `make bench-peers`.

A step is forward, backward, the decoder constraint where the tool has one, and Adam, on the same
batches. Each peer is tried at every precision and speed option it has, SAELens's best is tried
compiled as well, and the fastest counts. Exits with status 1 if a target is missed.
"""

import argparse
import itertools
import statistics
import sys
import time
from functools import partial

import peers
import torch
import torch.nn.functional as F

from unmix.core.hardware import fast_dtype, pick_device
from unmix.inputs.stream import Frame
from unmix.training.engine import Trainer
from unmix.training.recipes import RECIPES
from unmix.training.settings import Settings

N, K, BATCH = 768, 32, 2048
TARGETS = {"sparsify": 2.0, "SAELens": 3.0}


def encoder_product(width, data):
    """The limit: x Wᵀ alone, in unmix's precision, at the better of two ways to cut it up."""
    dtype = fast_dtype(data.device)
    weight = torch.randn(width, N).to(data.device, dtype)

    def step(x, by_weight):
        x = x.to(dtype)
        for part in weight.split(2048) if by_weight else x.split(512):
            F.linear(x, part) if by_weight else F.linear(part, weight)

    steps = {"by token": partial(step, by_weight=False), "by latent": partial(step, by_weight=True)}
    best = min(steps, key=lambda name: min(seconds(steps[name], data, 3)))
    return best, steps[best]


def unmix(recipe, width, data):
    """At a rate near zero: on these random inputs, learning would only move it off its L0."""
    settings = Settings.derive(n=N, width=width, l0=K, tokens=10**7, rate_factor=1e-3)
    frame, sample = Frame(None, data.new_zeros(N), 1.0, None), torch.randn_like(data.flatten(0, 1))
    trainer = Trainer(RECIPES[recipe](settings, sample, sample), frame, frame)
    l0 = len(trainer.recipe(data[0], data[0]).codes.values) / BATCH
    precision = str(fast_dtype(data.device)).removeprefix("torch.")
    return f"{precision}, L0 {l0:.0f}", lambda x: trainer.step(x, x)


def fastest(tool, recipe, width, data):
    tried, settings = {}, peers.choices(tool, data.device, recipe)

    def attempt(setting, build):
        try:
            step = build(N, width, K, data.device).step
            tried[setting] = min(seconds(step, data, 2)), step
            outcome = f"{BATCH / tried[setting][0]:,.0f} tokens/s"
        except RuntimeError as error:
            outcome = f"does not run: {str(error).splitlines()[0][:80]}"
        print(f"  tried {tool}, {setting}: {outcome}", file=sys.stderr)

    def best(among):
        return min(among, key=lambda setting: tried[setting][0])

    for setting, build in settings.items():
        attempt(setting, build)
    if tool == "SAELens":  # torch.compile does not take sparse tensors
        dense = best([setting for setting in tried if "sparse" not in setting])
        attempt(f"{dense}, compiled", partial(settings[dense], compiled=True))
    return best(tried), tried[best(tried)][1]


def seconds(step, data, steps):
    """A GPU works while the next step is being launched, so it is timed over several."""
    times, batches = [], itertools.cycle(data)
    burst = 1 if data.device.type == "cpu" else 8
    for _ in range(steps + 1):
        start = time.perf_counter()
        for x in itertools.islice(batches, burst):
            step(x)
        if burst > 1:
            torch.accelerator.synchronize()
        times.append((time.perf_counter() - start) / burst)
    return times[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--widths", type=int, nargs="+", default=[6144, 24576], help="for TopK")
    parser.add_argument("--recipes", nargs="+", default=list(peers.SAELENS))
    arguments = parser.parse_args()
    device = pick_device(arguments.device)
    torch.manual_seed(0)
    data, met = torch.randn(8, BATCH, N, device=device), True
    print(f"{device}, {torch.get_num_threads()} threads; {peers.VERSIONS}; n={N}, batch {BATCH}")
    for recipe in arguments.recipes:
        for width in arguments.widths if recipe == "topk" else arguments.widths[:1]:
            tools = list(TARGETS) if recipe == "topk" else ["SAELens"]
            chosen = {"limit": encoder_product(width, data), "unmix": unmix(recipe, width, data)}
            chosen |= {tool: fastest(tool, recipe, width, data) for tool in tools}
            times = {name: [] for name in chosen}
            for _ in range(4):  # in turns, so that a slow spell of the machine hits all alike
                for name, (_, step) in chosen.items():
                    times[name] += seconds(step, data, 4)
            speed = {name: BATCH / statistics.median(found) for name, found in times.items()}
            print(f"\n{recipe}, {width:,} latents, median of 16 steps")
            for name, (setting, _) in chosen.items():
                ratio = speed["unmix"] / speed[name]
                target = f", target {TARGETS[name]}" if name in TARGETS else ""
                print(
                    f"  {name:10}{speed[name]:>9,.0f} tokens/s  ({setting})  {ratio:.2f}x{target}"
                )
                met &= ratio >= TARGETS.get(name, 0)
            sys.stdout.flush()
    sys.exit(not met)


if __name__ == "__main__":
    main()
