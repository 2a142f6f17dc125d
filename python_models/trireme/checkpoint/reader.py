"""Maps stored tensors into memory, so that only the pages under a rank's slices are ever read."""

import ctypes
import json
import math
import mmap
import os
import weakref
import zipfile
from pathlib import Path

import torch
from torch import Tensor

from trireme.checkpoint.gguf.blocks import decode_rows
from trireme.checkpoint.gguf.tensors import GgufTensor, JoinedExpansion
from trireme.checkpoint.gguf.types import BLOCK_TYPES, row_bytes
from trireme.checkpoint.headers import Stored

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_PICKLE_ELEMENTS = 16 << 20  # A pickle is unmapped after so many of its elements were handed out.

# Python's own mmap keeps a file descriptor for each mapping, and a model may keep thousands of tensors mapped.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Reader:
    """Gives a checkpoint's tensors as views of their files.

    A page that was read counts as this process's memory for as long as it stays mapped. So no file stays mapped
    whole, or a shard would hold its weights twice by the end of loading.
    """

    def __init__(self) -> None:
        self._safetensors: dict[Path, _SafetensorsFile] = {}
        self._pickle: _PickleFile | None = None

    def view(self, stored: Stored) -> Tensor:
        if isinstance(stored, GgufTensor):
            return _view_gguf(stored)
        if isinstance(stored, JoinedExpansion):
            return torch.cat([_floats(stored.keys).mT, _floats(stored.values)], dim=1).flatten(0, 1)
        if stored.file.suffix == ".safetensors":
            if stored.file not in self._safetensors:
                self._safetensors[stored.file] = _SafetensorsFile(stored.file)
            return self._safetensors[stored.file].view(stored)
        if self._pickle is None or self._pickle.path != stored.file or self._pickle.spent:
            self._pickle = None  # Frees the old one first.
            self._pickle = _PickleFile(stored.file)
        return self._pickle.view(stored)


class _SafetensorsFile:
    """Opened and parsed once. Each tensor gets a mapping of its own, which ends with the tensor's last view.

    The safetensors library maps a file whole, and does not give a tensor's offset. It has already validated this
    header, in `read_header`.
    """

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        header_size = int.from_bytes(os.pread(self._descriptor, 8, 0), "little")
        header = json.loads(os.pread(self._descriptor, header_size, 8))
        header.pop("__metadata__", None)
        self._offsets: dict[str, int] = {
            name: 8 + header_size + entry["data_offsets"][0] for name, entry in header.items()
        }

    def view(self, stored: Stored) -> Tensor:
        return _mapped(self._descriptor, self._offsets[stored.name], stored.shape, _DTYPES[stored.dtype])


def _view_gguf(stored: GgufTensor) -> Tensor:
    """A quantized matrix is given as its bytes, [rows, a row's bytes]. Only what the converter changed is copied."""
    shape, dtype = stored.shape, _DTYPES.get(stored.dtype, torch.uint8)
    if stored.dtype in BLOCK_TYPES:
        shape = (*shape[:-1], row_bytes(stored.dtype, shape[-1]))
    with stored.file.open("rb") as file:
        tensor = _mapped(file.fileno(), stored.offset, shape, dtype)
    if stored.interleaved_heads:
        tensor = tensor.unflatten(0, (stored.interleaved_heads, -1, 2)).transpose(1, 2).flatten(0, 2)
    return tensor.float() - 1 if stored.plus_one else tensor


def _floats(stored: GgufTensor) -> Tensor:
    data = _view_gguf(stored)
    if stored.dtype not in BLOCK_TYPES:
        return data.float()
    return decode_rows(stored.dtype, data.flatten(0, -2)).dequantized().view(stored.shape)


def _mapped(descriptor: int, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The tensor at this offset of a file. It is copy-on-write, as torch has no read-only tensors."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    lead = offset % mmap.PAGESIZE  # A mapping begins at a page's start.
    size = lead + count * dtype.itemsize
    address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE, descriptor, offset - lead)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_uint8 * size).from_address(address)
    weakref.finalize(pages, _libc.munmap, address, size).atexit = False
    return torch.frombuffer(pages, dtype=dtype, count=count, offset=lead).view(shape)


class _PickleFile:
    """A pytorch_model.bin. torch can only map it whole, so the reader replaces it once it is `spent`."""

    def __init__(self, path: Path) -> None:
        mappable = zipfile.is_zipfile(path)  # Files from before torch 1.6 are not, and are read whole.
        self.path = path
        self._tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        self._elements_left = _PICKLE_ELEMENTS if mappable else math.inf

    @property
    def spent(self) -> bool:
        return self._elements_left < 0

    def view(self, stored: Stored) -> Tensor:
        self._elements_left -= math.prod(stored.shape)
        return self._tensors[stored.name].detach()
