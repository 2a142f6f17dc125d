"""Computes one step on one rank. On a GPU it only queues the work, and reads nothing back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from trireme.engine.cuda_graphs import Replays
from trireme.kernels.transfer import upload
from trireme.models.inputs import Inputs, View, adapters_of_rows, lay_out
from trireme.models.model import Model
from trireme.scheduler.chunk import Chunk

_SCORED_ROWS = 128  # A prompt's logits are made this many rows at a time, as they are large.


@dataclass(frozen=True)
class Result:
    logits: Tensor  # [samples, vocabulary]. The next step may overwrite them.
    scores: Tensor | None = None  # For each target: its log-probability, its alternatives' ids, and then theirs.


class Runner:
    def __init__(
        self, model: Model, blocks: int, max_length: int, sizes: Sequence[int] = (), adapted: bool = False
    ) -> None:
        """Decode steps are replayed, padded to one of these batch sizes. `adapted` says if rows may have adapters."""
        self._model = model
        self._forward = model.with_cache(blocks + bool(sizes), max_length)
        self._padding = Chunk([0], 2, 1, [blocks, blocks], samples=1)  # It writes to a block that no one else has.
        self._replays = Replays(self._decode, model.kernels, max_length)
        with torch.inference_mode():
            for size in sorted(sizes, reverse=True):  # The smaller ones reuse the memory of the largest.
                for adapter in range(1 + adapted):
                    self._replays.add(
                        self._lay_out(self._forward.views([replace(self._padding, adapter=adapter)] * size))
                    )

    @torch.inference_mode()
    def run(self, chunks: list[Chunk], drawn: Tensor | None = None) -> Result:
        """`drawn` has the ids that the last step drew, which the chunks may refer to. Only rank 0 has them."""
        size = self._replays.size_for(len(chunks))
        if size and all(len(chunk.tokens) == 1 and chunk.samples and not chunk.targets for chunk in chunks):
            views = self._forward.views([*chunks, *[self._padding] * (size - len(chunks))])
            return Result(self._replays(self._lay_out(views, drawn))[: len(chunks)])
        views = self._forward.views(chunks)
        sampled, scored, start = list[int](), list[int](), 0
        for chunk in views[0].chunks:
            scored += range(start, start + len(chunk.targets))
            start += len(chunk.tokens)
            sampled += range(start - chunk.samples, start)
        rows = None if sampled + scored == list(range(start)) else upload(sampled + scored, self._model.kernels.device)
        hidden = self._forward.compute(self._lay_out(views, drawn), rows)
        scoring = [chunk for chunk in chunks if chunk.targets]
        last, *others = (
            hidden.split([len(sampled), *(len(chunk.targets) for chunk in scoring)]) if scoring else [hidden]
        )
        logits = self._logits(last, [c.adapter for c in chunks], [c.samples for c in chunks]) if sampled else last
        scores = [score for rows, chunk in zip(others, scoring, strict=True) for score in self._score(rows, chunk)]
        return Result(logits, torch.cat(scores) if scores else None)

    def _lay_out(self, views: list[View], drawn: Tensor | None = None) -> list[Inputs]:
        first, *others = (lay_out(view, self._model.kernels) for view in views)
        if (count := -min(chunk.tokens[-1] for chunk in views[0].chunks)) > 0:
            drawn = self._model.group.broadcast(first.ids.new_empty(count) if drawn is None else drawn[:count])
            first = replace(first, ids=first.ids.where(first.ids >= 0, drawn[(-1 - first.ids).clamp(min=0)]))
        return [first, *others]

    def _decode(self, inputs: Sequence[Inputs]) -> Tensor:
        return self._model.on(inputs[0].batch.adapters).logits(self._forward.compute(inputs, None))

    def _logits(self, hidden: Tensor, adapters: list[int], counts: list[int]) -> Tensor:
        return self._model.on(adapters_of_rows(adapters, counts, hidden.device)).logits(hidden)

    def _score(self, hidden: Tensor, chunk: Chunk) -> list[Tensor]:
        scores = []
        for start in range(0, len(chunk.targets), _SCORED_ROWS):
            ids = upload(chunk.targets[start : start + _SCORED_ROWS], hidden.device)
            logprobs = self._logits(hidden[start : start + _SCORED_ROWS], [chunk.adapter], [len(ids)]).log_softmax(-1)
            values, top = logprobs.topk(chunk.alternatives)
            scores.append(torch.cat([logprobs.gather(1, ids[:, None]), top.float(), values], 1).flatten())
        return scores
