"""A request's tokens and log-probabilities do not depend on how the engine came by them."""

import pytest

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.engine import LocalEngine
from tests.support.forms import FORMS
from tests.support.same_bits import computed, draft_from
from trireme.sampling.ngram import NgramProposer

FIELDS = {"max_tokens": 50, "ignore_eos": True, "top_logprobs": 2}
[PREFIX, *ENDINGS] = tiny.prompts(100, 1, 28, 5, 40, 3, 60)
PROMPTS = [PREFIX + ending for ending in ENDINGS] + [PREFIX[:64], PREFIX[:33], [7]]
EACH = [{"temperature": n % 3 * 0.4, "seed": n, "repetition_penalty": 1 + n % 2 / 5} for n in range(len(PROMPTS))]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
def test_alone_batched_chunked_cached_preempted_and_speculated(llama, monkeypatch, quantize, shards):
    def engine(**flags):
        return LocalEngine(llama.folder, dtype="bfloat16", quantize=quantize, num_shard=shards, **flags)

    plain = engine(prefix_cache_tokens=0)
    alone = [plain.generate([prompt], **FIELDS, **own)[0] for prompt, own in zip(PROMPTS, EACH, strict=True)]
    sharing = engine()
    assert sharing.generate(PROMPTS, EACH, **FIELDS) == alone
    assert computed(plain) - computed(sharing) == 5 * 96 + 32 + 32, "requests that came together computed it twice"
    assert sharing.generate(PROMPTS, EACH, **FIELDS) == alone
    tight = engine(max_batch_total_tokens=256, max_batch_prefill_tokens=13, prefix_cache_tokens=32)
    assert tight.generate(PROMPTS, EACH, **FIELDS) == alone
    assert computed(tight) > sum(map(len, PROMPTS)) + 49 * len(PROMPTS) - 5 * 96 - 64, "nothing was computed again"
    draft_from(monkeypatch, PROMPTS, alone)
    for flags in ({}, {"max_batch_total_tokens": 256}):
        guessing = engine(speculate=5, **flags)
        assert guessing.generate(PROMPTS, EACH, **FIELDS) == alone
        assert guessing.engine.load().cache_usage == 0
    guessing.steps.clear()
    assert guessing.generate(PROMPTS[:1], **FIELDS, **EACH[0]) == alone[:1]
    assert len(guessing.steps) < 20


def test_a_later_turn_reuses_the_answer_but_an_adapter_and_a_scored_prompt_do_not(llama, tmp_path):
    engine = LocalEngine(llama.folder, lora_adapters={"a": adapt(llama, tmp_path).folder})
    [first] = engine.generate([PREFIX], **FIELDS)
    for fields, start in (({}, 128), ({"adapter_id": "a"}, 0), ({"return_prompt_log_probs": True}, 0)):
        engine.steps.clear()
        engine.generate([[*PREFIX, *first.token_ids, 5]], max_tokens=1, **fields)
        assert engine.steps == [[(start, 151 - start)]]


@pytest.mark.parametrize("form", ["flan", "mamba", "phi3 longrope", "gemma3", "bloom"])
def test_other_kinds_of_state(tmp_path, monkeypatch, form):
    folder, prompts, fields = (
        FORMS[form](tmp_path).folder,
        [PREFIX[:n] for n in (20, 33, 70)],
        FIELDS | {"max_tokens": 20},
    )
    expected = LocalEngine(folder, prefix_cache_tokens=0).generate(prompts, **fields)
    draft_from(monkeypatch, [p + [1] * (form == "flan") for p in prompts], expected)
    engine = LocalEngine(folder, speculate=3)
    assert engine.generate(prompts, **fields) == engine.generate(prompts, **fields) == expected
    assert (len(engine.steps) < 30) == (form != "phi3 longrope")


def test_a_stop_among_accepted_guesses_ends_the_answer(llama, monkeypatch):
    [whole] = LocalEngine(llama.folder).generate([PREFIX], max_tokens=12)
    draft_from(monkeypatch, [PREFIX], [whole])
    [output] = LocalEngine(llama.folder, speculate=8).generate([PREFIX], max_tokens=12, end_id=whole.token_ids[2])
    assert (output.token_ids, output.finish_reason) == (whole.token_ids[:3], "eos_token")


def test_a_longer_match_earns_a_longer_guess():
    text, proposer = list(range(20)), NgramProposer()
    guesses = [proposer.propose([*text, 99, *text[:count]], 4) for count in (2, 3, 4, 9)]
    assert guesses == [[], [3], [4, 5], [9, 10, 11, 12]]
