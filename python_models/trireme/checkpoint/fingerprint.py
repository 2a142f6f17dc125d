"""Tells whether a checkpoint's files are still those that were loaded. It does not import torch."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trireme.checkpoint import files
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError

_CONFIGS = ("config.json", "generation_config.json", *files.QUANTIZATION_FILES)
_WHOLE_BYTES = 16 << 20  # Hashing a larger file whole would slow every start.
_SAMPLES = 16
_SAMPLE_BYTES = 4096


@dataclass(frozen=True)
class Fingerprint:
    """A small file is known by its contents. A large one is known by its size, its time of change and samples of it."""

    source: Source
    digests: dict[Path, bytes]

    @classmethod
    def of(cls, source: Source) -> Self:
        return cls(source, {path: digest for path in _paths(source) if (digest := _digest(path))})

    def change(self) -> str:
        """Names a file that is not as it was, and says how. Empty if there is none."""
        now = self.of(self.source).digests
        for path, digest in self.digests.items():
            if now.get(path) != digest:
                return f"{path} has changed" if path.exists() else f"{path} is gone"
        return next((f"{path} has appeared" for path in now if path not in self.digests), "")


def _paths(source: Source) -> list[Path]:
    folder = source.folder
    configs = [folder / name for name in _CONFIGS]
    if source.forms == files.ADAPTER_FORMS:
        configs.append(folder / files.ADAPTER_CONFIG)
    if source.gguf:
        return [*configs, *source.gguf.paths]
    try:
        form = files.weight_form(folder, source.forms)
        return configs + ([folder / name for name in {form: None} | files.weight_map(folder, form)] if form else [])
    except (OSError, LoadError):  # The folder is gone, or its index is damaged.
        return configs


def _digest(path: Path) -> bytes:
    """Empty if it cannot be read."""
    try:
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            if stat.st_size <= _WHOLE_BYTES:
                return hashlib.file_digest(file, "sha256").digest()
            digest = hashlib.sha256(f"{stat.st_size} {stat.st_mtime_ns}".encode())
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, stat.st_size * sample // _SAMPLES))
            return digest.digest()
    except OSError:
        return b""
