"""Reasoning and tool calls for Triton's own clients and the LLM class. tests/support/agent.py has the scripts."""

import json

from trireme import LLM

TIDE = {"type": "object", "properties": {"port": {"type": "string"}, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": TIDE}}]
CHAT = [{"role": "user", "content": "@voyage"}]
REQUEST = {"messages": json.dumps(CHAT), "tools": json.dumps(TOOLS)}
ARGUMENTS = {"port": "Delos", "days": 3}


def assert_is_the_call(call):
    assert (call["index"], call["type"], call["function"]["name"], bool(call["id"])) == (0, "function", "tide", True)
    assert json.loads(call["function"]["arguments"]) == ARGUMENTS


def test_unasked_the_text_is_what_the_model_wrote(agent):
    whole = agent.generate(**REQUEST)
    call = json.dumps({"name": "tide", "arguments": ARGUMENTS})
    assert whole["text_output"] == f"<think>\nThe tide first.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    assert not whole.keys() & {"reasoning_output", "tool_calls", "num_reasoning_tokens", "cum_log_probs"}


def test_whole_and_streamed(agent):
    for model in ("ensemble", "ensemble_unary"):
        whole = agent.post(f"{model}/generate", REQUEST | {"tool_choice": "auto"})[1]
        assert (whole["text_output"], whole["reasoning_output"]) == ("", "The tide first.")
        [call] = json.loads(whole["tool_calls"])
        assert_is_the_call(call)

    stream = agent.stream(**REQUEST, parse_response=True, stream=True).finish()
    assert (stream.text, b"".join(stream.joined("reasoning_output"))) == ("", b"The tide first.")
    first, *rest = [call for text in stream.joined("tool_calls") for call in json.loads(text or "[]")]
    first["function"]["arguments"] += "".join(call["function"]["arguments"] for call in rest)
    assert_is_the_call(first)
    assert sum(stream.joined("num_reasoning_tokens")) == whole["num_reasoning_tokens"] > 0
    assert stream.responses[-1].as_numpy("num_cached_tokens").tolist() == [[(whole["num_input_tokens"] - 1) // 32 * 32]]


def test_the_llm_class(agent):
    with LLM(agent.call("/info")[1]["model_id"]) as llm:
        [called] = llm.generate([CHAT], tools=TOOLS, parse_response=True)
        [unthinking] = llm.generate(
            [CHAT], tools=TOOLS, tool_choice="auto", chat_template_kwargs={"enable_thinking": False}
        )
        [stopped] = llm.generate("Go on.", stop_words=["to"])
    assert (called.text, called.reasoning, called.cached_tokens) == ("", "The tide first.", 0)
    assert called.reasoning_tokens > 0
    assert_is_the_call(*called.tool_calls)
    assert (unthinking.reasoning, unthinking.reasoning_tokens, unthinking.cached_tokens > 0) == ("", 0, True)
    assert (stopped.text, stopped.stop_string) == ("Fair winds ", "to")
