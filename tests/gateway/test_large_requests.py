"""Large requests are refused at their limits, and within them are answered as small ones are."""

import asyncio
import json
import threading

import msgspec
import pytest
from pydantic import ValidationError

from trireme.backend.gateway_wire import PackedDetails, PackedResponse
from trireme.config.request import Limits, SamplingParams
from trireme.gateway import app, events, http
from trireme.gateway.arrivals import Arrivals
from trireme.gateway.dialects.sampling import streamed_if_large
from trireme.gateway.errors import GatewayError
from trireme.text.details import TokenDetail, TokenLogprob
from trireme.text.lanes import Lanes


def bodies(model=http.Body):
    return [model, *(each for child in model.__subclasses__() for each in bodies(child))]


def containers(schema):
    if isinstance(schema, dict):
        yield from [schema] * (schema.get("type") in ("list", "dict"))
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        yield from containers(part)


def test_every_list_in_every_body_stops_at_its_first_bad_item():
    found = [each for model in bodies() for each in containers(model.__pydantic_core_schema__)]
    assert len(found) > 50
    assert all(each["fail_fast"] for each in found)
    with pytest.raises(ValidationError) as caught:
        app.CompletionRequest.model_validate_json(json.dumps({"prompt": [{}] * 1000}))
    assert caught.value.error_count() == 4, "one for each form that a prompt may have"


def namespace(functions, description):
    tools = [{"type": "function", "name": f"f{number}"} for number in range(functions)]
    return {"type": "namespace", "name": "n", "description": description, "tools": tools}


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/v1/completions", {"prompt": [{}] * 400_000}, 413, "100000 objects and arrays"),
        ("/invocations", {"messages": [[]] * 400_000}, 413, "100000 objects and arrays"),
        ("/v1/messages", {"messages": [{}] * 400_000}, 413, "100000 objects and arrays"),
        ("/v1/completions", {"prompt": "a", "guided_choice": ["!" * 300_000]}, 400, "262144 characters together"),
        (
            "/v1/completions",
            {"prompt": ["a"] * 60, "logit_bias": dict.fromkeys(range(100_000), 1)},
            400,
            "Ask for at most 28 answers",
        ),
        ("/v1/responses", {"input": "a", "tools": [namespace(20, "a" * 900_000)]}, 400, "repeats its namespace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_a_request_is_refused(agent, path, body, status, words):
    got, answer = agent.call(path, body)
    assert (got, words in str(answer)) == (status, True), answer


def test_brackets_in_an_agent_s_text_do_not_count(agent):
    code = 'f({"a\\\\": ["\\"", {}]})\\' * 40_000
    _, whole = agent.call("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": code}]})
    _, empty = agent.call("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": ""}]})
    assert whole["input_tokens"] - empty["input_tokens"] == agent.call("/tokenize", {"prompt": code})[1]["count"]


def test_a_long_text_s_tokens_cover_it_and_decode_to_it(agent):
    text = "Fair winds to you. 你好 " * 1000
    _, tokens = agent.call("/tokenize", {"inputs": text})
    ids = [token["id"] for token in tokens]
    assert "".join({token["start"]: token["text"] for token in tokens}.values()) == text
    assert agent.call("/tokenize", {"prompt": text})[1]["tokens"] == ids
    assert agent.call("/detokenize", {"tokens": ids}) == (200, {"prompt": text})


def test_a_long_prompt_is_scored_as_its_beginning_alone_is(agent):
    def scored(length, **fields):
        body = {"prompt": list(range(40, 240)) * length, "max_tokens": 0, "echo": True, "logprobs": 5}
        status, answer = agent.call("/v1/completions", body | {"prompt_logprobs": 5} | fields)
        assert status == 200, answer
        if fields:
            answer = json.loads(answer.partition("\n")[0].removeprefix("data: "))
        return answer["choices"][0]

    short, long = scored(1), scored(5)
    assert long == scored(5, stream=True)
    assert (len(long["prompt_logprobs"]), long["prompt_logprobs"][:200]) == (1000, short["prompt_logprobs"])
    for name, column in long["logprobs"].items():
        assert (len(column), column[:200]) == (1000, short["logprobs"][name])


