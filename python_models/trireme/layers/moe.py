"""The mixture of experts (MoE): a router, the experts that it chooses among, and perhaps a shared expert."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import FP4, INT4, INT8, NF4
from trireme.kernels.experts import Route, RouterKernel, RoutingRule
from trireme.kernels.operations import Multiply
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear
from trireme.layers.mlp import MLPSpec
from trireme.loader.experts import ExpertsSpec
from trireme.loader.planner import PlannedOperation, PlannedTensor, Planner

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """Names follow the mixture's prefix. Where there are several, a checkpoint may use any."""

    rule: RoutingRule
    names: tuple[str, ...] = ("gate",)  # The linear module.
    bias: bool = False
    choice_bias_names: tuple[str, ...] = ()  # A tensor that changes which experts are chosen, but not their weights.
    input_scales_name: str | None = None  # A tensor that multiplies the router's input,
    input_scale: float = 1.0  # and so does this.
    expert_scales_name: str | None = None  # A tensor with a factor for each expert's weight.

    def build(self, planner: Planner, experts: int, hidden_size: int) -> PlannedOperation[RouterKernel]:
        def vector(name: str | None, size: int) -> PlannedTensor | None:
            return None if name is None else planner.vector(name, size)

        def value(planned: PlannedTensor | None) -> Tensor | None:
            return None if planned is None else planned.value.flatten()

        name = planner.first_stored(self.names, ".weight")
        weight = planner.matrix(name, experts, hidden_size)
        bias = vector(f"{name}.bias" if self.bias else None, experts)
        choice_bias = vector(planner.first_stored(self.choice_bias_names) if self.choice_bias_names else None, experts)
        input_scales = vector(self.input_scales_name, hidden_size)
        expert_scales = vector(self.expert_scales_name, experts)

        def route(_: object) -> Route:
            scaled = weight.value * (input_scales.value * self.input_scale if input_scales else self.input_scale)
            return Route(self.rule, scaled, value(bias), value(choice_bias), value(expert_scales))

        return planner.operation(route)


@dataclass(frozen=True)
class LatentExperts:
    """Nemotron 3's routed experts work in a narrower space, between two projections that they share."""

    size: int
    bias: bool = False


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """The default names are Qwen's and DeepSeek's. The experts' own layout is read from the checkpoint's headers."""

    router: RouterSpec
    experts: ExpertsSpec
    prefixes: tuple[str, ...] = ("mlp.",)  # Of all its modules. A checkpoint may use any one.
    shared: MLPSpec | None = None  # An expert that every token passes through. Its names follow the prefix too.
    shared_gate_name: str | None = None  # A linear module whose sigmoid multiplies the shared expert's output,
    shared_scale: float = 1.0  # and so does this.
    latent: LatentExperts | None = None

    def build(self, planner: Planner, hidden_size: int) -> MoE:
        return MoE(self, planner, hidden_size)


class MoE:
    def __init__(self, spec: MoESpec, planner: Planner, hidden_size: int) -> None:
        routers = {prefix + name: prefix for prefix in spec.prefixes for name in spec.router.names}
        planner = planner.within(routers[planner.first_stored(list(routers), ".weight")])
        self._router = spec.router.build(planner, spec.experts.count, hidden_size)
        self._experts = planner.experts(spec.experts, spec.latent.size if spec.latent else hidden_size)
        self._latent = _LatentProjections(spec.latent, planner, hidden_size) if spec.latent else None
        self._shared = spec.shared.build(planner, hidden_size) if spec.shared else None
        self._shared_gate = None
        if self._shared:
            self._shared.output.reduces = False  # One all-reduce serves all experts.
        if spec.shared_gate_name:
            gate = [Projection.whole(spec.shared_gate_name, 1)]
            self._shared_gate = ColumnParallelLinear(
                planner, gate, hidden_size, activation="sigmoid", spared_by=(INT8, INT4, NF4, FP4)
            )
        scales_shared = spec.shared_gate_name or spec.shared_scale != 1
        self._multiply = planner.operation(lambda _: Multiply(spec.shared_scale)) if scales_shared else None
        self._all_reduce = planner.all_reduce
        self.reduces = planner.ranks > 1  # A block that makes the all-reduce itself turns this off.
        self.output = self

    def forward(self, hidden: Tensor, residual: Tensor | None = None, router_input: Tensor | None = None) -> Tensor:
        routing = self._router.kernel(hidden if router_input is None else router_input)
        if not self.reduces:
            return self._add_routed(hidden, routing, self._add_shared(hidden, residual))
        partial_sum = self._add_routed(hidden, routing, self._add_shared(hidden, None))
        return self._all_reduce.kernel(partial_sum, residual)

    __call__ = forward

    def _add_routed(self, hidden: Tensor, routing: Tensor, residual: Tensor | None) -> Tensor:
        if not self._latent:
            return self._experts.kernel(hidden, routing, residual)
        return self._latent.up(self._experts.kernel(self._latent.down(hidden), routing), residual)

    def _add_shared(self, hidden: Tensor, residual: Tensor | None) -> Tensor | None:
        if not self._shared:
            return residual
        if not self._multiply:
            return self._shared(hidden, residual)
        gate = self._shared_gate(hidden) if self._shared_gate else None
        return self._multiply.kernel(self._shared(hidden), gate, residual)


class _LatentProjections:
    """Every rank has both, whole. It projects its own experts' sum up, before the mixture's all-reduce."""

    def __init__(self, spec: LatentExperts, planner: Planner, hidden_size: int) -> None:
        down = Projection.whole("fc1_latent_proj", spec.size)
        up = Projection.whole("fc2_latent_proj", spec.size)
        self.down = ColumnParallelLinear(planner, [down], hidden_size, bias=spec.bias)
        self.up = RowParallelLinear(planner, up, hidden_size, bias=spec.bias)
        self.up.reduces = False
