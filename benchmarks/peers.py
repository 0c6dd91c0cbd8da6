"""SAELens and sparsify as trainers with one interface: fused Adam, and no auxiliary loss."""

import os
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import NamedTuple

os.environ["SPARSIFY_DISABLE_TRITON"] = "0" if "cuda" in sys.argv else "1"

import sae_lens
import torch
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from sparsify import SparseCoder, SparseCoderConfig

from unmix.core.hardware import fast_dtype
from unmix.training.recipes.matryoshka import Matryoshka

VERSIONS = ", ".join(f"{name} {version(name)}" for name in ("torch", "eai-sparsify", "sae-lens"))
SAELENS = {
    "l1": "Standard",
    "topk": "TopK",
    "gated": "Gated",
    "jumprelu": "JumpReLU",
    "batchtopk": "BatchTopK",
    "matryoshka": "MatryoshkaBatchTopK",
}


class Peer(NamedTuple):
    step: Callable  # (x, rate)
    run: Callable  # x -> reconstruction, L0


def precisions(device):
    fast = fast_dtype(device) == torch.bfloat16
    return ["float32", "autocast", "bfloat16"] if fast else ["float32"]


def sparsify(n, width, k, device, *, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    sae = SparseCoder(n, SparseCoderConfig(num_latents=width, k=k), device, dtype)
    optimizer = torch.optim.Adam(sae.parameters(), fused=True)

    def step(x, rate=3e-4):  # the order of calls in sparsify's Trainer.fit
        optimizer.param_groups[0]["lr"] = rate
        sae.set_decoder_norm_to_unit_norm()
        with torch.autocast(x.device.type, torch.bfloat16, precision == "autocast"):
            out = sae(x.to(dtype))
        out.fvu.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()

    return Peer(step, lambda x: (sae(x.to(dtype)).sae_out.float(), k))


def saelens(
    n, width, k, device, *, precision, recipe="topk", sparse=False, compiled=False, coefficient=1.0
):
    top = {"k": k, "aux_loss_coefficient": 0.0, "rescale_acts_by_decoder_norm": False}
    own = {
        "l1": {"l1_coefficient": coefficient},
        "gated": {"l1_coefficient": coefficient},
        "jumprelu": {
            "l0_coefficient": coefficient,
            "jumprelu_ste_to_input": True,
            "jumprelu_bandwidth": 1.0,
            "jumprelu_init_threshold": 0.5,
        },
        "topk": top | {"use_sparse_activations": sparse},
        "batchtopk": top,
        "matryoshka": top
        | {"matryoshka_widths": [round(s * width) for s in (*Matryoshka.nested, 1)]},
    }[recipe]
    kind, dtype = f"{SAELENS[recipe]}TrainingSAE", precision.replace("autocast", "float32")
    config = getattr(sae_lens, f"{kind}Config")(n, width, dtype=dtype, device=str(device), **own)
    sae = getattr(sae_lens, kind)(config)
    if compiled:  # as its runner does for compile_sae
        torch.compiler.reset()
        sae.training_forward_pass = torch.compile(sae.training_forward_pass)
    schedule = SAETrainerConfig(
        10**9, 2048, lr_end=3e-4, device=str(device), autocast=precision == "autocast"
    )
    trainer = SAETrainer(schedule, sae, iter(()))
    trainer.optimizer.param_groups[0].update(fused=True, foreach=False)

    def step(x, rate=3e-4):
        trainer.optimizer.param_groups[0]["lr"] = rate
        trainer.step(x.to(sae.dtype))

    def run(x):
        codes = sae.encode(x.to(sae.dtype)).to_dense()
        return sae.decode(codes).float(), float(codes.count_nonzero() / len(x))

    return Peer(step, run)


def choices(tool, device, recipe="topk"):
    """Each setting of a peer that affects its speed, other than compiling, by name."""
    if tool == "sparsify":
        return {one: partial(sparsify, precision=one) for one in precisions(device)}
    return {
        one + ", sparse" * sparse: partial(saelens, precision=one, recipe=recipe, sparse=sparse)
        for one in precisions(device)
        for sparse in ([False, True] if recipe == "topk" else [False])
    }
