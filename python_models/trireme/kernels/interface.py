"""What a back end offers: it prepares operations, allocates the KV cache and records a stack of layers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TypeVar, cast

import torch
from torch import Tensor

from trireme.kernels.operations import Operation

Kernel = TypeVar("Kernel")


@dataclass(slots=True)
class Rotation:
    """A rotary embedding's angles. It turns each head's first 2 * pairs dimensions."""

    cos: Tensor  # [tokens, pairs] float32
    sin: Tensor


@dataclass(slots=True)
class Batch:
    """Where a step's new tokens, laid end to end, belong in their sequences and in one cache group's blocks."""

    # [tokens] int64: block * block_size + offset. For a recurrent state it is the block that gets the state after the
    # token, or -1 for none. Empty if the tokens have no slots.
    slots: Tensor
    query_starts: Tensor  # [sequences + 1] int32. In a CUDA graph, the last sequences may have no tokens at all.
    lengths: Tensor  # [sequences] int32, the new tokens included
    block_tables: Tensor  # [sequences, blocks] int32. A row is read only as far as its sequence reaches.
    max_query: int  # This and `max_length` are upper bounds.
    max_length: int
    rotation: Rotation | None = None
    layer_inputs: Tensor | None = None  # [tokens, features]: per-layer embeddings. The same in all of a step's batches.
    # [tokens] int32: in causal attention, a token sees the keys before this position. None is up to its own.
    # It is for an image's tokens, which may see each other. It never falls within a sequence, nor passes its length.
    key_ends: Tensor | None = None

    def rotated(self, rotation: Rotation) -> "Batch":
        """A copy with these angles."""
        tensors = self.slots, self.query_starts, self.lengths, self.block_tables
        return Batch(*tensors, self.max_query, self.max_length, rotation, self.layer_inputs, self.key_ends)


class Ranks(Protocol):
    """The ranks that an AllReduce spans."""

    @property
    def exchange_address(self) -> int | None:
        """Of their native Exchange, if they are CPU ranks on one host."""

    def sum(self, x: Tensor) -> Tensor: ...


# A function of hidden states that does nothing but call kernels, on its inputs and on their results.
Stack = Callable[[Tensor, Sequence[Batch]], Tensor]
# For each class of operation, a function from one such operation and the back end to its kernel.
Implementations = dict[type[Operation[object]], Callable[..., object]]


class Kernels(ABC):
    """A back end. It lays out weights and caches as it likes, so kernels from different back ends do not mix."""

    description: str
    implementations: Implementations
    device: torch.device
    dtype: torch.dtype  # Of the weights and the KV cache.
    activations: torch.dtype
    block_size: int  # Tokens in a block of the KV cache.
    queued: bool  # Whether a kernel returns before its work is done, as on a GPU.
    row_adapters: Tensor | None = None  # [tokens] int32: each row's adapter. None is adapter 0 for all.

    def prepare(self, operation: Operation[Kernel]) -> Kernel:
        """The kernel copies the weights that it needs, and keeps a reference to any cache."""
        return cast(Kernel, self.implementations[type(operation)](operation, self))

    @contextmanager
    def using_adapters(self, row_adapters: Tensor | None) -> Iterator[None]:
        """Tells the kernels that are called inside which adapter each row has."""
        before, self.row_adapters = self.row_adapters, row_adapters
        try:
            yield
        finally:
            self.row_adapters = before

    @contextmanager
    def allocating_apart(self) -> Iterator[None]:
        """The weights that are prepared inside share no memory with others, so they can be freed by themselves."""
        yield

    @abstractmethod
    def kv_block_bytes(self, kv_heads: int, head_dim: int) -> int:
        """The size of one layer's block, padding included."""

    @abstractmethod
    def allocate_kv_cache(self, kv_heads: int, head_dim: int, layers: int, blocks: int) -> list[Tensor]:
        """A cache for each layer."""

    @abstractmethod
    def record(self, stack: Stack, width: int, batches: int, layer_inputs: int = 0) -> Stack:
        """The same function, as cheap to call as it can be made. It may overwrite its input and its last result.

        It takes [tokens, width] hidden states and so many batches, whose `layer_inputs` are so wide. With a width of
        0 it takes token ids instead, and leaves them as they are.
        """
