"""Real clients and agent frameworks run one tool loop of three turns, whole and streamed.

The model thinks and calls `tide`; thinks, speaks and calls `clock`; and then thinks and answers.
The frameworks take seconds to import, so only the worker that runs these tests imports them.
"""

import asyncio
import json

import anthropic
import openai
import pytest

from tests.support.agent import FUNCTIONS

QUESTION = "Plan the @voyage."


def openai_client(url, kind=openai.OpenAI):
    return kind(base_url=url + "/v1", api_key="-", max_retries=0)


def openai_chat(url, tools, stream):
    chat = openai_client(url).chat.completions
    request = {"model": "tgi", "tools": [{"type": "function", "function": function} for function in FUNCTIONS]}
    messages = [{"role": "user", "content": QUESTION}]
    for _ in range(3):
        if stream:
            with chat.stream(messages=messages, **request) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = chat.create(messages=messages, **request).choices[0].message
        messages.append(message)
        for call in message.tool_calls or []:
            result = tools[call.function.name](**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return message.content


def openai_responses(url, tools, stream):
    responses = openai_client(url).responses
    request = {"model": "tgi", "tools": [{"type": "function", **function} for function in FUNCTIONS]}
    items = [{"role": "user", "content": QUESTION}]
    for _ in range(3):
        if stream:
            with responses.stream(input=items, **request) as events:
                response = events.get_final_response()
        else:
            response = responses.create(input=items, **request)
        items += response.output
        for call in response.output:
            if call.type == "function_call":
                result = tools[call.name](**json.loads(call.arguments))
                items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return response.output_text


def anthropic_tool_runner(url, tools, stream):
    client = anthropic.Anthropic(base_url=url, api_key="-", max_retries=0)
    runner = client.beta.messages.tool_runner(
        model="tgi",
        max_tokens=200,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[*map(anthropic.beta_tool, tools.values())],
        stream=stream,
        max_iterations=3,
    )
    return runner.until_done().content[-1].text


def agents_sdk(model):
    async def run(url, tools, stream):
        import agents

        agents.set_tracing_disabled(True)  # It would send each run to OpenAI.
        async with openai_client(url, openai.AsyncOpenAI) as client:
            agent = agents.Agent(
                "helmsman",
                model=getattr(agents, model)("tgi", client),
                tools=[*map(agents.function_tool, tools.values())],
            )
            if not stream:
                return (await agents.Runner.run(agent, QUESTION, max_turns=3)).final_output
            result = agents.Runner.run_streamed(agent, QUESTION, max_turns=3)
            async for _ in result.stream_events():
                pass
            return result.final_output

    return lambda *arguments: asyncio.run(run(*arguments))


def pydantic_agent(model):
    async def run(url, tools, stream):
        import pydantic_ai
        from pydantic_ai.models import anthropic as anthropic_models
        from pydantic_ai.models import openai as openai_models
        from pydantic_ai.providers.anthropic import AnthropicProvider
        from pydantic_ai.providers.openai import OpenAIProvider

        if model == "AnthropicModel":
            served = anthropic_models.AnthropicModel("tgi", provider=AnthropicProvider(base_url=url, api_key="-"))
        else:
            served = getattr(openai_models, model)("tgi", provider=OpenAIProvider(base_url=url + "/v1", api_key="-"))
        agent = pydantic_ai.Agent(served, tools=[*tools.values()], model_settings={"max_tokens": 200})
        kinds = set()

        async def on_events(_, events):
            kinds.update([event.event_kind async for event in events])

        async with agent:
            result = await agent.run(QUESTION, event_stream_handler=on_events if stream else None)
        assert ("part_start" in kinds) == stream
        assert [part.part_kind for part in result.all_messages()[3].parts] == ["thinking", "text", "tool-call"]
        return result.output

    return lambda *arguments: asyncio.run(run(*arguments))


LOOPS = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_tool_runner,
    "agents-chat": agents_sdk("OpenAIChatCompletionsModel"),
    "agents-responses": agents_sdk("OpenAIResponsesModel"),
    "pydantic-ai-chat": pydantic_agent("OpenAIChatModel"),
    "pydantic-ai-responses": pydantic_agent("OpenAIResponsesModel"),
    "pydantic-ai-anthropic": pydantic_agent("AnthropicModel"),
}


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("client", LOOPS)
def test_the_loop_finishes(agent, client, stream):
    calls = []

    def tide(port: str, days: int) -> str:
        """The tides of a port."""
        calls.append(("tide", port, days))
        return "It is at its @ebb."

    def clock() -> str:
        """The hour."""
        calls.append(("clock",))
        return "It is @noon."

    assert LOOPS[client](agent.url, {"tide": tide, "clock": clock}, stream) == "Sail at noon."
    assert calls == [("tide", "Delos", 3), ("clock",)]
