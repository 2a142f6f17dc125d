"""Replays the fixtures of the `canitoolcall` package through the parser, and has that package's own checks judge them.

python benchmarks/conformance/tool_fixtures.py

The models' tokenizers are not fetched. So each output is replayed as text: whole, a character at a time, and in seeded
random pieces. That cuts it in more places than tokens could.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Iterator

from canitoolcall.checks import case_status, run_checks
from canitoolcall.fixtures import Family, Fixture, load_families, load_fixtures
from canitoolcall.results import Observation, ParsedToolCall, ParseResult, Status

from trireme.config.request import SamplingParams
from trireme.text.parsers.formats import REASONING_FORMATS, TOOL_FORMATS
from trireme.text.parsers.parser import ResponseParser
from trireme.text.parsers.parts import join
from trireme.text.parsers.plan import plan_response
from trireme.text.parsers.syntax import NO_REASONING, ResponseFormat

# A server takes these from the checkpoint's template, which a fixture does not hold. The first match counts.
FORMATS = {
    r"DeepSeek-V4\.1": ("deepseek_v41", "deepseek_r1"),
    r"DeepSeek-V4": ("deepseek_v4", "deepseek_r1"),
    r"DeepSeek-V3\.2": ("deepseek_v32", "deepseek_r1"),
    r"DeepSeek-V3\.1": ("deepseek_v31", "deepseek_r1"),
    r"DeepSeek": ("deepseek_v3", "deepseek_r1"),
    r"gemma-4": ("gemma4", "gemma4"),
    r"GLM": ("glm45", "deepseek_r1"),
    r"gpt-oss": ("openai", "openai_gptoss"),
    r"Kimi-K3": ("kimi_k3", "kimi_k3"),
    r"Kimi": ("kimi_k2", "deepseek_r1"),
    r"Llama-4": ("llama4_pythonic", ""),
    r"Llama-3": ("llama3_json", ""),
    r"Mistral-7B": ("mistral_v3", ""),
    r"Magistral-Small-2506": ("mistral", "deepseek_r1"),
    r"mistralai": ("mistral", "mistral"),
    r"Qwen3\.|Qwen3-Coder": ("qwen3_xml", "deepseek_r1"),
    r"Qwen3": ("hermes", "deepseek_r1"),
}


def format_of(fixture: Fixture) -> ResponseFormat:
    tools, reasoning = next(names for model, names in FORMATS.items() if re.search(model, fixture.models[0]))
    return ResponseFormat(TOOL_FORMATS[tools], REASONING_FORMATS.get(reasoning, NO_REASONING))


def generation_prompt(fixture: Fixture, family: Family) -> str:
    if fixture.generation_prompt is not None:
        return str(fixture.generation_prompt)
    defaults = [model.default_generation_prompt for model in family.reference_models if model.repo == fixture.models[0]]
    return str(defaults[0] or "") if defaults else ""


def parse(fixture: Fixture, family: Family, pieces: list[str]) -> ParseResult:
    format = format_of(fixture)
    params = SamplingParams(tools=json.dumps(list(fixture.tools)), parse_response=True)
    parsing, _ = plan_response(format, params, "", generation_prompt(fixture, family), None)
    if parsing is None:
        return ParseResult(content=fixture.raw_output)
    parser = ResponseParser(format, parsing)
    parts = [part for piece in pieces for part in parser.push(piece)]
    message = join(parts + parser.finish(cut_short="truncated" in fixture.tags))
    calls = tuple(ParsedToolCall(call.name or "", call.arguments) for call in message.calls)
    return ParseResult(message.content, message.reasoning, calls)


def random_pieces(text: str, seed: int) -> Iterator[str]:
    generator = random.Random(seed)
    while text:
        size = generator.randint(1, 24)
        yield text[:size]
        text = text[size:]


def judge(fixture: Fixture, family: Family) -> tuple[Status, str]:
    """The verdict, and the first check's complaint."""
    text = fixture.raw_output
    cuts = {"one": [text], "token": list(text)} | {f"rand:{n}:8": list(random_pieces(text, n)) for n in range(1, 6)}
    streams = {name: parse(fixture, family, pieces) for name, pieces in cuts.items()}
    rows = run_checks(fixture, family, Observation(nonstream=streams["one"], streams=streams))
    return case_status(rows), next((row.detail or "" for row in rows if row.status is Status.FAIL), "")


def judge_all() -> dict[str, tuple[Status, str]]:
    families = load_families()
    return {fixture.id: judge(fixture, families[fixture.family]) for fixture in load_fixtures()}


def main() -> None:
    verdicts = judge_all()
    for id, (status, complaint) in verdicts.items():
        if status is not Status.PASS:
            print(f"{status.value} {id}: {complaint}")
    counts = Counter(status for status, _ in verdicts.values())
    print(f"Of {len(verdicts)} fixtures: {', '.join(f'{count} {status.value}' for status, count in counts.items())}")


if __name__ == "__main__":
    main()
