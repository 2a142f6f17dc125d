"""Real checkpoints through a real tritonserver, against transformers in float32."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import tiny

STORY = "The fleet left harbour at dawn, and the rowers kept time to the piper. "
PROMPTS = [
    "Once upon a time",
    "def fibonacci(n):",
    "1, 2, 3,",
    "The capital of France is",
    "你好，世界",
    "A",
    "Q: What is a trireme?\nA:",
    "🚀🚀🚀",
    *(STORY * repeats + "Then" for repeats in (1, 2, 3, 4, 5, 7, 9, 20)),  # The last takes two steps or more.
]
COUNTS = [4 + 5 * number % 13 for number in range(16)]


@pytest.fixture(scope="module", params=[tiny.SMOLLM2, tiny.GPT2])
def oracle(request):
    model = AutoModelForCausalLM.from_pretrained(request.param, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(request.param)
    cases = zip(PROMPTS, COUNTS, strict=True)
    return request.param, tokenizer, [tiny.greedy(model, tokenizer.encode(prompt), count) for prompt, count in cases]


@pytest.mark.parametrize("shards", [1, 2, 3])
def test_greedy_tokens_equal_transformers(triton, oracle, shards):
    model_id, tokenizer, expected = oracle
    requests = [
        {"text_input": prompt, "max_tokens": count, "stream": number % 2 == 0, "return_log_probs": True}
        for number, (prompt, count) in enumerate(zip(PROMPTS, COUNTS, strict=True))
    ]
    with triton.serve(model_id, dtype="float32", num_shard=shards) as server:
        assert len(server.ranks()) == shards
        alone = {number: server.stream(**requests[number]).finish() for number in (0, 4, 15)}
        started = [server.stream(**request) for request in requests]
        together = [stream.finish() for stream in started]
    for stream, (tokens, logprobs) in zip(together, expected, strict=True):
        assert stream.joined("output_ids") == tokens
        assert stream.joined("output_log_probs") == pytest.approx(logprobs, abs=1e-3)
        assert stream.text == tokenizer.decode(tokens, skip_special_tokens=True)
    for number, stream in alone.items():
        for output in ("output_ids", "output_log_probs"):
            assert stream.joined(output) == together[number].joined(output)
