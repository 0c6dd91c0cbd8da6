"""Activations that were captured elsewhere and saved to a file."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from unmix.core.errors import UnmixError
from unmix.inputs import files
from unmix.inputs.activations import Activations, Block


class Stored(Activations):
    """Activations from a .npy or .safetensors file: [tokens, n] or [texts, positions, n].

    The file is cut into runs of neighbouring tokens, which stand in for documents. `part` takes
    every twentieth run ("heldout"), the others ("train"), or "all".
    """

    def __init__(self, path: Path, part: str, device: torch.device, limit: int | None = None):
        self.path, self.device = path, device
        with files.reading(path):
            shape = list(self._open().shape)
        if len(shape) not in (2, 3) or 0 in shape:
            raise UnmixError(
                f"{path} has shape {shape}. Expected [tokens, n] or [texts, positions, n]."
            )
        self.width, tokens = shape[-1], math.prod(shape[:-1])
        whole_texts = len(shape) == 3 and shape[0] >= 256
        length = shape[1] if whole_texts else max(1, min(128, tokens // 256))
        runs = math.ceil(tokens / length)
        held = math.ceil(runs / 20)
        self._part = part
        count = {"all": runs, "heldout": held, "train": runs - held}[part]
        super().__init__(count, length, limit)

    def block(self, index: int) -> Block:
        runs = self.members(index)
        if self._part != "all":
            runs = [20 * i if self._part == "heldout" else i + i // 19 + 1 for i in runs]
        h = torch.zeros(len(runs), self.length, self.width)
        content = torch.zeros(h.shape[:2], dtype=torch.bool)
        with files.reading(self.path):
            array = self._open().reshape(-1, self.width)
            for row, run in enumerate(runs):
                found = array[run * self.length : (run + 1) * self.length]
                if isinstance(found, np.ndarray):
                    found = torch.from_numpy(np.array(found, np.float32))
                h[row, : len(found)], content[row, : len(found)] = found, True
        if not h.sum().isfinite():
            raise UnmixError(f"{self.path} holds NaN or infinite values. Remove those rows.")
        documents = torch.tensor(runs)[:, None].expand(content.shape)
        return Block({None: h.to(self.device)}, content.to(self.device), documents, documents)

    def _open(self) -> Any:
        """Mapped, not read."""
        if self.path.suffix.lower() == ".npy":
            return np.load(self.path, mmap_mode="r", allow_pickle=False)
        if self.path.suffix.lower() != ".safetensors":
            raise UnmixError(f"Cannot read {self.path}: activations come as .npy or .safetensors.")
        file = safe_open(self.path, "pt")
        if len(names := file.keys()) != 1 and "activations" not in names:
            raise UnmixError(
                f"{self.path} holds {len(names)} tensors. Name the one to use 'activations'."
            )
        return file.get_tensor("activations" if "activations" in names else names[0])
