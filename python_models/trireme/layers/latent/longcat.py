"""LongCat-Flash's layer, which is two pre-norm blocks and a shortcut.

The shortcut is a mixture of experts. It reads what the first block's MLP reads, and is added after the second block's.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.kernels.operations import Multiply, ZeroExperts
from trireme.layers.block import BlockSpec, BlockWithMLP
from trireme.layers.moe import RouterSpec
from trireme.loader.experts import ExpertsSpec
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True, kw_only=True)
class ShortcutStartSpec(BlockSpec):
    router: RouterSpec
    experts: ExpertsSpec
    zero_experts: int  # The router may also choose among so many further experts, which return their input.

    def build(self, planner: Planner, hidden_size: int) -> ShortcutStart:
        return ShortcutStart(self, planner.at(self.prefix), hidden_size)


class ShortcutStart(BlockWithMLP):
    def __init__(self, spec: ShortcutStartSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        mixture = planner.within("mlp.")
        self._router = spec.router.build(mixture, spec.experts.count + spec.zero_experts, hidden_size)
        self._experts = mixture.experts(spec.experts, hidden_size)
        self._zero_experts = None
        if spec.zero_experts and planner.rank == 0:  # The ranks' results are summed.
            self._zero_experts = planner.operation(lambda _: ZeroExperts(first=spec.experts.count))
        self._shortcut = planner.carried["shortcut"]

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.mixer(self.mixer_norm(hidden), batch, residual=hidden)
        normed = self.mlp_norm(hidden)
        routing = self._router.kernel(normed)
        passed_through = self._zero_experts.kernel(normed, routing) if self._zero_experts else None
        self._shortcut.value = self._experts.kernel(normed, routing, passed_through)
        return self.mlp(normed, residual=hidden)


@dataclass(frozen=True, kw_only=True)
class ShortcutEndSpec(BlockSpec):
    def build(self, planner: Planner, hidden_size: int) -> ShortcutEnd:
        return ShortcutEnd(self, planner.at(self.prefix), hidden_size)


class ShortcutEnd(BlockWithMLP):
    def __init__(self, spec: BlockSpec, planner: Planner, hidden_size: int) -> None:
        super().__init__(spec, planner, hidden_size)
        self._shortcut = planner.carried["shortcut"]
        self.mlp.output.reduces = False  # One all-reduce serves the MLP and the shortcut.
        self._all_reduce = planner.all_reduce if planner.ranks > 1 else None
        self._add = planner.operation(lambda _: Multiply())

    def forward(self, hidden: Tensor, batch: Batch) -> Tensor:
        hidden = self.mixer(self.mixer_norm(hidden), batch, residual=hidden)
        partial_sum = self.mlp(self.mlp_norm(hidden), residual=self._shortcut.value)
        if self._all_reduce:
            return self._all_reduce.kernel(partial_sum, hidden)
        return self._add.kernel(partial_sum, None, hidden)
