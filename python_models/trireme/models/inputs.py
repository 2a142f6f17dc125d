"""Turns a step's chunks into the tensors that a model reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trireme.kernels.interface import Batch, Kernels
from trireme.kernels.transfer import upload
from trireme.models.chunk import Chunk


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


def adapters_of_rows(adapters: list[int], counts: Any, device: torch.device) -> Tensor | None:
    return upload(np.repeat(adapters, counts), device, np.int32) if any(adapters) else None


def lay_out(view: View, kernels: Kernels) -> Inputs:
    chunks, device, size = view.chunks, kernels.device, kernels.block_size
    counts = np.array([len(chunk.tokens) for chunk in chunks])
    ends = counts.cumsum()
    lengths = counts + [chunk.start for chunk in chunks]
    tables = np.zeros((len(chunks), max(len(chunk.blocks) for chunk in chunks)), np.int32)
    for table, chunk in zip(tables, chunks, strict=True):
        table[: len(chunk.blocks)] = chunk.blocks
    owners = np.repeat(np.arange(len(chunks)), counts)
    positions = np.arange(ends[-1]) + (lengths - ends)[owners]
    slots = tables[owners, positions // size].astype(np.int64) * size + positions % size if view.paged else []
    batch = Batch(
        slots=upload(slots, device),
        query_starts=upload([0, *ends], device, np.int32),
        lengths=upload(lengths, device, np.int32),
        block_tables=upload(tables, device, np.int32),
        max_query=int(counts.max()),
        max_length=int(lengths.max()),
        adapters=adapters_of_rows([chunk.adapter for chunk in chunks], counts, device),
    )
    return Inputs(
        ids=upload([token for chunk in chunks for token in chunk.tokens], device),
        positions=upload(positions, device),
        prompt_lengths=upload(np.repeat([chunk.prompt_length for chunk in chunks], counts), device),
        batch=batch,
    )
