"""Computes one step on one rank."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trireme.engine.messages import Chunk
from trireme.kernels.interface import Batch
from trireme.models.decoder import Decoder, Tokens

_SCORED_ROWS = 128  # A prompt's logits are made this many rows at a time, as they are large.


@dataclass(frozen=True)
class Result:
    logits: Tensor  # [chunks that sample, vocabulary]
    scores: list[list[float]]  # For each chunk, its targets' log-probabilities.


class Runner:
    def __init__(self, model: Decoder, blocks: int) -> None:
        self._model = model
        self._forward = model.with_cache(blocks)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> Result:
        model = self._model
        starts = [0, *accumulate(len(chunk.tokens) for chunk in chunks)]
        hidden = self._forward(*self._lay_out(chunks, starts))
        sampled = [end - 1 for chunk, end in zip(chunks, starts[1:], strict=True) if chunk.samples]
        logits = torch.empty(0, model.spec.vocab_size)
        if sampled:
            logits = model.logits(hidden if len(sampled) == len(hidden) else hidden[sampled])
        scores = [self._score(hidden, start, chunk.targets) for chunk, start in zip(chunks, starts, strict=False)]
        return Result(logits, scores)

    def _score(self, hidden: Tensor, row: int, targets: list[int]) -> list[float]:
        scores: list[float] = []
        for start in range(0, len(targets), _SCORED_ROWS):
            ids = torch.tensor(targets[start : start + _SCORED_ROWS], device=hidden.device)
            logprobs = self._model.logits(hidden[row + start : row + start + len(ids)]).log_softmax(-1)
            scores += logprobs.gather(1, ids[:, None])[:, 0].tolist()
        return scores

    def _lay_out(self, chunks: list[Chunk], starts: list[int]) -> tuple[Tokens, Batch]:
        kernels = self._model.kernels
        counts = np.diff(starts)
        lengths = counts + [chunk.start for chunk in chunks]
        tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
        for table, chunk in zip(tables, chunks, strict=True):
            table[: len(chunk.blocks)] = chunk.blocks
        owners = np.repeat(np.arange(len(chunks)), counts)
        positions = np.arange(starts[-1]) + (lengths - starts[1:])[owners]
        blocks = tables[owners, positions // kernels.block_size].astype(np.int64)

        def place(values: object, dtype: type = np.int64) -> Tensor:
            return torch.from_numpy(np.asarray(values, dtype)).to(kernels.device)

        tokens = Tokens(
            ids=place([token for chunk in chunks for token in chunk.tokens]),
            positions=place(positions),
            prompt_lengths=place(np.repeat([chunk.prompt_length for chunk in chunks], counts)),
        )
        batch = Batch(
            slots=place(blocks * kernels.block_size + positions % kernels.block_size),
            query_starts=place(starts, np.int32),
            lengths=place(lengths, np.int32),
            block_tables=place(tables, np.int32),
            max_query=int(counts.max()),
            max_length=int(lengths.max()),
        )
        return tokens, batch
