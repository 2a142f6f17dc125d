"""Turns a step's chunks into integers for the other ranks, and back. Of a block table, only what is new is sent."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest

from trireme.config.images import Run
from trireme.kvcache.manager import SavedState
from trireme.scheduler.chunk import Chunk, ChunkImages

_REPLACED = -1  # Stands before a whole table. Before the end of one that has only grown, there is that end's length.


class ChunkEncoder:
    """On rank 0. Like BlockTables, it knows a table again by its row and its identity."""

    def __init__(self) -> None:
        self._tables: list[list[int]] = []  # The last step's, chunk after chunk, and their lengths then.
        self._lengths: list[int] = []

    def encode(self, chunks: list[Chunk]) -> "array[int]":
        tables = [table for chunk in chunks for table in chunk.block_tables]
        numbers = [len(chunks), len(tables)]
        for table, known, length in islice(zip_longest(tables, self._tables, self._lengths), len(tables)):
            if table is not known:
                numbers += (_REPLACED, len(table), *table)
            elif len(table) > length:
                numbers += (len(table) - length, *table[length:])
            else:
                numbers.append(0)
        self._tables = tables
        self._lengths = [len(table) for table in tables]
        for chunk in chunks:
            numbers += (chunk.start, chunk.prompt_length, chunk.samples, chunk.adapter, chunk.top_logprobs)
            numbers += (len(chunk.tokens), len(chunk.targets), len(chunk.saved_states), *chunk.tokens, *chunk.targets)
            for state in chunk.saved_states:
                numbers += state
            numbers += (chunk.rope_shift, len(chunk.images.runs) if chunk.images else 0)
            if images := chunk.images:
                numbers += (*(end for run in images.runs for end in run), len(images.positions), *images.positions)
        return array("q", numbers)


class ChunkDecoder:
    """On another rank. It must get every step that the encoder made."""

    def __init__(self) -> None:
        self._tables: list[list[int]] = []

    def decode(self, encoded: Iterable[int]) -> list[Chunk]:
        numbers = iter(encoded)
        count, table_count = islice(numbers, 2)
        self._tables = tables = [self._table(place, numbers) for place in range(table_count)]
        groups = table_count // count
        return [_chunk(numbers, tables[row * groups : (row + 1) * groups]) for row in range(count)]

    def _table(self, place: int, numbers: Iterator[int]) -> list[int]:
        new_blocks = next(numbers)
        if new_blocks == _REPLACED:
            return list(islice(numbers, next(numbers)))
        if new_blocks:
            self._tables[place] += islice(numbers, new_blocks)
        return self._tables[place]


def _chunk(numbers: Iterator[int], tables: list[list[int]]) -> Chunk:
    start, prompt_length, samples, adapter, top_logprobs, tokens, targets, states = islice(numbers, 8)
    chunk = Chunk(list(islice(numbers, tokens)), start, prompt_length, tables, samples, (), adapter, top_logprobs)
    if targets:
        chunk.targets = list(islice(numbers, targets))
    if states:
        chunk.saved_states = [SavedState(*islice(numbers, 3)) for _ in range(states)]
    chunk.rope_shift, image_runs = islice(numbers, 2)
    if image_runs:  # The features follow in a collective.
        runs = [Run(*islice(numbers, 2)) for _ in range(image_runs)]
        chunk.images = ChunkImages(runs, list(islice(numbers, next(numbers))), [])
    return chunk
