"""The kernels in plain torch, for any device: the oracle for the others."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from trireme.host import lazy_memory
from trireme.kernels.interface import Batch, Heads, Recorded, Rotation, Stack

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
}


@dataclass(frozen=True)
class Matrix:
    weight: Tensor
    bias: Tensor | None
    activation: str
    gated: bool


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


@dataclass(frozen=True)
class Cache:
    keys: Tensor  # [blocks, block_size, kv_heads, head_dim]
    values: Tensor
    heads: Heads


class ReferenceKernels:
    description = "reference (plain torch)"
    block_size = 32

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def prepare_matrix(
        self, weight: Tensor, bias: Tensor | None = None, activation: str = "none", gated: bool = False
    ) -> Matrix:
        return Matrix(self._own(weight), None if bias is None else self._own(bias), activation, gated)

    def prepare_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Norm:
        return Norm(self._own(weight), None if bias is None else self._own(bias), eps, centered)

    def block_bytes(self, layers: int, heads: Heads) -> int:
        return layers * 2 * self.block_size * heads.kv * heads.dim * self.dtype.itemsize

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> list[Cache]:
        shape = (layers, 2, blocks, self.block_size, heads.kv, heads.dim)
        if self.device.type == "cpu":
            memory = lazy_memory(math.prod(shape) * self.dtype.itemsize)
            data = torch.frombuffer(memory, dtype=self.dtype).view(shape)
        else:
            data = torch.zeros(shape, dtype=self.dtype, device=self.device)
        return [Cache(keys, values, heads) for keys, values in data]

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        return F.embedding(ids, table.weight)

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        y = F.linear(x, matrix.weight, matrix.bias)
        if matrix.gated:
            gate, up = y.chunk(2, dim=-1)
            y = ACTIVATIONS[matrix.activation](gate) * up
        else:
            y = ACTIVATIONS[matrix.activation](y)
        return y if residual is None else y + residual

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.centered:
            return F.layer_norm(x, x.shape[-1:], norm.weight, norm.bias, norm.eps)
        y = F.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        return y if norm.bias is None else y + norm.bias

    def attention(self, qkv: Tensor, rotation: Rotation | None, cache: Cache, batch: Batch, scale: float) -> Tensor:
        heads = cache.heads
        q, k, v = qkv.unflatten(1, (-1, heads.dim)).split([heads.query, heads.kv, heads.kv], dim=1)
        if rotation is not None:
            q, k = _rotate(q, rotation), _rotate(k, rotation)
        cache.keys.flatten(0, 1)[batch.slots] = k
        cache.values.flatten(0, 1)[batch.slots] = v
        return self._attend(q, cache, batch, scale).flatten(1)

    def record(self, stack: Stack, width: int) -> Recorded:
        return partial(stack, self)

    def _attend(self, q: Tensor, cache: Cache, batch: Batch, scale: float) -> Tensor:
        """Takes and returns [tokens, heads, head_dim]."""
        outputs = []
        queries = q.split(batch.query_starts.diff().tolist())
        for query, table, length in zip(queries, batch.block_tables, batch.lengths.tolist(), strict=True):
            blocks = table[: math.ceil(length / self.block_size)]
            keys, values = (data[blocks].flatten(0, 1)[:length] for data in (cache.keys, cache.values))
            visible = torch.ones(len(query), length, dtype=torch.bool, device=q.device)
            output = F.scaled_dot_product_attention(
                query.transpose(0, 1)[None],
                keys.transpose(0, 1)[None],
                values.transpose(0, 1)[None],
                attn_mask=visible.tril(length - len(query)),
                scale=scale,
                enable_gqa=True,
            )
            outputs.append(output[0].transpose(0, 1))
        return torch.cat(outputs)

    def _own(self, tensor: Tensor) -> Tensor:
        """A copy, as the tensor may be a view of a mapped file that someone could overwrite."""
        return torch.empty(tensor.shape, dtype=self.dtype, device=self.device).copy_(tensor)


def _rotate(x: Tensor, rotation: Rotation) -> Tensor:
    pairs = rotation.cos.shape[1]
    cos, sin = rotation.cos[:, None], rotation.sin[:, None]
    a, b, rest = x.float().split([pairs, pairs, x.shape[-1] - 2 * pairs], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)
