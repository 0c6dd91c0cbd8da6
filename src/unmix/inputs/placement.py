"""Where a model's weights go, and how they are told from another model's."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch

from unmix.core.errors import UnmixError
from unmix.core.hardware import free_memory
from unmix.core.site import Site
from unmix.inputs.hooks import Sites

LARGE = 3 * 10**9  # parameters, past which a model loads in bfloat16

Until = Sequence[str | Site | None]  # None stands for the default site


def device_map(
    skeleton: Any, dtype: torch.dtype, devices: Sequence[torch.device], until: Until
) -> dict[str, Any]:
    """For `from_pretrained`; empty if the whole model goes on one device.

    Blocks are spread evenly, and all else is on the first device. If the model would take over
    half of the free memory, the blocks past the last of the sites stay in their files, and are
    read each time a pass needs them.
    """
    if skeleton.num_parameters() * dtype.itemsize <= sum(map(free_memory, set(devices))) / 2:
        until = ()
    if len(devices) == 1 and not until:
        return {}
    sites = Sites(skeleton)
    try:
        blocks = [sites.find(site)[1].module for site in sites.layers()[1:]]
    except UnmixError:  # its blocks cannot be found, so it stays in one piece
        return {}
    depths = [
        next((i + 1 for i, block in enumerate(blocks) if module in block.modules()), len(blocks))
        for module in (sites.find(site or sites.middle())[1].module for site in until)
    ]
    kept = max(depths, default=len(blocks))
    places = {
        block: str(devices[i * len(devices) // kept]) if i < kept else "disk"
        for i, block in enumerate(blocks)
    }

    def assign(parent: Any, prefix: str) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, child in parent.named_children():
            if child not in places and blocks[0] in child.modules():
                found |= assign(child, f"{prefix}{name}.")
            else:
                found[prefix + name] = places.get(child, str(devices[0]))
        return found

    return assign(skeleton, "")


def fingerprint(base_model: Any, on_disk: dict[str, bytes]) -> str:
    """A hash of a sample of every weight, as it is now. `on_disk` keeps the offloaded ones'."""

    from accelerate.utils import align_module_device

    def sample(name: str) -> bytes:
        weight = base_model.get_parameter(name).detach()
        return weight.flatten()[:: weight.numel() // 1024 + 1].float().cpu().numpy().tobytes()

    digest = hashlib.sha256()
    for name, weight in list(base_model.named_parameters()):
        if weight.is_meta and name not in on_disk:
            with align_module_device(base_model.get_submodule(name.rpartition(".")[0]), "cpu"):
                on_disk[name] = sample(name)
        digest.update(on_disk[name] if weight.is_meta else sample(name))
    return digest.hexdigest()[:16]
