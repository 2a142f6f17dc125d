"""Every kernel operation, declared once.

An operation is a dataclass of the operands that stay the same from step to step: weights, settings and caches.
`Kernels.prepare` turns it into a kernel, which is a function of the step's activations. The operation's type
argument is that function's signature.

Activations are contiguous [tokens, features] tensors. A kernel may overwrite those that its docstring says it may.
This module does not import torch, so that layers can be planned without it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Generic, Literal, Protocol, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch, Ranks
    from trireme.kernels.packed import Packed

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid", "softplus"]
Kernel_co = TypeVar("Kernel_co", covariant=True)


class Operation(Generic[Kernel_co]):
    @property
    def output_width(self) -> int | None:
        """Features in each row of the result. None means as many as the first input has."""
        return None


class RowKernel(Protocol):
    """Computes each row by itself, and then adds the residual."""

    def __call__(self, x: Tensor, residual: Tensor | None = None, /) -> Tensor: ...


class SequenceKernel(Protocol):
    """Mixes the rows of each sequence, with the help of that sequence's cache."""

    def __call__(self, x: Tensor, batch: Batch, /) -> Tensor: ...


@dataclass(frozen=True)
class Linear(Operation[RowKernel]):
    """activation(x @ weight.T + bias)"""

    weight: Tensor | Packed  # [outputs, inputs]
    bias: Tensor | None = None
    activation: Activation = "none"
    gated: bool = False  # The activated first half of the outputs multiplies the second half.
    overflows_float16: bool = False  # The outputs may be too large for float16.

    @property
    def output_width(self) -> int:
        return len(self.weight) // (2 if self.gated else 1)


@dataclass(frozen=True)
class LoraDelta:
    """What one adapter makes of a matrix: gain * (x @ weight.T) + x @ down.T @ up.T + bias."""

    bias: Tensor | None = None
    down: Tensor | None = None  # [rank, inputs]
    up: Tensor | None = None  # [outputs, rank]
    gain: Tensor | None = None  # [outputs], for DoRA.


@dataclass(frozen=True)
class AdaptedLinear(Operation[RowKernel]):
    """A Linear whose base weight all rows share, with each row's own LoRA delta applied before the activation."""

    pieces: Sequence[Tensor | Packed]  # Stacked, they are the base weight. Each may be quantized in its own way.
    deltas: Sequence[LoraDelta]  # One for each adapter, or one for all.
    activation: Activation = "none"
    gated: bool = False
    overflows_float16: bool = False

    @property
    def output_width(self) -> int:
        return sum(map(len, self.pieces)) // (2 if self.gated else 1)


@dataclass(frozen=True)
class KeptDelta(Operation[object]):
    """A delta of `base`, in the form in which the back end keeps it for WithDeltas. It is not called by itself."""

    base: RowKernel
    delta: LoraDelta


@dataclass(frozen=True)
class WithDeltas(Operation[RowKernel]):
    """An AdaptedLinear that shares the weight of a prepared one. So adapters come and go, and the base is held once."""

    base: RowKernel  # An AdaptedLinear, or a Linear with no bias and no activation.
    deltas: Sequence[object | None]  # Prepared KeptDeltas: one for each adapter, or one for all. None is the base's.


@dataclass(frozen=True)
class Norm(Operation[RowKernel]):
    """LayerNorm if centered, else RMSNorm."""

    weight: Tensor
    bias: Tensor | None
    eps: float
    centered: bool


class GroupedNormKernel(Protocol):
    def __call__(self, x: Tensor, gate: Tensor | None = None, mean_squares: Tensor | None = None, /) -> Tensor:
        """`mean_squares` is [tokens, groups] float32, in place of the groups' own. It is for groups that span ranks."""


@dataclass(frozen=True)
class GroupedNorm(Operation[GroupedNormKernel]):
    """An RMSNorm of each run of `group_size` features, times the gate."""

    weight: Tensor  # [features]
    group_size: int
    eps: float
    first_group: int = 0  # The first run's column among the mean squares.


@dataclass(frozen=True)
class GroupMeanSquares(Operation[RowKernel]):
    """One rank's part of the mean squares of all ranks' groups, as [tokens, groups] float32. It takes no residual."""

    group: int  # The one that all of this rank's features belong to.
    groups: int
    group_size: int  # Over all ranks.

    @property
    def output_width(self) -> int:
        return self.groups


class MultiplyKernel(Protocol):
    def __call__(self, x: Tensor, factors: Tensor | None = None, residual: Tensor | None = None, /) -> Tensor: ...


@dataclass(frozen=True)
class Multiply(Operation[MultiplyKernel]):
    """scale * x * factors + residual, for gates and for the multipliers of a residual branch.

    Each column of `factors` covers an equal run of x's columns. So a row has one factor, one for each head, or one for
    each feature.
    """

    scale: float = 1.0
    factor_columns: range | None = None  # Those of `factors` that count. None is all.


