"""Ways to say the same chat in a form that more templates take. None changes its input, or drops any text."""

import json
from collections.abc import Callable
from itertools import groupby, takewhile
from typing import Any

from trireme.text.messages import REASONING_KEYS, Message, Tool, arguments_object

Chat = list[Message]
CallWriter = Callable[[list[tuple[str, dict[str, Any]]]], str]

SYSTEM_ROLES = ("system", "developer")
_FILLER = "..."  # The text of a turn that is there only because the template insists on one.


def write_json_lines(calls: list[tuple[str, dict[str, Any]]]) -> str:
    """Calls as a model with no format of its own is asked to write them."""
    return "\n".join(json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in calls)


def developer_as_system(chat: Chat) -> Chat:
    return [message | {"role": "system"} if message["role"] == "developer" else message for message in chat]


def one_opening_system(chat: Chat) -> Chat:
    """Joins the system messages that the chat opens with."""
    opening = list(takewhile(lambda message: message["role"] == "system", chat))
    return [_joined(opening), *chat[len(opening) :]] if opening else chat


def later_system_as_user(chat: Chat) -> Chat:
    """They keep their place, and so the prompt before them stays cached."""
    return chat[:1] + [message | {"role": "user"} if message["role"] == "system" else message for message in chat[1:]]


def system_into_user(chat: Chat) -> Chat:
    """The opening system message becomes the start of the first user's message."""
    if chat[0]["role"] != "system":
        return chat
    count = 2 if len(chat) > 1 and chat[1]["role"] == "user" else 1
    return [_joined(chat[:count]) | {"role": "user"}, *chat[count:]]


def numbered_calls(chat: Chat) -> Chat:
    """Gives each call a type and an id of nine digits, which suits Mistral, and gives each result its call's id."""
    rewritten = []
    count = 0
    for message, results in _with_results(chat):
        calls = message.get("tool_calls", [])
        ids = [f"{count + index:09}" for index in range(len(calls) + 1)]  # The last is for results of no call.
        count += len(ids)
        numbered = [call | {"id": id, "type": "function"} for call, id in zip(calls, ids, strict=False)]
        rewritten.append(message | {"tool_calls": numbered} if calls else message)
        rewritten += [result | {"tool_call_id": ids[index]} for index, result in results]
    return rewritten


def named_results(chat: Chat) -> Chat:
    """Gives each result its function's name. The assistant's own name goes, as it would be taken for a function's."""
    rewritten = []
    for message, results in _with_results(chat):
        names = [call["function"].get("name", "") for call in message.get("tool_calls", ())]
        rewritten.append(_without(message, "name") if names else message)
        rewritten += [{"name": names[index]} | result if index < len(names) else result for index, result in results]
    return rewritten


def arguments_as_objects(chat: Chat) -> Chat:
    """For arguments that are not a JSON object, as a model that was cut off leaves them."""

    def mended(call: dict[str, Any]) -> dict[str, Any]:
        return call | {"function": call["function"] | {"arguments": arguments_object(call)}}

    return [
        message | {"tool_calls": list(map(mended, message["tool_calls"]))} if "tool_calls" in message else message
        for message in chat
    ]


def empty_reasoning(chat: Chat) -> Chat:
    """For a template that insists on reasoning in each of the assistant's messages."""
    return [{"reasoning_content": ""} | message if message["role"] == "assistant" else message for message in chat]


def one_call_a_turn(chat: Chat) -> Chat:
    """Parallel calls become turns of their own, each followed by its result."""
    rewritten = []
    for message, results in _with_results(chat):
        calls = message.get("tool_calls", [])
        turns = [[message | {"tool_calls": calls[:1]} if calls else message]]
        turns += [[{"role": message["role"], "content": "", "tool_calls": [call]}] for call in calls[1:]]
        for index, result in results:
            turns[min(index, len(turns) - 1)].append(result)
        rewritten += [each for turn in turns for each in turn]
    return rewritten


def text_as_reasoning(chat: Chat) -> Chat:
    """Text beside calls joins the reasoning that led to them."""
    rewritten = []
    for message in chat:
        if "tool_calls" in message and message["content"]:
            reasoning = _paragraphs([str(message.get("reasoning_content", "")), message["content"]])
            message = message | {"content": ""} | dict.fromkeys(REASONING_KEYS, reasoning)
        rewritten.append(message)
    return rewritten


def text_before_calls(chat: Chat) -> Chat:
    """Text beside calls becomes a message of its own."""
    rewritten = []
    for message in chat:
        if "tool_calls" in message and message["content"]:
            rewritten.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        rewritten.append(message)
    return rewritten


def old_text_before_calls(chat: Chat) -> Chat:
    """The same, but only before the last answer. gpt-oss's template drops all reasoning before such a message."""
    answers = [index for index, message in enumerate(chat) if _is_plain(message) and message["role"] == "assistant"]
    end = max(answers, default=0)
    return text_before_calls(chat[:end]) + chat[end:]


