"""The dense feed-forward layer, with or without a gate."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from trireme.checkpoint.quantized.settings import Scheme
from trireme.kernels.experts import ClampedGate, ClampedProduct
from trireme.kernels.operations import Activation
from trireme.layers.linear import ColumnParallelLinear, Projection, RowParallelLinear, locate
from trireme.loader.planner import Planner

if TYPE_CHECKING:
    from torch import Tensor

# Where AutoAWQ saves what the activation's outputs are divided by.
_AWQ_DIVISORS = ("mlp.gelu_impl.scales", "mlp.act.scales")


@dataclass(frozen=True, kw_only=True)
class MLPSpec:
    """down(activation(gate(x)) * up(x)), or down(activation(up(x))) if it is not gated. The names are Llama's."""

    size: int
    activation: Activation
    gated: bool = True
    clamped: ClampedGate | None = None  # In place of the activation.
    bias: bool = False
    input_names: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # Or one module, which may hold both.
    output_name: str = "mlp.down_proj"
    transposed: bool = False  # The weights are stored as [inputs, outputs].
    overflows_float16: bool = False
    output_spared_by: tuple[Scheme, ...] = ()  # Schemes of --quantize that leave the output projection alone.

    def build(self, planner: Planner, hidden_size: int) -> MLP:
        return MLP(self, planner, hidden_size)


class MLP:
    def __init__(self, spec: MLPSpec, planner: Planner, hidden_size: int) -> None:
        own = planner.share(spec.size)
        clamped = spec.clamped
        self.gate_up = ColumnParallelLinear(
            planner,
            locate(spec.input_names, [(spec.size, own)] * (2 if spec.gated else 1)),
            hidden_size,
            bias=spec.bias,
            activation="none" if clamped else spec.activation,
            gated=spec.gated and not clamped,
            transposed=spec.transposed,
        )
        self._clamp = planner.operation(lambda _: ClampedProduct(clamped, len(own))) if clamped else None
        self.output = RowParallelLinear(
            planner,
            Projection(spec.output_name, spec.size, own),
            hidden_size,
            bias=spec.bias,
            transposed=spec.transposed,
            spared_by=spec.output_spared_by,
            overflows_float16=spec.overflows_float16,
            divisors=_AWQ_DIVISORS,
        )

    def forward(self, hidden: Tensor, residual: Tensor | None = None) -> Tensor:
        inner = self.gate_up(hidden)  # The activation and the gate are fused into it, unless they are clamped.
        return self.output(self._clamp.kernel(inner) if self._clamp else inner, residual)

    __call__ = forward
