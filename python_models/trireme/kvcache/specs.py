"""What a layer keeps for each sequence from one step to the next. Every mixer declares one of these.

A spec describes the whole layer, before it is split among ranks. Layers with equal specs share a block table.
"""

from dataclasses import dataclass
from typing import ClassVar

from trireme.distributed.partition import share_heads, share_kv_heads


def blocks_for(tokens: int, block_size: int) -> int:
    return -(-tokens // block_size)


@dataclass(frozen=True)
class GroupKeys:
    """What an indexer over groups of keys keeps: each token's key, and each group's key and angles."""

    size: int  # Of a key.
    angles: int  # A group's cosines and sines.
    group_size: int

    def shapes(self, block_size: int) -> list[tuple[int, int]]:
        """Of those three parts of a block, as rows and their width."""
        groups = blocks_for(block_size, self.group_size)
        return [(block_size, self.size), (groups, self.size), (groups, self.angles)]

    def block_elements(self, block_size: int) -> int:
        return sum(rows * width for rows, width in self.shapes(block_size))

    @property
    def token_elements(self) -> int:
        return self.size + blocks_for(self.size + self.angles, self.group_size)


@dataclass(frozen=True)
class PagedKV:
    """Keys and values for each token."""

    heads: int  # KV heads
    size: int  # Of a head.
    window: int = 0  # A query sees so many keys, its own included, and older blocks are freed. 0 is all of them.
    index: GroupKeys | None = None  # For sparse attention. Every rank holds all of it, in a tensor of its own.

    shareable: ClassVar[bool] = True  # A block depends on nothing but the tokens up to its end.

    def table_length(self, length: int, encoder_length: int, block_size: int) -> int:
        """Blocks in the table of a sequence of `length` tokens, the first `encoder_length` of them an encoder's."""
        return blocks_for(length - encoder_length, block_size)

    def first_block(self, position: int, block_size: int) -> int:
        """The first block that the token at this position, or any later one, reads."""
        return max(position - self.window + 1, 0) // block_size if self.window else 0

    def window_blocks(self, block_size: int) -> int:
        """The most blocks that one token's window can touch."""
        return blocks_for(self.window - 1, block_size) + 1

    def resume_blocks(self, block_size: int) -> int:
        """What is worth keeping of a finished sequence's windows: two before its prompt's end, and its last."""
        return 3 * self.window_blocks(block_size)

    def rank_heads(self, rank: int, ranks: int) -> int:
        return len(share_kv_heads(self.heads, rank, ranks))

    def token_elements(self, rank: int, ranks: int) -> int:
        """The numbers that this rank holds for each token."""
        return 2 * self.rank_heads(rank, ranks) * self.size + (self.index.token_elements if self.index else 0)


@dataclass(frozen=True)
class LatentKV:
    """One row for each token, which all heads of latent attention read. So every rank holds all of it."""

    size: int  # Of the latent and the rope key together.
    index_size: int = 0  # Of the indexer's key. In a block, these lie after all the latents.

    window: ClassVar[int] = 0
    shareable: ClassVar[bool] = True

    def table_length(self, length: int, encoder_length: int, block_size: int) -> int:
        return blocks_for(length - encoder_length, block_size)

    def token_elements(self, rank: int, ranks: int) -> int:
        return self.size + self.index_size


@dataclass(frozen=True)
class CrossKV:
    """Keys and values for each token of an encoder's input. They are written once, and read at every step."""

    heads: int
    size: int

    shareable: ClassVar[bool] = False

    def table_length(self, length: int, encoder_length: int, block_size: int) -> int:
        return blocks_for(encoder_length, block_size)


@dataclass(frozen=True)
class RecurrentState:
    """A state of fixed size, in float32. It is one block, however long the sequence is.

    Ranks split it as they split query heads and KV heads: by head, and a group's part goes with each of its heads.
    """

    heads: int  # Or channels, where those are independent.
    floats_per_head: int
    groups: int = 1
    floats_per_group: int = 0

    shareable: ClassVar[bool] = True  # Through snapshots.

    def rank_floats(self, rank: int, ranks: int) -> int:
        heads, groups = share_heads(self.heads, self.groups, rank, ranks)
        return len(heads) * self.floats_per_head + len(groups) * self.floats_per_group


TokenCache = PagedKV | LatentKV  # Those with a slot for each of a decoder's tokens.
PagedCache = TokenCache | CrossKV  # Those with a table of blocks that grows with the tokens.
CacheSpec = PagedCache | RecurrentState
