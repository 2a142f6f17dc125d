from dataclasses import dataclass

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trireme.config.request import Request, SamplingParams
from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.layout import CacheLayout
from trireme.kvcache.manager import KVCacheManager
from trireme.kvcache.specs import CrossKV, PagedKV
from trireme.scheduler.scheduler import Scheduler, Speculation
from trireme.scheduler.sequence import Sequence, SequenceRules

BLOCK_SIZE = 4
# Prompt and answer, at most 8 blocks; where the prompt leaves the common one; and the adapter.
ARRIVAL = st.tuples(st.integers(1, 20), st.integers(1, 12), st.sampled_from([0, 5, 9, 20]), st.integers(0, 1))
EVENTS = st.lists(st.one_of(ARRIVAL, st.just("step"), st.integers(0, 30)), min_size=5, max_size=80)


@dataclass(frozen=True)
class State:
    """A kind of model whose cache is one pool of tokens. tests/kvcache has the others."""

    decoder_start: int | None = None
    recompute_after: int = 0

    @property
    def layout(self):
        cross = [] if self.decoder_start is None else [CrossKV(1, 1)]
        return CacheLayout([*cross, PagedKV(1, 1)])

    @property
    def rules(self):
        return SequenceRules(self.decoder_start, self.recompute_after)

    @property
    def shareable(self):
        return self.layout.shareable and self.rules.shareable


STATES = [State(), State(decoder_start=0), State(recompute_after=10)]


def make_scheduler(blocks, budget, max_running, kept=0, state=STATES[0], **options):
    """With its one pool as `.pool`."""
    scheduler = Scheduler(KVCacheManager(state.layout, [blocks], BLOCK_SIZE, kept), budget, max_running, **options)
    [scheduler.pool] = scheduler.cache.pools
    return scheduler


def sequence(id, prompt, answer, common=0, adapter=0, state=STATES[0]):
    tokens = ([0] * common + [id + 1] * prompt)[:prompt]
    params = SamplingParams(max_tokens=answer, adapter_id="a" * adapter)
    return Sequence(str(id), Request(tokens, params, []), state.rules, adapter=adapter)


def blocks_of(scheduler, s):
    """Its tables, end to end."""
    return [block for table in scheduler.cache.block_tables(s) for block in table]


def slot(s, blocks, position, state):
    if state.decoder_start is not None and position >= len(s.request.prompt):
        position += -len(s.request.prompt) % BLOCK_SIZE
    return blocks[position // BLOCK_SIZE], position % BLOCK_SIZE


def step(scheduler, cache, budget, state=STATES[0]):
    """Plays the engine. `cache` maps each slot to all that the value last written there depends on."""
    work = scheduler.schedule()
    assert bool(work) == bool(scheduler.running or scheduler.waiting)
    assert all(count > 0 for _, count in work)
    encoding = [(s, count) for s, count in work if state.decoder_start is not None and not s.computed]
    assert all(count > len(s.request.prompt) for s, count in encoding), "an encoder's input was split"
    assert sum(count for _, count in work) <= budget + max((len(s.request.prompt) for s, _ in encoding), default=0)
    urgent = [s for number, s in enumerate(scheduler.running.values()) if number == 0 or s.uncomputed == 1]
    assert set(urgent) <= set(dict(work)), "the oldest or a decoding sequence missed a step"
    assert all(count <= s.uncomputed for s, count in work)
    order = [int(id) for id in (*scheduler.running, *scheduler.waiting)]
    assert order == sorted(order), "a younger sequence went first"
    held = [block for s in scheduler.running.values() for block in blocks_of(scheduler, s)]
    assert len(set(held)) == scheduler.pool.used
    assert state.shareable or len(held) == len(set(held))
    assert all(0 <= block < scheduler.pool.blocks for block in held)
    finished = []
    for s, count in work:
        tokens = s.tokens[: s.computed + count] + s.draft_tokens
        blocks = blocks_of(scheduler, s)
        values = {slot(s, blocks, p, state): (s.adapter, *tokens[: p + 1]) for p in range(len(tokens))}
        cache.update(list(values.items())[s.computed :])
        assert {place: cache[place] for place in values} == values
        s.computed += count
        if s.computed == len(s.tokens):
            s.append(0)
            if s.generated == s.request.params.max_tokens:
                scheduler.remove(s.id)
                finished.append(s.id)
    return finished


@pytest.mark.parametrize("state", STATES)
@given(EVENTS, st.integers(9, 20), st.integers(1, 24), st.integers(1, 8), st.integers(0, 20), st.integers(0, 3))
def test_every_request_ends_and_reads_only_its_own_tokens(state, events, blocks, budget, max_running, kept, guesses):
    speculation, cache, live = Speculation(guesses * state.rules.reversible, 8), {}, set()
    scheduler = make_scheduler(blocks, budget, max_running, kept, state, speculation=speculation)
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            scheduler.add(sequence(number, *event, state))
            live.add(str(number))
        elif event == "step":
            live.difference_update(step(scheduler, cache, budget, state))
        else:
            scheduler.remove(str(event))
            live.discard(str(event))
    for _ in range(44 * len(live)):  # The oldest gains at least a token a step.
        live.difference_update(step(scheduler, cache, budget, state))
        assert len(scheduler.running) <= max_running
    assert not live
    assert scheduler.pool.used == 0
    assert scheduler.pool.grow(table := [], blocks) and sorted(table) == list(range(blocks))


def test_a_long_prompt_is_chunked_beside_decoding_and_short_prompts():
    scheduler, cache = make_scheduler(100, 10, 8), {}
    scheduler.add(sequence(0, 2, 50))
    step(scheduler, cache, 10)
    scheduler.add(sequence(1, 30, 5))
    assert [(s.id, count) for s, count in scheduler.schedule()] == [("0", 1), ("1", 9)]
    scheduler.add(sequence(2, 20, 5))
    scheduler.add(sequence(3, 3, 5))
    assert [(s.id, count) for s, count in scheduler.schedule()] == [("0", 1), ("1", 5), ("3", 3), ("2", 1)]


def test_a_stream_gets_a_token_after_each_chunk_of_a_long_prompt():
    scheduler, cache = make_scheduler(200, 10, 8), {}
    scheduler.add(stream := sequence(0, 2, 50))
    step(scheduler, cache, 10)
    scheduler.add(long := sequence(1, 270, 5))
    for chunks in range(1, 31):
        step(scheduler, cache, 10)
        assert (long.computed, stream.generated) == (9 * chunks, 1 + chunks)


def test_a_follower_takes_over_a_prefix_whose_leader_left():
    scheduler, cache = make_scheduler(100, 6, 8, kept=1), {}
    for id in (0, 1):
        scheduler.add(sequence(id, 18, 1, common=16))
    step(scheduler, cache, 6)
    scheduler.remove("0")
    assert [(s.id, s.computed) for s, _ in scheduler.schedule()] == [("1", 4)]
    while not step(scheduler, cache, 6):
        pass
    scheduler.add(sequence(2, 18, 1, common=16))
    assert [s.computed for s, _ in scheduler.schedule()] == [4], "it retained other than the one first block"


@given(st.lists(st.integers(0, 40), min_size=1))
def test_used_blocks_are_handed_out_before_untouched_ones(lengths):
    pool, touched = BlockPool(1000), set()
    for length in lengths:
        table = []
        assert pool.grow(table, length)
        touched.update(table)
        pool.release(table)
    assert touched == set(range(max(lengths)))
