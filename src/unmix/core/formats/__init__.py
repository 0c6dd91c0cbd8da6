"""Other tools' dictionaries, as plain tensors. A new format is a module and a row of `READERS`."""

import pickle
import re
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError

from unmix.core.errors import UnmixError, first_line
from unmix.core.formats import dictionary_learning, gemma_scope, saelens, sparsify
from unmix.core.formats.foreign import Foreign

# By the name of the file that holds the weights.
READERS: dict[str, Callable[[Path], Foreign]] = {
    "sae_weights.safetensors": saelens.read,
    "sae.safetensors": sparsify.read,
    "params.npz": gemma_scope.read,
    "ae.pt": dictionary_learning.read,
}
_BESIDE = ("cfg.json", "config.json", "activation_scaler.json")
_HUB = re.compile(r"(\w[\w.-]*/[\w.-]+)((?:/\w[^/*?\[]*)*)/?")
_DAMAGE = (OSError, EOFError, SafetensorError, zipfile.BadZipFile, pickle.UnpicklingError)
_SURPRISE = (ValueError, TypeError, KeyError, AttributeError, IndexError, RuntimeError)


def read(path: str | Path, scale: float | None = None) -> Foreign:
    """From a folder, its file of weights, or a hub repository's owner/name/folder."""
    file = _find(path)
    try:
        found = READERS[file.name](file)
        found.check()
    except (*_DAMAGE, *_SURPRISE) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else first_line(error)
        if isinstance(error, pickle.UnpicklingError):
            cause = "it is damaged, or holds objects whose loading would run code"
        raise UnmixError(f"Cannot read the dictionary in {file.parent}: {cause}") from error
    if found.needs_scale != (scale is not None):
        raise UnmixError(
            "This dictionary was trained on scaled activations, and its files lack the scale.\n"
            "Pass --scale: SAELens's pretrained_saes.yaml lists it as norm_scaling_factor."
            if found.needs_scale
            else "This dictionary's files settle its scale, so leave out --scale."
        )
    return found.scaled(scale) if scale else found


def _find(given: str | Path) -> Path:
    path = Path(given).expanduser().absolute()
    if path.name in READERS and path.is_file():
        return path
    if not path.exists() and isinstance(given, str) and (hub := _HUB.fullmatch(given)):
        if not Path(given.split("/")[0]).exists():
            return _download(hub[1], PurePosixPath(hub[2].strip("/")))
    if found := [path / name for name in READERS if (path / name).is_file()]:
        return found[0]
    below = (file.relative_to(path) for name in READERS for file in path.rglob(name))
    raise _not_found(str(given), map(str, below))


def _download(repository: str, folder: PurePosixPath) -> Path:
    from huggingface_hub import list_repo_files, snapshot_download

    folder = folder.parent if folder.name in READERS else folder
    wanted = [folder / name for name in (*READERS, *_BESIDE)] + [folder.parent / "config.json"]
    try:
        path = Path(snapshot_download(repository, allow_patterns=list(map(str, wanted))), folder)
        found = [path / name for name in READERS if (path / name).is_file()]
        listed = [] if found else list_repo_files(repository)
    except Exception as error:  # the hub client raises many kinds
        raise UnmixError(
            f"There is no dictionary at {PurePosixPath(repository, folder)}: no such folder here, "
            f"and the hub says: {first_line(error)}"
        ) from error
    if found:
        return found[0]
    inside = [name for name in listed if PurePosixPath(name).is_relative_to(folder)]
    raise _not_found(repository, inside or listed)


def _not_found(place: str, files: Iterable[str]) -> UnmixError:
    folders = sorted(str(Path(file).parent) for file in files if Path(file).name in READERS)
    if folders:
        shown = ", ".join(folders[:4]) + ", …" * (len(folders) > 4)
        return UnmixError(
            f"{place} has dictionaries in {len(folders)} folder(s). Name one: {shown}"
        )
    return UnmixError(
        f"There is no dictionary at {place}. `unmix train` makes one.\n"
        f"Other tools' folders hold one of {', '.join(READERS)}."
    )
