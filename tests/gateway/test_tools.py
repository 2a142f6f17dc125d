"""Calls are read the same wherever the stream cuts their text."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trireme.gateway.events import Text
from trireme.gateway.tools import ForcedCall, FreeCalls

CALL = '{"name": "f", "arguments": {"a": "}"}}'
F, G = ("f", '{"a":"}"}'), ("g", "{}")


def read(reader, text, cuts, complete=True):
    edges, content, calls = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)], "", {}
    for number, (start, stop) in enumerate(pairwise(edges), 2):
        finish_reason = "" if number < len(edges) else "eos_token" if complete else "length"
        plain, *parts = reader.push(Text(0, text[start:stop]), finish_reason)
        content += plain.text
        for part in parts:
            name, arguments = calls.get(part.index, (part.name, ""))
            calls[part.index] = name, arguments + part.arguments
    return content, list(calls.values())


@pytest.mark.parametrize(
    ("text", "content", "calls"),
    [
        (CALL, "", [F]),
        (
            f'Let me see.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "g"}}</tool_call>',
            "Let me see.\n",
            [F, G],
        ),
        (f' [{CALL}, {{"name": "g", "arguments": {{}}}}]', "", [F, G]),
        ('{"type": "function", "name": "g", "parameters": {}}', "", [G]),
        (f"```json\n{CALL}\n```", "", [F]),
        *(
            (text, text, [])
            for text in ("A <tool", f"Like {CALL}", '{"name": "h"}', '{"name": [1]}', CALL[:-3], "[1]", " ")
        ),
    ],
)
@given(cuts=st.lists(st.integers(0, 200), max_size=20))
def test_free_calls(text, content, calls, cuts):
    assert read(FreeCalls({"f", "g"}, parallel=True), text, cuts) == (content, calls)


@given(st.lists(st.integers(0, 200), max_size=20))
def test_a_forced_call_whole_and_cut_short(cuts):
    assert read(ForcedCall(), CALL, cuts) == ("", [("f", '{"a": "}"}')])
    assert read(ForcedCall(), CALL[:-3], cuts, complete=False) == ("", [("f", '{"a": "}')])
