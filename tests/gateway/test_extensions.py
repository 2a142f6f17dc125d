"""vLLM's extensions of OpenAI's routes. The `agent` model says "Fair winds to you." unless a cue chooses otherwise."""

import asyncio
import json

import openai
import pytest
import torch
import transformers

from tests.support import agent as scripts
from tests.support import tiny
from trireme.gateway.dialects.openai.chat_prompt import chat_prompt
from trireme.gateway.dialects.openai.requests import ChatRequest

CHAT = [{"role": "user", "content": "Go on."}]
PORT = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}


@pytest.fixture(scope="module")
def client(agent):
    return openai.OpenAI(base_url=agent.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def tokenizer(agent):
    return transformers.AutoTokenizer.from_pretrained(agent.call("/info")[1]["model_id"])


def chat(client, content="Go on.", extra=None, **fields):
    """The whole answer, after checking that the streamed one is the same."""
    fields |= {"model": "tgi", "messages": [{"role": "user", "content": content}], "extra_body": extra}
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields) as stream:
        [streamed] = stream.get_final_completion().choices
    [choice] = whole.choices
    assert (streamed.message.role, streamed.message.content) == ("assistant", choice.message.content)
    assert streamed.finish_reason == choice.finish_reason
    return whole


def said(completion):
    return completion.choices[0].message.content


def test_the_role_is_in_the_first_chunk_only(client):
    chunks = client.chat.completions.create(model="tgi", messages=CHAT, n=2, stream=True)
    roles = [(chunk.choices[0].index, chunk.choices[0].delta.role) for chunk in chunks]
    assert sorted(pair for pair in roles if pair[1] is not None) == [(0, "assistant"), (1, "assistant")]


def test_each_token_of_an_emoji_has_its_own_bytes(client):
    fields = {"logprobs": True, "top_logprobs": 1}
    whole = chat(client, "@rower", **fields)
    chunks = client.chat.completions.create(
        model="tgi", messages=[{"role": "user", "content": "@rower"}], stream=True, **fields
    )
    tokens = whole.choices[0].logprobs.content
    assert said(whole) == "🚣"
    assert [token.bytes for token in tokens[:3]] == [[240, 159], [154], [163]]
    assert [token.top_logprobs[0].bytes for token in tokens[:3]] == [[240, 159], [154], [163]]
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.content] == tokens


def test_stops(client, tokenizer):
    assert said(chat(client, stop="ds t")) == "Fair win"
    assert said(chat(client, stop="ds t", extra={"include_stop_str_in_output": True})) == "Fair winds t"
    stops = {"stop_token_ids": [tokenizer.convert_tokens_to_ids("Ġto")]}
    assert said(chat(client, extra=stops)) == "Fair winds"
    assert said(chat(client, extra=stops | {"include_stop_str_in_output": True})) == "Fair winds to"


def test_bad_words(client):
    answer = client.chat.completions.create(model="tgi", messages=CHAT, max_tokens=5, extra_body={"bad_words": ["."]})
    assert said(answer).startswith("Fair winds to you")
    assert "." not in said(answer)


@pytest.mark.parametrize(
    ("name", "value", "answers"),
    [
        ("choice", ["a.b (c)|\\d", "/é\n🚣"], {"a.b (c)|\\d", "/é\n🚣"}),
        ("choice", ["Foul", "Fair winds"], {"Fair winds"}),
        ("regex", "oars?", {"oar", "oars"}),
        ("grammar", 'root ::= "row"', {"row"}),
        ("json", {"enum": [170]}, {"170"}),
        ("json", '{"enum": [170]}', {"170"}),
    ],
)
def test_vllm_s_constraints(client, name, value, answers):
    for extra in ({f"guided_{name}": value}, {"structured_outputs": {name: value}}):
        assert said(chat(client, temperature=0, extra=extra)) in answers
        assert (
            client.completions.create(model="tgi", prompt="Go", extra_body=extra, max_tokens=30).choices[0].text
            in answers
        )


def test_token_ids(client, tokenizer):
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    answer = tokenizer.convert_tokens_to_ids(["Fair", "Ġwinds", "Ġto", "Ġyou", ".", "<|im_end|>"])
    fields = {"model": "tgi", "extra_body": {"return_token_ids": True, "return_tokens_as_token_ids": True}}
    whole = client.chat.completions.create(messages=CHAT, logprobs=True, **fields)
    assert (whole.prompt_token_ids, whole.choices[0].token_ids) == (prompt, answer)
    assert [token.token for token in whole.choices[0].logprobs.content] == [f"token_id:{id}" for id in answer]
    chunks = list(client.chat.completions.create(messages=CHAT, stream=True, **fields))
    assert (chunks[0].prompt_token_ids, [id for chunk in chunks for id in chunk.choices[0].token_ids]) == (
        prompt,
        answer,
    )
    [choice] = client.completions.create(prompt=prompt, **fields).choices
    assert (choice.prompt_token_ids, choice.token_ids) == (prompt, answer)


def test_truncate_prompt_tokens(client):
    def kept(prompt, count):
        extra = {"truncate_prompt_tokens": count, "return_token_ids": True}
        return (
            client.completions.create(model="tgi", prompt=prompt, max_tokens=scripts.CONTEXT - 40, extra_body=extra)
            .choices[0]
            .prompt_token_ids
        )

    assert kept("Row on", 2) == list(b"on")
    assert kept("a" * 10 + "b" * 40, -1) == list(b"b" * 40)


