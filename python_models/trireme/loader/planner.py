"""Collects the plans of one rank's weights while its layers are built. No torch here.

A layer asks the planner for each weight, and gets a handle that has no value yet. `trireme check` stops there and
adds up the plans. The engine goes on to `load_weights`, which gives every handle its value.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from trireme.checkpoint.adapter import Adapter
from trireme.checkpoint.bundle import Inventory
from trireme.config.errors import LoadError
from trireme.distributed.partition import share
from trireme.kernels.experts import ExpertsKernel
from trireme.kernels.operations import AllReduce, EmbeddingKernel, Operation, RowKernel
from trireme.loader.experts import ExpertsPlan, ExpertsSpec, find_experts
from trireme.loader.finder import PartFinder
from trireme.loader.plan import AdapterPlan, KernelPlan, MatrixPlan, Part, SharedMatrixPlan

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Ranks

Kernel = TypeVar("Kernel")

_RUN = 32  # Inputs that share a scale: see kernels/packed.py.


class PlannedTensor:
    """A small weight that a layer wants as it is, in float32 on the host."""

    value: Tensor

    def __init__(self, part: Part) -> None:
        self.part = part


def joined(tensors: Sequence[PlannedTensor]) -> Tensor:
    """Their values, with their rows laid end to end."""
    first = tensors[0].value
    counts = [len(tensor.value) for tensor in tensors]
    whole = first.new_empty(sum(counts), *first.shape[1:])
    for rows, tensor in zip(whole.split(counts), tensors, strict=True):
        rows.copy_(tensor.value)
    return whole


class PlannedKernel:
    """A matrix or a norm, which a layer calls."""

    kernel: RowKernel
    base: RowKernel  # The kernel without any adapter that requests choose.

    def __init__(self, plans: tuple[KernelPlan, ...]) -> None:
        self.plans = plans  # One for all adapters, or one for each.

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.kernel(x, residual)


class PlannedEmbedding:
    """A table whose rows a layer looks up."""

    kernel: EmbeddingKernel
    base: RowKernel  # The table without any adapter that requests choose.

    def __init__(self, plans: tuple[KernelPlan, ...]) -> None:
        self.plans = plans  # One for all adapters, or one for each.

    def __call__(self, ids: Tensor) -> Tensor:
        return self.kernel(ids)


class PlannedExperts:
    """A layer's routed experts, which all adapters share."""

    kernel: ExpertsKernel

    def __init__(self, plan: ExpertsPlan) -> None:
        self.plans = (plan,)


class PlannedOperation(Generic[Kernel]):
    """Any other operation. It is made from the group of ranks, once all planned tensors have their values."""

    kernel: Kernel

    def __init__(self, make: Callable[[Ranks], Operation[Kernel]]) -> None:
        self.make = make


class Carried:
    """An activation that one block computes and a later block reads, in the same forward pass."""

    value: Tensor