def test_samples_that_are_tokenized_once_keep_their_own_seeds_and_prompts(agent):
    def ids(prompts, **fields):
        body = {"prompt": prompts, "max_tokens": 8, "temperature": 1000, "guided_regex": "[a-z]{8}"}
        _, answer = agent.call("/v1/completions", body | {"return_token_ids": True} | fields)
        return [(choice["prompt_token_ids"], choice["token_ids"]) for choice in answer["choices"]]

    together = ids(["a", "b"], n=3, seed=5)
    assert together == [ids(prompt, seed=seed)[0] for prompt in "ab" for seed in (5, 6, 7)]
    assert len({str(each) for each in together}) == 6


def test_only_large_work_leaves_the_event_loop():
    async def main():
        return [await http.rendering(items, threading.get_ident) for items in (10, 100_000)]

    assert [thread == threading.get_ident() for thread in asyncio.run(main())] == [True, False]


def test_details_are_the_same_after_packing_and_joining():
    top = [TokenLogprob(1, "", False, -2.0, bytes=[240])]
    tokens = [TokenDetail(id, "a", False, -1.0, top) for id in range(1000)]
    packed = PackedDetails.of(tokens[:700]) + PackedDetails.of([]) + PackedDetails.of(tokens[700:])
    packed = msgspec.msgpack.decode(msgspec.msgpack.encode(packed), type=PackedDetails)
    assert (list(packed), packed.logprobs) == (tokens, 2000)


@pytest.mark.parametrize("count", [0, 1, 128, 129, 1000])
def test_a_list_in_pieces_is_the_same_json(count):
    assert json.loads(bytes(http.json_list([number] for number in range(count)))) == [[n] for n in range(count)]


def test_an_unstreamed_response_ends_its_request_at_the_limit():
    sent = []

    async def stream():
        while True:
            sent.append(events.Text(len(sent), "", prompt=PackedDetails((), 1_000_000)))
            yield sent[-1:]

    with pytest.raises(GatewayError, match="4000000 log-probabilities"):
        asyncio.run(events.collect(stream()))
    assert len(sent) == 5


@pytest.mark.parametrize(
    ("max_tokens", "alternatives", "expected"),
    [(None, 20, True), (30_000, 20, True), (100, 20, False), (None, 0, False)],
)
def test_an_answer_with_many_alternatives_comes_from_triton_in_pieces(max_tokens, alternatives, expected):
    params = SamplingParams(max_tokens=max_tokens, top_logprobs=alternatives)
    assert streamed_if_large(params, Limits(999_999, 1_000_000, 10)).stream is expected


def test_a_backlog_lets_other_tasks_run():
    async def main():
        arrivals, turns = Arrivals(), []
        for choice in range(100):
            arrivals.put(choice, PackedResponse(new_tokens=1))
        asyncio.get_running_loop().call_soon(turns.append, "other")
        for _ in range(100):
            turns.append((await arrivals.get())[0])
        return turns

    assert asyncio.run(main()).index("other") < 20


def test_one_request_takes_one_thread_and_large_ones_leave_the_small_theirs():
    lanes, release, memos = Lanes(list), threading.Event(), []

    def blocked(memo):
        release.wait(60)
        memo.append(len(memo))
        memos.append(memo)

    for _ in range(3):
        lanes.submit(blocked, lane="small", group="many samples")
        lanes.submit(lambda _: release.wait(60), lane="large")
    passed = threading.Event()
    lanes.submit(lambda _: passed.set(), lane="small")
    try:
        assert passed.wait(30)
    finally:
        release.set()
        lanes.close()
    assert memos == [[0, 1, 2]] * 3
