"""The survey's pass over a corpus: shared among ranks, saved as it goes, and merged at the end."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from unmix.core import ranks, store
from unmix.core.checkpoints import checkpointed
from unmix.core.dictionary import Dictionary
from unmix.core.display import progress
from unmix.core.errors import UnmixError
from unmix.inputs.activations import Activations, Block
from unmix.surveys.firings import Firings
from unmix.surveys.tally import Tally

BLOCKS_AT_ONCE = {"cpu": 4, "cuda": 16}  # other devices leave the tally to the CPU


@dataclass
class _Position:
    key: str
    dealt_to: str
    turns: int = 0


def gather(
    dictionaries: Sequence[Dictionary], activations: Activations, seed: int, folder: Path
) -> list[Tally]:
    """The leader gets each dictionary's tally of the whole text. Each rank saves in `folder`.

    A stretch of blocks draws its own random numbers, so it does not matter who reads it, or when.
    """
    device = dictionaries[0].encoder.device
    device = device if device.type in BLOCKS_AT_ONCE else torch.device("cpu")
    size, files = (
        BLOCKS_AT_ONCE[device.type],
        [folder / f"{i}.safetensors" for i in ranks.numbers()],
    )
    key = store.file_name("", ([one.digest for one in dictionaries], activations.tokens, seed))
    at, own = _Position(key, f"{len(files)} rank(s), on {device.type}"), files[ranks.number()]
    if own.exists() and (saved := store.load_header(own, _Position)).key == key:
        if saved.dealt_to != at.dealt_to:
            raise UnmixError(
                f"This survey was begun with {saved.dealt_to}, and this is {at.dealt_to}.\n"
                f"Continue it as it began, or delete {folder} to start again."
            )
        at, tallies = saved, list(_load(own, len(dictionaries), device))
    else:
        tallies = [Tally(dictionary.width, device) for dictionary in dictionaries]

    def save() -> None:
        state = {f"{i}.{k}": t for i, one in enumerate(tallies) for k, t in one.state().items()}
        store.save_tensors(own, state, at)

    turns = math.ceil(len(activations) / size / len(files))
    with checkpointed(save) as tick, progress("Surveying", turns, at.turns) as advance:
        for turn in range(turns):
            stretch = turn * len(files) + ranks.number()
            # Ranks save on their own clocks, so one may have done this turn and another not.
            wanted = range(len(activations) * (turn >= at.turns))[stretch * size :][:size]
            blocks = _blocks(activations, wanted, size, tick)
            if wanted:
                found = Firings.of(dictionaries, blocks, device)
                for tally, firings in zip(tallies, found, strict=True):
                    tally.add(firings, (seed, stretch))
                at.turns = turn + 1
                advance(1)
            else:
                list(blocks)
        if not ranks.leads():
            save()
        tick()  # after which the leader knows that all have saved
    for file in files[1:] if ranks.leads() else []:
        for tally, other in zip(tallies, _load(file, len(tallies), device), strict=True):
            tally.merge(other)
    return tallies


def _blocks(
    activations: Activations, wanted: range, ticks: int, tick: Callable[[], None]
) -> Iterator[Block]:
    """Every rank ticks as often as the others, however many blocks are left for it."""
    for i in range(ticks):
        tick()
        yield from map(activations.block, wanted[i : i + 1])


def _load(file: Path, count: int, device: torch.device) -> Iterator[Tally]:
    tensors, _ = store.load_tensors(file, _Position)
    for i in range(count):
        tally = Tally(0, device)
        for name in tally.state():
            setattr(tally, name, tensors.pop(f"{i}.{name}").to(device, copy=True))
        yield tally
