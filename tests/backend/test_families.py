"""Each family through a real tritonserver."""

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from tests.support import tiny
from tests.support.forms import FORMS, family
from tests.support.server import wait_for

TINY = [
    "old bloom",
    "falcon 40B",
    "gpt_bigcode",
    "old gpt_neox",
    "mistral",
    "qwen2",
    "qwen3",
    "phi3",
    "gemma",
    "gemma2",
]
TINY += ["gemma3", "original mamba"]
TASKS = [
    "translate English to German: The house is wonderful, and the garden behind it is full of old trees.",
    "translate English to French: How old are you?",
    "summarize: " + "The fleet left harbour at dawn, and the rowers kept time to the piper all day long. " * 15,
    "What is the colour of the sky?",
]


@pytest.mark.parametrize(
    "save",
    [*map(FORMS.get, TINY), family("jetmoe", num_local_experts=3, intermediate_size=96, kv_channels=12)],
    ids=[*TINY, "experts on the fallback"],
)
def test_a_tiny_model_streams_transformers_tokens(triton, tmp_path, save):
    checkpoint, prompts = save(tmp_path), tiny.prompts(3, 40, 17)
    with triton.serve(tmp_path) as server:
        streams = [server.stream(input_ids=prompt, max_tokens=12, ignore_eos=True, stream=True) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert (
                stream.finish().joined("output_ids") == tiny.greedy(checkpoint.model, prompt, 12, eos_token_id=None)[0]
            )


def test_opt_fills_its_32_positions_exactly(triton, tmp_path):
    checkpoint, [prompt] = tiny.model(tmp_path, "opt", max_position_embeddings=32), tiny.prompts(10)
    with triton.serve(tmp_path) as server:
        expected = tiny.greedy(checkpoint.model, prompt, 22, eos_token_id=None)[0]
        assert server.generate(input_ids=prompt, ignore_eos=True)["output_ids"] == expected
        assert server.generate(input_ids=[5] * 31, max_tokens=1)["num_output_tokens"] == 1
        for request in ({"input_ids": prompt, "max_tokens": 23}, {"input_ids": [5] * 32}):
            assert server.post("ensemble/generate", request)[0] == 400


@pytest.mark.parametrize("model_id", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_t5_streams_transformers_text_with_requests_joining(triton, model_id):
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(model_id), AutoTokenizer.from_pretrained(model_id)
    expected = [tiny.greedy(model, tokenizer.encode(task), 40)[0] for task in TASKS]  # While the cores are free.
    with triton.serve(model_id) as server:
        running = server.stream(text_input=TASKS[0], max_tokens=2000, ignore_eos=True, stream=True)
        running.next()
        streams = []
        for task in TASKS:  # Each joins once the one before is decoding.
            streams.append(server.stream(text_input=task, max_tokens=40, stream=True))
            streams[-1].next()
        for tokens, stream in zip(expected, streams, strict=True):
            assert stream.finish().joined("output_ids") == tokens
            assert stream.text == tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        assert streams[0].text.count(" ") > 5
        wait_for(lambda: server.metric("requests_running") == 1)
        running.cancel()
        status, body = server.post("ensemble/generate", {"text_input": "Hi", "return_prompt_log_probs": True})
        assert (status, "encoder-decoder" in body["error"]) == (400, True)
