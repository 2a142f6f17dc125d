import itertools

import pytest
import torch

from tests.support import tiny
from tests.support.engine import LocalEngine
from trireme import LoadError, RequestError, host

[PROMPT] = tiny.prompts(9)


@pytest.fixture(scope="module")
def engine(llama):
    return LocalEngine(llama.folder)


@pytest.fixture(scope="module")
def answer(llama):
    return tiny.greedy(llama.model, PROMPT, 24)[0]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_same_bits_alone_batched_chunked_and_preempted(tmp_path, dtype):
    tiny.llama(tmp_path, max_position_embeddings=64, rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    prompts = tiny.prompts(5, 150, 31, 32, 1, 64, 90)
    each = [{"temperature": n % 3 * 0.6, "seed": n, "top_p": 0.9, "repetition_penalty": 1.1} for n in range(7)]
    fields = {"max_tokens": 70, "ignore_eos": True, "return_prompt_log_probs": True}
    roomy = LocalEngine(tmp_path, dtype=dtype)
    alone = [roomy.generate([prompt], **fields, **own)[0] for prompt, own in zip(prompts, each, strict=True)]
    assert roomy.generate(prompts, each, **fields) == alone
    tight = LocalEngine(tmp_path, dtype=dtype, max_batch_total_tokens=256, max_batch_prefill_tokens=13)
    assert tight.generate(prompts, each, **fields) == alone
    assert max(sum(count for _, count in step) for step in tight.steps) == 13
    assert sum(start == 0 for step in tight.steps for start, _ in step) > len(prompts), "nothing was preempted"
    assert tight.engine.load().cache_usage == 0


def test_prompt_log_probabilities(llama, engine):
    [prompt] = tiny.prompts(300)
    [output] = engine.generate([prompt], max_tokens=1, return_prompt_log_probs=True)
    expected = tiny.scores(llama.model, prompt)
    torch.testing.assert_close(torch.tensor(output.prompt_logprobs), expected, rtol=0, atol=2e-4)


def test_repetition_penalty_and_bad_words_match_transformers(llama, engine, answer):
    [output] = engine.generate([PROMPT], max_tokens=60, repetition_penalty=1.7)
    assert output.token_ids == tiny.greedy(llama.model, PROMPT, 60, repetition_penalty=1.7)[0]
    tokenizer = tiny.byte_level_tokenizer()
    runs = [answer[i : i + n] for n in (2, 1) for i in range(20)]
    for length in (1, 2):
        run = next(ids for ids in runs if len(ids) == length and tokenizer.encode(tokenizer.decode(ids)) == ids)
        word = tokenizer.decode(run)
        banned = [tokenizer.encode(word), tokenizer.encode(" " + word.lstrip())]
        [output] = engine.generate([PROMPT], max_tokens=24, bad_words=[word])
        assert output.token_ids == tiny.greedy(llama.model, PROMPT, 24, bad_words_ids=banned)[0] != answer


def test_end_id_min_tokens_and_ignore_eos(llama, engine, answer):
    end = answer[3]
    each = [{}, {"ignore_eos": True}, {"min_tokens": 10}, {"min_length": 3}]
    ended, ignored, delayed, allowed = engine.generate([PROMPT] * 4, each, max_tokens=24, end_id=end)
    assert (ended.token_ids, ended.finish_reason) == (answer[:4], "eos_token")
    assert (ignored.token_ids, ignored.finish_reason) == (answer, "length")
    assert delayed.token_ids == tiny.greedy(llama.model, PROMPT, 24, eos_token_id=[0, end], min_new_tokens=10)[0]
    assert allowed == ended


def test_stop_token_ids_outlast_ignore_eos_and_yield_to_min_tokens(llama, engine, answer):
    stops = [answer[3], answer[7]]
    each = [{"ignore_eos": True}, {"min_tokens": 10}]
    ended, delayed = engine.generate([PROMPT] * 2, each, max_tokens=24, stop_token_ids=stops)
    assert (ended.token_ids, ended.finish_reason) == (answer[:4], "eos_token")
    assert delayed.token_ids == tiny.greedy(llama.model, PROMPT, 24, eos_token_id=[0, *stops], min_new_tokens=10)[0]


def test_cached_tokens_are_those_that_another_request_computed(llama):
    engine = LocalEngine(llama.folder, max_batch_total_tokens=256, max_batch_prefill_tokens=13)
    prompt, *others = tiny.prompts(70, 30, 30, 120)
    outputs = [*engine.generate([prompt] * 2, max_tokens=2), *engine.generate([prompt[:40]], max_tokens=2)]
    assert [output.cached_tokens for output in outputs] == [0, 64, 32]
    # The long prompt is preempted while it is computed, and then resumes from its own blocks.
    outputs = engine.generate(others, max_tokens=100, ignore_eos=True)
    assert [output.cached_tokens for output in outputs] == [0, 0, 0]


@pytest.mark.parametrize("place", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_eos_is_taken_from_every_place(tmp_path, answer, place):
    token = tiny.byte_level_tokenizer().convert_ids_to_tokens(answer[5])
    values = {"eos_token": token} if "tokenizer" in place else {"eos_token_id": [1, answer[5], 9999]}
    tiny.llama(tmp_path).edit(place, **values)
    [output] = LocalEngine(tmp_path).generate([PROMPT], max_tokens=24)
    assert (output.token_ids, output.finish_reason) == (answer[: answer.index(answer[5]) + 1], "eos_token")


def test_only_ids_that_the_tokenizer_knows_are_generated(tmp_path):
    tiny.llama(tmp_path, vocab_size=2 * tiny.VOCABULARY)
    outputs = LocalEngine(tmp_path).generate([PROMPT] * 2, [{}, {"temperature": 5}], max_tokens=100, ignore_eos=True)
    assert max(id for output in outputs for id in output.token_ids) < tiny.VOCABULARY


def test_the_default_max_tokens_fills_the_position_table(tmp_path):
    checkpoint = tiny.gpt2(tmp_path)
    [output] = LocalEngine(tmp_path).generate([PROMPT], ignore_eos=True)
    assert output.token_ids == tiny.greedy(checkpoint.model, PROMPT, 128 - len(PROMPT), eos_token_id=None)[0]


def test_a_nan_fails_only_its_own_request(tmp_path, answer):
    checkpoint = tiny.llama(tmp_path)
    checkpoint.model.model.embed_tokens.weight.data[1] = torch.nan
    checkpoint.model.save_pretrained(tmp_path)
    engine = LocalEngine(tmp_path)
    spoiled, beside = engine.generate([[5, 1] * 20, PROMPT], max_tokens=24)
    assert "--dtype" in spoiled.error
    assert beside.token_ids == answer
    assert engine.generate([PROMPT], max_tokens=24) == [beside], "the NaN stayed in a reused block"


def test_the_cache_fits_the_memory_and_lowers_the_limits(llama, monkeypatch, caplog):
    block = 2 * 2 * 32 * 2 * 16 * 4  # Layers, K and V, tokens, KV heads, head size, bytes.
    left = itertools.cycle([2**30, 8 * block])  # Before and after the weights are loaded.
    monkeypatch.setattr(host, "available_memory", lambda: next(left))
    engine = LocalEngine(llama.folder)
    assert "a request may have 128 tokens, not 512" in caplog.text
    assert len(engine.generate([PROMPT], ignore_eos=True)[0].token_ids) == 128 - len(PROMPT)
    with pytest.raises(RequestError, match="max_total_tokens is 128"):
        engine.generate([PROMPT], max_tokens=200)
    with pytest.raises(LoadError, match=r"256 tokens. Lower --max-batch-total-tokens"):
        LocalEngine(llama.folder, max_batch_total_tokens=512)
