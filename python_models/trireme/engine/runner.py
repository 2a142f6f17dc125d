"""Computes one step on one rank."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trireme.models.chunk import Chunk
from trireme.models.model import Model, adapters_of_rows

_SCORED_ROWS = 128  # A prompt's logits are made this many rows at a time, as they are large.


@dataclass(frozen=True)
class Result:
    logits: Tensor  # [chunks that sample, vocabulary]
    scores: list[list[float]]  # For each chunk, its targets' log-probabilities.


class Runner:
    def __init__(self, model: Model, blocks: int, max_length: int) -> None:
        self._model = model
        self._forward = model.with_cache(blocks, max_length)

    @torch.inference_mode()
    def run(self, chunks: list[Chunk]) -> Result:
        sampled, scored, start = list[int](), list[int](), 0
        for chunk in chunks:
            scored += range(start, start + len(chunk.targets))
            start += len(chunk.tokens)
            sampled += [start - 1] * chunk.samples
        hidden = self._forward(chunks, sampled + scored)
        last, *others = hidden.split([len(sampled), *(len(chunk.targets) for chunk in chunks)])
        logits = self._logits(last, [chunk.adapter for chunk in chunks if chunk.samples], 1) if sampled else last
        return Result(logits, [self._score(rows, chunk) for rows, chunk in zip(others, chunks, strict=True)])

    def _logits(self, hidden: Tensor, adapters: list[int], rows_each: int) -> Tensor:
        return self._model.on(adapters_of_rows(adapters, rows_each, hidden.device)).logits(hidden)

    def _score(self, hidden: Tensor, chunk: Chunk) -> list[float]:
        scores, targets = list[float](), chunk.targets
        for start in range(0, len(targets), _SCORED_ROWS):
            ids = torch.tensor(targets[start : start + _SCORED_ROWS], device=hidden.device)
            logprobs = self._logits(hidden[start : start + _SCORED_ROWS], [chunk.adapter], len(ids)).log_softmax(-1)
            scores += logprobs.gather(1, ids[:, None])[:, 0].tolist()
        return scores
