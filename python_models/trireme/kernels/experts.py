"""The operations of a mixture of experts. operations.py says what an operation is. No torch here.

A routing is a [tokens, 2 * top_k] float32 tensor. Each row has its experts' numbers, the best first, and then their
weights.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from trireme.kernels.operations import Operation, RowKernel

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class RoutingRule:
    """How a token's logits choose its experts and their weights. Of equal scores, the earlier expert's wins."""

    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalize: bool = False  # The chosen scores are divided by their sum.
    scale: float = 1.0  # Multiplies the weights.
    groups: int = 1  # Of neighbouring experts,
    top_groups: int = 1  # of which only so many may be chosen from.
    best_of_group: Literal[1, 2] = 2  # A group is worth the sum of so many of its best scores.
    bias_on_logits: bool = False  # The choice bias is added to the logits, and not to the scores.
    # SparseMixer's. A chosen expert's weight is then its share of a softmax over itself and the later ones that come
    # close: those whose logit falls short of its own by at most this share of the larger one's size.
    margin: float | None = None


class RouterKernel(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Route(Operation[RouterKernel]):
    """Gives each token's routing. It computes in float32, as a rounding error would choose another expert."""

    rule: RoutingRule
    weight: Tensor  # [experts, inputs]
    bias: Tensor | None = None  # [experts], on the logits.
    choice_bias: Tensor | None = None  # [experts]. It changes which experts are chosen, but not their weights.
    expert_scales: Tensor | None = None  # [experts], on the final weights.

    @property
    def output_width(self) -> int:
        return 2 * self.rule.top_k

    @property
    def by_logits(self) -> bool:
        """Whether experts are chosen by their logits. Where they can be, they are: large ones have equal sigmoids."""
        return self.rule.bias_on_logits or (self.choice_bias is None and self.rule.groups == 1)


@dataclass(frozen=True)
class ClampedGate:
    """gpt-oss's activation: (up + 1) * gate * sigmoid(alpha * gate), with gate <= limit and |up| <= limit."""

    limit: float
    alpha: float = 1.0
    after_silu: bool = False  # Ling's instead: up * silu(gate), with silu(gate) <= limit and |up| <= limit.


@dataclass(frozen=True)
class ClampedProduct(Operation[RowKernel]):
    """A clamped gate by itself, for a shared expert. It takes the gate and up side by side, and no residual."""

    clamped: ClampedGate
    size: int  # Of each.

    @property
    def output_width(self) -> int:
        return self.size


class ExpertsKernel(Protocol):
    def __call__(self, x: Tensor, routing: Tensor, residual: Tensor | None = None, /) -> Tensor: ...


@dataclass(frozen=True)
class Experts(Operation[ExpertsKernel]):
    """The sum of weight * down(gate_up(x)) over a token's chosen experts, plus the residual.

    It reads only the chosen experts. Those that another rank holds count as zero.
    """

    gate_up: Sequence[RowKernel]  # One for each of this rank's experts: a Linear, or an AdaptedLinear with no LoRA.
    down: Sequence[RowKernel]
    first: int = 0  # The number of this rank's first expert.
    scales_input: bool = False  # The weight multiplies the expert's input, and not its output.
    clamped: ClampedGate | None = None  # If set, gate_up has no activation, and gives the gate and then up.
