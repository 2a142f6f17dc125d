"""Maps stored tensors into memory, so that only the pages under a rank's slices are ever read."""

import math
import zipfile
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from trireme.checkpoint.headers import Stored

_MAPPED_ELEMENTS = 16 << 20


class Reader:
    """Pages count against this process for as long as their file stays mapped, so mappings are short-lived."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._tensors: dict[str, Tensor] = {}
        self._allowance: float = 0

    def view(self, stored: Stored) -> Tensor:
        if stored.file.suffix == ".safetensors":
            with safe_open(stored.file, framework="pt") as file:
                tensor: Tensor = file.get_slice(stored.name)[:] if stored.shape else file.get_tensor(stored.name)
            return tensor
        if stored.file != self._path or self._allowance < 0:
            mappable = zipfile.is_zipfile(stored.file)  # Files from before torch 1.6 are not, and are read whole.
            self._tensors = {}
            self._tensors = torch.load(stored.file, map_location="cpu", weights_only=True, mmap=mappable)
            self._path, self._allowance = stored.file, _MAPPED_ELEMENTS if mappable else math.inf
        self._allowance -= math.prod(stored.shape)
        return self._tensors[stored.name].detach()
