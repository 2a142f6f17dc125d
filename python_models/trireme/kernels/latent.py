"""The operations of multi-head latent attention (MLA) and of its sparse indexer. No torch here: see operations.py."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trireme.kernels.operations import Operation, QueryScaling, RowKernel

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch

NO_SCALING = QueryScaling(beta=0.0, period=1)


@dataclass(frozen=True)
class HeadwiseLinear(Operation[RowKernel]):
    """Multiplies each head by a matrix of its own. A head's features beyond that matrix's inputs are ignored."""

    weight: Tensor  # [heads, outputs, inputs]

    @property
    def output_width(self) -> int:
        return self.weight.shape[0] * self.weight.shape[1]


@dataclass(frozen=True)
class LatentSettings:
    """What one layer's latent attention computes."""

    heads: int  # This rank's.
    latent_size: int
    rope_size: int
    scale: float
    interleaved: bool  # The rotation pairs dimension 2i with 2i + 1, instead of i with i + rope_size / 2.
    norm_eps: float
    query_scaling: QueryScaling = NO_SCALING


class LatentKernel(Protocol):
    def __call__(self, absorbed: Tensor, queries: Tensor, kv: Tensor, chosen: Tensor | None, batch: Batch, /) -> Tensor:
        """Returns each head's weighted sum of latents.

        `absorbed` has each head's query in the latents' space. Of `queries`, only each head's last rope_size features
        count. `kv` has a token's latent and then its rope key. With `chosen`, from an Indexer, a token sees only those.
        """


@dataclass(frozen=True)
class LatentAttention(Operation[LatentKernel]):
    """Norms each new latent, rotates its rope key, caches both, and attends causally.

    All heads share one key for each token, which is its latent and its rope key, and one value, which is its latent.
    """

    settings: LatentSettings
    norm: Tensor  # [latent_size]: the latents' RMSNorm.
    cache: Tensor  # [blocks, block_size, latent_size + rope_size]. Only the blocks may lie apart.

    @property
    def output_width(self) -> int:
        return self.settings.heads * self.settings.latent_size


class IndexerKernel(Protocol):
    def __call__(self, queries: Tensor, keys: Tensor, weights: Tensor, batch: Batch, /) -> Tensor:
        """Returns [tokens, top_k] positions in rising order, and then -1 where a token has fewer keys than that.

        They are int32, except on the CPU back end, where every activation is float32.
        """


@dataclass(frozen=True)
class Indexer(Operation[IndexerKernel]):
    """Rotates and caches each new token's key, and chooses the `top_k` keys that the token attends to.

    A key's score is the sum over the heads of weight * relu(query . key). Of equal scores, the earlier key wins.
    """

    heads: int
    top_k: int
    interleaved: bool  # As in LatentSettings. The rotation turns a head's first dimensions.
    cache: Tensor  # [blocks, block_size, head size]. Only the blocks may lie apart.

    @property
    def output_width(self) -> int:
        return self.top_k
