"""Whatever a client sends straight to `llm` or `detokenizer` is served or refused, and harms nothing."""

import json
import math
import queue
import random
from contextlib import closing
from copy import deepcopy

import msgspec
import numpy as np
import pytest
import tritonclient.grpc

from tests.support.calls import TOOLS
from trireme.backend import door
from trireme.backend.wire import ChangeAdapters, Heartbeat, Open, Refusal, Reply, StatusQuery, Tokenized
from trireme.config.callers import AdapterUpdate
from trireme.config.options import ModelOptions
from trireme.config.request import Limits, Request, SamplingParams
from trireme.preflight.setup import prepare

TENSORS = {"llm": "request", "detokenizer": "progress"}
STRANGER = "0" * 16 + ":" + "0" * 32  # The id of a request of an `llm` that has stopped.
ODD_VALUES = {
    bool: [True, False],
    int: [-1, 0, 1, 20, 10**6, 2**31, 2**64 - 1, -(2**63)],
    float: [math.nan, math.inf, -math.inf, -1.0, 0.0, 1e-320, 1e-45, 3e38, 1e300],
    str: ["", " ", "\0", "é" * 5000, "{", "start: (", "unary", "gateway", "status", "CANCELLED", "required"],
    list: [[], [[]], [""], [-1], [2**40], [[5], []], [[5] * 3000], ["a"] * 300, [5] * 3],
    dict: [{}, {"": {}}, {5: math.nan}, {-1: 1.0}, {2**40: 1.0}, {"f": {"x": []}}, {"f": {"": ["colour"]}}],
}
ANY_VALUE = [None, b"\xff", *(value for values in ODD_VALUES.values() for value in values)]


def tokenized(banned=(), bias=None, start=None, **fields):
    return Tokenized(Request([5, 6], SamplingParams(max_tokens=4, **fields), list(banned), bias or {}), **start or {})


class Direct:
    """One gRPC stream, on which the inner models are called."""

    def __init__(self, server):
        self._results = queue.SimpleQueue()
        self._client = tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{server.grpc_port}")
        self._client.start_stream(lambda result, error: self._results.put(error or result))

    def call(self, model, message):
        """The messages that `llm` gave for the detokenizer, and the error if there was one."""
        data = np.frombuffer(msgspec.msgpack.encode(message), np.uint8)[None]
        tensor = tritonclient.grpc.InferInput(TENSORS[model], data.shape, "UINT8").set_data_from_numpy(data)
        self._client.async_stream_infer(model, [tensor], enable_empty_final_response=True)
        messages = []
        while not isinstance(result := self._results.get(timeout=60), Exception):
            if (progress := result.as_numpy("progress")) is not None:
                messages.append(msgspec.msgpack.decode(progress.tobytes()))
            if result.get_response().parameters["triton_final_response"].bool_param:
                return messages, ""
        return messages, result.message()

    def close(self):
        self._client.stop_stream(cancel_requests=True)
        self._client.close()


