"""What the model asks of a device. Weights and caches are laid out as each implementation likes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

Matrix = TypeVar("Matrix")
Norm = TypeVar("Norm")
Cache = TypeVar("Cache")


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    query: int
    kv: int
    dim: int


@dataclass(frozen=True)
class Batch:
    """Where a step's new tokens, laid end to end, belong in their sequences and in the cache."""

    slots: Tensor  # [tokens] int64: block * block_size + offset
    query_starts: Tensor  # [sequences + 1] int32
    lengths: Tensor  # [sequences] int32, the new tokens included
    block_tables: Tensor  # [sequences, blocks] int32
    max_query: int
    max_length: int


@dataclass(frozen=True)
class Rotation:
    """Turns the first 2 * pairs dimensions of each head; dimension i pairs with i + pairs."""

    cos: Tensor  # [tokens, pairs] float32
    sin: Tensor


# A function of hidden states that does nothing but call the given kernels' linear, norm and attention.
Stack = Callable[["Kernels[Any, Any, Any]", Tensor, Rotation | None, Batch], Tensor]
Recorded = Callable[[Tensor, Rotation | None, Batch], Tensor]


class Kernels(Protocol[Matrix, Norm, Cache]):
    """Activations are contiguous [tokens, features] tensors in a dtype of the implementation's choice."""

    description: str
    device: torch.device
    dtype: torch.dtype  # Of the weights and the cache.
    block_size: int

    def prepare_matrix(
        self, weight: Tensor, bias: Tensor | None = None, activation: str = "none", gated: bool = False
    ) -> Matrix:
        """Takes [outputs, inputs]. If gated, the first half of the outputs gates the second."""

    def prepare_norm(self, weight: Tensor, bias: Tensor | None, eps: float, centered: bool) -> Norm:
        """LayerNorm if centered, else RMSNorm."""

    def block_bytes(self, layers: int, heads: Heads) -> int: ...

    def allocate_cache(self, layers: int, heads: Heads, blocks: int) -> list[Cache]: ...

    def embed(self, ids: Tensor, table: Matrix) -> Tensor:
        """The matrix's rows, so that a tied head and embedding are stored once."""

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None) -> Tensor:
        """activation(x @ weight.T + bias) + residual"""

    def norm(self, x: Tensor, norm: Norm) -> Tensor: ...

    def attention(self, qkv: Tensor, rotation: Rotation | None, cache: Cache, batch: Batch, scale: float) -> Tensor:
        """Rotates queries and keys, caches keys and values, and attends causally. May overwrite qkv."""

    def record(self, stack: Stack, width: int) -> Recorded:
        """The same function of [tokens, width] hidden states, as cheap to call as it can be made."""
