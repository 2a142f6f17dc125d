import torch.distributed as dist

from trireme.kvcache.manager import SavedState
from trireme.runtime.hosts import Broadcast
from trireme.scheduler.chunk import Chunk


def test_chunks_reach_another_host_with_a_table_for_each_cache_group(monkeypatch):
    wire = []
    monkeypatch.setattr(dist, "new_group", lambda **_: None)
    monkeypatch.setattr(dist, "broadcast", lambda numbers, *_: wire.append(numbers))
    chunks = [
        Chunk([5, 6, 7], 40, 90, [[0, 3, 9], [4], [8, 2]], samples=0, targets=[6, 7, 8], adapter=2),
        Chunk([-1], 3, 3, [[1], [5], [7]], samples=1, saved_states=[SavedState(1, 4, 6), SavedState(2, 4, 7)]),
    ]
    Broadcast().send(chunks)
    monkeypatch.setattr(dist, "broadcast", lambda numbers, *_: numbers.copy_(wire.pop(0)))
    assert Broadcast().receive() == chunks
