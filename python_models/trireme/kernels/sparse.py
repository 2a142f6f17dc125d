"""The indexer that chooses groups of keys for a PagedAttention. No torch here: see operations.py.

Group g is the `group_size` tokens from position g * group_size on. It can be chosen once it is complete.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from trireme.kernels.operations import Operation

if TYPE_CHECKING:
    from torch import Tensor

    from trireme.kernels.interface import Batch


@dataclass(frozen=True)
class GroupCache:
    """One layer's cache of a GroupIndexer. All three have one stride from block to block, and are otherwise dense.

    A group's row is in the block of one of its tokens, at that token's offset // group_size. So a block depends on
    no later token, and computing a token again replaces all that a rejected draft left.
    """

    keys: Tensor  # [blocks, block_size, head_dim]: each token's, as it came.
    compressed: Tensor  # [blocks, groups, head_dim]: each group's key, with its last token.
    angles: Tensor  # [blocks, groups, 2 * pairs]: the cosines and then the sines of a group's first token, with that.


class GroupIndexerKernel(Protocol):
    def __call__(self, queries: Tensor, keys: Tensor, batch: Batch, /) -> Tensor:
        """Returns [tokens, top_k] groups in rising order, and then -1 where a token has fewer groups than that.

        They are int32, except on the CPU back end, where every activation is float32.
        """


@dataclass(frozen=True)
class GroupIndexer(Operation[GroupIndexerKernel]):
    """Caches each new token's key, compresses the groups that those complete, and chooses `top_k` for each token.

    A group's key is the RMSNorm of the mean of its tokens' keys, rotated for its first position. Its score is the sum
    over the heads of relu(rotated query . key). Of equal scores, the earlier group wins.
    """

    heads: int
    top_k: int
    group_size: int
    norm: Tensor  # [head_dim]
    norm_eps: float
    cache: GroupCache

    @property
    def output_width(self) -> int:
        return self.top_k
