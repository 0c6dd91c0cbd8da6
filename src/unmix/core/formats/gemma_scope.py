"""Gemma Scope: params.npz. Only its path says what it is for."""

import re
from pathlib import Path

import numpy as np
import torch

from unmix.core.formats.foreign import Foreign, only, refuse

SITES = {"res": "resid_post", "mlp": "mlp_out", "att": "heads"}


def read(file: Path) -> Foreign:
    path = file.as_posix()
    if other := re.search(r"gemma-scope-[^/]*-(transcoder)|gemma-scope.*/(embedding)/", path):
        raise refuse(f"Gemma Scope's {other[1] or other[2]} dictionaries")
    with np.load(file, allow_pickle=False) as arrays:
        tensors = {re.sub("^w_", "W_", name): torch.from_numpy(arrays[name]) for name in arrays}
    t = only(tensors, "W_enc", "b_enc", "W_dec", "b_dec", "threshold")
    named = re.search(r"gemma-scope-(\d+b)-(pt|it)-(res|mlp|att)\b.*/layer_(\d+)/", path)
    l0 = re.search(r"/average_l0_(\d+)/", path)
    return Foreign(
        "Gemma Scope jumprelu",
        *(t["W_enc"].T.contiguous(), t["b_enc"], t["W_dec"], t["b_dec"]),
        threshold=t["threshold"].relu(),
        model=named and f"google/gemma-2-{named[1]}" + "-it" * (named[2] == "it"),
        site=named and f"{SITES[named[3]]}.{named[4]}",
        l0=l0 and float(l0[1]),
    )
