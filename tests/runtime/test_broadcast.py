import random

import pytest
import torch.distributed as dist

from trireme.kvcache.manager import SavedState
from trireme.runtime.chunk_codec import ChunkDecoder, ChunkEncoder
from trireme.runtime.hosts import Broadcast
from trireme.scheduler.chunk import Chunk


def test_chunks_reach_another_host_with_a_table_for_each_cache_group(monkeypatch):
    wire = []
    monkeypatch.setattr(dist, "new_group", lambda **_: None)
    monkeypatch.setattr(dist, "broadcast", lambda numbers, *_: wire.append(numbers))
    chunks = [
        Chunk([5, 6, 7], 40, 90, [[0, 3, 9], [4], [8, 2]], samples=0, targets=[6, 7, 8], adapter=2, top_logprobs=3),
        Chunk([-1], 3, 3, [[1], [5], [7]], samples=1, saved_states=[SavedState(1, 4, 6), SavedState(2, 4, 7)]),
    ]
    Broadcast().send(ChunkEncoder().encode(chunks))
    monkeypatch.setattr(dist, "broadcast", lambda numbers, *_: numbers.copy_(wire.pop(0)))
    assert ChunkDecoder().decode(Broadcast().receive()) == chunks


@pytest.mark.parametrize("seed", range(5))
def test_another_rank_follows_tables_that_grow_move_and_are_replaced(seed):
    chance, encoder, decoder, live = random.Random(seed), ChunkEncoder(), ChunkDecoder(), []
    for step in range(40):
        live = [tables for tables in live if chance.random() > 0.15]
        for _ in range(chance.randint(not live, 2)):
            live.insert(chance.randint(0, len(live)), [[chance.randrange(99)], []])
        for table in (table for tables in live for table in tables):
            table += chance.choices(range(99), k=chance.randint(0, 2))
        chunks = [Chunk([row] * chance.randint(1, 3), step, 1, tables) for row, tables in enumerate(live)]
        assert decoder.decode(encoder.encode(chunks)) == chunks


def test_a_long_table_is_sent_once_and_stays_the_same_list():
    encoder, decoder, table = ChunkEncoder(), ChunkDecoder(), list(range(3000))
    [first] = decoder.decode(encoder.encode([Chunk([1], 0, 1, [table])]))
    table.append(7)
    numbers = encoder.encode([Chunk([2], 1, 1, [table])])
    [second] = decoder.decode(numbers)
    assert len(numbers) < 20 and second.block_tables == [table] and second.block_tables[0] is first.block_tables[0]
