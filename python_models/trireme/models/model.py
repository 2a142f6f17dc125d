"""What the engine asks of a model, and the parts that all models share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from trireme.kernels.interface import Batch, Kernels, Operations, Prepared, Recorded, Stack
from trireme.layers.group import Group
from trireme.models.chunk import Chunk
from trireme.models.spec import Spec

# Computes the chunks' tokens, laid end to end, and returns these rows' hidden states, alike on every rank.
Forward = Callable[[Sequence[Chunk], list[int]], Tensor]


class Model(Protocol):
    @property
    def spec(self) -> Spec: ...
    @property
    def kernels(self) -> Kernels: ...
    @property
    def group(self) -> Group: ...

    def block_bytes(self) -> int: ...

    def with_cache(self, blocks: int, max_length: int) -> Forward:
        """Allocates a cache, and returns the forward pass over it."""

    def logits(self, hidden: Tensor) -> Tensor:
        """[rows, vocabulary] in float32."""

    def on(self, adapters: Tensor | None) -> Self:
        """The same model, for rows with these adapters."""


@dataclass(frozen=True)
class Tokens:
    """A step's new tokens, laid end to end. All are [tokens] int64."""

    ids: Tensor
    positions: Tensor
    prompt_lengths: Tensor


@dataclass(frozen=True)
class Shard:
    """One rank's part in a model."""

    kernels: Kernels
    group: Group

    def on(self, adapters: Tensor | None) -> Self:
        return self if adapters is None else replace(self, kernels=self.kernels.on(adapters))

    def record(self, stack: Stack, width: int) -> Recorded:
        # The collectives between ranks are no kernel calls, and cannot be recorded.
        if self.group.size == 1:
            return self.kernels.record(stack, width)
        return lambda x, batches: stack(self.kernels.on(batches[0].adapters), x, batches)

    def look_up(self, ids: Tensor, table: Prepared) -> Tensor:
        """The table may be a list, by adapter."""
        if not isinstance(table, list):
            return self.kernels.embed(ids, table)
        rows, adapters = self.kernels.embed(ids, table[0]), self.kernels.adapters
        for number, own in enumerate(table):
            if adapters is not None and own is not table[0]:
                rows = self.kernels.embed(ids, own).where((adapters == number)[:, None], rows)
        return rows

    def embed(self, ids: Tensor, table: Prepared, vocab_size: int) -> Tensor:
        if self.group.size == 1:
            return self.look_up(ids, table)
        own = self.group.share(vocab_size)
        held = ids.clamp(own.start, own.stop - 1)
        return self.group.sum(self.look_up(held - own.start, table).masked_fill_((held != ids)[:, None], 0))

    def project(self, hidden: Tensor, head: Prepared, vocab_size: int) -> Tensor:
        return self.group.join_columns(self.kernels.linear(hidden, head), vocab_size).float()

    def add(self, k: Operations, residual: Tensor | None, *products: tuple[Tensor, Prepared]) -> Tensor:
        """residual + each x @ matrix, where every rank has some of x's columns."""
        total = residual if self.group.rank == 0 else None
        for x, matrix in products:
            total = k.linear(x, matrix, total)
        assert total is not None
        return self.group.sum(total)


def take(hidden: Tensor, rows: list[int]) -> Tensor:
    return hidden if rows == list(range(len(hidden))) else hidden[rows]


def adapters_of_rows(adapters: list[int], counts: Any, device: torch.device) -> Tensor | None:
    return torch.from_numpy(np.repeat(np.array(adapters, np.int32), counts)).to(device) if any(adapters) else None


def lay_out(chunks: Sequence[Chunk], kernels: Kernels, *, paged: bool = True) -> tuple[Tokens, Batch]:
    """Without `paged`, tokens have no slots of their own."""
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    ends = counts.cumsum()
    lengths = counts + [chunk.start for chunk in chunks]
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for table, chunk in zip(tables, chunks, strict=True):
        table[: len(chunk.blocks)] = chunk.blocks
    owners = np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(ends[-1]) + (lengths - ends)[owners]
    size = kernels.block_size
    slots = tables[owners, positions // size].astype(np.int64) * size + positions % size if paged else []

    def place(values: object, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(values, dtype)).to(kernels.device)

    tokens = Tokens(
        ids=place([token for chunk in chunks for token in chunk.tokens]),
        positions=place(positions),
        prompt_lengths=place(np.repeat([chunk.prompt_length for chunk in chunks], counts)),
    )
    batch = Batch(
        slots=place(slots),
        query_starts=place([0, *ends], np.int32),
        lengths=place(lengths, np.int32),
        block_tables=place(tables, np.int32),
        max_query=int(counts.max()),
        max_length=int(lengths.max()),
        adapters=adapters_of_rows([chunk.adapter for chunk in chunks], counts, kernels.device),
    )
    return tokens, batch
