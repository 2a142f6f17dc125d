"""OpenAI's routes, through its own client."""

import json
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import torch

from tests.support import tiny
from tests.support.adapters import adapt
from tests.support.server import Server

CHAT = [{"role": "user", "content": "What is the weather in Paris?"}]
PLACE = {"type": "object", "properties": {"city": {"$ref": "#/$defs/name"}}, "required": ["city"]}
PLACE["$defs"] = {"name": {"type": "string", "maxLength": 12}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PLACE}} for name in ("weather", "time")]
[PROMPT] = tiny.prompts(12)


@pytest.fixture(scope="module")
def client(smollm2):
    return openai.OpenAI(base_url=smollm2.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    return adapt(llama, tmp_path_factory.mktemp("sql"))


@pytest.fixture(scope="module")
def small(llama, adapter):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    flags = ["--lora-adapters", f"sql={adapter.folder}", "--chat-template", template]
    with Server.serve("--model-id", llama.folder, *flags) as server:
        yield openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def test_a_chat_gets_triton_s_text(smollm2, client):
    expected = smollm2.generate(messages=json.dumps(CHAT), max_tokens=12, return_log_probs=True)
    fields = {"model": "tgi", "temperature": 0, "max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    parts = [{"role": "user", "content": [{"type": "text", "text": CHAT[0]["content"]}]}]
    whole = client.chat.completions.create(messages=parts, **fields)
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.model) == (
        expected["text_output"],
        "length",
        tiny.SMOLLM2,
    )
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected["output_log_probs"])
    assert all(len(token.top_logprobs) == 2 for token in choice.logprobs.content)
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (expected["num_input_tokens"], 12)
    with client.chat.completions.stream(messages=CHAT, stream_options={"include_usage": True}, **fields) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks[:-1]) == expected["text_output"]
    assert [token for chunk in chunks[:-1] for token in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert (chunks[-1].usage, chunks[-1].choices, chunks[-2].choices[0].finish_reason) == (whole.usage, [], "length")


def test_completions_get_triton_s_text_for_each_prompt_and_sample(smollm2, client):
    prompts, fields = ["Once upon", "One, two,"], {"max_tokens": 6, "temperature": 0.9}
    expected = [smollm2.generate(text_input=text, seed=seed, **fields) for text in prompts for seed in (7, 8)]
    fields |= {"model": tiny.SMOLLM2, "prompt": prompts, "n": 2, "seed": 7}
    whole, streamed = client.completions.create(**fields), [""] * 4
    for chunk in client.completions.create(**fields, stream=True, echo=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert [choice.text for choice in whole.choices] == [answer["text_output"] for answer in expected]
    assert streamed == [prompts[choice.index // 2] + choice.text for choice in whole.choices]
    assert whole.usage.prompt_tokens == sum(answer["num_input_tokens"] for answer in expected[::2])
    stopped = client.completions.create(model="tgi", prompt="1, 2, 3, 4,", temperature=0, stop="7").choices[0]
    assert (stopped.text, stopped.finish_reason) == (" 5, 6, ", "stop")


def test_an_echo_scores_the_prompt_as_transformers_does(llama, small):
    for count in (0, 1):
        [choice] = small.completions.create(model="tgi", prompt=PROMPT, max_tokens=count, echo=True, logprobs=1).choices
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (len(scores), scores[0], tops[0]) == (len(PROMPT) + count, None, None)
        assert scores[1:12] == pytest.approx(tiny.scores(llama.model, PROMPT).tolist(), abs=2e-4)
        best = llama.model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1).amax(1)
        assert [max(top.values()) for top in tops[1:12]] == pytest.approx(best.tolist(), abs=2e-4)


def test_an_adapter_is_a_model(llama, adapter, small):
    assert [model.id for model in small.models.list()] == [str(llama.folder), "sql"]
    assert small.models.retrieve("sql").id == "sql"
    for name, model in (("sql", adapter.model), ("tgi", llama.model), (llama.folder.name, llama.model)):
        fields = {"max_tokens": 8, "temperature": 0, "logprobs": 0, "extra_body": {"ignore_eos": True}}
        [choice] = small.completions.create(model=name, prompt=PROMPT, **fields).choices
        expected = tiny.greedy(model, PROMPT, 8, eos_token_id=None)[1]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=5e-4)
    with pytest.raises(openai.NotFoundError, match=r"no model .*sq.*Use one of"):
        small.completions.create(model="sq", prompt="Hi")


def test_a_given_template_and_a_bias(small):
    [id] = tiny.byte_level_tokenizer().encode("z")
    answer = small.chat.completions.create(model="tgi", messages=CHAT, max_tokens=3, logit_bias={id: 100})
    assert answer.choices[0].message.content == "zzz"
    assert answer.usage.prompt_tokens == len(tiny.byte_level_tokenizer().encode(CHAT[0]["content"]))


def test_a_response_format_parses(small):
    class Weather(pydantic.BaseModel):
        sky: Literal["clear", "grey"]
        degrees: int = pydantic.Field(ge=-40, le=50)

    answer = small.chat.completions.parse(model="tgi", messages=CHAT, response_format=Weather, n=3)
    assert [type(choice.message.parsed) for choice in answer.choices] == [Weather] * 3


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "time"}}])
def test_a_forced_tool_call_parses_streamed_and_not(client, choice):
    fields = {"model": "tgi", "messages": CHAT, "tools": TOOLS, "tool_choice": choice, "top_p": 0, "stop": "}"}
    with client.chat.completions.stream(**fields) as stream:
        answers = [stream.get_final_completion().choices[0], client.chat.completions.create(**fields).choices[0]]
    assert [(answer.finish_reason, answer.message.content) for answer in answers] == [("tool_calls", None)] * 2
    [(name, arguments)] = {(c.function.name, c.function.arguments) for a in answers for c in a.message.tool_calls}
    assert name in (("weather", "time") if choice == "required" else ("time",))
    jsonschema.validate(json.loads(arguments), PLACE)


def test_a_tool_s_result_reaches_a_template_that_knows_no_tools(smollm2):
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "Sunny"}]
    body = {"messages": CHAT + turns, "tools": TOOLS, "tool_prompt": "Be brief."}
    text = smollm2.call("/chat_tokenize", body)[1]["templated_text"]
    assert "Sunny\n---\nBe brief." in text
    assert all(part in text for part in ('{"name": "time"', '"arguments": {"city": "Paris"}}<', "returned: Sunny"))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": ""}]}]}, "takes only text"),
        ({"n": 17}, "n may be 16"),
        ({"max_tokens": 0}, "max_tokens must be at least 1"),
        ({"logit_bias": {"99999": 1}}, "logit_bias holds token 99999"),
        ({"tool_choice": "required"}, "tools has no such function"),
        ({"tool_choice": "f", "tools": [{"function": {"name": "f", "parameters": {"not": {}}}}]}, "tools cannot"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, "json_schema needs"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 3}}}},
            "response_format cannot",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("stream", [False, True])
def test_mistakes_are_400(client, fields, words, stream):
    with pytest.raises(openai.BadRequestError, match=words):
        client.chat.completions.create(**{"model": "tgi", "messages": CHAT, "stream": stream, **fields})
