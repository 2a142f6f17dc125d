"""The model runner: computes one step on one rank. On a GPU it only queues the work, and reads nothing back."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from trireme.engine.cuda_graphs import CudaGraphs, Graph, MemoryPool
from trireme.kernels.transfer import upload
from trireme.kvcache.specs import blocks_for
from trireme.models.inputs import InputBuffers, InputBuilder, Inputs, StepShape, adapters_of_rows
from trireme.models.model import Model
from trireme.models.vision.inputs import image_inputs
from trireme.sampling.sampler import ModelOutput
from trireme.scheduler.chunk import Chunk

_SCORED_ROWS = 128  # A prompt's logits are made this many rows at a time, as they are large.
PADDING_START = 2  # The position of a graph's padding. To an encoder-decoder, that is past a prompt of one token.


class ModelRunner:
    def __init__(
        self,
        model: Model,
        blocks: Sequence[int],
        max_length: int,
        max_sequences: int,
        batch_sizes: Sequence[int] = (),
        token_counts: Sequence[int] = (),
        has_adapters: bool = False,
    ) -> None:
        """Allocates a cache with so many blocks in each pool, and captures CUDA graphs.

        There is one for decode steps of each of the `batch_sizes`, and one for other steps of each of `token_counts`.
        """
        self._model = model
        self._kernels = kernels = model.kernels
        self._has_encoder = model.spec.sequence_rules.decoder_start is not None
        self._image_width = model.spec.image_width
        # A step is padded to a graph's size. The padding writes to one more block, which no sequence gets.
        self._has_graphs = bool(batch_sizes or token_counts)
        model.allocate_cache([count + self._has_graphs for count in blocks], max_length)
        self._spare_blocks = [blocks[pool] for pool in model.cache_layout.pool_of_group]
        self._decode_padding = self._padding(1)
        self._rows = rows = max_sequences + 1  # One is for the padding.
        self._inputs = InputBuilder(model.cache_layout, kernels, rows, max_length // kernels.block_size + 2)

        pool = MemoryPool(kernels.device)
        self._mixed_graphs = CudaGraphs(lambda inputs: self._forward(inputs, None), pool, max_length)
        self._decode_graphs = CudaGraphs(self._decode, pool, max_length)
        adapters = (0, 1) if has_adapters else (0,)
        with torch.inference_mode():
            # The smaller ones reuse the memory of the largest.
            for tokens, adapter in product(sorted(token_counts, reverse=True), adapters):
                self._capture(self._mixed_graphs, tokens, adapter)
            for size, adapter in product(sorted(batch_sizes, reverse=True), adapters):
                self._capture(self._decode_graphs, size, adapter)

    def run(self, chunks: list[Chunk], sampled: Tensor | None = None) -> ModelOutput:
        """`sampled` has the last step's token ids, which the chunks may refer to. Only rank 0 has them."""
        if torch.is_inference_mode_enabled():  # An engine's process stays in it, as entering it is slow when cold.
            return self._run(chunks, sampled)
        with torch.inference_mode():
            return self._run(chunks, sampled)

    def adapters_changed(self) -> None:
        """Every rank must call this between the same two steps, as capturing a graph again runs collectives."""
        self._mixed_graphs.drop_adapted()
        self._decode_graphs.drop_adapted()

    def _run(self, chunks: list[Chunk], sampled: Tensor | None) -> ModelOutput:
        if self._image_width and any(chunk.images for chunk in chunks):  # No graph holds such a step.
            inputs = self._prepare(chunks, sampled)
            inputs.images = image_inputs(chunks, self._image_width, self._kernels, self._model.group)
            return self._output(chunks, self._forward(inputs, self._wanted_rows(chunks)))
        tokens = sum([len(chunk.tokens) for chunk in chunks])
        # Whether every token is sampled after, as in a decode step, with or without draft tokens.
        samples_all = tokens == sum([chunk.samples for chunk in chunks if not chunk.targets])
        if self._has_graphs and not (self._has_encoder and any(chunk.start == 0 for chunk in chunks)):
            has_adapters = any(chunk.adapter for chunk in chunks)
            if (
                samples_all
                and tokens == len(chunks)
                and (graph := self._graph(self._decode_graphs, tokens, has_adapters))
            ):
                padding = [self._decode_padding] * (graph.buffers.shape.tokens - tokens)
                return ModelOutput(self._replay(graph, chunks + padding, sampled)[:tokens])
            if graph := self._graph(self._mixed_graphs, tokens, has_adapters):
                missing = graph.buffers.shape.tokens - tokens
                hidden = self._replay(graph, [*chunks, self._padding(missing)] if missing else chunks, sampled)
                rows = self._wanted_rows(chunks)
                return self._output(chunks, hidden[:tokens] if rows is None else hidden[rows])
        inputs = self._prepare(chunks, sampled)
        if samples_all:
            return ModelOutput(self._decode(inputs))
        return self._output(chunks, self._forward(inputs, self._wanted_rows(chunks)))

    def _padding(self, tokens: int, adapter: int = 0) -> Chunk:
        length = blocks_for(PADDING_START + tokens, self._kernels.block_size)
        tables = [[block] * length for block in self._spare_blocks]
        return Chunk([0] * tokens, PADDING_START, 1, tables, adapter=adapter)

    def _graph(self, graphs: CudaGraphs, tokens: int, has_adapters: bool) -> Graph | None:
        """After the adapters have changed, each of their graphs is captured by the first step that needs it."""
        if (size := graphs.size_for(tokens)) is None:
            return None
        if not graphs.find(size, has_adapters):
            self._capture(graphs, size, adapter=1)
        return graphs.find(size, has_adapters)

    def _capture(self, graphs: CudaGraphs, tokens: int, adapter: int) -> None:
        if graphs is self._decode_graphs:
            example, sequences = [self._padding(1, adapter)] * tokens, tokens
        else:
            example, sequences = [self._padding(tokens, adapter)], min(tokens, self._rows)
        buffers = self._inputs.buffers(StepShape(tokens, sequences, bool(adapter)))
        graphs.capture(buffers, self._inputs.build(example, buffers))

    def _replay(self, graph: Graph, chunks: list[Chunk], sampled: Tensor | None) -> Tensor:
        self._prepare(chunks, sampled, graph.buffers)
        return graph.replay()

    def _prepare(self, chunks: list[Chunk], sampled: Tensor | None, buffers: InputBuffers | None = None) -> Inputs:
        """Lays the chunks out, and fills in on the device the tokens that the host has not seen yet."""
        inputs = self._inputs.build(chunks, buffers)
        unseen = -min([chunk.tokens[-1] for chunk in chunks])
        if unseen > 0:
            ids = inputs.ids
            sampled = self._model.group.broadcast(ids.new_empty(unseen) if sampled is None else sampled[:unseen])
            torch.where(ids < 0, sampled[(~ids).clamp_(min=0)], ids, out=ids)
        return inputs

    def _wanted_rows(self, chunks: list[Chunk]) -> Tensor | None:
        """Those to sample after, and then those to score. None is all of them, in their order."""
        sample_rows: list[int] = []
        score_rows: list[int] = []
        end = 0
        for chunk in chunks:
            if chunk.targets:
                score_rows += range(end, end + len(chunk.targets))
            end += len(chunk.tokens)
            if self._has_encoder and chunk.start == 0:  # The prompt is not among the decoder's rows.
                end -= chunk.prompt_length
            if chunk.samples == 1:
                sample_rows.append(end - 1)
            else:
                sample_rows += range(end - chunk.samples, end)
        rows = sample_rows + score_rows
        return None if len(rows) == end and rows == list(range(end)) else upload(rows, self._kernels.device)

    def _output(self, chunks: list[Chunk], hidden: Tensor) -> ModelOutput:
        """Takes the hidden states of the wanted rows."""
        samples = [chunk.samples for chunk in chunks]
        scored = [chunk for chunk in chunks if chunk.targets]
        to_score: list[Tensor] = []
        if scored:
            hidden, *to_score = hidden.split([sum(samples), *(len(chunk.targets) for chunk in scored)])
        logits = hidden  # No rows, if no chunk samples.
        if any(samples):
            logits = self._logits(hidden, [chunk.adapter for chunk in chunks], samples)
        scores = [score for part, chunk in zip(to_score, scored, strict=True) for score in self._score(part, chunk)]
        return ModelOutput(logits, torch.cat(scores) if scores else None)

    def _forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        with self._kernels.using_adapters(inputs.adapters):
            return self._model.forward(inputs, rows)

    def _decode(self, inputs: Inputs) -> Tensor:
        """The forward pass, and the logits of every row."""
        if inputs.adapters is None:  # This spares a plain step the context manager, which runs cold.
            return self._model.decode(inputs)
        with self._kernels.using_adapters(inputs.adapters):
            return self._model.decode(inputs)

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
