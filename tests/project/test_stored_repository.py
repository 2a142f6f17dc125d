"""A model repository that an earlier release generated is still served, unchanged.

repository_5c96d4a/ is what that commit's `trireme build --model-id trireme-tests/tiny-llama` wrote. Never edit or
regenerate it. The id is on no Hub: the test puts a tiny model under it into an offline cache.
"""

import json
import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http

from tests.support import tiny
from tests.support.server import TRIREME, Server, tensors
from trireme.client import Client
from trireme.config.request import SamplingParams

REPOSITORY = Path(__file__).with_name("repository_5c96d4a")
COMMIT = "a" * 40


@pytest.fixture(scope="module")
def server(llama, tmp_path_factory):
    cache = tmp_path_factory.mktemp("hub")
    cached = cache / "models--trireme-tests--tiny-llama"
    shutil.copytree(llama.folder, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    with Server.repository(REPOSITORY, env=os.environ | {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": "1"}) as server:
        yield server


@pytest.fixture(scope="module")
def gateway(server):
    with Server.start([TRIREME, "gateway", "--triton", f"127.0.0.1:{server.grpc_port}"], "Ready:") as gateway:
        yield gateway


def test_a_repository_from_5c96d4a_gives_transformers_tokens(llama, server):
    tokenizer, text = tiny.byte_level_tokenizer(), "The quick brown fox"
    tokens, logprobs = tiny.greedy(llama.model, tokenizer.encode(text), 20, eos_token_id=None)
    fields = {"text_input": text, "max_tokens": 20, "ignore_eos": True, "return_log_probs": True}
    streamed = server.stream(**fields, stream=True).finish()
    with tritonclient.http.InferenceServerClient(f"127.0.0.1:{server.http_port}") as client:
        unary = client.infer("ensemble_unary", tensors(tritonclient.http, fields))
    with closing(Client(f"127.0.0.1:{server.grpc_port}")) as client:
        [ours] = client.generate(SamplingParams(**fields))

    assert (streamed.joined("output_ids"), streamed.finish_reason) == (tokens, "length")
    assert streamed.text == tokenizer.decode(tokens, skip_special_tokens=True)
    assert unary.as_numpy("output_ids").tolist() == [tokens]
    assert unary.as_numpy("text_output")[0, 0].decode() == streamed.text
    np.testing.assert_allclose(unary.as_numpy("output_log_probs")[0], logprobs, atol=5e-4)
    assert (ours.token_ids, ours.text) == (tokens, streamed.text)


def test_behind_the_gateway_it_has_the_fields_that_it_does_not_declare(llama, gateway):
    [prompt] = tiny.prompts(40)
    tokens = tiny.greedy(llama.model, prompt, 20, eos_token_id=None)[0]
    body = {"prompt": prompt, "temperature": 0, "stop_token_ids": [tokens[3]], "return_token_ids": True}
    for cached in (0, 32):
        answer = gateway.call("/v1/completions", body)[1]
        assert answer["choices"][0]["token_ids"] == tokens[: tokens.index(tokens[3]) + 1]
        assert answer["usage"]["prompt_tokens_details"] == {"cached_tokens": cached}
    assert gateway.call("/detokenize", {"tokens": tokens})[1]["prompt"] == tiny.byte_level_tokenizer().decode(tokens)


def test_behind_the_gateway_it_calls_tools(gateway):
    schema = {"type": "object", "properties": {"days": {"enum": [3]}}, "required": ["days"]}
    tool = {"type": "function", "function": {"name": "tide", "parameters": schema}}
    body = {"messages": [{"role": "user", "content": "Go on."}], "tools": [tool], "tool_choice": tool}
    [choice] = gateway.call("/v1/chat/completions", body | {"chat_template_kwargs": {"unused": 1}})[1]["choices"]
    [call] = choice["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("tide", {"days": 3})