class Planner:
    def __init__(self, inventory: Inventory, rank: int = 0, ranks: int = 1) -> None:
        self.rank = rank
        self.ranks = ranks
        self._expert_parallel = inventory.expert_parallel
        self.handles: list[PlannedTensor | PlannedKernel | PlannedEmbedding | PlannedExperts] = []
        self.operations: list[PlannedOperation[Any]] = []
        self.carried: defaultdict[str, Carried] = defaultdict(Carried)  # By what they hold.
        self.all_reduce = self.operation(AllReduce)
        self._finders = [PartFinder(inventory.weights, adapter, inventory.scheme) for adapter in inventory.adapters]

    def at(self, prefix: str) -> Self:
        """The same planner, for names that begin with this prefix."""
        scoped = copy(self)
        scoped._finders = [replace(finder, prefix=prefix) for finder in self._finders]
        return scoped

    def within(self, prefix: str) -> Self:
        """The same planner, for names that go on with this prefix."""
        return self.at(self._finders[0].prefix + prefix)

    def shared_by_layers(self, prefix: str, loras: Mapping[str, str]) -> Self:
        """As `at`, for modules that several layers share. Each layer may have a LoRA of its own in the checkpoint.

        `loras` has, for a module's name, that of the two linear modules in sequence whose product is added to it.
        """
        in_any_layer = re.sub(r"\d+", r"\\d+", re.escape(prefix))
        for adapter, module in self._adapted(f"{in_any_layer}.*"):
            raise LoadError(
                f"The adapter {adapter.place} adapts {module}, and a block that layers share cannot take a LoRA. "
                "Train it on the other modules."
            )
        stored_loras = {prefix + module: prefix + pair for module, pair in loras.items()}
        scoped = copy(self)
        scoped._finders = [replace(finder, prefix=prefix, stored_loras=stored_loras) for finder in self._finders]
        return scoped

    def refuse_lora_bias(self, pattern: str) -> None:
        """For the modules whose names match, if their layer is right only without a bias."""
        for adapter, module in self._adapted(re.escape(self._finders[0].prefix) + pattern, with_bias=True):
            raise LoadError(
                f"The adapter {adapter.place} gives {module} a bias, which that module cannot have in this model. "
                "Train it without lora_bias, or on the other modules."
            )

    def first_stored(self, names: Sequence[str], suffix: str = "") -> str:
        """The first of these names that the checkpoint has, with the suffix after it. Otherwise the first."""
        base = self._finders[0]
        return next((name for name in names if base.prefix + name + suffix in base.weights), names[0])

    def stored_shape(self, name: str) -> tuple[int, ...]:
        """Empty if the checkpoint has no such tensor."""
        base = self._finders[0]
        return base.weights.shape(base.prefix + name)

    def share(self, total: int) -> range:
        """This rank's part of range(total)."""
        return share(total, self.rank, self.ranks)

    def tensor(self, name: str, *shape: int, rows: range | None = None) -> PlannedTensor:
        """A stored tensor of this shape, or only these rows of it. Adapters that are served together must share it."""
        return self._shared_tensor([finder.tensor(name, *shape, rows=rows) for finder in self._finders])

    def vector(self, name: str, size: int) -> PlannedTensor:
        """As `tensor`, for one that may also be stored as a matrix of one row."""
        return self.tensor(name, 1, size) if self.stored_shape(name) == (1, size) else self.tensor(name, size)

    def matrix(self, module: str, outputs: int, inputs: int) -> PlannedTensor:
        """As `tensor`, for a small linear module's weight. It is dequantized, and a lone LoRA is merged in."""
        unquantized = [replace(finder, scheme=None) for finder in self._finders]
        return self._shared_tensor([finder.projection(module, outputs, inputs) for finder in unquantized])

    def experts(self, spec: ExpertsSpec, hidden_size: int) -> PlannedExperts:
        """Each rank has a slice of every expert, or under --enable-expert-parallel some whole experts."""
        base = self._finders[0]
        for adapter, module in self._adapted(rf"{re.escape(base.prefix)}(experts|input_linear|output_linear)\b.*"):
            raise LoadError(
                f"The adapter {adapter.place} adapts {module}, and experts cannot take a LoRA. Merge it with "
                "PEFT's merge_and_unload(), or train it on the attention and dense layers."
            )
        stored = find_experts(base.weights, base.prefix, spec, hidden_size)
        own_experts, own_features = self._share_of_experts(spec)
        handle = PlannedExperts(ExpertsPlan(spec, stored, own_experts, own_features, base.scheme))
        self.handles.append(handle)
        return handle

    def _adapted(self, pattern: str, with_bias: bool = False) -> Iterator[tuple[Adapter, str]]:
        """Each adapter that has a LoRA on a module whose name matches, with the first such module."""
        for finder in self._finders:
            if finder.adapter and (module := finder.adapter.module_like(pattern, with_bias)):
                yield finder.adapter, module

    def _share_of_experts(self, spec: ExpertsSpec) -> tuple[range, range]:
        """This rank's experts, and its features of each."""
        if self._expert_parallel:
            if self.ranks > spec.count:
                raise LoadError(
                    f"{self.ranks} shards cannot share {spec.count} experts. Drop --enable-expert-parallel."
                )
            return self.share(spec.count), range(spec.size)
        if self.ranks > spec.size:
            raise LoadError(f"{self.ranks} shards cannot share experts that are {spec.size} wide. Lower --num-shard.")
        return range(spec.count), self._share_in_runs(spec.size)

    def kernel(self, plan: Callable[[PartFinder], AdapterPlan]) -> PlannedKernel:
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

    def plans(self) -> list[KernelPlan | ExpertsPlan | Part]:
        """In the order in which they were asked for. Equal plans, such as a tied head and embedding, come once."""
        plans: list[KernelPlan | ExpertsPlan | Part] = []
        for handle in self.handles:
            plans += [handle.part] if isinstance(handle, PlannedTensor) else handle.plans
        return list(dict.fromkeys(plans))

    def _share_in_runs(self, total: int) -> range:
        """As `share`, but where there is enough, cut between runs of inputs. Quantized ones then need no padding."""
        unit = _RUN if total % _RUN == 0 and total >= 4 * _RUN * self.ranks else 1
        own = self.share(total // unit)
        return range(own.start * unit, own.stop * unit)

    def _shared_tensor(self, by_adapter: list[Part]) -> PlannedTensor:
        first, *others = by_adapter
        for other in others:
            if other != first:
                changed = other.lora.a if other.lora else other.stored
                raise LoadError(
                    f"{changed.name} in {changed.file} {'changes' if other.lora else 'replaces'} a tensor that all of "
                    "a server's adapters must share. Serve that adapter alone, as --model-id."
                )
        handle = PlannedTensor(first)
        self.handles.append(handle)
        return handle


def _combine(by_adapter: list[AdapterPlan]) -> tuple[KernelPlan, ...]:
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
