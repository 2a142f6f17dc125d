"""Says which slices of which tensors a rank needs, from the headers alone.

`trireme check` and the loader follow the same plan, so they cannot disagree.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.weights import Weights
from trireme.layers.partition import share


@dataclass(frozen=True)
class Part:
    """Some rows and columns of a stored tensor, after any transposing."""

    stored: Stored
    rows: range
    columns: range | None = None
    transposed: bool = False

    @property
    def elements(self) -> int:
        shape = self.stored.shape[::-1] if self.transposed else self.stored.shape
        return len(self.rows) * (math.prod(shape[1:]) if self.columns is None else len(self.columns))


@dataclass(frozen=True)
class MatrixPlan:
    """The parts are stacked, so fused and interleaved projections all end in one layout."""

    parts: tuple[Part, ...]
    bias: tuple[Part, ...] = ()
    activation: str = "none"
    gated: bool = False
    large: bool = False
    spare_inputs: int = 0  # Columns of zeros to add, for inputs that it should ignore.


@dataclass(frozen=True)
class NormPlan:
    size: int
    weight: Part | None
    bias: Part | None
    eps: float
    centered: bool
    offset: float = 0.0  # Gemma stores each weight less one.


@dataclass(frozen=True)
class Outputs:
    """Some of the outputs of a stored projection."""

    module: str
    total: int
    wanted: range


@dataclass(frozen=True)
class Planner:
    weights: Weights
    rank: int = 0
    ranks: int = 1
    transposed: bool = False  # Projections are stored [inputs, outputs], as GPT-2's Conv1D does.

    def share(self, total: int) -> range:
        return share(total, self.rank, self.ranks)

    def tensor(self, name: str, *shape: int, rows: range | None = None) -> Part:
        return Part(self.weights.find(name, shape), range(shape[0]) if rows is None else rows)

    def norm(self, module: str, size: int, eps: float, centered: bool = False, offset: float = 0.0) -> NormPlan:
        weight = self.tensor(f"{module}.weight", size)
        return NormPlan(size, weight, self.tensor(f"{module}.bias", size) if centered else None, eps, centered, offset)

    def vocabulary(
        self, embedding: Sequence[str], head: Sequence[str], size: int, width: int, tied: bool
    ) -> tuple[MatrixPlan, MatrixPlan]:
        """This rank's rows of the embedding and of the head. Equal plans are loaded once."""
        names = ([f"{module}.weight" for module in modules] for modules in (embedding, head))
        table, output = self.weights.find_tied(next(names), next(names), (size, width), tied)
        return MatrixPlan((Part(table, self.share(size)),)), MatrixPlan((Part(output, self.share(size)),))

    def outputs(self, parts: Sequence[Outputs], inputs: int, biased: bool = False, **options: Any) -> MatrixPlan:
        """One matrix from several projections of the same input."""
        weight = tuple(Part(self._matrix(p.module, p.total, inputs), p.wanted, None, self.transposed) for p in parts)
        bias = tuple(self.tensor(f"{p.module}.bias", p.total, rows=p.wanted) for p in parts if biased)
        return MatrixPlan(weight, bias, **options)

    def inputs(
        self, module: str, total: int, wanted: range, outputs: int, biased: bool = False, **options: Any
    ) -> MatrixPlan:
        """A projection of this rank's share of its inputs. The ranks' results are summed, so one holds the bias."""
        weight = Part(self._matrix(module, outputs, total), range(outputs), wanted, self.transposed)
        bias = (self.tensor(f"{module}.bias", outputs),) if biased else ()
        return MatrixPlan((weight,), bias if self.rank == 0 else (), **options)

    def whole(self, module: str, outputs: int, inputs: int) -> MatrixPlan:
        return MatrixPlan((self.tensor(f"{module}.weight", outputs, inputs),))

    def _matrix(self, module: str, outputs: int, inputs: int) -> Stored:
        return self.weights.find(f"{module}.weight", (inputs, outputs) if self.transposed else (outputs, inputs))


Leaf = MatrixPlan | NormPlan | Part


def map_leaves(tree: Any, function: Callable[[Leaf], Any]) -> Any:
    """The same tree, with each leaf replaced by its result."""
    if isinstance(tree, Leaf):
        return function(tree)
    if isinstance(tree, list | tuple):
        return type(tree)(map_leaves(branch, function) for branch in tree)
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{each.name: map_leaves(getattr(tree, each.name), function) for each in fields(tree)})
    return tree


def distinct_leaves(tree: Any) -> list[Leaf]:
    leaves: dict[Leaf, None] = {}
    map_leaves(tree, leaves.setdefault)
    return list(leaves)


def leaf_bytes(leaf: Leaf, itemsize: int) -> int:
    """Matrices have the model's dtype, and the rest is float32."""
    if isinstance(leaf, MatrixPlan):
        return sum(part.elements for part in leaf.parts) * itemsize
    return 4 * (leaf.size if isinstance(leaf, NormPlan) else leaf.elements)


def scaled(heads: range, size: int) -> range:
    """The rows of these heads."""
    return range(heads.start * size, heads.stop * size)
