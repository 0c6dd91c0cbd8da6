"""Checks that every set of options shares. Imports no torch."""

import math
import re
import runpy
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from decimal import Decimal
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from typing import Any, Self

from unmix.core.errors import UnmixError

SEEDS = 2**31


@dataclass(frozen=True)
class Options:
    @classmethod
    def take(cls, options: dict[str, Any]) -> Self:
        """Remove these options from a call's keywords."""
        return cls(**{f.name: options.pop(f.name) for f in fields(cls) if f.name in options})


def count(value: int | float | str, name: str, most: int, least: int = 1) -> int:
    """A whole number, which may be written as 400k, 2M, 1.5B or 1e6."""
    text = re.sub(r"_|,(?=\d{3}\b)", "", str(value).strip().lower())
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?(?:e\+?\d\d?)?)([kmb]?)", text)
    number = Decimal(match[1]) * 1000 ** " kmb".index(match[2] or " ") if match else None
    if number is None or not least <= number <= most or number != int(number):
        raise UnmixError(
            f"--{name} must be a whole number from {least:,} to {most:,}, not '{value}'. "
            "Short forms such as 400k and 2M work."
        )
    return int(number)


def as_seed(value: int) -> int:
    return count(value, "seed", SEEDS - 1, 0)


def listed(options: object, *names: str, repeats: bool = False) -> None:
    """Make lists of these fields of a frozen dataclass, where Python callers gave one value."""
    for name in names:
        if (given := getattr(options, name)) is not None:
            several = isinstance(given, Iterable) and not isinstance(given, str)
            if not (values := list(given) if several else [given]):
                raise UnmixError(f"--{name} needs at least one value.")
            object.__setattr__(options, name, values if repeats else [*dict.fromkeys(values)])


def one_of(value: str | None, name: str, choices: Sequence[str]) -> None:
    if value is not None and value not in choices:
        raise UnmixError(f"--{name} takes {', '.join(choices)}; not '{value}'.")


def from_file(given: str, what: str) -> Any:
    """Run FILE.py, given as FILE.py:NAME, and take its NAME."""
    file, _, name = given.rpartition(":")
    if not file.endswith(".py"):
        raise UnmixError(f"Give the {what} as FILE.py:NAME, not '{given}'.")
    if not (path := Path(file).expanduser()).is_file():
        raise UnmixError(f"There is no file {file} to read the {what} from.")
    if (found := runpy.run_path(str(path)).get(name)) is None:
        raise UnmixError(f"{file} has no {what} {name}.")
    return found


def built_in_classes(package: str) -> dict[str, Any]:
    """The classes in a package's modules that have a `name` of their own, by that name."""
    modules = iter_modules(import_module(package).__path__, f"{package}.")
    values = (v for module in modules for v in vars(import_module(module.name)).values())
    found: dict[str, Any] = {}
    for value in values:
        if isinstance(value, type) and isinstance(name := vars(value).get("name"), str):
            if found.setdefault(name, value) is not value:
                raise TypeError(f"Two classes in {package} have the name '{name}'.")
    return dict(sorted(found.items()))


def positive(value: float | None, name: str) -> None:
    if value is not None and not 0 < value < math.inf:
        raise UnmixError(f"--{name} must be a number above 0, not {value}.")
