"""Which slices of which tensors a rank needs. A plan is a tree of dataclasses, lists and the leaves here.

`trireme check` and the loader follow the same plan, so they cannot disagree.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from trireme.checkpoint.adapter import Lora
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError


@dataclass(frozen=True)
class Part:
    """Some rows and columns of a stored tensor, after any transposing."""

    stored: Stored
    rows: range
    columns: range | None = None
    transposed: bool = False
    scheme: Scheme | None = None  # If it is to be held quantized. Its LoRA then stays unmerged.
    lora: Lora | None = None
    divisors: Stored | None = None  # One for each input.

    @property
    def inputs(self) -> range:
        shape = self.stored.shape[::-1] if self.transposed else self.stored.shape
        return range(math.prod(shape[1:])) if self.columns is None else self.columns


@dataclass(frozen=True)
class MatrixPlan:
    """The parts are stacked, so fused and interleaved projections all end in one layout."""

    parts: tuple[Part, ...]
    bias: tuple[Part, ...] = ()
    activation: str = "none"
    gated: bool = False
    large: bool = False
    spare_inputs: int = 0  # Columns of zeros to add, for inputs that it should ignore.
    adds_bias: bool = True  # Where the ranks' results are summed, only one does.


@dataclass(frozen=True)
class SharedPlan:
    """A matrix that is held once for all adapters, with each one's LoRA and bias beside it."""

    plans: tuple[MatrixPlan, ...]


@dataclass(frozen=True)
class NormPlan:
    size: int
    weight: Part | None
    bias: Part | None
    eps: float
    centered: bool
    offset: float = 0.0  # Gemma stores each weight less one.


Leaf = MatrixPlan | SharedPlan | NormPlan | Part


def map_leaves(tree: Any, function: Callable[[Leaf], Any]) -> Any:
    """The same tree, with each leaf replaced by its result."""
    if isinstance(tree, Leaf):
        return function(tree)
    if isinstance(tree, list | tuple):
        return type(tree)(map_leaves(branch, function) for branch in tree)
    if is_dataclass(tree) and not isinstance(tree, type):
        return replace(tree, **{each.name: map_leaves(getattr(tree, each.name), function) for each in fields(tree)})
    return tree


def leaves(tree: Any) -> list[Leaf]:
    found: list[Leaf] = []
    map_leaves(tree, found.append)
    return found


def combine(trees: Sequence[Any]) -> Any:
    """One plan from one for each adapter. A leaf that they cannot share becomes a list, by adapter."""
    variants = zip(*map(leaves, trees), strict=True)
    return map_leaves(trees[0], lambda _: _combined(next(variants)))


def _combined(variants: tuple[Any, ...]) -> Any:
    first = variants[0]
    if not (others := [each for each in variants if each != first]):
        return first
    if isinstance(first, Part):
        raise LoadError(
            f"{others[0].stored.name} in {others[0].stored.file} replaces a tensor that all of --lora-adapters must "
            "share. Serve that adapter alone, as --model-id."
        )
    if isinstance(first, MatrixPlan):
        bases = {tuple(replace(part, lora=None) for part in plan.parts) for plan in variants}
        if len(bases) == 1 and not any(part.lora and part.lora.embedding for plan in others for part in plan.parts):
            return SharedPlan(variants)
    return list(variants)


def leaf_bytes(leaf: Leaf, itemsize: int) -> int:
    """Matrices are quantized or have the model's dtype, and the rest is float32."""
    if isinstance(leaf, NormPlan | Part):
        return 4 * (leaf.size if isinstance(leaf, NormPlan) else len(leaf.rows) * len(leaf.inputs))
    plans = leaf.plans if isinstance(leaf, SharedPlan) else (leaf,)
    parts = plans[0].parts
    width, outputs = len(parts[0].inputs), sum(len(part.rows) for part in parts)
    unmerged = [{part.lora for part in plan.parts if part.lora and (part.scheme or plans[1:])} for plan in plans]
    low_rank = sum(lora.a.shape[0] for loras in unmerged for lora in loras) * (width + outputs) * itemsize
    return low_rank + sum(len(p.rows) * (p.scheme.row_bytes(width) if p.scheme else width * itemsize) for p in parts)
