"""What the engine asks of a model, and the parts that all models share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

from torch import Tensor

from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels, Operations, Prepared
from trireme.models.inputs import Inputs, View
from trireme.models.spec import Spec
from trireme.scheduler.chunk import Chunk


@dataclass(frozen=True)
class Forward:
    """A model's pass over its cache, in two halves so that the second can be replayed."""

    # From each view's inputs, these rows of the first view's hidden states, or all; alike on every rank.
    compute: Callable[[Sequence[Inputs], Tensor | None], Tensor]
    views: Callable[[Sequence[Chunk]], list[View]] = lambda chunks: [View(chunks)]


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
class Shard:
    """One rank's part in a model."""

    kernels: Kernels
    group: Group

    def on(self, adapters: Tensor | None) -> Self:
        return self if adapters is None else replace(self, kernels=self.kernels.on(adapters))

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
        total = residual if self.group.size == 1 else None
        for x, matrix in products:
            total = k.linear(x, matrix, total)
        assert total is not None
        return total if self.group.size == 1 else k.sum(total, self.group, residual)


def take(hidden: Tensor, rows: Tensor | None) -> Tensor:
    return hidden if rows is None else hidden[rows]
