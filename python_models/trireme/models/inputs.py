"""Turns a step's chunks into the tensors that a model reads.

This is plain Python: after a step has emptied the processor's caches, each kind of NumPy or torch call costs more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trireme.kernels.interface import Batch, Kernels
from trireme.kernels.transfer import IntegerBuffers, upload
from trireme.kvcache.layout import CacheLayout
from trireme.kvcache.specs import CacheSpec, CrossKV, RecurrentState, TokenCache, blocks_for
from trireme.models.block_tables import BlockTables
from trireme.models.vision.inputs import ImageInputs
from trireme.scheduler.chunk import Chunk


@dataclass(slots=True)
class Inputs:
    """A step's tokens, laid end to end."""

    ids: Tensor  # [tokens] int64
    positions: Tensor  # [tokens] int64, with any rope_shift.
    prompt_lengths: Tensor  # [tokens] int64: that of each token's sequence.
    adapters: Tensor | None  # [tokens] int32. None is adapter 0 for all.
    batches: list[Batch]  # One for each cache group.
    # For an encoder-decoder, the prompts that are new in this step. Their one batch is of cross-attention's blocks.
    encoder: "Inputs | None" = None
    images: ImageInputs | None = None


class StepShape(NamedTuple):
    tokens: int
    sequences: int
    has_adapters: bool  # Whether any row's adapter is not the first.


class InputBuilder:
    """Lays out one step after another. A step's inputs are valid only until the next step's are built."""

    def __init__(self, layout: CacheLayout, kernels: Kernels, max_sequences: int, max_blocks: int) -> None:
        """`max_blocks` is the length of the longest block table."""
        self._layout = layout
        self._kernels = kernels
        self._tables = [
            None if isinstance(spec, RecurrentState) else BlockTables(max_sequences, max_blocks, kernels.device)
            for spec in layout.groups
        ]
        self._cross = next((index for index, spec in enumerate(layout.groups) if isinstance(spec, CrossKV)), None)
        self._last: InputBuffers | None = None

    def buffers(self, shape: StepShape) -> "InputBuffers":
        return InputBuffers(shape, self._layout.groups, self._tables, self._kernels)

    def build(self, chunks: Sequence[Chunk], buffers: "InputBuffers | None" = None) -> Inputs:
        """Without `buffers`, it uses the last step's if they have the right shape."""
        own = chunks if self._cross is None else [_decoder_part(chunk) for chunk in chunks]
        if buffers is None:
            shape = _shape_of(own)
            if self._last is None or self._last.shape != shape:
                self._last = self.buffers(shape)
            buffers = self._last
        inputs = buffers.fill(own)
        if self._cross is not None:
            inputs.encoder = self._encoder_inputs(chunks, self._cross)
        return inputs

    def _encoder_inputs(self, chunks: Sequence[Chunk], cross: int) -> Inputs | None:
        prompts = [
            replace(chunk, tokens=chunk.tokens[: chunk.prompt_length], block_tables=[chunk.block_tables[cross]])
            for chunk in chunks
            if chunk.start == 0
        ]
        # The encoder writes cross-attention's blocks as any attention writes its own, with a slot for each token.
        written_as = self._layout.pools[self._layout.pool_of_group[cross]].spec
        return prepare_inputs(prompts, CacheLayout([written_as]), self._kernels) if prompts else None


