"""Linear layers, split among tensor-parallel ranks as in Megatron-LM."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import INT4, INT8, Scheme
from trireme.kernels.operations import Activation
from trireme.loader.finder import PartFinder
from trireme.loader.plan import MatrixPlan
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

# For `spared_by`: the integer schemes leave alone the small matrices that steer a recurrence, whose errors add up.
STEERING = (INT8, INT4)


@dataclass(frozen=True)
class Projection:
    """A stored linear module, and the features of it that this rank computes with."""

    module: str
    features: int  # All that it has: outputs for a column-parallel layer, and inputs for a row-parallel one.
    own: range

    @classmethod
    def whole(cls, module: str, features: int) -> Projection:
        return cls(module, features, range(features))


def locate(modules: Sequence[str], parts: Sequence[tuple[int, range]]) -> list[Projection]:
    """Finds each (features, own features) in a module of its own, or all of them end to end in one fused module."""
    if len(modules) == len(parts):
        return [Projection(module, *part) for module, part in zip(modules, parts, strict=True)]
    [fused] = modules
    total = sum(features for features, _ in parts)
    projections = []
    offset = 0
    for features, own in parts:
        projections.append(Projection(fused, total, range(offset + own.start, offset + own.stop, own.step)))
        offset += features
    return projections


class ColumnParallelLinear:
    """Each rank computes some of the outputs. Several projections of the same input are fused into one product."""

    def __init__(
        self,
        planner: Planner,
        projections: Sequence[Projection],
        inputs: int,
        *,
        bias: bool = False,
        activation: Activation = "none",
        gated: bool = False,  # The activated first projection multiplies the second.
        transposed: bool = False,
        spared_by: Collection[Scheme] = (),  # Schemes of --quantize that leave it unquantized.
        spare_inputs: int = 0,  # Further inputs, after the module's own, that it takes and ignores.
        bias_scale: float = 1.0,  # For a layer that scales its outputs by scaling its inputs. A LoRA may bring a bias.
    ) -> None:
        def plan(find: PartFinder) -> MatrixPlan:
            weights = tuple(
                replace(find.projection(each.module, each.features, inputs, transposed, spared_by), rows=each.own)
                for each in projections
            )
            biased = projections if bias else ()
            biases = tuple(find.tensor(f"{each.module}.bias", each.features, rows=each.own) for each in biased)
            return MatrixPlan(weights, biases, activation, gated, spare_inputs=spare_inputs, bias_scale=bias_scale)

        self._product = planner.kernel(plan)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x)

    __call__ = forward


class RowParallelLinear:
    """Each rank multiplies some of the inputs, and an all-reduce adds up the results."""

    def __init__(
        self,
        planner: Planner,
        projection: Projection,
        outputs: int,
        *,
        bias: bool = False,
        transposed: bool = False,
        spared_by: Collection[Scheme] = (),
        overflows_float16: bool = False,
        divisors: Sequence[str] = (),  # Names under which a checkpoint may hold what the inputs are divided by.
        rows: range | None = None,  # The outputs that are wanted, if not all. Not with a bias.
    ) -> None:
        adds_bias = planner.rank == 0

        def plan(find: PartFinder) -> MatrixPlan:
            weight = find.projection(projection.module, outputs, projection.features, transposed, spared_by)
            biases = (find.tensor(f"{projection.module}.bias", outputs),) if bias else ()
            stored_divisors = [find.optional_vector(name, projection.features) for name in divisors]
            weight = replace(weight, columns=projection.own, divisors=next(filter(None, stored_divisors), None))
            weight = replace(weight, rows=rows or weight.rows)
            return MatrixPlan(
                (weight,), biases if adds_bias else (), overflows_float16=overflows_float16, adds_bias=adds_bias
            )

        self._product = planner.kernel(plan)
        self._all_reduce = planner.all_reduce
        self.reduces = planner.ranks > 1  # A block that makes the all-reduce itself turns this off.

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """x @ weight.T + bias + residual"""
        if self.reduces:
            return self._all_reduce.kernel(self._product(x), residual)
        return self._product(x, residual)

    __call__ = forward
