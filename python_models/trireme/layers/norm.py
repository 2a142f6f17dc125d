"""RMSNorm and LayerNorm."""

from dataclasses import dataclass

from trireme.kernels.operations import GroupedNorm, GroupedNormKernel
from trireme.loader.finder import PartFinder
from trireme.loader.plan import NormPlan
from trireme.loader.planner import PlannedKernel, PlannedOperation, Planner, joined


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm, unless it is centered."""

    name: str  # The module's.
    eps: float
    centered: bool = False  # A LayerNorm: it subtracts the mean.
    bias: bool = False
    offset: float = 0.0  # Added to the stored weight. Gemma stores each weight less one.
    learnt: bool = True  # If not, it has neither weight nor bias.

    def build(self, planner: Planner, size: int) -> PlannedKernel:
        """The result is called as norm(x), or as norm(x, residual) for norm(x) + residual."""

        def plan(find: PartFinder) -> NormPlan:
            weight = find.tensor(f"{self.name}.weight", size) if self.learnt else None
            bias = find.tensor(f"{self.name}.bias", size) if self.learnt and self.bias else None
            return NormPlan(size, weight, bias, self.eps, self.centered, self.offset)

        return planner.kernel(plan)

    def build_grouped(
        self, planner: Planner, groups: int, size: int, *, shared_weight: bool = False, scale: float = 1.0
    ) -> PlannedOperation[GroupedNormKernel]:
        """An RMSNorm of each of so many runs of `size` features, times `scale`. Every rank has all of them."""
        name = f"{self.name}.weight"
        weights = [planner.tensor(name, size)] * groups if shared_weight else [planner.tensor(name, groups * size)]
        return planner.operation(lambda _: GroupedNorm((joined(weights) + self.offset) * scale, size, self.eps))


def layer_norm(name: str, eps: float, bias: bool = True) -> NormSpec:
    """torch's LayerNorm."""
    return NormSpec(name, eps, centered=True, bias=bias)
