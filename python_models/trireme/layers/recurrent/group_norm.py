"""The RMSNorm of a recurrent mixer's results, within each head or each group of heads."""

from __future__ import annotations

from typing import TYPE_CHECKING

from trireme.kernels.operations import GroupedNorm, GroupMeanSquares
from trireme.layers.norm import NormSpec
from trireme.loader.planner import Planner, joined

if TYPE_CHECKING:
    from torch import Tensor


class GroupNorm:
    def __init__(
        self,
        spec: NormSpec,
        planner: Planner,
        groups: int,
        group_size: int,
        own: range,  # This rank's features: whole groups, or with more ranks than groups a part of one.
        *,
        shared_weight: bool = False,  # All groups have the same. Then none may span ranks.
    ) -> None:
        name = f"{spec.name}.weight"
        if shared_weight:
            weights = [planner.tensor(name, group_size)] * (len(own) // group_size)
        else:
            weights = [planner.tensor(name, groups * group_size, rows=own)]
        first = own.start // group_size
        run = min(group_size, len(own))
        self._norm = planner.operation(lambda _: GroupedNorm(joined(weights) + spec.offset, run, spec.eps, first))
        spans_ranks = planner.ranks > groups
        self._own_squares = (
            planner.operation(lambda _: GroupMeanSquares(first, groups, group_size)) if spans_ranks else None
        )
        self._all_reduce = planner.all_reduce

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        """norm(x) * gate"""
        mean_squares = self._all_reduce.kernel(self._own_squares.kernel(x)) if self._own_squares else None
        return self._norm.kernel(x, gate, mean_squares)

    __call__ = forward
