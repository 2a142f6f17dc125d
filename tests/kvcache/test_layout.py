from dataclasses import replace

from trireme.kvcache.layout import CacheLayout, Demand
from trireme.kvcache.specs import CrossKV, PagedKV, RecurrentState

FULL, SLIDING = PagedKV(2, 8), PagedKV(2, 8, window=64)
DEMAND = Demand(length=4096, sequences=10, chunk=256)


def test_layers_are_grouped_by_spec_in_order_of_appearance():
    layout = CacheLayout([SLIDING, SLIDING, FULL] * 2)
    assert layout.groups == [SLIDING, FULL]
    assert [(pool.spec, pool.layers) for pool in layout.pools] == [(SLIDING, 4), (FULL, 2)]


def test_a_window_s_pool_holds_each_sequence_s_window_and_one_chunk():
    layout = CacheLayout([SLIDING, FULL])
    assert layout.blocks(10**6, DEMAND, 32) == [10 * 3 + 8, 10 * 128]
    assert layout.blocks(320, DEMAND, 32) == [10, 10]
    assert layout.longest_sequence([10, 10], 32) == 320


def test_a_window_s_pool_has_room_for_the_prefix_cache_too():
    layout = CacheLayout([SLIDING])
    assert layout.blocks(10**6, replace(DEMAND, retained=3200), 32) == [10 * 3 + 8 + 100 + 9]
    assert layout.blocks(10**6, replace(DEMAND, retained=None), 32) == [10 * 3 + 8 + 10 * 9]


def test_a_cache_of_one_window_serves_any_length():
    layout = CacheLayout([SLIDING])
    assert layout.capacity_for_one(4096, chunk=0) == 64
    assert layout.longest_sequence(layout.blocks(64, DEMAND, 32), 32) is None
    assert layout.longest_sequence(layout.blocks(32, DEMAND, 32), 32) == 32


def test_a_prompt_and_its_answer_share_a_pool():
    layout = CacheLayout([FULL, CrossKV(2, 8)] * 3)
    assert (layout.pool_of_group, layout.blocks(128, DEMAND, 32)) == ([0, 0], [5])
    assert layout.longest_sequence([5], 32) == 128
    assert layout.bytes_for_one(100, 256, 0, 1, itemsize=2) == 100 * 3 * 2 * 2 * 8 * 2


def test_recurrent_state_does_not_grow():
    layout = CacheLayout([RecurrentState(7, 5)] * 2)
    assert (layout.holds_tokens, layout.blocks(10**6, replace(DEMAND, states=26), 32)) == (False, [26])
    assert layout.bytes_for_one(10**6, 256, 1, 2, itemsize=2) == 2 * 4 * 5 * 4
