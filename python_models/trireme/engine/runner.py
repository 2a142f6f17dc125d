"""The model runner: computes one step on one rank. On a GPU it only queues the work, and reads nothing back."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from trireme.engine.cuda_graphs import CudaGraphs
from trireme.kernels.transfer import upload
from trireme.models.inputs import Inputs, adapters_of_rows, prepare_inputs
from trireme.models.model import Model
from trireme.sampling.sampler import ModelOutput
from trireme.scheduler.chunk import Chunk

_SCORED_ROWS = 128  # A prompt's logits are made this many rows at a time, as they are large.


class ModelRunner:
    def __init__(
        self,
        model: Model,
        blocks: Sequence[int],
        max_length: int,
        graph_sizes: Sequence[int] = (),
        has_adapters: bool = False,
    ) -> None:
        """Allocates a cache with so many blocks in each pool, and captures a CUDA graph for each batch size."""
        self._model = model
        self._kernels = model.kernels
        # A decode step is padded to a graph's size. The padding writes to one more block, which no sequence gets.
        model.allocate_cache([count + bool(graph_sizes) for count in blocks], max_length)
        spare_blocks = [[blocks[pool]] for pool in model.cache_layout.pool_of_group]
        self._padding = Chunk([0], start=2, prompt_length=1, block_tables=spare_blocks, samples=1)
        self._graphs = CudaGraphs(self._decode, model.kernels, max_length)
        with torch.inference_mode():
            for size in sorted(graph_sizes, reverse=True):  # The smaller ones reuse the memory of the largest.
                for adapter in (0, 1) if has_adapters else (0,):
                    self._graphs.capture(self._prepare([replace(self._padding, adapter=adapter)] * size))

    @torch.inference_mode()
    def run(self, chunks: list[Chunk], sampled: Tensor | None = None) -> ModelOutput:
        """`sampled` has the last step's token ids, which the chunks may refer to. Only rank 0 has them."""
        size = self._graphs.size_for(len(chunks))
        if size and all(len(chunk.tokens) == 1 and chunk.samples and not chunk.targets for chunk in chunks):
            padded = chunks + [self._padding] * (size - len(chunks))
            return ModelOutput(self._graphs.replay(self._prepare(padded, sampled))[: len(chunks)])
        return self._run_eagerly(chunks, self._prepare(chunks, sampled))

    def _run_eagerly(self, chunks: list[Chunk], inputs: Inputs) -> ModelOutput:
        sample_rows: list[int] = []
        score_rows: list[int] = []
        end = 0
        for chunk, count in zip(chunks, inputs.counts, strict=True):
            score_rows += range(end, end + len(chunk.targets))
            end += count
            sample_rows += range(end - chunk.samples, end)
        rows = sample_rows + score_rows
        hidden = self._forward(inputs, None if rows == list(range(end)) else upload(rows, self._kernels.device))

        scored = [chunk for chunk in chunks if chunk.targets]
        to_score: list[Tensor] = []
        if scored:
            hidden, *to_score = hidden.split([len(sample_rows), *(len(chunk.targets) for chunk in scored)])
        logits = hidden  # No rows, if no chunk samples.
        if sample_rows:
            logits = self._logits(hidden, [chunk.adapter for chunk in chunks], [chunk.samples for chunk in chunks])
        scores = [score for part, chunk in zip(to_score, scored, strict=True) for score in self._score(part, chunk)]
        return ModelOutput(logits, torch.cat(scores) if scores else None)

    def _prepare(self, chunks: list[Chunk], sampled: Tensor | None = None) -> Inputs:
        """Lays the chunks out, and fills in on the device the tokens that the host has not seen yet."""
        inputs = prepare_inputs(chunks, self._model.cache_layout, self._kernels)
        unseen = -min(chunk.tokens[-1] for chunk in chunks)
        if unseen <= 0:
            return inputs
        ids = inputs.ids
        sampled = self._model.group.broadcast(ids.new_empty(unseen) if sampled is None else sampled[:unseen])
        return replace(inputs, ids=ids.where(ids >= 0, sampled[(-1 - ids).clamp(min=0)]))

    def _forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        with self._kernels.using_adapters(inputs.adapters):
            return self._model.forward(inputs, rows)

    def _decode(self, inputs: Inputs) -> Tensor:
        """What a CUDA graph captures: the forward pass and the logits of every row."""
        with self._kernels.using_adapters(inputs.adapters):
            return self._model.logits(self._model.forward(inputs, None))

    def _logits(self, hidden: Tensor, adapters: list[int], counts: list[int]) -> Tensor:
        with self._kernels.using_adapters(adapters_of_rows(adapters, counts, hidden.device)):
            return self._model.logits(hidden)

    def _score(self, hidden: Tensor, chunk: Chunk) -> list[Tensor]:
        """The chunk's part of ModelOutput.prompt_scores."""
        scores = []
        for start in range(0, len(chunk.targets), _SCORED_ROWS):
            ids = upload(chunk.targets[start : start + _SCORED_ROWS], hidden.device)
            logprobs = self._logits(hidden[start : start + _SCORED_ROWS], [chunk.adapter], [len(ids)]).log_softmax(-1)
            top_values, top_ids = logprobs.topk(chunk.top_logprobs)
            scores.append(torch.cat([logprobs.gather(1, ids[:, None]), top_ids.float(), top_values], 1).flatten())
        return scores
