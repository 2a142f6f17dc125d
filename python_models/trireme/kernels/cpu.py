"""The C++ kernels of csrc/. Weights and the cache have the model's dtype; activations are float32."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.host import lazy_memory
from trireme.kernels import _native
from trireme.kernels.interface import Batch, Heads, Recorded, Rotation, Stack
from trireme.kernels.program import Program

VARIANTS = {variant.name: variant for variant in _native.variants()}  # Fastest first.
_ARENA_BYTES = 64 << 20
_PACKING_ROWS = 4096  # A matrix is converted this many rows at a time, to bound the copies' memory.


# Each of these keeps alive the tensors whose addresses its native half holds.
@dataclass(frozen=True)
class Matrix:
    native: _native.Linear
    panels: Tensor  # [panels, inputs / step, panel width, step]; step is 2 in bfloat16, else 1
    bias: Tensor | None
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Norm:
    native: _native.Norm
    weight: Tensor
    bias: Tensor | None


@dataclass(frozen=True)
class Cache:
    native: _native.Cache
    data: Tensor
    heads: Heads


class CpuKernels:
    device = torch.device("cpu")
    block_size = _native.BLOCK

    def __init__(self, variant: str, dtype: torch.dtype, threads: int) -> None:
        self.description = f"CPU ({variant}, {threads} thread{'s' * (threads > 1)})"
        self.dtype = dtype
        self._dtype = _native.Dtype[str(dtype).removeprefix("torch.")]
        self._variant = VARIANTS[variant]
        self._arena = torch.empty(0, dtype=dtype)
        _native.set_threads(threads)

    def prepare_matrix(
        self, weight: Tensor, bias: Tensor | None = None, activation: str = "none", gated: bool = False
    ) -> Matrix:
        outputs, inputs = len(weight) // (2 if gated else 1), weight.shape[1]
        width, depth = 2 * self._variant.lanes, _round_up(inputs, _native.CHUNK)
        step = 2 if self.dtype == torch.bfloat16 else 1
        if gated:
            weight = self._alternate_halves(weight)
            bias = None if bias is None else self._alternate_halves(bias)
        rows = _round_up(len(weight), width)
        panels = self._allocate(rows * depth).view(-1, depth // step, width, step)
        for start in range(0, rows, _PACKING_ROWS):
            part = weight[start : start + _PACKING_ROWS].to(self.dtype)
            part = F.pad(part, (0, depth - inputs, 0, -len(part) % width)).contiguous()
            target = panels[start // width : (start + len(part)) // width]
            if step == 2:
                part, target = part.view(torch.int32), target.view(torch.int32)
            target.squeeze(3).copy_(part.unflatten(0, (-1, width)).transpose(1, 2))
        bias = None if bias is None else F.pad(_widen(bias), (0, rows - len(bias)))
        function = _native.Activation[activation]
        native = _native.Linear(panels.data_ptr(), _address(bias), self._dtype, inputs, outputs, function, gated)
        return Matrix(native, panels, bias, inputs, outputs)

    def prepare_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Norm:
        weight, bias = _widen(weight), None if bias is None else _widen(bias)
        return Norm(_native.Norm(weight.data_ptr(), _address(bias), len(weight), eps, centered), weight, bias)

    def block_bytes(self, layers: int, heads: Heads) -> int:
        per_token = heads.kv * (heads.dim + _round_up(heads.dim, _native.CHUNK))
        return layers * self.block_size * per_token * self.dtype.itemsize

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> list[Cache]:
        # A block's layers lie together, so that a lightly used cache touches few huge pages.
        memory = lazy_memory(blocks * self.block_bytes(layers, heads))
        data = torch.frombuffer(memory, dtype=self.dtype).view(blocks, layers, -1)
        shape = (data[0].numel(), self._dtype, heads.query, heads.kv, heads.dim)
        return [Cache(_native.Cache(layer.data_ptr(), *shape), layer, heads) for layer in data.unbind(1)]

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        width = table.panels.shape[2]
        rows = table.panels[ids // width, :, ids % width]
        return rows.flatten(1)[:, : table.inputs].float().contiguous()

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        y = x.new_empty((rows, matrix.outputs))
        self._variant.linear(matrix.native, x.data_ptr(), _address(residual), y.data_ptr(), rows)
        return y

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        y = torch.empty_like(x)
        self._variant.norm(norm.native, x.data_ptr(), y.data_ptr(), x.shape[0])
        return y

    def attention(self, qkv: Tensor, rotation: Rotation | None, cache: Cache, batch: Batch, scale: float) -> Tensor:
        y = qkv.new_empty((qkv.shape[0], cache.heads.query * cache.heads.dim))
        self._variant.attention(cache.native, _layout(batch, rotation), qkv.data_ptr(), scale, y.data_ptr())
        return y

    def record(self, stack: Stack, width: int) -> Recorded:
        program = Program(self._variant, stack, width)
        return lambda x, rotation, batch: program.run(x, _layout(batch, rotation))

    def _alternate_halves(self, rows: Tensor) -> Tensor:
        """Reorders [gate rows, up rows] so that each panel has one vector of each."""
        lanes, halves = self._variant.lanes, rows.reshape(2, len(rows) // 2, -1)
        halves = F.pad(halves, (0, 0, 0, -halves.shape[1] % lanes))
        return halves.reshape(2, -1, lanes, halves.shape[2]).transpose(0, 1).reshape(-1, *rows.shape[1:])

    def _allocate(self, count: int) -> Tensor:
        """Weights are laid end to end in large mappings, which the kernel can back with huge pages."""
        if count > len(self._arena):
            memory = lazy_memory(max(_ARENA_BYTES, count * self.dtype.itemsize))
            self._arena = torch.frombuffer(memory, dtype=self.dtype)
        taken, self._arena = self._arena[:count], self._arena[count:]
        return taken


def _widen(tensor: Tensor) -> Tensor:
    """Norms and biases are small, so they keep the checkpoint's precision."""
    return tensor.to(torch.float32, copy=True).contiguous()


def _layout(batch: Batch, rotation: Rotation | None) -> _native.Batch:
    tensors = (batch.slots, batch.query_starts, batch.lengths, batch.block_tables)
    slots, starts, lengths, tables = (tensor.data_ptr() for tensor in tensors)
    sequences, table_width = batch.block_tables.shape
    angles = (rotation.cos.data_ptr(), rotation.sin.data_ptr(), rotation.cos.shape[1]) if rotation else (0, 0, 0)
    return _native.Batch(slots, starts, lengths, tables, sequences, table_width, *angles)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _round_up(count: int, multiple: int) -> int:
    return count + -count % multiple
