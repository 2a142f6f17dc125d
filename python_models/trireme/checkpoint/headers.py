"""Lists the tensors in a safetensors file or a torch pickle, without reading their data or importing torch."""

import pickle
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from safetensors import SafetensorError, safe_open

from trireme.config.errors import LoadError

# safetensors' floating-point dtypes, and the dtype that each is served in.
FLOATS = {"F64": "float32", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}
# For each of torch's storage classes, safetensors' name for its dtype, and its item size.
_STORAGES = {
    "DoubleStorage": ("F64", 8),
    "FloatStorage": ("F32", 4),
    "HalfStorage": ("F16", 2),
    "BFloat16Storage": ("BF16", 2),
    "LongStorage": ("I64", 8),
    "IntStorage": ("I32", 4),
    "ShortStorage": ("I16", 2),
    "CharStorage": ("I8", 1),
    "ByteStorage": ("U8", 1),
    "BoolStorage": ("BOOL", 1),
}


@dataclass(frozen=True)
class Stored:
    """A tensor in a checkpoint, as its file's header describes it. `Reader.view` gives its data."""

    file: Path
    name: str
    shape: tuple[int, ...]
    dtype: str  # By safetensors' name, such as BF16.
    storage: str | None = None  # Where its data is in a pickle. Tied tensors have the same.


def read_header(path: Path) -> list[Stored]:
    try:
        return _safetensors(path) if path.suffix == ".safetensors" else _pickle(path)
    except (
        SafetensorError,
        OSError,
        EOFError,
        pickle.UnpicklingError,
        zipfile.BadZipFile,
        ValueError,
        TypeError,
        LookupError,
    ) as error:
        raise LoadError(
            f"{path} is truncated or damaged ({path.stat().st_size} bytes; {error}). Download or copy it again."
        ) from None


def _safetensors(path: Path) -> list[Stored]:
    with safe_open(path, framework="numpy") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        return [Stored(path, name, tuple(each.get_shape()), each.get_dtype()) for name, each in slices.items()]


def _pickle(path: Path) -> list[Stored]:
    with path.open("rb") as file:
        if file.peek(2).startswith(b"PK"):
            with zipfile.ZipFile(file) as archive:
                names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
                state = _Lister(archive.open(names[0]), path).load()
        else:
            # Before torch 1.6 a file was five pickles: a magic number, a version, the system, the tensors and the
            # storages' keys. Each storage follows, after 8 bytes of its length.
            listers = [_Lister(file, path) for _ in range(5)]
            state = [lister.load() for lister in listers][3]
            data_bytes = sum(8 + size for size in listers[3].sizes.values())
            if path.stat().st_size < file.tell() + data_bytes:
                raise EOFError("it ends inside a tensor")
    if not isinstance(state, dict) or not all(isinstance(value, _Tensor) for value in state.values()):
        raise LoadError(f"{path} is not a plain state dict. Save the model with transformers' save_pretrained().")
    return [Stored(path, name, tensor.shape, tensor.dtype, tensor.storage) for name, tensor in state.items()]


@dataclass(frozen=True)
class _Tensor:
    shape: tuple[int, ...]
    dtype: str
    storage: str


class _Lister(pickle.Unpickler):
    """Unpickles a state dict into _Tensors. Each global gets an inert stand-in or is refused, so no code runs."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        super().__init__(file)
        self._path = path
        self.sizes: dict[str, int] = {}  # Each storage's bytes, by its key.

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return _STORAGES[name]
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, *_: _Tensor(tuple(shape), storage[0], f"{storage[1]}+{offset}")
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        raise LoadError(
            f"{self._path} holds more than tensors ({module}.{name}), and loading it could run code. "
            "If you trust it, load it yourself and save the model with transformers' save_pretrained()."
        )

    def persistent_load(self, id: Any) -> tuple[str, str]:
        _, (dtype, itemsize), key, _, count, *_ = id
        self.sizes[key] = count * itemsize
        return dtype, key
