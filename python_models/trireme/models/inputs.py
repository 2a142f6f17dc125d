"""Turns a step's chunks into the tensors that a model reads.

This is plain Python: after a step has emptied the processor's caches, each kind of NumPy call costs more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trireme.kernels.interface import Batch, Kernels
from trireme.kernels.transfer import upload
from trireme.kvcache.layout import CacheLayout
from trireme.kvcache.specs import CacheSpec, CrossKV, RecurrentState, TokenCache
from trireme.scheduler.chunk import Chunk


@dataclass(frozen=True)
class Inputs:
    """A step's tokens, laid end to end."""

    ids: Tensor  # [tokens] int64
    positions: Tensor  # [tokens] int64
    prompt_lengths: Tensor  # [tokens] int64: that of each token's sequence.
    adapters: Tensor | None  # [tokens] int32. None is adapter 0 for all.
    batches: list[Batch]  # One for each cache group.
    counts: list[int]  # The tokens of each chunk.
    # For an encoder-decoder, the prompts that are new in this step. Their one batch is of cross-attention's blocks.
    encoder: "Inputs | None" = None


def prepare_inputs(chunks: Sequence[Chunk], layout: CacheLayout, kernels: Kernels) -> Inputs:
    cross = next((index for index, spec in enumerate(layout.groups) if isinstance(spec, CrossKV)), None)
    if cross is None:
        return _lay_out(chunks, layout.groups, kernels)
    inputs = _lay_out([_decoder_part(chunk) for chunk in chunks], layout.groups, kernels)
    prompts = [
        replace(chunk, tokens=chunk.tokens[: chunk.prompt_length], block_tables=[chunk.block_tables[cross]])
        for chunk in chunks
        if chunk.start == 0
    ]
    if not prompts:
        return inputs
    # The encoder writes cross-attention's blocks as any attention writes its own, with a slot for each token.
    written_as = layout.pools[layout.pool_of_group[cross]].spec
    return replace(inputs, encoder=_lay_out(prompts, [written_as], kernels))


def adapters_of_rows(adapters: list[int], counts: list[int], device: torch.device) -> Tensor | None:
    """Takes each chunk's adapter and its number of rows."""
    return upload(np.repeat(adapters, counts), device, np.int32) if any(adapters) else None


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


def _lay_out(chunks: Sequence[Chunk], groups: Sequence[CacheSpec], kernels: Kernels) -> Inputs:
    device = kernels.device
    size = kernels.block_size
    counts = [len(chunk.tokens) for chunk in chunks]
    spans = [range(chunk.start, chunk.start + len(chunk.tokens)) for chunk in chunks]
    query_starts = upload([0, *accumulate(counts)], device, np.int32)

    def batch(index: int, spec: CacheSpec) -> Batch:
        tables = [chunk.block_tables[index] for chunk in chunks]
        width = max(map(len, tables))
        paged = zip(tables, spans, strict=True) if isinstance(spec, TokenCache) else ()
        slots = [table[position // size] * size + position % size for table, span in paged for position in span]
        if isinstance(spec, RecurrentState):
            slots = [slot for chunk in chunks for slot in _state_slots(chunk, index)]
        if isinstance(spec, CrossKV):
            lengths = [chunk.prompt_length for chunk in chunks]
        else:
            lengths = [span.stop for span in spans]
        return Batch(
            slots=upload(slots, device),
            query_starts=query_starts,
            lengths=upload(lengths, device, np.int32),
            block_tables=upload([table + [0] * (width - len(table)) for table in tables], device, np.int32),
            max_query=max(counts),
            max_length=max(lengths),
        )

    return Inputs(
        ids=upload([token for chunk in chunks for token in chunk.tokens], device),
        positions=upload([position for span in spans for position in span], device),
        prompt_lengths=upload([chunk.prompt_length for chunk in chunks for _ in chunk.tokens], device),
        adapters=adapters_of_rows([chunk.adapter for chunk in chunks], counts, device),
        batches=[batch(index, spec) for index, spec in enumerate(groups)],
        counts=counts,
    )
