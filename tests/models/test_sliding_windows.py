"""Sliding-window layers free their old blocks, and the answers stay transformers' own."""

import pytest
import torch

from tests.support import tiny
from tests.support.engine import LocalEngine, assert_agree
from tests.support.fallback import use_fallback
from tests.support.same_bits import computed, draft_from
from trireme import LoadError
from trireme.config.options import ModelOptions
from trireme.config.request import Request, SamplingParams
from trireme.engine.messages import Submit
from trireme.models.cache import cache_bytes
from trireme.preflight.check import check
from trireme.preflight.setup import prepare

PARAMS = {"max_tokens": 40, "ignore_eos": True}
CONTEXT = 16384
MODELS = {
    "every layer": ("mistral", {"sliding_window": 6}),
    "every other layer": ("gemma2", {"sliding_window": 6}),
    "a window of several blocks": ("gemma3_text", {"sliding_window": 70}),
    "on the fallback": ("cohere2", {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}),
}


@pytest.fixture(autouse=True)
def cohere2_on_the_fallback(monkeypatch):
    use_fallback(monkeypatch, "cohere2")


def watch_peak(engine):
    """Returns a list that holds the most blocks that each pool has had in use."""
    cache, schedule = engine.engine.scheduler.cache, engine.engine.scheduler.schedule
    peak = [0] * len(cache.pools)

    def watched(spent):
        work = schedule(spent)
        peak[:] = [max(most, pool.used) for most, pool in zip(peak, cache.pools, strict=True)]
        return work

    engine.engine.scheduler.schedule = watched
    return peak


@pytest.fixture(scope="module", params=MODELS)
def checkpoint(request, tmp_path_factory):
    family, settings = MODELS[request.param]
    return tiny.model(tmp_path_factory.mktemp(family), family, **settings)


@pytest.mark.parametrize("kernels", ["auto", "reference"])
def test_chunks_of_four_give_transformers_tokens(checkpoint, kernels):
    prompts = tiny.prompts(3, 45, 170)
    expected = [tiny.greedy(checkpoint.model, prompt, PARAMS["max_tokens"], eos_token_id=None) for prompt in prompts]
    engine = LocalEngine(checkpoint.folder, kernels=kernels, max_batch_prefill_tokens=4, prefix_cache_tokens=0)
    assert_agree(engine.generate(prompts, **PARAMS), expected)

    peak = watch_peak(engine)
    engine.generate(prompts[2:], **PARAMS)
    for pool, blocks in zip(engine.rank.model.cache_layout.pools, peak, strict=True):
        assert blocks == {0: 7, 6: 2, 70: 4}[pool.spec.window]  # Its 209 tokens lie in 7 blocks.


@pytest.mark.parametrize("model", list(MODELS)[:3])
def test_the_bits_are_the_same_cached_preempted_speculated_and_resumed(tmp_path, monkeypatch, model):
    family, settings = MODELS[model]
    tiny.model(tmp_path, family, **settings)
    prefix, *endings = tiny.prompts(130, 1, 28, 60, 5)
    prompts = [prefix + ending for ending in endings] + tiny.prompts(29, 30, 31, 28, 27, 26, seed=1)
    plain = LocalEngine(tmp_path, prefix_cache_tokens=0)
    alone = [plain.generate([prompt], **PARAMS)[0] for prompt in prompts]

    sharing = LocalEngine(tmp_path)
    assert sharing.generate(prompts, **PARAMS) == alone
    assert computed(plain) - computed(sharing) == 3 * 128
    sharing.steps.clear()
    sharing.generate([prompts[2] + alone[2].token_ids + [5]], max_tokens=1)
    assert sharing.steps == [[(224, 7)]], "a chat's next turn did not resume from its last whole block"

    tight = LocalEngine(tmp_path, max_batch_total_tokens=256, max_batch_prefill_tokens=13, prefix_cache_tokens=0)
    assert tight.generate(prompts, **PARAMS) == alone
    assert computed(tight) > computed(plain), "nothing was preempted"

    # After a restart, a new engine is given the tokens that the old one had sent.
    request = Request(prompts[2], SamplingParams(**PARAMS), [])
    plain.engine.submit(Submit("resumed", request, generated=alone[2].token_ids[:25]))
    resumed = []
    while not plain.engine.idle:
        resumed += [update.token.id for update in plain.engine.step()]
    assert resumed == alone[2].token_ids[25:]

    draft_from(monkeypatch, prompts, alone)
    for flags in ({"max_batch_total_tokens": 256}, {}):
        drafting = LocalEngine(tmp_path, speculate=5, **flags)
        assert drafting.generate(prompts, **PARAMS) == alone
        assert drafting.engine.load().cache_usage == 0
    drafting.steps.clear()
    assert drafting.generate(prompts[:1], **PARAMS) == alone[:1]
    assert len(drafting.steps) < 20


def test_a_nan_in_a_reused_block_does_not_reach_the_sequence_that_freed_it(tmp_path):
    checkpoint = tiny.model(tmp_path, "mistral", sliding_window=6)
    checkpoint.model.model.embed_tokens.weight.data[1] = torch.nan
    checkpoint.model.save_pretrained(tmp_path)
    [prompt] = tiny.prompts(40)
    engine = LocalEngine(tmp_path, max_batch_total_tokens=64, prefix_cache_tokens=0)
    [alone] = engine.generate([prompt], max_tokens=20, ignore_eos=True)
    # The second request has to wait for the first one's first block.
    beside, spoiled = engine.generate([prompt, [5, 1] * 20], max_tokens=20, ignore_eos=True)
    assert (beside, "No token has a finite score" in spoiled.error) == (alone, True)


def long_mistral(folder, window):
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    return tiny.model(folder, "mistral", sliding_window=window, max_position_embeddings=CONTEXT, **sizes).folder


def test_a_window_of_64_needs_under_a_tenth_of_the_cache(tmp_path):
    reported, allocated, held = {}, {}, {}
    for window in (64, None):
        folder = long_mistral(tmp_path / str(window), window)
        reported[window] = check(prepare(ModelOptions(str(folder)))).memory.cache_for_one_request
        engine = LocalEngine(folder)
        model = engine.rank.model
        allocated[window] = cache_bytes(model.cache_layout, engine.rank.blocks, model.kernels, model.group)
        peak = watch_peak(engine)
        [output] = engine.generate(tiny.prompts(CONTEXT - 4), ignore_eos=True)
        assert len(output.token_ids) == 4
        [held[window]] = peak
    print(reported, allocated, held)
    assert held[None] == CONTEXT // 32
    for size in (reported, allocated, held):
        assert 0 < size[64] < size[None] / 10


def test_a_cache_smaller_than_the_context_is_enough_only_with_a_window(tmp_path, caplog):
    flags = {"max_batch_total_tokens": 64, "max_total_tokens": 1000}
    folder, prompts = long_mistral(tmp_path / "window", 64), tiny.prompts(900, 300)
    assert LocalEngine(folder, **flags).generate(prompts, **PARAMS) == LocalEngine(folder).generate(prompts, **PARAMS)
    assert caplog.text.count("long prompts will be computed slowly. Give it 320 tokens") == 1
    for cache, default_limit in ((64, 64), (64 + 4096, CONTEXT)):
        assert prepare(ModelOptions(str(folder), max_batch_total_tokens=cache)).limits.max_total_tokens == default_limit
    with pytest.raises(LoadError, match="cannot hold one request"):
        LocalEngine(long_mistral(tmp_path / "full", None), **flags)
