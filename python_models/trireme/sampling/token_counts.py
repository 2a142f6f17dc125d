"""Counts each sequence's tokens on the device, for the penalties. A step adds only the tokens that are new."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch

from trireme.kernels.sampling import IN_ANSWER
from trireme.kernels.transfer import upload
from trireme.sampling.context import SamplingContext


class TokenCounts:
    """A sequence keeps its row of `table` for as long as it samples in every step. Otherwise it is counted again."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.table = torch.empty((0, vocab_size), dtype=torch.int32, device=device)
        self._rows: dict[SamplingContext, int] = {}
        self._counted: list[int] = []  # For each row, how many tokens of its history.

    def update(self, contexts: Sequence[SamplingContext]) -> list[int]:
        """Takes a step's sequences that have a penalty, and returns their rows."""
        if not all(map(self._rows.__contains__, contexts)):
            self._enter(contexts)
        rows = [self._rows[context] for context in contexts]
        counted = self._counted
        size = self.table.shape[1]
        places = array("q")  # In the flattened table.
        for context, row in zip(contexts, rows, strict=True):
            for token in context.history[counted[row] :]:
                places.append(row * size + token)
            counted[row] = len(context.history)
        if places:
            index = upload(places, self.table.device)
            self.table.view(-1).index_add_(0, index, torch.full_like(index, IN_ANSWER, dtype=torch.int32))
        return rows

    def _enter(self, contexts: Sequence[SamplingContext]) -> None:
        """Gives newcomers the rows of sequences that are not in this step, and marks their prompts' tokens."""
        if len(contexts) > len(self._counted):
            self._grow(len(contexts))
        newcomers = [context for context in contexts if context not in self._rows]
        for gone in self._rows.keys() - contexts:
            del self._rows[gone]
        free = set(range(len(self._counted))).difference(self._rows.values())
        rows = [free.pop() for _ in newcomers]
        places = []
        for context, row in zip(newcomers, rows, strict=True):
            self._rows[context] = row
            self._counted[row] = len(context.history) - context.generated
            places.append(np.asarray(array("q", context.history[: self._counted[row]])) + row * self.table.shape[1])
        device = self.table.device
        self.table.index_fill_(0, upload(rows, device), 0)
        self.table.view(-1).index_fill_(0, upload(np.concatenate(places), device), 1)

    def _grow(self, rows: int) -> None:
        """To a power of two. It forgets all sequences, so that two tables never take memory at once."""
        rows = 1 << (rows - 1).bit_length()
        self.table = self.table.new_empty((0, self.table.shape[1]))
        self.table = self.table.new_empty((rows, self.table.shape[1]))
        self._rows = {}
        self._counted = [0] * rows
