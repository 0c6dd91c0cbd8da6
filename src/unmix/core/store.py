"""Files that appear whole or not at all, and that say which format they are in."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from unmix.core.errors import UnmixError, first_line

FORMAT = 1

T = TypeVar("T")


@contextmanager
def atomic(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` if the block succeeds.

    A durable file also survives a power cut; a cache need not pay for that.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.partial")
    try:
        scratch.touch()
        mode = scratch.stat().st_mode
        yield scratch
        scratch.chmod(mode)  # safetensors makes files private, whatever the umask
        if durable:
            with scratch.open("r+b") as file:
                os.fsync(file.fileno())
        scratch.replace(path)
    except SafetensorError as error:  # its way of saying that the disk is full
        raise OSError(first_line(error)) from error
    finally:
        scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """As `atomic`, for a folder that does not exist yet."""
    scratch = path.with_name(f".{path.name}.partial")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
        for file in scratch.glob("*.safetensors"):
            file.chmod(scratch.stat().st_mode & 0o666)
        scratch.rename(path)
    except SafetensorError as error:
        raise OSError(first_line(error)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def file_name(label: str, identity: object) -> str:
    """A safe and readable stem that differs whenever either argument does."""
    digest = hashlib.sha256(ascii((label, identity)).encode()).hexdigest()[:10]
    return "-".join([re.sub(r"[^\w.-]", "_", label)[:60], digest])


def tensor_file(path: str | Path, name: str) -> Path:
    """`path` if it names a safetensors file, or else the file `name` inside it."""
    path = Path(path).expanduser()
    return path if path.suffix == ".safetensors" else path / name


def plain(value: Any) -> Any:
    """Dataclasses, tuples and paths as the lists, dicts and strings of JSON."""
    return TypeAdapter(type(value)).dump_python(value, mode="json")


def save_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps({"format": FORMAT, **plain(value)}, indent=1), "utf-8")


def load_json(path: Path, kind: type[T]) -> T:
    with _reading(path):
        return _unpack(path, path.read_text("utf-8"), kind)


def save_tensors(
    path: Path, tensors: dict[str, Tensor], header: Any, *, durable: bool = True
) -> None:
    """Write a safetensors file, with `header` as JSON under the metadata key "unmix"."""
    metadata = {"unmix": json.dumps({"format": FORMAT, **plain(header)})}
    with atomic(path, durable=durable) as scratch:
        save_file({k: t.detach().cpu().contiguous() for k, t in tensors.items()}, scratch, metadata)


def load_header(path: Path, kind: type[T]) -> T:
    with _reading(path), safe_open(path, "pt") as file:
        return _unpack(path, (file.metadata() or {}).get("unmix", "{}"), kind)


def load_tensors(path: Path, kind: type[T]) -> tuple[dict[str, Tensor], T]:
    header = load_header(path, kind)
    with _reading(path), safe_open(path, "pt") as file:
        names = file.keys()
        return {name: file.get_tensor(name) for name in names}, header


def save_object(path: Path, value: Any, classes: Sequence[type]) -> None:
    """A tree of the given dataclasses, lists, tensors and plain values, as a safetensors file."""
    tensors: dict[str, Tensor] = {}

    def pack(value: Any) -> Any:
        if isinstance(value, Tensor):
            tensors[name := str(len(tensors))] = value.clone()
            return {"tensor": name}
        if type(value) in classes:
            parts = {f.name: pack(getattr(value, f.name)) for f in dataclasses.fields(value)}
            return {"class": type(value).__name__, "fields": parts}
        if isinstance(value, list):
            return list(map(pack, value))
        if value is None or isinstance(value, str | int | float | np.number):
            return value.item() if isinstance(value, np.number) else value
        raise UnmixError(f"Cannot save {type(value).__name__}: a file holds data, and no code.")

    save_tensors(path, tensors, {"object": pack(value)})


def load_object(path: Path, classes: Sequence[type]) -> Any:
    tensors, header = load_tensors(path, dict)
    named = {kind.__name__: kind for kind in classes}

    def unpack(value: Any) -> Any:
        if isinstance(value, dict) and "tensor" in value:
            return tensors[value["tensor"]]
        if isinstance(value, dict):
            return named[value["class"]](**{k: unpack(v) for k, v in value["fields"].items()})
        return list(map(unpack, value)) if isinstance(value, list) else value

    try:
        return unpack(header["object"])
    except (KeyError, TypeError) as error:
        raise UnmixError(f"{path} holds something else, or is from a newer unmix.") from error


def _unpack(path: Path, text: str, kind: type[T]) -> T:
    fields = json.loads(text)
    if not isinstance(fields, dict) or not isinstance(fields.get("format"), int):
        raise UnmixError(f"{path} was not written by unmix.")
    if fields.pop("format") > FORMAT:
        raise UnmixError(f"{path} was written by a newer unmix. Upgrade unmix to open it.")
    return TypeAdapter(kind).validate_python(fields)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (SafetensorError, json.JSONDecodeError) as error:
        raise UnmixError(
            f"Cannot read {path}, which is cut short or damaged: {first_line(error)}\n"
            "Restore it from a copy. If it is a checkpoint, deleting it starts that step again."
        ) from error
    except (OSError, ValueError) as error:
        raise UnmixError(f"Cannot read {path}: {first_line(error)}") from error