class PairKernel(Protocol):
    def __call__(self, x: Tensor, other: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Concatenate(Operation[PairKernel]):
    """Puts two activations side by side."""

    width: int  # Of both together.

    @property
    def output_width(self) -> int:
        return self.width


@dataclass(frozen=True)
class ZeroExperts(Operation[PairKernel]):
    """The experts that compute nothing. Takes x and a routing, and gives x times their weights in it."""

    first: int  # The lowest of their numbers.


@dataclass(frozen=True)
class ByAdapter(Operation[RowKernel]):
    """Runs each row through its adapter's kernel. For weights that adapters replace outright."""

    kernels: Sequence[RowKernel]  # One for each adapter, all from the same back end and equally wide.


@dataclass(frozen=True)
class AllReduce(Operation[RowKernel]):
    """Adds up all ranks' x. May overwrite x."""

    ranks: Ranks


class EmbeddingKernel(Protocol):
    def __call__(self, ids: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Embedding(Operation[EmbeddingKernel]):
    """Reads rows of a Linear's weight, so that a tied head and embedding are stored once."""

    tables: Sequence[RowKernel]  # Prepared Linears: one for each adapter, or one for all.


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    query: int
    kv: int
    dim: int
    # The size of value heads, if they are narrower. They then take no norm and no clip, and the cache pads them.
    narrow_values: int | None = None

    @property
    def value_dim(self) -> int:
        return self.narrow_values or self.dim


@dataclass(frozen=True)
class HeadNorms:
    """A norm of each of the first heads among the queries, keys and values. LayerNorm if centered, else RMSNorm."""

    heads: int  # How many.
    eps: float
    # Laid end to end, head_dim numbers for each head. Heads beyond their end have no weight, or no bias.
    weights: Sequence[Tensor] = ()
    biases: Sequence[Tensor] = ()
    centered: bool = False
    after_rope: bool = False


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: a query is multiplied by 1 + beta * ln(1 + (position + offset) // period)."""

    beta: float
    period: int
    offset: int = 0


@dataclass(frozen=True)
class AttentionSettings:
    """What one layer's attention computes."""

    heads: Heads  # With no query heads, keys and values are only cached.
    scale: float
    writes_cache: bool = True  # If not, it takes only queries, and reads keys and values that another wrote.
    causal: bool = True
    window: int = 0  # How many keys a query sees, its own included; 0 is all.
    chunked: bool = False  # The window does not slide: it begins at the last multiple of its size.
    softcap: float = 0.0
    # [heads, columns] float32, added to the scores. A key's column is its position. If `bias_origin` is not
    # negative, the bias is relative: the column is the key's position - the query's position + bias_origin.
    bias: Tensor | None = None
    bias_origin: int = -1
    slopes: Tensor | None = None  # [heads] float32, if the bias is exactly ALiBi's.
    sinks: Tensor | None = None  # [heads] float32: a logit that joins each softmax, and has no value.
    query_scaling: QueryScaling | None = None
    norms: HeadNorms | None = None
    clip: float = 0.0  # Q, K and V are clamped to this size just before the rotation. 0 is no limit.
    interleaved_rope: bool = False  # The rotation pairs dimension 2i with 2i + 1.
    # If not 0, attention is sparse: a query sees the groups of so many keys that were chosen for it, and its own group
    # if that is unfinished. It then takes no window and no bias. See sparse.py.
    group_size: int = 0


class AttentionKernel(Protocol):
    def __call__(
        self, qkv: Tensor, batch: Batch, mean_squares: Tensor | None = None, chosen: Tensor | None = None, /
    ) -> Tensor:
        """`mean_squares` is [tokens, 2] float32. The norms of Q and K then use these in place of each head's own.

        `chosen` is a GroupIndexer's result, which sparse attention needs.
        """


@dataclass(frozen=True)
class PagedAttention(Operation[AttentionKernel]):
    """Takes Q, K and V side by side, and may overwrite them. Rotates Q and K, caches K and V, and attends.

    With a window, it reads no block that lies wholly before the window of a sequence's first new token.
    """

    settings: AttentionSettings
    cache: Tensor  # From Kernels.allocate_kv_cache.

    @property
    def output_width(self) -> int:
        return self.settings.heads.query * self.settings.heads.value_dim


@dataclass(frozen=True)
class QKMeanSquares(Operation[RowKernel]):
    """One rank's part of the mean squares of Q and of K over all ranks' heads, as [tokens, 2] float32.

    It takes Q, K and V side by side, and no residual.
    """

    query_width: int  # This rank's.
    key_width: int  # 0 if another rank counts the same keys.
    all_queries_width: int
    all_keys_width: int

    @property
    def output_width(self) -> int:
        return 2