def test_cached_tokens(client):
    first, second = (client.completions.create(model="tgi", prompt="Cache " * 12, n=2).usage for _ in range(2))
    assert (first.prompt_tokens, first.prompt_tokens_details.cached_tokens) == (72, 0)
    assert (second.prompt_tokens, second.prompt_tokens_details.cached_tokens) == (72, 64)
    assert second.completion_tokens_details.reasoning_tokens == 0


def test_prompt_logprobs_are_transformers(agent, client, tokenizer):
    model = transformers.AutoModelForCausalLM.from_pretrained(tokenizer.name_or_path)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    prompt += tokenizer.convert_tokens_to_ids(["Fair", "Ġwinds"])
    extra = {"prompt_logprobs": 2}
    [choice] = client.completions.create(model="tgi", prompt=prompt, logprobs=0, extra_body=extra).choices
    first, *scored = choice.prompt_logprobs
    assert first is None
    ours = [place[str(id)]["logprob"] for place, id in zip(scored, prompt[1:], strict=True)]
    torch.testing.assert_close(torch.tensor(ours), tiny.scores(model, prompt), rtol=1e-3, atol=1e-3)
    assert (scored[-1][str(prompt[-1])]["rank"], scored[-1][str(prompt[-1])]["decoded_token"]) == (1, " winds")
    assert {len(place) for place in scored} == {2, 3}
    assert (choice.logprobs.tokens[0], len(choice.logprobs.top_logprobs[0])) == (" to", 1)
    assert chat(client, extra=extra).prompt_logprobs == choice.prompt_logprobs[:-2]


def test_render_gives_the_prompt_s_tokens(agent, tokenizer):
    function = {"name": "row", "description": "Rows.", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    expected = {"token_ids": tokenizer.apply_chat_template(CHAT, tools, add_generation_prompt=True, return_dict=False)}
    assert agent.call("/v1/chat/completions/render", {"messages": CHAT, "tools": tools}) == (200, expected)
    body = {"input": CHAT, "tools": [{"type": "function", **function}]}
    assert agent.call("/v1/responses/render", body) == (200, expected)
    assert agent.call("/v1/chat/completions/render", {"messages": []})[0] == 400


def test_tokenize_and_detokenize(agent, tokenizer):
    text = "Row 🚣<|im_end|>"
    ids = tokenizer.encode(text)
    expected = {"count": len(ids), "max_model_len": scripts.CONTEXT, "tokens": ids, "token_strs": None}
    assert agent.call("/tokenize", {"prompt": text}) == (200, expected)
    spelt = agent.call("/tokenize", {"prompt": text, "return_token_strs": True})[1]["token_strs"]
    assert spelt == tokenizer.convert_ids_to_tokens(ids)
    assert agent.call("/detokenize", {"tokens": ids}) == (200, {"prompt": text})
    assert agent.call("/detokenize", {"tokens": []}) == (200, {"prompt": ""})
    for body, words in (({"tokens": [10**6]}, "tokens holds token 1000000"), ({"tokens": [-1]}, "tokens must be at")):
        status, error = agent.call("/detokenize", body)
        assert (status, words in error["error"]) == (422, True)
    assert "one of inputs, prompt and messages" in agent.call("/tokenize", {})[1]["error"]


def test_add_special_tokens_and_documents_reach_the_tokenizer():
    request = {"messages": CHAT, "add_special_tokens": True, "documents": [{"text": "Oars"}]}
    chat = ChatRequest.model_validate(request | {"chat_template_kwargs": {"cite": True}})
    params = asyncio.run(chat_prompt(None, chat))  # Only images need the service.
    assert params.add_special_tokens
    assert json.loads(params.chat_template_kwargs) == {"cite": True, "documents": [{"text": "Oars"}]}


def test_tools_reach_the_template_as_they_were_written(agent, tokenizer):
    tools = [{"function": {"strict": True, "parameters": PORT, "name": "tide"}, "type": "function"}]
    expected = tokenizer.apply_chat_template(CHAT, tools=tools, add_generation_prompt=True, return_dict=False)
    assert agent.call("/tokenize", {"messages": CHAT, "tools": tools})[1]["tokens"] == expected
    from_tgi = [{"function": {"name": "tide", "description": None, "arguments": PORT}}]
    text = agent.call("/chat_tokenize", {"messages": CHAT, "tools": from_tgi})[1]["templated_text"]
    assert json.dumps({"type": "function", "function": {"name": "tide", "parameters": PORT}}) in text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"use_beam_search": True}, "use_beam_search is not supported"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids is not supported"),
        ({"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        ({"echo": True}, "echo is not supported"),
        ({"modalities": ["text", "audio"]}, "modalities is not supported"),
        ({"web_search_options": {}}, "web_search_options is not supported"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag is not supported"),
        ({"guided_regex": "a", "response_format": {"type": "json_object"}}, "guided_regex and response_format"),
        ({"guided_regex": "("}, "guided_regex cannot"),
        ({"guided_choice": []}, "guided_choice"),
        ({"stop_token_ids": [10**6]}, "stop_token_ids holds token"),
        ({"stop_token_ids": [2**70]}, "stop_token_ids must be"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens must be at least 1"),
        ({"reasoning_effort": "much"}, "reasoning_effort must be one of"),
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools.0.type"),
        ({"tools": [3]}, "tools.0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_obeyed_is_refused_by_name(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        client.chat.completions.create(model="tgi", messages=CHAT, extra_body=fields)


def test_neutral_values_are_accepted(client):
    neutral = {"use_beam_search": False, "length_penalty": 1.0, "echo": False, "modalities": ["text"], "audio": None}
    neutral |= {"truncation_side": "left", "structured_outputs": {}, "thinking_token_budget": -1, "top_k": -1}
    assert said(chat(client, extra=neutral)) == "Fair winds to you."
