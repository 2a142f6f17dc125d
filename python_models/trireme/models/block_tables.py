"""Keeps one cache group's block tables on the device from step to step, and writes only what has changed."""

import numpy as np
import torch

from trireme.kernels.memory import lazy_zeros
from trireme.kernels.transfer import upload


class BlockTables:
    """Row i has the table of a step's ith chunk. Past that table's end it holds stale numbers, which no kernel reads.

    A table is known again by its identity. That is enough because the cache manager only appends to one, and starts a
    new list whenever it would change a place that is still read.
    """

    def __init__(self, rows: int, width: int, device: torch.device) -> None:
        self.tensor = lazy_zeros((rows, width), torch.int32, device)
        self._flat = self.tensor.view(-1)
        self._width = width
        self._tables: list[list[int] | None] = [None] * rows  # What each row was written from.
        self._lengths = [0] * rows  # How long that was then.

    def update(self, tables: list[list[int]]) -> None:
        known, lengths = self._tables, self._lengths
        changed = [row for row, table in enumerate(tables) if table is not known[row] or len(table) != lengths[row]]
        if not changed:
            return
        places: list[int] = []  # In the flattened tensor.
        blocks: list[int] = []
        for row in changed:
            table = tables[row]
            assert len(table) <= self._width, "a block table is longer than the longest sequence needs"
            first = lengths[row] if table is known[row] else 0
            places += range(row * self._width + first, row * self._width + len(table))
            blocks += table[first:]
            known[row] = table
            lengths[row] = len(table)
        device = self.tensor.device
        self._flat.index_copy_(0, upload(places, device), upload(blocks, device, np.int32))
