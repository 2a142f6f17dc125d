"""The operations of recurrent layers. No torch here.

Each keeps a float32 state for every sequence, in `states`: [blocks, floats], laid out as the back end likes.
A sequence starts from the state in the one block of its table, or from zeros at position 0. The state after a token
is written to the block in that token's slot, unless the slot is negative. That may be the block that it started from.

All take a sequence's tokens one at a time, so a prompt's result does not depend on how it is cut into chunks.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trireme.kernels.operations import Activation, Operation, SequenceKernel

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True)
class CausalConv(Operation[SequenceKernel]):
    """A depthwise causal convolution, then an activation. The state is the last inputs."""

    filter: Tensor  # [channels, taps] float32
    bias: Tensor  # [channels] float32
    states: Tensor  # [blocks, history * channels]
    activation: Activation = "silu"
    dilation: int = 1  # Tokens from one tap to the next.

    @property
    def history(self) -> int:
        """How many earlier tokens a token reads."""
        return (self.filter.shape[1] - 1) * self.dilation


class SelectiveScanKernel(Protocol):
    def __call__(self, x: Tensor, step: Tensor, selection: Tensor, gate: Tensor, batch: Batch, /) -> Tensor:
        """`step` is before its softplus. Each row of `selection` ends with B and C."""


@dataclass(frozen=True)
class SelectiveScan(Operation[SelectiveScanKernel]):
    """Mamba's selective scan, times the gate."""

    a: Tensor  # [channels, state size] float32, negative
    d: Tensor  # [channels] float32
    states: Tensor  # [blocks, state size * channels]


@dataclass(frozen=True)
class StateHeads:
    """Heads whose state is a matrix [key_dim, value_dim]. Consecutive heads share one group's queries and keys."""

    count: int
    groups: int
    key_dim: int
    value_dim: int

    @property
    def key_width(self) -> int:
        return self.groups * self.key_dim

    @property
    def value_width(self) -> int:
        return self.count * self.value_dim


class Mamba2ScanKernel(Protocol):
    def __call__(self, x_b_c: Tensor, step: Tensor, gate: Tensor | None, batch: Batch, /) -> Tensor:
        """Takes x, B and C side by side. `step` is [tokens, heads], before its bias and its softplus."""


@dataclass(frozen=True)
class Mamba2Scan(Operation[Mamba2ScanKernel]):
    """Mamba-2's scan, times the gate. B is a key, C a query and x a value.

    S = exp(dt * a) * S + B ⊗ dt * x, and the result is C @ S + d * x.
    """

    heads: StateHeads
    a: Tensor  # [heads] float32, negative
    d: Tensor  # [heads] float32
    step_bias: Tensor  # [heads] float32
    states: Tensor  # [blocks, heads * key_dim * value_dim]
    step_limits: tuple[float, float] = (0.0, math.inf)  # dt is clamped to these.

    @property
    def output_width(self) -> int:
        return self.heads.value_width


class DeltaRuleKernel(Protocol):
    def __call__(self, qkv: Tensor, beta: Tensor, step: Tensor, batch: Batch, /) -> Tensor:
        """Takes Q, K and V side by side. `beta` is [tokens, heads], before its sigmoid. `step` is as its bias is."""


@dataclass(frozen=True)
class DeltaRule(Operation[DeltaRuleKernel]):
    """The gated delta rule. Q and K are first L2-normalized, and Q is divided by sqrt(key_dim).

    S = decay * S, then S += k ⊗ beta * (v - k @ S), and the result is q @ S.
    The decay is exp(-rate * softplus(step + step_bias)).
    """

    heads: StateHeads
    rates: Tensor  # [heads] float32, positive
    step_bias: Tensor  # float32: [heads], or [heads * key_dim] for a decay of each row of S, as in Kimi's rule.
    states: Tensor  # [blocks, heads * key_dim * value_dim]
    beta_scale: float = 1.0
    log_decay_floor: float = 0.0  # If not 0, the decay is exp(log_decay_floor * sigmoid(rate * (step + step_bias))).

    @property
    def output_width(self) -> int:
        return self.heads.value_width
