"""Loads the adapters that requests choose, beside a base that is already loaded, and joins them into its kernels.

Each adapter has a slot, which is the number that a step's rows give. Slot 0 is the base.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trireme.checkpoint.reader import Reader
from trireme.config.errors import LoadError
from trireme.kernels import operations as ops
from trireme.kernels.interface import Kernels
from trireme.loader.load import prepare_kernel
from trireme.loader.matrices import MatrixMaker
from trireme.loader.plan import KernelPlan, MatrixPlan, SharedMatrixPlan
from trireme.loader.planner import PlannedEmbedding, PlannedKernel, Planner

Handle = PlannedKernel | PlannedEmbedding


@dataclass
class AdapterChanges:
    """The plans in which one adapter differs from the base, by the loaded model's handles."""

    deltas: dict[Handle, SharedMatrixPlan] = field(default_factory=dict)
    replaced: dict[Handle, KernelPlan] = field(default_factory=dict)

    @classmethod
    def between(cls, loaded: Planner, adapted: Planner) -> "AdapterChanges":
        """`adapted` has planned the same model for the base and for this adapter."""
        changes = cls()
        for handle, planned in zip(loaded.handles, adapted.handles, strict=True):
            if isinstance(handle, Handle) and isinstance(planned, Handle):
                if isinstance(plan := planned.plans[-1], SharedMatrixPlan):
                    changes.deltas[handle] = plan
                elif len(planned.plans) > 1:
                    changes.replaced[handle] = plan
        return changes

    def nbytes(self, itemsize: int) -> int:
        deltas = sum(shared.plans[1].lora_bytes(itemsize, merged=False) for shared in self.deltas.values())
        return deltas + sum(plan.nbytes(itemsize) for plan in set(self.replaced.values()))


@dataclass(frozen=True)
class AdapterWeights:
    """One rank's part of one adapter."""

    deltas: dict[Handle, object]  # Prepared KeptDeltas.
    replaced: dict[Handle, ops.RowKernel]
    nbytes: int

    @classmethod
    def load(cls, changes: AdapterChanges, kernels: Kernels) -> "AdapterWeights":
        reader = Reader()
        with kernels.allocating_apart():
            deltas = {
                handle: kernels.prepare(
                    ops.KeptDelta(handle.base, _delta(*shared.plans, reader=reader, kernels=kernels))
                )
                for handle, shared in changes.deltas.items()
            }
            # A tied head and embedding have equal plans.
            prepared = {plan: prepare_kernel(plan, reader, kernels) for plan in set(changes.replaced.values())}
        replaced = {handle: prepared[plan] for handle, plan in changes.replaced.items()}
        return cls(deltas, replaced, changes.nbytes(kernels.dtype.itemsize))


class JoinedKernels:
    """A kernel for each handle, that serves the base and these adapters. Making them changes nothing in the model."""

    def __init__(self, planner: Planner, by_slot: Mapping[int, AdapterWeights], kernels: Kernels) -> None:
        self._kernels = kernels
        unchanged = AdapterWeights({}, {}, 0)
        self._slots = [by_slot.get(slot, unchanged) for slot in range(max(by_slot, default=0) + 1)]
        self._rows = {each: self._row_kernel(each) for each in planner.handles if isinstance(each, PlannedKernel)}
        self._tables = {each: self._table(each) for each in planner.handles if isinstance(each, PlannedEmbedding)}

    def install(self) -> None:
        """Between steps. Whatever has recorded the old kernels must then be recorded again."""
        for handle, kernel in self._rows.items():
            handle.kernel = kernel
        for embedding, table in self._tables.items():
            embedding.kernel = table

    def _row_kernel(self, handle: PlannedKernel) -> ops.RowKernel:
        prepare = self._kernels.prepare
        deltas = [adapter.deltas.get(handle) for adapter in self._slots]
        replaced = [adapter.replaced.get(handle) for adapter in self._slots]
        if not any(replaced):
            return prepare(ops.WithDeltas(handle.base, deltas)) if any(deltas) else handle.base
        shared = [prepare(ops.WithDeltas(handle.base, [delta])) if delta else handle.base for delta in deltas]
        return prepare(ops.ByAdapter([own or other for own, other in zip(replaced, shared, strict=True)]))

    def _table(self, handle: PlannedEmbedding) -> ops.EmbeddingKernel:
        replaced = [adapter.replaced.get(handle) for adapter in self._slots]
        tables = [own or handle.base for own in replaced] if any(replaced) else [handle.base]
        return self._kernels.prepare(ops.Embedding(tables))


def _delta(base: MatrixPlan, adapted: MatrixPlan, *, reader: Reader, kernels: Kernels) -> ops.LoraDelta:
    # Equal parts have no LoRA but the checkpoint's own, which the base has merged in.
    delta = MatrixMaker(reader.view, kernels).delta(adapted, merged=adapted.parts == base.parts)
    lora = next((part.lora for part in adapted.parts if part.lora), None)
    if lora and not all(tensor.isfinite().all() for tensor in vars(delta).values() if tensor is not None):
        raise LoadError(
            f"{lora.a.file} has NaN or infinite values in or near {lora.a.name}. Use a save from before its training "
            "diverged."
        )
    return delta
