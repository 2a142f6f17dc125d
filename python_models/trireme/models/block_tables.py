"""Keeps one cache group's block tables on the device from step to step, and writes only what has changed."""

from array import array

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
        blocks: list[int] = []
        shifts = []  # For each changed row, from a block's index in `blocks` to its place in the tensor.
        counts = []
        for row in changed:
            table = tables[row]
            first = lengths[row] if table is known[row] else 0
            shifts.append(row * self._width + first - len(blocks))
            counts.append(len(table) - first)
            blocks += table[first:]
            known[row] = table
            lengths[row] = len(table)
        assert max(lengths) <= self._width, "a block table is longer than the longest sequence needs"
        device = self.tensor.device
        places = np.repeat(shifts, counts) + np.arange(len(blocks))
        self._flat.index_copy_(0, upload(places, device), upload(array("i", blocks), device, np.int32))
