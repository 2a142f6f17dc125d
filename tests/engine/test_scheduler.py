import pytest
from hypothesis import given
from hypothesis import strategies as st

from trireme.engine.blocks import BlockPool
from trireme.engine.scheduler import Scheduler
from trireme.engine.sequence import Sequence
from trireme.models.spec import State
from trireme.request import Fields, Request

BLOCK_SIZE = 4
ARRIVAL = st.tuples(st.integers(1, 20), st.integers(1, 12))  # Prompt and answer: at most 8 blocks.
EVENTS = st.lists(st.one_of(ARRIVAL, st.just("step"), st.integers(0, 30)), min_size=5, max_size=80)


STATES = [State(), State(recurrent=True), State(decoder_start=0), State(recompute_after=10)]


def sequence(id, prompt, answer, state=STATES[0]):
    return Sequence(str(id), Request([0] * prompt, Fields(max_tokens=answer), []), state)


def slot(s, position, state):
    if state.recurrent:
        return s.blocks[0], position
    if state.decoder_start is not None and position >= len(s.request.prompt):
        position += -len(s.request.prompt) % BLOCK_SIZE
    return s.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE


def step(scheduler, cache, budget, state=STATES[0]):
    """Plays the engine. `cache` maps each slot to the token last written there."""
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
    held = [block for s in (*scheduler.running.values(), *scheduler.waiting.values()) for block in s.blocks]
    assert len(held) == len(set(held)) == scheduler.pool.used
    assert all(0 <= block < scheduler.pool.blocks for block in held)
    finished = []
    for s, count in work:
        slots = [slot(s, p, state) for p in range(s.computed + count)]
        cache.update({place: (s.id, p) for p, place in enumerate(slots) if p >= s.computed})
        assert [cache[place] for place in slots] == [(s.id, p) for p in range(len(slots))]
        s.computed += count
        if s.computed == len(s.tokens):
            s.append(0)
            if s.generated == s.request.fields.max_tokens:
                scheduler.remove(s.id)
                finished.append(s.id)
    return finished


@pytest.mark.parametrize("state", STATES)
@given(EVENTS, st.integers(9, 20), st.integers(1, 24), st.integers(1, 8))
def test_every_request_ends_and_reads_only_its_own_tokens(state, events, blocks, budget, max_running):
    scheduler, cache, live = Scheduler(BlockPool(blocks, BLOCK_SIZE), budget, max_running), {}, set()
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


def test_a_long_prompt_is_chunked_beside_decoding_and_short_prompts():
    scheduler, cache = Scheduler(BlockPool(100, BLOCK_SIZE), 10, 8), {}
    scheduler.add(sequence(0, 2, 50))
    step(scheduler, cache, 10)
    scheduler.add(sequence(1, 30, 5))
    assert [(s.id, count) for s, count in scheduler.schedule()] == [("0", 1), ("1", 9)]
    scheduler.add(sequence(2, 20, 5))
    scheduler.add(sequence(3, 3, 5))
    assert [(s.id, count) for s, count in scheduler.schedule()] == [("0", 1), ("1", 5), ("3", 3), ("2", 1)]


@given(st.lists(st.integers(0, 40), min_size=1))
def test_used_blocks_are_handed_out_before_untouched_ones(lengths):
    pool, touched = BlockPool(1000, BLOCK_SIZE), set()
    for length in lengths:
        table = []
        assert pool.grow(table, length)
        touched.update(table)
        pool.release(table)
    assert touched == set(range(max(lengths)))
