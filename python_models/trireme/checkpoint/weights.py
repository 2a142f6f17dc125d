"""Finds tensors in safetensors files by the names that a family uses, and reads slices of them."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from trireme.checkpoint.files import weight_files
from trireme.errors import LoadError, did_you_mean

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = {"F64": "float32", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# What saving the LM class, or a training wrapper around it, puts before the base model's names.
_PREFIXES = ("module.", "_orig_mod.", "base_model.", "model.", "transformer.")


@dataclass(frozen=True)
class Stored:
    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str


class Weights:
    """An index made from the files' headers alone."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tensors = {_bare(tensor.name): tensor for file in weight_files(folder) for tensor in _list(file)}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def dtype(self) -> str:
        """That of most matrices: norms and embeddings are often kept wider than the rest."""
        matrices = [tensor.dtype for tensor in self._tensors.values() if len(tensor.shape) == 2]
        return _DTYPES.get(max(matrices, key=matrices.count, default=""), "float32")

    def read(self, name: str, shape: tuple[int, ...], *slices: slice) -> "Tensor":
        """A view of the mapped file, so only the pages under the slices are ever read."""
        if name not in self._tensors:
            raise LoadError(
                f"{self._folder} has no tensor {name}, which its config.json calls for."
                f"{did_you_mean(name, self._tensors)} Check that the config and the weights belong together."
            )
        stored = self._tensors[name]
        if stored.shape != shape:
            raise LoadError(
                f"{stored.name} in {stored.file} has shape {list(stored.shape)}, but config.json calls for "
                f"{list(shape)}. Check that the config and the weights belong together."
            )
        if stored.dtype not in _DTYPES:
            raise LoadError(
                f"{stored.name} in {stored.file} is {stored.dtype}, and quantized weights are not supported. "
                "Use the unquantized checkpoint."
            )
        with safe_open(stored.file, framework="pt") as file:
            tensor: Tensor = file.get_slice(stored.name)[slices or slice(None)]
        return tensor


def _bare(name: str) -> str:
    while name.startswith(_PREFIXES):
        name = name.split(".", 1)[1]
    return name


def _list(path: Path) -> list[Stored]:
    if not path.exists():
        raise LoadError(
            f"{path} does not exist. Weights must be safetensors: download the file again, or load the "
            "model with transformers and save it with save_pretrained()."
        )
    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [Stored(path, name, tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()]
    except (SafetensorError, OSError) as error:
        raise LoadError(f"Cannot read {path} ({error}). Download or copy it again.") from None
