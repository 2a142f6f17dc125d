"""Chooses where in a sequence to take snapshots of the recurrent state.

Attention can resume after any cached block, but a recurrent layer only where its state was saved. A state is as
large as the keys and values of hundreds or thousands of tokens, so it is saved only where another request is likely to
go on: near the end of the prompt, near the end of the answer, and where a prompt parts from an earlier one.
"""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from trireme.kvcache.prefix_cache import Key

# A chat's next turn may differ in so many last tokens. Templates drop an opening <think>, or trim a stop string.
_UNSURE_TOKENS = 8
_MOST_SEEN = 1 << 16  # Keys, which take some 10 MB.


def is_near_end(position: int, length: int, block_size: int) -> bool:
    """Whether a request that repeats a text of this length, or all but its last few tokens, could resume here.

    The position is a multiple of the block size.
    """
    return length - 1 - _UNSURE_TOKENS < position + block_size


class Forks:
    """A fork is the last block that a new prompt has in common with an earlier one, such as a system prompt's."""

    def __init__(self) -> None:
        self._seen: OrderedDict[Key, None] = OrderedDict()
        self._wanted: Counter[Key] = Counter()

    def enter(self, keys: Sequence[Key], skipped: int) -> Key | None:
        """Notes a new sequence's keys. Returns its fork, if that lies beyond the blocks that it has skipped.

        The fork is wanted until `leave` is called with it.
        """
        fork = next((key for key in reversed(keys[skipped:]) if key in self._seen), None)
        if fork:
            self._wanted[fork] += 1
        for key in reversed(keys):
            self._seen[key] = None
            self._seen.move_to_end(key)
        while len(self._seen) > _MOST_SEEN:
            self._seen.popitem(last=False)
        return fork

    def leave(self, fork: Key) -> None:
        self._wanted[fork] -= 1
        if not self._wanted[fork]:
            del self._wanted[fork]

    def is_wanted(self, key: Key | None) -> bool:
        """Whether the first sequence to get to the end of this block should take a snapshot."""
        return key in self._wanted

    def forget(self, key: Key) -> None:
        """For a block that attention has evicted. A snapshot there would be of no use."""
        self._seen.pop(key, None)
