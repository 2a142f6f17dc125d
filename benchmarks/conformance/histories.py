"""Renders the histories that OpenAI's clients build under every template in a folder, and lists what fails or is lost.

python benchmarks/conformance/histories.py FOLDER
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

from trireme.config.errors import RequestError
from trireme.text.chat import ChatTemplate

Json = dict[str, Any]

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
# Each such word of a history must be in its prompt. Reasoning has none, as templates drop it on purpose.
KEPT = re.compile(r"kept_\w+")


def says(role: str, content: Any, **more: Any) -> Json:
    return {"role": role, "content": content, **more}


def call(id: str, name: str, arguments: str) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(id: str, content: Any) -> Json:
    return says("tool", content, tool_call_id=id)


def tool(name: str, **more: Any) -> Json:
    return {"type": "function", "function": {"name": name, **more}}


def parts(*texts: str) -> list[Json]:
    return [{"type": "text", "text": text} for text in texts]


def object_of(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)[:1]}


TIDE = tool("kept_tide", description="Tides.", parameters=object_of(port={"type": "string", "description": "Where."}))
CLOCK = tool("kept_clock", description="The time.", parameters=object_of())
TOOLS = [TIDE, CLOCK]
PYDANTIC_TOOL = tool(
    "kept_edit",
    parameters=object_of(
        kept_line={"title": "Line", "type": "integer"},
        kept_label={"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        kept_tags={"type": "array", "items": {"type": "string"}},
        kept_mode={"type": ["string", "null"], "enum": ["fast", "slow", None]},
        kept_place={"$ref": "#/$defs/Place"},
        kept_extra={"type": "object", "additionalProperties": True},
    )
    | {"$defs": {"Place": object_of(name={"type": "string"})}},
)

SYSTEM = says("system", "kept_rules")
ASK = says("user", "kept_question")
ANSWER = says("assistant", "kept_answer")
AGAIN = says("user", "kept_again")
DELOS = call("call_Ab3dEf6hIj9lMn2pQr5tUv8x", "kept_tide", '{"port": "kept_delos"}')
SAMOS = call("toolu_01", "kept_tide", '{"port": "kept_samos"}')
HIGH = result(DELOS["id"], "kept_high")
LOW = result(SAMOS["id"], "kept_low")


def calls(*made: Json, content: str | None = None, **more: Any) -> Json:
    return says("assistant", content, tool_calls=list(made), **more)


LOOP = [ASK, calls(DELOS), HIGH]
TALKATIVE_LOOP = [ASK, calls(DELOS, content="kept_first"), HIGH, calls(SAMOS, content="kept_second"), LOW]
NESTED = '{"kept_line": 3, "kept_label": null, "kept_tags": ["kept_a"], "kept_place": {"name": "kept_naxos"}}'

HISTORIES: dict[str, tuple[list[Json], list[Json]]] = {
    "a question": ([ASK], []),
    "several turns": ([SYSTEM, ASK, ANSWER, AGAIN], []),
    "a developer": ([says("developer", "kept_rules"), ASK], []),
    "a system and a developer": ([SYSTEM, says("developer", "kept_more"), ASK], []),
    "two system messages": ([SYSTEM, says("system", "kept_more"), ASK], []),
    "a later system message": ([SYSTEM, ASK, ANSWER, says("system", "kept_more"), AGAIN], []),
    "a last developer message": ([ASK, says("developer", "kept_more")], []),
    "only a system message": ([SYSTEM], []),
    "two questions": ([ASK, AGAIN], []),
    "two answers": ([ASK, ANSWER, says("assistant", "kept_more"), AGAIN], []),
    "a greeting": ([SYSTEM, ANSWER, ASK], []),
    "an empty answer": ([ASK, says("assistant", None), AGAIN], []),
    "an answer to continue": ([SYSTEM, ASK, ANSWER], []),
    "parts": ([says("system", parts("kept_rules")), says("user", parts("kept_one ", "kept_two"))], []),
    "a refusal": ([ASK, says("assistant", None, refusal="kept_no"), AGAIN], []),
    "a refusal part": ([ASK, says("assistant", [{"type": "refusal", "refusal": "kept_no"}]), AGAIN], []),
    "past reasoning": ([ASK, ANSWER | {"reasoning_content": "Hm."}, AGAIN], []),
    "tools": ([ASK], TOOLS),
    "tools and a system message": ([SYSTEM, ASK], TOOLS),
    "a bare tool": ([ASK], [tool("kept_clock")]),
    "a tool from pydantic": ([ASK], [PYDANTIC_TOOL]),
    "a call": ([SYSTEM, *LOOP], TOOLS),
    "a call, without tools": (LOOP, []),
    "a call, then a question": ([*LOOP, ANSWER, AGAIN], TOOLS),
    "a question after a result": ([*LOOP, AGAIN], TOOLS),
    "a system message after a result": ([*LOOP, says("system", "kept_more")], TOOLS),
    "parallel calls": ([ASK, calls(DELOS, SAMOS), HIGH, LOW], TOOLS),
    "results out of order": ([ASK, calls(DELOS, SAMOS), LOW, HIGH], TOOLS),
    "text beside calls": (TALKATIVE_LOOP, TOOLS),
    "text beside old calls": ([SYSTEM, *TALKATIVE_LOOP, ANSWER, AGAIN], TOOLS),
    "text and reasoning beside a call": ([ASK, calls(DELOS, content="kept_first", reasoning="Hm."), HIGH], TOOLS),
    "a named assistant": ([ASK, calls(DELOS, name="navigator"), HIGH], TOOLS),
    "empty arguments": ([ASK, calls(call("1", "kept_clock", "")), result("1", parts("kept_noon"))], TOOLS),
    "broken arguments": ([ASK, calls(call("1", "kept_tide", '{"port": "kept_del')), result("1", "kept_bad")], TOOLS),
    "nested arguments": ([ASK, calls(call("1", "kept_edit", NESTED)), result("1", "kept_done")], [PYDANTIC_TOOL]),
    "a result whose call was cut off": ([SYSTEM, HIGH, ANSWER, AGAIN], TOOLS),
}


def misses_of(source: str) -> dict[str, str]:
    """For each history that this template does not render in full, why."""
    template = ChatTemplate(source, SPECIAL_TOKENS)
    misses = {}
    for name, (messages, tools) in HISTORIES.items():
        try:
            prompt = template.render(json.dumps(messages), json.dumps(tools))
        except RequestError as error:
            misses[name] = str(error)
            continue
        if lost := [word for word in KEPT.findall(json.dumps([messages, tools])) if word not in prompt]:
            misses[name] = f"It drops {', '.join(lost)}."
    return misses


def check_histories(folder: Path) -> dict[str, dict[str, str]]:
    """The misses of each .jinja file in a folder, by its name. A template that takes every history has none."""
    return {file.stem: misses_of(file.read_text()) for file in sorted(folder.glob("*.jinja"))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="A folder of .jinja files.")
    results = check_histories(parser.parse_args().folder)
    for template, misses in results.items():
        if misses:
            print(f"{template} misses {len(misses)}:")
        for history, cause in list(misses.items())[:5]:
            print(f"    {history}: {cause[:160]}")
    whole = sum(not misses for misses in results.values())
    print(f"{whole} of {len(results)} templates render all {len(HISTORIES)} histories in full.")


if __name__ == "__main__":
    main()
