"""Chats through OpenAI's client, whole and streamed."""

import json

import openai


def client_of(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


def summary(completion):
    [choice] = completion.choices
    message = choice.message
    assert message.role == "assistant"
    assert all(call.id for call in message.tool_calls or ())
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    reasoning_tokens = completion.usage.completion_tokens_details.reasoning_tokens
    return getattr(message, "reasoning_content", None), message.content, calls, choice.finish_reason, reasoning_tokens


def chat(client, content, **fields):
    """The reasoning, the content, the calls and the finish reason, which must be the same whole and streamed."""
    fields |= {"model": "tgi", "messages": [{"role": "user", "content": content}], "temperature": 0}
    whole = summary(client.chat.completions.create(**fields))
    with client.chat.completions.stream(stream_options={"include_usage": True}, **fields) as stream:
        assert summary(stream.get_final_completion()) == whole
    return whole[:-1]
