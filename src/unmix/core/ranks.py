"""Several processes on one job, as `torchrun` starts them. docs/scale.md says who does what.

Outside `together` there is one rank, and nothing here costs anything.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from unmix.core.errors import UnmixError, first_line

T = TypeVar("T")

PATIENCE = timedelta(days=2)  # while the leader tokenises, measures or judges
SILENCE = timedelta(hours=1)  # at any other time, after which a rank is taken to be lost

_group: ContextVar[Any] = ContextVar("group", default=None)


def launched() -> int:
    """How many processes `torchrun` started, whether or not they are working together now."""
    return int(os.environ.get("WORLD_SIZE", 1))


def count() -> int:
    return dist.get_world_size() if _group.get() else 1


def number() -> int:
    return dist.get_rank() if _group.get() else 0


def numbers() -> range:
    return range(count())


def leads() -> bool:
    return number() == 0


@contextmanager
def together() -> Iterator[None]:
    with _within(_connect() if launched() > 1 else None):
        yield


def require_own(device: torch.device) -> None:
    own = device.type != "cuda" or str(device.index) == os.environ.get("LOCAL_RANK")
    if count() > 1 and anywhere(not own):
        raise UnmixError("Under torchrun each rank takes a GPU of its own. Leave out --device.")


def led(work: Callable[[], T]) -> T:
    """The leader does the work alone, and every rank gets its result."""
    if not leads():
        return agreed(None)  # type: ignore[return-value]
    with _within(None):
        result = work()
    return agreed(result)


def leader_first(work: Callable[[], T]) -> T:
    """Every rank does the work, the others once the leader has written its files."""
    results: list[T] = []
    led(lambda: results.append(work()))
    return results[0] if results else work()


def agreed(value: T) -> T:
    """The leader's value."""
    box = [value]
    _call(dist.broadcast_object_list, box, 0, patient=True)
    return box[0]


def anywhere(flag: bool) -> bool:
    """Whether it is true on any rank. Returns once all have asked."""
    _call(dist.all_reduce, total := torch.tensor([int(flag)]))
    return bool(total)


def wait() -> None:
    anywhere(False)


def share(tensor: Tensor, owner: int = 0) -> None:
    """Overwrite a tensor with its owner's."""
    _call(dist.broadcast, tensor.detach().view(-1).view(torch.uint8), owner)


def joined(*columns: Tensor) -> list[Tensor]:
    """Flat tensors of one length, each followed by the next rank's, whose length may differ."""
    lengths = torch.zeros(count(), dtype=torch.long)
    lengths[number()] = len(columns[0])
    _call(dist.all_reduce, lengths)
    whole, longest = [], max(1, int(lengths.max()))
    for own in columns:
        parts = [own.new_empty(longest) for _ in lengths]
        _call(dist.all_gather, parts, F.pad(own, (0, longest - len(own))))
        whole.append(torch.cat([part[:n] for part, n in zip(parts, lengths, strict=True)]))
    return whole


def _call(collective: Callable[..., Any], *arguments: Any, patient: bool = False) -> None:
    try:
        if groups := _group.get():
            collective(*arguments, group=groups[patient])
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise UnmixError(
            f"Lost contact with another rank: {first_line(error)}\nThe same command continues."
        ) from error


@contextmanager
def _within(group: Any) -> Iterator[None]:
    before = _group.set(group)
    try:
        yield
    finally:
        _group.reset(before)


@cache
def _connect() -> Any:
    """Two groups of our own, the second patient. The user's program may have another backend."""
    if not dist.is_initialized():
        dist.init_process_group("gloo", timeout=PATIENCE)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    backend = "gloo"
    local = int(os.environ.get("LOCAL_RANK", 0))
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        torch.cuda.set_device(local)
        backend = "cpu:gloo,cuda:nccl"
    return [
        dist.new_group(backend=backend, timeout=SILENCE),
        dist.new_group(backend="gloo", timeout=PATIENCE),
    ]
