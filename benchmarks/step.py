"""Time one TopK training step in unmix, sparsify and SAELens, side by side: `make bench`.

A step is forward, backward, the decoder constraint where the tool has one, and Adam, on the same
batches. Each peer is tried at every precision and speed option it has, with fused Adam and without
its auxiliary loss, and its fastest setting counts. Exits with status 1 if the target is missed.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from functools import partial
from importlib.metadata import version

os.environ["SPARSIFY_DISABLE_TRITON"] = "0" if "cuda" in sys.argv else "1"

import torch
import torch.nn.functional as F
from sae_lens import TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from sparsify import SparseCoder, SparseCoderConfig

from unmix.core.hardware import fast_dtype, pick_device
from unmix.inputs.stream import Frame
from unmix.training.engine import Trainer
from unmix.training.recipes import TopK
from unmix.training.settings import Settings

N, K, BATCH = 768, 32, 2048
TARGET = 2.0


def encoder_product(width, data):
    """The limit: x Wᵀ alone, in unmix's precision, at the better of two ways to cut it up."""
    dtype = fast_dtype(data.device)
    weight = torch.randn(width, N).to(data.device, dtype)

    def step(x, by_weight):
        x = x.to(dtype)
        for part in weight.split(2048) if by_weight else x.split(512):
            F.linear(x, part) if by_weight else F.linear(part, weight)

    return {
        f"by {name}": lambda by=by: partial(step, by_weight=by)
        for by, name in enumerate(["token", "latent"])
    }


def unmix(width, data):
    def build():
        settings = Settings.derive(n=N, width=width, l0=K, tokens=10**7)
        frame = Frame(None, data.new_zeros(N), 1.0, None)
        return Trainer(TopK(settings, data.flatten(0, 1)), frame).step

    return {str(fast_dtype(data.device)).removeprefix("torch."): build}


def precisions(device):
    return (
        ["float32", "autocast", "bfloat16"] if fast_dtype(device) == torch.bfloat16 else ["float32"]
    )


def sparsify(width, data):
    def build(precision):
        dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
        sae = SparseCoder(N, SparseCoderConfig(num_latents=width, k=K), data.device, dtype)
        optimizer = torch.optim.Adam(sae.parameters(), 3e-4, fused=True)

        def step(x):  # the order of calls in sparsify's Trainer.fit, which also runs the model
            sae.set_decoder_norm_to_unit_norm()
            with torch.autocast(x.device.type, torch.bfloat16, precision == "autocast"):
                out = sae(x.to(dtype))
            out.fvu.backward()
            sae.remove_gradient_parallel_to_decoder_directions()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return {precision: partial(build, precision) for precision in precisions(data.device)}


def saelens(width, data):
    def build(precision, sparse):
        device = str(data.device)
        config = TopKTrainingSAEConfig(
            d_in=N,
            d_sae=width,
            k=K,
            device=device,
            dtype="bfloat16" if precision == "bfloat16" else "float32",
            use_sparse_activations=sparse,
            aux_loss_coefficient=0.0,
            rescale_acts_by_decoder_norm=False,
        )
        sae = TopKTrainingSAE(config)
        schedule = SAETrainerConfig(
            10**7, BATCH, lr_end=3e-4, device=device, autocast=precision == "autocast"
        )
        trainer = SAETrainer(schedule, sae, iter(()))
        trainer.optimizer.param_groups[0].update(fused=True, foreach=False)
        return lambda x: trainer.step(x.to(sae.dtype))

    return {
        precision + ", sparse" * sparse: partial(build, precision, sparse)
        for precision in precisions(data.device)
        for sparse in (False, True)
    }


def seconds(step, data, steps):
    times = []
    for x in itertools.islice(itertools.cycle(data), steps + 1):
        start = time.perf_counter()
        step(x)
        if x.device.type != "cpu":
            torch.accelerator.synchronize()
        times.append(time.perf_counter() - start)
    return times[1:]


def fastest(name, settings, data):
    tried = {}
    for setting, build in settings.items():
        try:
            tried[setting] = min(seconds(build(), data, 3))
            outcome = f"{BATCH / tried[setting]:,.0f} tokens/s"
        except RuntimeError as error:
            outcome = f"does not run: {str(error).splitlines()[0][:80]}"
        print(f"  tried {name}, {setting}: {outcome}", file=sys.stderr)
    best = min(tried, key=tried.get)
    return best, settings[best]()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--widths", type=int, nargs="+", default=[6144, 24576])
    arguments = parser.parse_args()
    device = pick_device(arguments.device)
    torch.manual_seed(0)
    data = torch.randn(8, BATCH, N, device=device)
    tools = {
        "encoder product": encoder_product,
        "unmix": unmix,
        "sparsify": sparsify,
        "SAELens": saelens,
    }
    versions = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "eai-sparsify", "sae-lens")
    )
    print(f"{device}, {torch.get_num_threads()} threads; {versions}; n={N}, k={K}, batch {BATCH}")
    met = True
    for width in arguments.widths:
        chosen = {name: fastest(name, tool(width, data), data) for name, tool in tools.items()}
        times = {name: [] for name in tools}
        for _ in range(4):  # in turns, so that a slow spell of the machine hits all alike
            for name, (_, step) in chosen.items():
                times[name] += seconds(step, data, 5)
        speed = {name: BATCH / statistics.median(found) for name, found in times.items()}
        print(f"\n{width:,} latents, median of 20 steps")
        for name, (setting, _) in chosen.items():
            print(f"  {name:16}{speed[name]:>10,.0f} tokens/s  ({setting})")
        ratio = speed["unmix"] / max(speed["sparsify"], speed["SAELens"])
        limit = speed["unmix"] / speed["encoder product"]
        print(f"  {ratio:.2f}x the faster peer (target {TARGET}x); {limit:.0%} of the limit")
        met &= ratio >= TARGET
    sys.exit(not met)


if __name__ == "__main__":
    main()
