"""One sequence's recurrent state in one cache group."""

from collections.abc import Sequence

from trireme.kvcache.prefix_cache import Key
from trireme.kvcache.snapshot_points import Forks, is_near_end
from trireme.kvcache.state_pool import StatePool


class StateTable:
    """A step reads the state from one block, and may save it after any of its tokens, each time to another block.

    Usually it reads the sequence's own block, and writes it again after the last token. But it also saves snapshots,
    and the state after each draft token. The next step reads whichever block has the state that turned out to count.
    So a state is never copied, and a rejected draft leaves no trace.

    A position here is a number of tokens: the state at position n has taken in the first n.
    """

    def __init__(self, pool: StatePool, forks: Forks, block_size: int) -> None:
        """The pool must have a free block."""
        own = pool.take()
        assert own is not None
        self._pool = pool
        self._forks = forks
        self._block_size = block_size
        self._own = own
        self.source = own  # What the next step reads.
        self.saves: dict[int, int] = {}  # The planned step's: a block for each position.
        self._planned_snapshots: dict[int, bool] = {}  # Their positions, and whether each is to last.
        self._lasting: list[Key] = []
        self._passing: dict[int, Key] = {}  # By position. These count only if the answer ends soon after.

    def skip_to(self, key: Key) -> None:
        """Resumes from the snapshot with this key."""
        self._read_from(self._pool.hold(key))

    def plan_snapshots(self, start: int, end: int, keys: Sequence[Key], length: int, prompt_length: int) -> None:
        """For a step from one position to another, of a sequence that has `length` tokens."""
        size = self._block_size
        for position in range(start + size - start % size, end + 1, size):
            key = self._key_at(position, keys)
            ends_prompt = position < prompt_length and is_near_end(position, prompt_length, size)
            lasts = ends_prompt or self._forks.is_wanted(key)
            if key and self._pool.has(key):
                continue
            if (lasts or is_near_end(position, length, size)) and (block := self._pool.take_for_snapshot()) is not None:
                self.saves[position] = block
                self._planned_snapshots[position] = lasts

    def plan_end(self, end: int, drafts: int) -> int:
        """Saves the state at `end`, and after each further draft token. Returns for how many drafts there is room."""
        self.saves.setdefault(end, self._own)
        for count in range(drafts):
            if end + count + 1 not in self.saves:
                if (block := self._pool.take()) is None:
                    return count
                self.saves[end + count + 1] = block
        return drafts

    def settle(self, computed: int, keys: Sequence[Key], length: int) -> None:
        """Ends the planned step, of which the tokens before `computed` count. It need not have run at all."""
        for position, lasts in self._planned_snapshots.items():
            key = self._key_at(position, keys) if position <= computed else None
            if key and self._pool.publish(key, self.saves[position]):
                if lasts:
                    self._lasting.append(key)
                else:
                    self._passing[position] = key
        if computed in self.saves:
            self._read_from(self.saves.pop(computed))
        for block in self.saves.values():
            self._release(block)
        self.saves = {}
        self._planned_snapshots = {}
        for position in [position for position in self._passing if not is_near_end(position, length, self._block_size)]:
            self._pool.discard(self._passing.pop(position))

    def free(self) -> None:
        """After `settle`. Its snapshots count as just used, as a chat's next turn can only come now."""
        for key in (*self._passing.values(), *self._lasting):
            self._pool.touch(key)
        self._release(self.source)
        self._pool.release(self._own)

    def _key_at(self, position: int, keys: Sequence[Key]) -> Key | None:
        """None if the sequence has no token after this position yet."""
        place = position // self._block_size
        return keys[place - 1] if place <= len(keys) else None

    def _read_from(self, block: int) -> None:
        self._release(self.source)
        self.source = block

    def _release(self, block: int) -> None:
        if block != self._own:
            self._pool.release(block)
