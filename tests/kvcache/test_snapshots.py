"""Where snapshots of a recurrent state are taken and how long they are kept, at a real block size."""

import random

import pytest

from trireme.config.request import Request, SamplingParams
from trireme.kvcache.layout import CacheLayout, Demand
from trireme.kvcache.manager import KVCacheManager
from trireme.kvcache.specs import PagedKV, RecurrentState
from trireme.scheduler.scheduler import Scheduler
from trireme.scheduler.sequence import Sequence, SequenceRules

LAYERS = {"hybrid": [RecurrentState(1, 1), PagedKV(1, 1)], "recurrent": [RecurrentState(1, 1)]}
every_model = pytest.mark.parametrize("model", LAYERS)


class Server:
    def __init__(self, model="hybrid", retained=4096, snapshots=16, states=None):
        layout = CacheLayout(LAYERS[model])
        blocks = layout.blocks(10**6, Demand(32768, 8, 256, retained, states or 8 + snapshots), 32)
        self.cache = KVCacheManager(layout, blocks, 32, retained // 32, snapshots)
        self._scheduler = Scheduler(self.cache, 256, 8)
        self._random = random.Random(0)

    def text(self, length):
        return [self._random.randrange(1000) for _ in range(length)]

    def answer(self, prompts, length=1):
        """Returns each prompt with its answer, and how many of each prompt's tokens were computed."""
        params = SamplingParams(max_tokens=length)
        sequences = [Sequence(str(n), Request(each, params, []), SequenceRules()) for n, each in enumerate(prompts)]
        for sequence in sequences:
            self._scheduler.add(sequence)
        while work := self._scheduler.schedule():
            for sequence, count in work:
                sequence.advance(count)
                if not sequence.uncomputed:
                    sequence.append(*self.text(1))
                if sequence.generated == length:
                    self._scheduler.remove(sequence.id)
        return [each.tokens for each in sequences], [each.prompt_length - each.cached_tokens for each in sequences]

    def computed(self, prompt):
        return self.answer([prompt])[1][0]


@every_model
@pytest.mark.parametrize("history", ["as it was", "trimmed", "without its reasoning"])
def test_each_turn_of_three_chats_computes_its_new_tokens_and_at_most_40_more(model, history):
    server = Server(model, retained=8192)
    lengths = random.Random(1)
    prompts = [server.text(100) for _ in range(3)]
    wholes, _ = server.answer(prompts, 50)
    for _ in range(20):
        kept = {"as it was": wholes, "trimmed": [whole[:-8] for whole in wholes]}.get(history)
        kept = kept or [prompt[:-4] for prompt in prompts]
        new = lengths.randint(1, 60)
        prompts = [tokens + server.text(new) for tokens in kept]
        wholes, computed = server.answer(prompts, lengths.randint(9, 70))
        assert max(computed) <= new + 40


@every_model
def test_a_prefix_that_was_seen_twice_is_reused(model):
    server = Server(model)
    prefix = server.text(100)
    assert [server.computed(prefix + server.text(200)) for _ in range(4)] == [300, 300, 204, 204]


@every_model
def test_requests_that_arrive_together_wait_for_one_snapshot_of_their_prefix(model):
    server = Server(model)
    prefix = server.text(1000)
    assert server.answer([prefix + server.text(300) for _ in range(8)])[1] == [1300] + [1300 - 992] * 7


@every_model
def test_a_long_answer_leaves_only_its_last_snapshots(model):
    server = Server(model)
    server.answer([server.text(50)], 1000)
    assert server.cache.snapshots == 2


@every_model
@pytest.mark.parametrize("limit", [{"snapshots": 3}, {"states": 4}])
def test_the_least_recently_used_snapshot_goes_first(model, limit):
    server = Server(model, **limit)
    first, second, third, fourth = (server.text(50) for _ in range(4))
    assert [*map(server.computed, (first, second, third, first, fourth))] == [50, 50, 50, 18, 50]
    assert server.cache.snapshots == 3
    assert [*map(server.computed, (first, third, second))] == [18, 18, 50]


@every_model
def test_a_system_prompt_s_snapshot_outlasts_those_of_the_requests_that_use_it(model):
    server = Server(model, retained=16384)
    prefix = server.text(100)
    bursts = [server.answer([prefix + server.text(60 + n) for n in range(8)], 70)[1] for _ in range(4)]
    assert bursts[1:] == [[64 + n for n in range(8)]] * 3


@every_model
def test_snapshots_that_were_once_popular_keep_only_a_quarter_of_the_budget(model):
    server = Server(model, snapshots=4)
    old = [server.text(50) for _ in range(4)]
    for text in old:
        assert [server.computed(text) for _ in range(3)] == [50, 18, 18]
    new = [server.text(50) for _ in range(3)]
    assert [*map(server.computed, new * 2 + old[3:])] == [50, 50, 50, 18, 18, 18, 18]


def test_a_snapshot_is_evicted_with_its_blocks():
    server = Server(retained=128)
    for _ in range(5):
        server.computed(server.text(80))
    assert server.cache.snapshots == 2


def test_a_text_longer_than_the_prefix_cache_is_resumed_where_that_ends():
    server = Server(retained=128)
    text = server.text(500)
    assert [server.computed(text) for _ in range(3)] == [500, 500, 500 - 128]


def test_without_a_budget_nothing_is_shared():
    server = Server(snapshots=0)
    assert server.answer([server.text(100)] * 2)[1] == [100, 100]
