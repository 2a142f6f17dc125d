"""The cache manager under the real scheduler, with a made-up model that checks every value that it reads."""

import random
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trireme.config.request import Request, SamplingParams
from trireme.kvcache.block_pool import BlockPool
from trireme.kvcache.layout import CacheLayout, Demand
from trireme.kvcache.manager import KVCacheManager
from trireme.kvcache.specs import CrossKV, LatentKV, PagedKV, RecurrentState
from trireme.kvcache.state_pool import StatePool
from trireme.scheduler.scheduler import Scheduler, Speculation
from trireme.scheduler.sequence import Sequence, SequenceRules

BLOCK, LONGEST = 4, 56
FULL, NARROW, WIDE = PagedKV(1, 1), PagedKV(1, 1, window=3), PagedKV(1, 1, window=10)
STATE = RecurrentState(1, 1)
MODELS = {
    "window": ([WIDE], SequenceRules()),
    "window of one": ([PagedKV(1, 1, window=1)], SequenceRules()),
    "window and full": ([NARROW, FULL], SequenceRules()),
    "two windows": ([WIDE, NARROW], SequenceRules()),
    "two windows and two sizes": ([NARROW, FULL, WIDE, PagedKV(2, 1)], SequenceRules()),
    "recurrent": ([STATE], SequenceRules()),
    "hybrid": ([STATE, FULL], SequenceRules()),
    "window, full and two recurrent": ([NARROW, STATE, FULL, RecurrentState(2, 1)], SequenceRules()),
    "latents, with and without an indexer": ([LatentKV(1, 1), LatentKV(1)], SequenceRules()),
    "window that starts over": ([NARROW], SequenceRules(recompute_after=18)),
    "encoder-decoder": ([FULL, CrossKV(1, 1)], SequenceRules(decoder_start=0)),
}


def next_token(tokens):
    """The made-up model. It repeats itself, so that drafts are proposed, and some of them are wrong."""
    return len(tokens) % 2 if len(tokens) % 11 else 2


