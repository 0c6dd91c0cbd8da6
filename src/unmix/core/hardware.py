"""Everything that depends on the machine: the device, the precision, and whether a job fits."""

import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor

from unmix.core.errors import UnmixError, first_line

T = TypeVar("T")

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_TILE = 1024
_GROUPS, _GROUP_FILES = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_ONEDNN = (
    torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def pick_device(device: str | torch.device | None = None) -> torch.device:
    """The named device, checked; by default the accelerator if there is one, else the CPU.

    Under `torchrun`, each rank gets its own GPU. Of a list, this is the first.
    """
    if isinstance(device, str) and "," in device:
        return pick_devices(device)[0]
    if device in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    if device is None:
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.zeros(1, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise UnmixError(
            f"Cannot use device '{device}': {first_line(error)}\n"
            "Pass --device cpu, cuda, cuda:N or mps, or leave it out."
        ) from error


def pick_devices(devices: str | torch.device | None) -> list[torch.device]:
    """One device, or several as "cuda:0,cuda:1"."""
    names = [name.strip() for name in devices.split(",")] if isinstance(devices, str) else [devices]
    return list(map(pick_device, names))


def fast_dtype(device: torch.device) -> torch.dtype:
    """The precision for training and surveys: bfloat16 where the hardware computes in it."""
    if name := os.environ.get("UNMIX_PRECISION"):
        if name not in PRECISIONS:
            raise UnmixError(f"UNMIX_PRECISION is '{name}'; set it to float32 or bfloat16.")
        return PRECISIONS[name]
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        flags = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        native = bool(flags.get("avx512_bf16") or flags.get("amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def chunk_bytes(device: torch.device) -> int:
    """How much to work on at once: a CPU wants it in its cache, a GPU wants few launches."""
    return 2**23 if device.type == "cpu" else 2**30


def prefers_onednn(weight: Tensor) -> bool:
    """On x86 with AVX-512, oneDNN's kernel adds the bias for free, and in float32 it is twice as
    fast on AMD processors as the one that `addmm` picks."""
    return weight.is_cpu and _ONEDNN and weight.dtype in PRECISIONS.values()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def products(x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    """x Wᵀ + b in W's precision, some rows at a time. Each part may overwrite the one before.

    CPUs that do not prefer oneDNN do best on square tiles.
    """
    x, bias = x.to(weight.dtype).contiguous(), bias.to(weight.dtype)
    rows = 512 * max(1, chunk_bytes(x.device) // (512 * len(weight) * x.element_size()))
    if prefers_onednn(weight) and len(x):
        for part in x.split(rows):
            yield onednn_linear(part, weight, bias)
        return
    rows, columns = (max(rows, _TILE), _TILE) if x.is_cpu else (rows, len(weight))
    reused = x.new_empty(min(rows, len(x)), len(weight))
    for part in x.split(rows):
        z = reused[: len(part)]
        tiles = weight.split(columns), bias.split(columns), z.split(columns, 1)
        for w, b, tile in zip(*tiles, strict=True):
            torch.addmm(b, part, w.T, out=tile)
        yield z


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    return min([psutil.virtual_memory().available, *_room_under_caps()])


def _room_under_caps() -> Iterator[int]:
    """Containers and schedulers cap memory through Linux's control groups, in two versions."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else []:
        _, kinds, path = line.split(":", 2)
        if kinds in ("", "memory"):
            cap, used = ("memory.limit_in_bytes", "total_rss") if kinds else ("memory.max", "anon")
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):  # not visible from here, or "max"
                    folder = _GROUP_FILES / kinds / group.relative_to("/")
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    yield max(0, int((folder / cap).read_text()) - int(stats.get(used, 0)))


def used_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return psutil.Process().memory_info().rss


def waves(
    items: Iterable[T], size: Callable[[T], float], device: torch.device, most: float = math.inf
) -> Iterator[list[T]]:
    """Groups of items whose sizes, in bytes, fit in half of the free memory and in `most`."""
    wave, room = list[T](), min(most, free_memory(device) / 2)
    for item in items:
        if wave and sum(map(size, [*wave, item])) > room:
            yield wave
            wave = []
        wave.append(item)
    if wave:
        yield wave


def free_disk(path: Path) -> int:
    path = path.resolve()
    return shutil.disk_usage(next(p for p in (path, *path.parents) if p.exists())).free


def require_memory(needed: float, device: torch.device, job: str, fix: str) -> None:
    _require(needed, free_memory(device), f"memory on {device}", job, fix)


def require_disk(needed: float, path: Path, job: str, fix: str, *begun: str) -> None:
    """What the job has already written, as the globs `begun`, counts towards its need."""
    needed -= sum(file.stat().st_size for pattern in begun for file in path.glob(pattern))
    _require(needed, free_disk(path), f"disk at {path}", job, fix)


def _require(needed: float, free: int, what: str, job: str, fix: str) -> None:
    if needed > free:
        raise UnmixError(
            f"{job} needs about {needed / 1e9:,.1f} GB of {what}, "
            f"and {free / 1e9:,.1f} GB is free.\n{fix}"
        )