def places(value):
    """Each container in a message, with each of its keys. A long list is represented by its first item."""
    keys = value if isinstance(value, dict) else range(min(len(value), 1)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


def mutated(message, chance):
    """Mostly with values of the right type, as these get furthest."""
    message = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
    for _ in range(chance.choice([1, 1, 2, 3])):
        # By container first, so that the many sampling fields do not crowd out the rest.
        found = list(places(message))
        container = chance.choice(list({id(each): each for each, _ in found}.values()))
        key = chance.choice([key for each, key in found if each is container])
        values = ODD_VALUES.get(type(container[key]), ANY_VALUE) if chance.random() < 0.9 else ANY_VALUE
        container[key] = deepcopy(chance.choice(values))
    return message


def valid_messages(server):
    setup = prepare(ModelOptions.parse({"model_id": server.call("/info")[1]["model_id"]}))
    chat = {"messages": json.dumps([{"role": "user", "content": "Hi"}]), "tools": json.dumps(TOOLS)}
    guide = {"guided_decoding_guide_type": "regex", "guided_decoding_guide": "[a-z]+"}
    rules = {"bad_words": ["a b"], "stop_words": ["zz"], "stop_token_ids": [9], "logit_bias": '{"7": 1}'}
    requests = [
        {"text_input": "Hi", "temperature": 1.0, "top_logprobs": 2, "min_tokens": 1, **rules},
        {"text_input": "Hi", "stream": True, **guide},
        chat | {"tool_choice": "required"},
        chat | {"tool_choice": "auto", "thinking_token_budget": 1, **guide},
    ]
    tokenizer = setup.tokenizer()
    params = [SamplingParams.parse({"max_tokens": 4, **fields}) for fields in requests]
    return [Tokenized(tokenizer.tokenize(each, setup.limits)) for each in params]


def test_seeded_mutations_of_every_message_are_served_or_refused(agent):
    chance, requests, outcomes = random.Random(17), valid_messages(agent), []
    expected = agent.generate(text_input="Hi", max_tokens=8)
    to_llm = [*requests * 4, StatusQuery(), Reply("a"), ChangeAdapters(AdapterUpdate("load", "a", "/nowhere"))]
    to_detokenizer = [Heartbeat(STRANGER, ""), Refusal("No.", "INVALID_ARG", ""), Open(STRANGER, requests[0])]
    with closing(Direct(agent)) as direct:
        for _ in range(200):
            message = mutated(chance.choice(to_llm), chance)
            replies, error = direct.call("llm", message)
            assert not error or "Call the model ensemble" in error or "lora_" in error, (message, error)
            kind = replies[0]["type"] if replies else "error"
            outcomes.append(kind)
            if kind == "Refusal":
                code = "UNAVAILABLE" if message.get("vocabulary") else "INVALID_ARG"  # That is another build's.
                assert replies[0]["error_code"] == code, (message, replies)
            elif kind == "Open":  # Its tokens are waiting, and are now read by a request that need not be the same.
                start = mutated(replies[0]["start"], chance) if chance.random() < 0.5 else replies[0]["start"]
                _, error = direct.call("detokenizer", replies[0] | {"start": start})
                assert "failed" not in error and "killing" not in error, (message, start, error)
        for _ in range(50):
            direct.call("detokenizer", mutated(chance.choice([*to_detokenizer, Reply("a")]), chance))
    assert min(map(outcomes.count, ("Open", "Refusal", "error"))) > 15
    assert agent.generate(text_input="Hi", max_tokens=8) == expected
    assert agent.metric("engine_restarts_total") == 0


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (tokenized(banned=[[5], []]), "a sequence of no tokens"),
        (tokenized(banned=[[5] * 2000] * 300), "may make 524288 tokens"),
        (tokenized(bias={5: math.nan}), "from -100 to 100"),
        (tokenized(bias={5: -math.inf}), "from -100 to 100"),
    ],
    ids=["empty", "many", "nan", "inf"],
)
def test_llm_refuses_rules_that_the_engine_cannot_take(agent, message, words):
    with closing(Direct(agent)) as direct:
        [refusal], _ = direct.call("llm", message)
    assert (refusal["error_code"], words in refusal["error"]) == ("INVALID_ARG", True)


@pytest.mark.parametrize(
    ("model", "message", "words"),
    [
        ("llm", tokenized(start={"validation_seconds": math.nan}), "validation_seconds is nan"),
        ("llm", tokenized(banned=[[]] * 513), "length <= 512"),
        ("llm", tokenized(text_input="Hi"), "still has text_input"),
        ("llm", ChangeAdapters(AdapterUpdate("load", "a", "b\0")), "no NUL"),
        ("detokenizer", Heartbeat("a:b", ""), "no such id"),
        ("detokenizer", Open(STRANGER, Tokenized(Request([], SamplingParams(), []))), "is empty"),
        ("detokenizer", Open(STRANGER, Tokenized(Request([-1], SamplingParams(), []))), "holds token -1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_message_is_a_400(agent, model, message, words):
    status, body = agent.post(f"{model}/generate", {TENSORS[model]: list(msgspec.msgpack.encode(message))})
    assert (status, words in body["error"]) == (400, True), body


def test_a_huge_part_is_refused_in_words_that_reach_the_gateway():
    huge = tokenized(bias=dict.fromkeys(range(400_000), 1.0), start={"caller": "gateway"})
    with pytest.raises(door.BadMessageError, match="logit_bias may take 4194304 bytes") as caught:
        door.read_for_llm(msgspec.msgpack.encode(huge))
    assert caught.value.caller == "gateway"
    with pytest.raises(door.BadMessageError, match="logit_bias may take"):
        door.read_for_detokenizer(msgspec.msgpack.encode(Open(STRANGER, huge)), Limits(9, 9, 9))


def test_fields_reach_the_engine_as_the_tokenizer_would_give_them():
    message = door.read_for_llm(msgspec.msgpack.encode(tokenized(stop_words=("", "a"), temperature=1e-320)))
    assert message == tokenized(stop_words=("a",))