class Simulation:
    """Plays the engine. A slot of `memory` holds all that its value was computed from: the adapter and the tokens."""

    def __init__(self, model, capacity=999, budget=8, max_running=8, retained=999, drafts=0, states=99, snapshots=99):
        specs, self.rules = MODELS[model]
        self.layout = CacheLayout(specs)
        capacity = max(capacity, self.layout.capacity_for_one(LONGEST, chunk=0))
        demand = Demand(LONGEST, max_running, budget, BLOCK * (retained or 0), states)
        blocks = self.layout.blocks(capacity, demand, BLOCK)
        self.cache = KVCacheManager(self.layout, blocks, BLOCK, retained, snapshots)
        self.snapshots = snapshots
        drafts *= self.rules.reversible
        self.scheduler = Scheduler(self.cache, budget, max_running, Speculation(drafts, rows=12))
        self.budget = budget
        self.memory = {pool: {} for pool in self.cache.pools}
        self.seen = Counter()
        self.live = set()

    def __enter__(self):
        """A block that becomes empty loses its contents, as if its next owner had already written to it."""
        empties = {kind: kind._empty for kind in (BlockPool, StatePool)}

        def wipe(pool, block):
            self.memory[pool].pop(block, None)
            empties[type(pool)](pool, block)

        self._patches = ExitStack()
        for kind in empties:
            self._patches.enter_context(patch.object(kind, "_empty", wipe))
        return self

    def __exit__(self, *_):
        self._patches.close()

    def add(self, id, prompt, answer, adapter=""):
        params = SamplingParams(max_tokens=answer, adapter_id=adapter)
        self.scheduler.add(Sequence(id, Request(list(prompt), params, []), self.rules))
        self.live.add(id)

    def abort(self, id):
        self.scheduler.remove(id)
        self.live.discard(id)

    def step(self, runs=True):
        """A step that does not run is scheduled and then dropped, as happens to most of it under probation."""
        before = {s: s.computed for s in (*self.scheduler.running.values(), *self.scheduler.waiting.values())}
        was_running = set(self.scheduler.running)
        work = self.scheduler.schedule()
        assert bool(work) == bool(self.live), "the scheduler stalled"
        self.seen["preempted"] += len(was_running & set(self.scheduler.waiting))
        self.seen["skipped"] += sum(max(s.computed - before[s], 0) for s in self.scheduler.running.values())
        self.seen["computed"] += sum(count for _, count in work)
        self._check_holdings()
        if not runs:
            return
        # As in a real step, every sequence writes before any reads.
        passes = [(s, s.tokens[: s.computed + count] + s.draft_tokens) for s, count in work]
        for s, tokens in passes:
            for memory, block, offset, value, is_new in self._slots(s, tokens):
                if is_new:
                    memory.setdefault(block, {})[offset] = value
        for s, tokens in passes:
            for memory, block, offset, value, _ in self._slots(s, tokens):
                assert memory.get(block, {}).get(offset) == value, "it read a freed block, or another's tokens"
        self._carry_states(passes)
        for s, count in work:
            self._finish(s, count)

    def run(self):
        for _ in range(4 * LONGEST * len(self.live)):
            self.step()
        assert not self.live

    def _slots(self, s, tokens):
        """Every slot that this pass reads, with the value that must be there and whether the pass writes it."""
        salt, prompt = s.request.params.adapter_id, s.encoder_length
        for spec, pool, table in self._tables(s):
            memory = self.memory[pool]
            if isinstance(spec, CrossKV):
                for place in range(prompt):
                    yield memory, table[place // BLOCK], place % BLOCK, ("encoded", *tokens[:prompt]), not s.computed
            elif not isinstance(spec, RecurrentState):
                first = max(s.computed - spec.window + 1, 0) if spec.window else prompt
                for position in range(first, len(tokens)):
                    block, offset = divmod(position - prompt, BLOCK)
                    yield memory, table[block], offset, (salt, *tokens[: position + 1]), position >= s.computed

    def _carry_states(self, passes):
        """A block holds one state. A pass reads its own before it writes, but others may have written by then."""
        written = set()
        for s, _ in passes:
            self._check_sources(s)
        for s, tokens in passes:
            for group, position, block in self.cache.saved_states(s):
                pool = self.cache.pools[self.layout.pool_of_group[group]]
                assert (pool, block) not in written, "two states went to one block"
                written.add((pool, block))
                for other, _ in passes:
                    assert other is s or self.cache.block_tables(other)[group] != [block], "it wrote what another reads"
                if position <= len(tokens):
                    self.memory[pool][block] = (s.request.params.adapter_id, *tokens[:position])

    def _check_sources(self, s):
        for spec, pool, table in self._tables(s):
            if isinstance(spec, RecurrentState) and s.computed:
                expected = (s.request.params.adapter_id, *s.tokens[: s.computed])
                assert self.memory[pool].get(table[0]) == expected, "it resumed from another state"

    def _tables(self, s):
        pools = [self.cache.pools[index] for index in self.layout.pool_of_group]
        return zip(self.layout.groups, pools, self.cache.block_tables(s), strict=True)

    def _check_holdings(self):
        """A pool's used blocks are exactly those that running sequences still need."""
        assert self.cache.snapshots <= self.snapshots
        meanings = {pool: {} for pool in self.cache.pools if isinstance(pool, BlockPool)}
        for s in self.scheduler.running.values():
            for spec, pool, table in self._tables(s):
                if pool not in meanings:
                    continue
                window = getattr(spec, "window", 0)
                first = max(s.computed - window + 1, 0) // BLOCK if window else 0
                self.seen["slid"] += first > 0
                if window:
                    assert (len(table) - first) * BLOCK < window + self.budget + 3 * BLOCK, "a window held too much"
                for place in range(first, len(table)):
                    whole = spec.shareable and (place + 1) * BLOCK < len(s.tokens)
                    meaning = (s.request.params.adapter_id, *s.tokens[: (place + 1) * BLOCK]) if whole else object()
                    self.seen["shared"] += table[place] in meanings[pool]
                    assert meanings[pool].setdefault(table[place], meaning) == meaning, "a block was shared wrongly"
        for pool, blocks in meanings.items():
            assert len(blocks) == pool.used, "a block was leaked, or freed while in use"
            assert all(0 <= block < pool.blocks for block in blocks)

    def _finish(self, s, count):
        s.computed += count
        if s.computed < len(s.tokens):
            return
        s.append(next_token(s.tokens))
        for draft in s.draft_tokens:
            self.seen["accepted" if draft == s.tokens[-1] else "rejected"] += 1
            if draft != s.tokens[-1]:
                break
            s.computed += 1
            s.append(next_token(s.tokens))
        assert s.generated <= s.request.params.max_tokens
        if s.generated == s.request.params.max_tokens:
            self.abort(s.id)


def prompt(number, length, common):
    """It begins as the made-up model would write, so that answers are shared too."""
    return [next_token(range(position)) if position < common else 10 + number for position in range(length)]


def play(simulation, events):
    with simulation:
        for number, event in enumerate(events):
            if event in ("step", "dropped step"):
                simulation.step(runs=event == "step")
            elif isinstance(event, int):
                simulation.abort(str(event))
            else:
                length, answer, common, adapter = event
                simulation.add(str(number), prompt(number, length, common), answer, adapter)
        simulation.run()
    for pool in simulation.cache.pools:
        assert pool.used == 0
        table = [pool.take() for _ in range(pool.blocks)] if isinstance(pool, StatePool) else []
        assert table or pool.grow(table, pool.blocks)
        assert sorted(table) == list(range(pool.blocks))
    return simulation.seen


ARRIVAL = st.tuples(st.integers(1, 35), st.integers(1, 20), st.sampled_from([0, 9, 21, 35]), st.sampled_from(["", "a"]))
STEP = st.sampled_from(["step"] * 5 + ["dropped step"])
EVENTS = st.lists(st.one_of(ARRIVAL, STEP, STEP, st.integers(0, 30)), min_size=5, max_size=50)


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=60)
@given(
    EVENTS,
    st.integers(1, 100),
    st.integers(1, 24),
    st.integers(1, 6),
    st.none() | st.integers(0, 20),
    st.integers(0, 4),
    st.integers(1, 16),
    st.integers(0, 8),
)
def test_no_block_is_leaked_shared_wrongly_or_read_after_it_was_freed(
    model, events, capacity, budget, max_running, retained, drafts, states, snapshots
):
    play(Simulation(model, capacity, budget, max_running, retained, drafts, states, snapshots), events)


