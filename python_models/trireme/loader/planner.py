"""Collects the plans of one rank's weights while its layers are built. No torch here.

A layer asks the planner for each weight, and gets a handle that has no value yet. `trireme check` stops there and
adds up the plans. The engine goes on to `load_weights`, which gives every handle its value.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from trireme.checkpoint.bundle import Inventory
from trireme.config.errors import LoadError
from trireme.distributed.partition import share
from trireme.kernels.operations import AllReduce, EmbeddingKernel, Operation, RowKernel
from trireme.loader.finder import PartFinder
from trireme.loader.plan import KernelPlan, MatrixPlan, NormPlan, Part, SharedMatrixPlan

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Ranks

Kernel = TypeVar("Kernel")


class PlannedTensor:
    """A small weight that a layer wants as it is, in float32 on the host."""

    value: Tensor

    def __init__(self, part: Part) -> None:
        self.part = part


class PlannedKernel:
    """A matrix or a norm, which a layer calls."""

    kernel: RowKernel

    def __init__(self, plans: tuple[KernelPlan, ...]) -> None:
        self.plans = plans  # One for all adapters, or one for each.

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernel(x, residual)


class PlannedEmbedding:
    """A table whose rows a layer looks up."""

    kernel: EmbeddingKernel

    def __init__(self, plans: tuple[KernelPlan, ...]) -> None:
        self.plans = plans  # One for all adapters, or one for each.

    def __call__(self, ids: Tensor) -> Tensor:
        return self.kernel(ids)


class PlannedOperation(Generic[Kernel]):
    """Any other operation. It is made from the group of ranks, once all planned tensors have their values."""

    kernel: Kernel

    def __init__(self, make: Callable[[Ranks], Operation[Kernel]]) -> None:
        self.make = make


class Planner:
    def __init__(self, inventory: Inventory, rank: int = 0, ranks: int = 1) -> None:
        self.rank = rank
        self.ranks = ranks
        self.handles: list[PlannedTensor | PlannedKernel | PlannedEmbedding] = []
        self.operations: list[PlannedOperation[Any]] = []
        self.all_reduce = self.operation(AllReduce)
        self._finders = [PartFinder(inventory.weights, adapter, inventory.scheme) for adapter in inventory.adapters]

    def at(self, prefix: str) -> Self:
        """The same planner, for names that begin with this prefix."""
        scoped = copy(self)
        scoped._finders = [replace(finder, prefix=prefix) for finder in self._finders]
        return scoped

    def share(self, total: int) -> range:
        """This rank's part of range(total)."""
        return share(total, self.rank, self.ranks)

    def tensor(self, name: str, *shape: int, rows: range | None = None) -> PlannedTensor:
        """A stored tensor of this shape, or only these rows of it. Adapters that are served together must share it."""
        first, *others = (finder.tensor(name, *shape, rows=rows) for finder in self._finders)
        for other in others:
            if other != first:
                raise LoadError(
                    f"{other.stored.name} in {other.stored.file} replaces a tensor that all of --lora-adapters must "
                    "share. Serve that adapter alone, as --model-id."
                )
        handle = PlannedTensor(first)
        self.handles.append(handle)
        return handle

    def kernel(self, plan: Callable[[PartFinder], MatrixPlan | NormPlan]) -> PlannedKernel:
        """Calls `plan` once for each adapter."""
        handle = PlannedKernel(_combine([plan(finder) for finder in self._finders]))
        self.handles.append(handle)
        return handle

    def embedding(self, part: Callable[[PartFinder], Part]) -> PlannedEmbedding:
        """Calls `part` once for each adapter."""
        handle = PlannedEmbedding(_combine([MatrixPlan((part(finder),)) for finder in self._finders]))
        self.handles.append(handle)
        return handle

    def operation(self, make: Callable[[Ranks], Operation[Kernel]]) -> PlannedOperation[Kernel]:
        """For a kernel that needs no cache. `make` may read the values of planned tensors."""
        handle = PlannedOperation(make)
        self.operations.append(handle)
        return handle

    def plans(self) -> list[KernelPlan | Part]:
        """In the order in which they were asked for. Equal plans, such as a tied head and embedding, come once."""
        plans: list[KernelPlan | Part] = []
        for handle in self.handles:
            plans += [handle.part] if isinstance(handle, PlannedTensor) else handle.plans
        return list(dict.fromkeys(plans))


def _combine(by_adapter: list[MatrixPlan | NormPlan]) -> tuple[KernelPlan, ...]:
    """Holds as much as it can only once. Matrices that differ by no more than a LoRA and a bias share their base."""
    different = [plan for plan in by_adapter if plan != by_adapter[0]]
    if not different:
        return (by_adapter[0],)
    matrices = tuple(plan for plan in by_adapter if isinstance(plan, MatrixPlan))
    bases = {tuple(replace(part, lora=None) for part in plan.parts) for plan in matrices}
    adapts_an_embedding = any(part.lora and part.lora.embedding for plan in matrices for part in plan.parts)
    if len(bases) == 1 and not adapts_an_embedding:
        return (SharedMatrixPlan(matrices),)
    return tuple(by_adapter)
