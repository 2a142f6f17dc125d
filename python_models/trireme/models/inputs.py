"""Turns a step's chunks into the tensors that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trireme.kernels.interface import Batch, Kernels
from trireme.kernels.transfer import upload
from trireme.scheduler.chunk import Chunk


@dataclass(frozen=True)
class View:
    """Chunks as one part of a model sees them."""

    chunks: Sequence[Chunk]
    paged: bool = True  # If not, tokens have no slots of their own.


@dataclass(frozen=True)
class Inputs:
    """A view's tokens, laid end to end. The first three are [tokens] int64."""

    ids: Tensor
    positions: Tensor
    prompt_lengths: Tensor
    batch: Batch


def adapters_of_rows(adapters: list[int], counts: list[int], device: torch.device) -> Tensor | None:
    return upload(np.repeat(adapters, counts), device, np.int32) if any(adapters) else None


def lay_out(view: View, kernels: Kernels) -> Inputs:
    """In plain Python: after a step has emptied the processor's caches, each kind of NumPy call costs more."""
    chunks, device, size = view.chunks, kernels.device, kernels.block_size
    counts, width = [len(chunk.tokens) for chunk in chunks], max(len(chunk.blocks) for chunk in chunks)
    spans = [range(chunk.start, chunk.start + count) for chunk, count in zip(chunks, counts, strict=True)]
    paged = zip(chunks, spans, strict=True) if view.paged else ()
    batch = Batch(
        slots=upload([chunk.blocks[p // size] * size + p % size for chunk, span in paged for p in span], device),
        query_starts=upload([0, *accumulate(counts)], device, np.int32),
        lengths=upload([span.stop for span in spans], device, np.int32),
        block_tables=upload([chunk.blocks + [0] * (width - len(chunk.blocks)) for chunk in chunks], device, np.int32),
        max_query=max(counts),
        max_length=max(span.stop for span in spans),
        adapters=adapters_of_rows([chunk.adapter for chunk in chunks], counts, device),
    )
    return Inputs(
        ids=upload([token for chunk in chunks for token in chunk.tokens], device),
        positions=upload([position for span in spans for position in span], device),
        prompt_lengths=upload([chunk.prompt_length for chunk in chunks for _ in chunk.tokens], device),
        batch=batch,
    )