@pytest.mark.parametrize(
    "model", ["window", "window and full", "two windows and two sizes", "window, full and two recurrent"]
)
def test_long_seeded_runs_meet_every_kind_of_event(model):
    """So the property above is not true merely because nothing happens."""
    seen = Counter()
    for seed in range(12):
        chance = random.Random(seed)
        events = []
        for number in range(150):
            arrival = chance.randint(1, 35), chance.randint(1, 20), chance.choice([0, 21, 35]), chance.choice(["", "a"])
            events += chance.choices([arrival, "step", chance.randint(0, number)], [1, 5, 2])
        seen += play(Simulation(model, chance.choice([16, 40, 90]), chance.choice([5, 16]), 6, 10, 3, 14, 8), events)
    assert all(seen[kind] > 10 for kind in ("preempted", "skipped", "shared", "slid", "accepted", "rejected")), seen


@pytest.mark.parametrize("model", ["window", "window and full", "two windows", "recurrent", "hybrid"])
@pytest.mark.parametrize("retained", [0, 999])
def test_requests_that_arrive_together_compute_a_prefix_longer_than_the_window_once(model, retained):
    with Simulation(model, budget=24, retained=retained) as simulation:
        for number in range(4):
            simulation.add(str(number), prompt(number, 50, common=33), answer=1)
        simulation.run()
    assert simulation.seen["computed"] == 4 * 50 - 3 * 32


@pytest.mark.parametrize(("model", "hit"), [("window", 48), ("window and full", 16)])
def test_a_long_sequence_leaves_its_start_and_its_last_window_in_a_small_prefix_cache(model, hit):
    """Full attention needs every block before a hit, so with it the next turn resumes only from the kept start."""
    first = prompt(0, 50, common=18)
    for later, skipped in ((prompt(1, 30, common=18), 16), ([*first, 7, 7], hit)):
        with Simulation(model, retained=4) as simulation:
            simulation.add("first", first, answer=1)
            simulation.run()
            simulation.add("later", later, answer=1)
            simulation.run()
        assert simulation.seen["skipped"] == skipped


def long_run(concurrent, retained, chunk):
    """A scheduler at a real model's sizes, Gemma 3's, with ample memory. `retained` is in tokens, or None for all."""
    layout = CacheLayout([PagedKV(1, 1, window=512), FULL])
    blocks = layout.blocks(10**7, Demand(32768, concurrent, chunk, retained), 32)
    cache = KVCacheManager(layout, blocks, 32, max(blocks) if retained is None else retained // 32)
    return Scheduler(cache, chunk, concurrent)


def submit(scheduler, tokens):
    sequence = Sequence(str(id(tokens)), Request(tokens, SamplingParams(max_tokens=99), []), SequenceRules())
    scheduler.add(sequence)
    return sequence


def prefill(scheduler, tokens, stays=False):
    """Runs until the prompt has its first token, and returns how many of its tokens were computed."""
    sequence, computed = submit(scheduler, tokens), 0
    while not sequence.generated:
        for each, count in scheduler.schedule():
            computed += count * (each is sequence)
            each.computed += count
            if not each.uncomputed:
                each.append(0)
    if not stays:
        scheduler.remove(sequence.id)
    return computed


@pytest.mark.parametrize(
    ("concurrent", "retained", "chunk", "chats", "length"),
    [
        (4, 100_000, 256, 3, 3000),
        (128, 100_000, 256, 10, 8000),
        (128, None, 4096, 16, 8000),
        (128, None, 4096, 40, 3000),
    ],
)
def test_chats_that_take_turns_each_resume_from_their_last_window(concurrent, retained, chunk, chats, length):
    scheduler = long_run(concurrent, retained, chunk)
    assert [prefill(scheduler, [chat] * length) for chat in range(chats)] == [length] * chats
    assert all(prefill(scheduler, [chat] * (length + 20)) <= 20 + 32 for chat in range(chats))


@pytest.mark.parametrize(("concurrent", "shared", "stays"), [(1, 1000, False), (128, 12_000, True)])
def test_a_second_question_on_a_long_text_computes_only_itself(concurrent, shared, stays):
    scheduler = long_run(concurrent, 4096, 256)
    prefill(scheduler, [1] * shared + [2] * 400, stays)
    assert prefill(scheduler, [1] * shared + [3] * 400) <= 400 + 32


@pytest.mark.parametrize(("concurrent", "chunk"), [(2, 256), (31, 4096)])
def test_a_short_request_overtakes_long_prompts_in_a_window(concurrent, chunk):
    scheduler = long_run(concurrent, 0, chunk)
    for number in range(concurrent - 1):
        submit(scheduler, [number] * 8000)
    short = submit(scheduler, [99] * 20)
    work = dict(scheduler.schedule())
    assert (work[short], sum(work.values())) == (20, chunk)