class InputBuffers:
    """The tensors for steps of one shape. They keep their addresses, so a CUDA graph can read them."""

    def __init__(
        self, shape: StepShape, groups: Sequence[CacheSpec], tables: Sequence[BlockTables | None], kernels: Kernels
    ) -> None:
        self.shape = shape
        self._groups = list(zip(groups, tables, strict=True))
        self._block_size = kernels.block_size
        tokens, sequences = shape.tokens, shape.sequences
        # These are in the order in which `fill` lists their values.
        sizes = [(tokens, torch.int64)] * 3 + [(tokens * shape.has_adapters, torch.int32), (sequences + 1, torch.int32)]
        for spec, table in self._groups:
            slots = 0 if isinstance(spec, CrossKV) else tokens
            sizes += [(slots, torch.int64), (sequences, torch.int32), (0 if table else sequences, torch.int32)]
        self._buffers = IntegerBuffers(sizes, kernels.device)
        self._ids, self._positions, self._prompt_lengths, adapters, self._query_starts, *rest = self._buffers.tensors
        self._adapters = adapters if shape.has_adapters else None
        # A recurrent group's table has only the block that the step reads, which goes with the other values.
        self._group_tensors = [
            (slots, lengths, table.tensor[:sequences] if table else sources[:, None])
            for table, slots, lengths, sources in zip(tables, rest[::3], rest[1::3], rest[2::3], strict=True)
        ]

    def fill(self, chunks: Sequence[Chunk]) -> Inputs:
        """The chunks must have the shape's tokens. If it has more sequences, the last ones are left empty."""
        empty = [0] * (self.shape.sequences - len(chunks))
        # Each list is made for the chunks' first tokens. Then the few chunks that have more put theirs in.
        longer = [] if self.shape.tokens == len(chunks) else _longer_chunks(chunks)
        ids = [chunk.tokens[0] for chunk in chunks]
        positions = [chunk.start + chunk.rope_shift for chunk in chunks]
        prompt_lengths = [chunk.prompt_length for chunk in chunks]
        adapters = [] if self._adapters is None else [chunk.adapter for chunk in chunks]
        counts = [1] * len(chunks)
        ends = [chunk.start + 1 for chunk in chunks]
        for row, chunk in longer:
            count = counts[row] = len(chunk.tokens)
            ends[row] = chunk.start + count
            ids[row : row + 1] = chunk.tokens
            positions[row : row + 1] = range(chunk.start + chunk.rope_shift, ends[row] + chunk.rope_shift)
            prompt_lengths[row : row + 1] = [chunk.prompt_length] * count
            adapters[row : row + 1] = [chunk.adapter] * count if adapters else []
        values = [*ids, *positions, *prompt_lengths, *adapters, *accumulate(counts + empty, initial=0)]

        batches = []
        size = self._block_size
        for index, (spec, table) in enumerate(self._groups):
            if isinstance(spec, TokenCache):
                own = [chunk.block_tables[index][chunk.start // size] * size + chunk.start % size for chunk in chunks]
                for row, chunk in longer:
                    own[row : row + 1] = _token_slots(chunk, index, size)
                values += own
            elif isinstance(spec, RecurrentState):
                values += [slot for chunk in chunks for slot in _state_slots(chunk, index)]
            own_lengths = [chunk.prompt_length for chunk in chunks] if isinstance(spec, CrossKV) else ends
            values += own_lengths + empty
            if table:
                table.update([chunk.block_tables[index] for chunk in chunks])
            else:
                values += [chunk.block_tables[index][0] for chunk in chunks] + empty
            slots, lengths, block_tables = self._group_tensors[index]
            batches.append(Batch(slots, self._query_starts, lengths, block_tables, max(counts), max(own_lengths)))
        self._buffers.write(values)
        return Inputs(self._ids, self._positions, self._prompt_lengths, self._adapters, batches)


def prepare_inputs(chunks: Sequence[Chunk], layout: CacheLayout, kernels: Kernels) -> Inputs:
    """For a step that stands alone."""
    max_blocks = max(len(table) for chunk in chunks for table in chunk.block_tables)
    return InputBuilder(layout, kernels, len(chunks), max_blocks).build(chunks)


def adapters_of_rows(adapters: list[int], counts: list[int], device: torch.device) -> Tensor | None:
    """Takes each chunk's adapter and its number of rows."""
    return upload(np.repeat(adapters, counts), device, np.int32) if any(adapters) else None


def _shape_of(chunks: Sequence[Chunk]) -> StepShape:
    tokens = sum([len(chunk.tokens) for chunk in chunks])
    return StepShape(tokens, len(chunks), any(chunk.adapter for chunk in chunks))


def _longer_chunks(chunks: Sequence[Chunk]) -> list[tuple[int, Chunk]]:
    """Those of more than one token, with their rows, from the last to the first."""
    return [(row, chunk) for row, chunk in enumerate(chunks) if len(chunk.tokens) > 1][::-1]


def _token_slots(chunk: Chunk, group: int, block_size: int) -> list[int]:
    first, offset = divmod(chunk.start, block_size)
    end = offset + len(chunk.tokens)
    slots: list[int] = []
    for block in chunk.block_tables[group][first : first + blocks_for(end, block_size)]:
        slots += range(block * block_size, (block + 1) * block_size)
    return slots[offset:end]


def _decoder_part(chunk: Chunk) -> Chunk:
    """An encoder-decoder's chunk without the prompt, and with positions counted from the decoder's first token."""
    if chunk.start == 0:
        return replace(chunk, tokens=chunk.tokens[chunk.prompt_length :])
    return replace(chunk, start=chunk.start - chunk.prompt_length)


def _state_slots(chunk: Chunk, group: int) -> list[int]:
    """For each token, the block that gets the recurrent state after it, or -1."""
    if not chunk.saved_states:
        return [-1] * (len(chunk.tokens) - 1) + chunk.block_tables[group][:1]
    blocks = {saved.position: saved.block for saved in chunk.saved_states if saved.group == group}
    return [blocks.get(chunk.start + count, -1) for count in range(1, len(chunk.tokens) + 1)]
