"""--generation-config auto, on every route. The oracle is the same request with the checkpoint's values spelt out."""

import json
import os

import pytest

from tests.support import tiny
from tests.support.server import Server, run
from trireme import LLM
from trireme.config.sampling_defaults import SamplingDefaults
from trireme.gateway.dialects.tgi.schema import Parameters

FILE = {"temperature": 5.0, "top_k": 2, "repetition_penalty": 1.25}
PROMPT = f"user: Row{tiny.byte_level_tokenizer().eos_token}assistant:"
CASES = [{}, {"top_k": 0}, {"temperature": 1.0}, {"temperature": 0.0}, {"repetition_penalty": 1.0}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tiny.llama(tmp_path_factory.mktemp("llama")).folder
    (folder / "generation_config.json").write_text(json.dumps(FILE | {"do_sample": True}))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server.serve("--model-id", folder, env=os.environ | {"GENERATION_CONFIG": "auto"}) as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    texts = [server.generate(text_input=PROMPT, max_tokens=20, seed=1, **FILE | case)["text_output"] for case in CASES]
    assert len(set(texts)) == len(CASES)
    return texts


def test_a_field_that_is_set_overrides_that_field_alone(server, expected):
    for case, text in zip(CASES, expected, strict=True):
        fields = {"seed": 1, "max_tokens": 20, **case}
        assert server.generate(text_input=PROMPT, **fields)["text_output"] == text
        assert server.post("ensemble_unary/generate", {"text_input": PROMPT, **fields})[1]["text_output"] == text
        assert server.call("/v1/completions", {"prompt": PROMPT, **fields})[1]["choices"][0]["text"] == text
        body = {"messages": [{"role": "user", "content": "Row"}], **fields}
        assert server.call("/v1/chat/completions", body)[1]["choices"][0]["message"]["content"] == text
        body = {"inputs": PROMPT, "parameters": {"seed": 1, "max_new_tokens": 20, **case}}
        assert server.call("/generate", body)[1]["generated_text"] == text


def test_the_responses_and_messages_apis(server, expected):
    """They take no seed. But with top_k 1, only the checkpoint's repetition penalty decides the answer."""
    body = {"model": "tgi", "messages": [{"role": "user", "content": "Row"}], "max_tokens": 20, "top_k": 1}
    assert server.call("/v1/messages", body)[1]["content"][0]["text"] == expected[3]
    answer = server.call("/v1/responses", {"input": "Row", "max_output_tokens": 20, "temperature": 0})[1]
    assert answer["output"][0]["content"][0]["text"] == expected[3]
    greedy = server.generate(text_input=PROMPT, max_tokens=20, temperature=0.0, repetition_penalty=1.0)
    assert greedy["text_output"] != expected[3]


def test_the_command_line_and_the_llm_class(folder, server, expected):
    command = ["generate", PROMPT, "--seed", 1, "--max-tokens", 20, "--grpc-port", server.grpc_port]
    for flags, text in (([], expected[0]), (["--temperature", 0], expected[3])):
        assert run(*command, *flags).stdout == (text + "\n").replace("\r\n", "\n").replace("\r", "\n")
    with LLM(folder, generation_config="auto") as llm:
        assert [llm.generate(PROMPT, max_tokens=20, seed=1, **case)[0].text for case in CASES] == expected


def test_the_start_says_what_applies(server):
    assert "requests default to generation_config.json's temperature 5, top_k 2" in server.log


@pytest.mark.parametrize(
    ("file", "given", "temperature"),
    [
        ({"temperature": 0.5}, {"do_sample": False}, None),
        ({"temperature": 0.5}, {"do_sample": False, "top_p": 0.9}, 0.5),
        ({"temperature": 1.0}, {}, 1),
        ({"temperature": 0.0, "top_k": 2}, {}, None),
        ({"temperature": 0.0, "top_k": 2}, {"do_sample": True}, 1),
        ({"top_k": 2}, {}, None),
    ],
)
def test_tgi_s_do_sample(file, given, temperature):
    parameters = Parameters(**given)
    parameters.apply_defaults(SamplingDefaults(**file))
    assert (parameters.temperature if parameters.is_sampled else None) == temperature
