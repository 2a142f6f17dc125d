"""Counts each sequence's tokens on the device, for the penalties. A step adds only the tokens that are new."""

from array import array

import numpy as np
import torch
from numpy.typing import NDArray

from trireme.kernels.sampling import IN_ANSWER
from trireme.kernels.transfer import upload
from trireme.sampling.context import SamplingContext


class TokenCounts:
    """A sequence keeps its row of `table` for as long as it samples in every step. Otherwise it is counted again."""

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.table = torch.empty((0, vocab_size), dtype=torch.int32, device=device)
        self._row_of: dict[SamplingContext, int] = {}
        self._counted = np.empty(0, np.int64)  # For each row, how many tokens of its answer.
        self._contexts: list[SamplingContext] = []  # Those of the last step, and their rows.
        self._rows = np.empty(0, np.int64)

    def update(self, contexts: list[SamplingContext], generated: NDArray[np.int64]) -> NDArray[np.int64]:
        """Takes a step's sequences that have a penalty, and their answers' lengths. Returns their rows."""
        if contexts != self._contexts:
            self._enter(contexts)
        rows = self._rows
        size = self.table.shape[1]
        new = generated - self._counted[rows]
        self._counted[rows] = generated
        places = [(rows * size + [context.history[-1] for context in contexts])[new > 0]]  # In the flattened table.
        for index in (new > 1).nonzero()[0]:  # After accepted drafts, or for a newcomer that has part of an answer.
            places.append(rows[index] * size + np.array(contexts[index].history[-new[index] : -1]))
        flat = np.concatenate(places)
        amounts = upload(np.full(len(flat), IN_ANSWER), self.table.device, np.int32)
        self.table.view(-1).index_add_(0, upload(flat, self.table.device), amounts)
        return rows

    def _enter(self, contexts: list[SamplingContext]) -> None:
        """Gives newcomers the rows of sequences that are not in this step, and marks their prompts' tokens."""
        if len(contexts) > len(self._counted):
            self._grow(len(contexts))
        rows = np.array([self._row_of.get(context, -1) for context in contexts])
        newcomers = (rows < 0).nonzero()[0]
        if len(newcomers):
            is_free = np.ones(len(self._counted), np.bool_)
            is_free[rows[rows >= 0]] = False
            rows[newcomers] = is_free.nonzero()[0][: len(newcomers)]
            self._start_rows(rows[newcomers], [contexts[index] for index in newcomers])
        self._row_of = dict(zip(contexts, rows.tolist(), strict=True))
        self._contexts = contexts.copy()
        self._rows = rows

    def _start_rows(self, rows: NDArray[np.int64], contexts: list[SamplingContext]) -> None:
        prompts = [array("q", context.history[: len(context.history) - context.generated]) for context in contexts]
        places = [np.asarray(prompt) + row * self.table.shape[1] for row, prompt in zip(rows, prompts, strict=True)]
        self._counted[rows] = 0
        self.table.index_fill_(0, upload(rows, self.table.device), 0)
        self.table.view(-1).index_fill_(0, upload(np.concatenate(places), self.table.device), 1)

    def _grow(self, rows: int) -> None:
        """To a power of two. It forgets all sequences, so that two tables never take memory at once."""
        rows = 1 << (rows - 1).bit_length()
        self.table = self.table.new_empty((0, self.table.shape[1]))
        self.table = self.table.new_empty((rows, self.table.shape[1]))
        self._row_of = {}
        self._counted = np.zeros(rows, np.int64)