def calls_as_text(chat: Chat, write_calls: CallWriter) -> Chat:
    rewritten = []
    for message in chat:
        if calls := message.get("tool_calls"):
            written = write_calls([(call["function"].get("name", ""), arguments_object(call)) for call in calls])
            content = "\n".join(filter(None, [message["content"], written]))
            message = _without(message, "tool_calls") | {"content": content}
        rewritten.append(message)
    return rewritten


def results_as_text(chat: Chat) -> Chat:
    return [
        {"role": "user", "content": f"The function returned: {message['content']}"}
        if message["role"] == "tool"
        else message
        for message in chat
    ]


def tools_as_text(chat: Chat, tools: list[Tool], write_calls: CallWriter) -> Chat:
    """Describes the tools in the first message, because some templates allow no system message."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    how = 'To call one, answer with only {"name": <its name>, "arguments": <an object>}.'
    example = [("function_name", {"argument_name": "value"})]
    if (written := write_calls(example)) != write_json_lines(example):
        how = f"To call one, answer in this form:\n{written}"
    description = f"You can call these functions:\n{listed}\n{how}"
    if chat[0]["role"] not in (*SYSTEM_ROLES, "user"):
        return [{"role": "user", "content": description}, *chat]
    return [chat[0] | {"content": f"{description}\n\n{chat[0]['content']}"}, *chat[1:]]


def joined_neighbours(chat: Chat) -> Chat:
    """Joins messages of one role that follow each other."""
    rewritten = []
    for role, run in groupby(chat, lambda message: message["role"] if _is_plain(message) else None):
        messages = list(run)
        rewritten += [_joined(messages)] if role else messages
    return rewritten


def alternating(chat: Chat) -> Chat:
    """Adds the turns that make user and assistant alternate. As for Mistral, calls and results do not count."""
    rewritten: Chat = []
    speaker = "assistant"
    after_speaker = len(list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, chat)))
    for message in chat:
        if _is_plain(message):
            if message["role"] == speaker == "user":
                rewritten.append({"role": "assistant", "content": _FILLER})
            elif message["role"] == speaker:
                rewritten.insert(after_speaker, {"role": "user", "content": _FILLER})
            message = message | {"content": message["content"] or _FILLER}
            speaker = message["role"]
            after_speaker = len(rewritten) + 1
        rewritten.append(message)
    return rewritten


def complete_tools(tools: list[Tool]) -> list[Tool]:
    """Fills in the keys that OpenAI lets a tool leave out, and that many templates read."""
    completed = []
    for tool in tools:
        function = {key: value for key, value in tool.get("function", tool).items() if value is not None}
        function.setdefault("description", "")
        parameters = {"type": "object", "properties": {}, "required": []} | function.get("parameters", {})
        completed.append({"type": "function", "function": function | {"parameters": _described(parameters)}})
    return completed


def _described(schema: dict[str, Any]) -> dict[str, Any]:
    properties = {
        name: _complete_property(each if isinstance(each, dict) else {})
        for name, each in schema.get("properties", {}).items()
    }
    return schema | {"properties": properties} if properties else schema


def _complete_property(schema: dict[str, Any]) -> dict[str, Any]:
    """Hermes's and Command R's templates recurse without end on the type "null", and the latter on a bare object."""
    schema = {"description": ""} | _described(schema)
    if isinstance(schema.get("type"), list):
        schema["type"] = [each for each in schema["type"] if each != "null"]
    if schema.get("type") == "object":
        schema.setdefault("additionalProperties", True)
    return schema


def _with_results(chat: Chat) -> list[tuple[Message, list[tuple[int, Message]]]]:
    """Each message with the results that follow it, and for each the index of its call, or one past the last.

    A result belongs to the call that has its id, or else to the call at its own position.
    """
    steps: list[tuple[Message, list[tuple[int, Message]]]] = []
    index_of: dict[str, int] = {}
    for message in chat:
        if message["role"] != "tool" or not steps:
            steps.append((message, []))
            calls = list(enumerate(message.get("tool_calls", ())))
            index_of = {str(call["id"]): index for index, call in reversed(calls) if call.get("id")}
        else:
            results = steps[-1][1]
            results.append((index_of.pop(str(message.get("tool_call_id")), min(len(results), len(calls))), message))
    return steps


def _is_plain(message: Message) -> bool:
    return message["role"] in ("user", "assistant") and "tool_calls" not in message


def _joined(messages: Chat) -> Message:
    joined = {key: value for message in messages for key, value in message.items()}
    for key in joined.keys() & {"content", *REASONING_KEYS}:
        joined[key] = _paragraphs([str(message.get(key, "")) for message in messages])
    return joined


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _without(message: Message, key: str) -> Message:
    return {name: value for name, value in message.items() if name != key}
