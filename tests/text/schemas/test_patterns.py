"""Patterns that llguidance cannot take as they are, against Python's own regular expressions."""

import json
import random
import re
from itertools import product

import pytest

from tests.support.walks import allowed, answers
from trireme.text.schemas import enforceable


def string(pattern, **keywords):
    return {"type": "string", "pattern": pattern, **keywords}


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)[a-zA-Z\d]{8,20}$", ["Trireme170", "trireme170", "Tri1"]),
        (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[^\w\s]).{8,64}$", ["Trireme170!", "Trireme170"]),
        (r"^(?!\.)(?!.*\.\.)[a-z.]*[a-z]@[a-z]+$", ["a.b@c", ".a@c", "a..b@c"]),
        (r"^(?!-)[a-z-]{1,63}(?<!-)$", ["a-b", "-a", "a-"]),
        (r"^(?:(?!oar).)*$", ["boat", "board"]),
        (r"^(?!\s*$).+", [" a", "  ", ""]),
        (r"^[a-z.]+(?<!\.git)$", ["a.gi", "a.git"]),
        (r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+D)?(T(?=\d)(\d+H)?(\d+S)?)?)$", ["P1W", "P1YT2S", "P", "P1YT"]),
        (r"^[ab ]*\ba\b[ab ]*$", ["b a", "ba", "a"]),
        (r"(?i)^(?!null$)[a-z]{4}$", ["Nulk", "NULL"]),
        (r"^(^a|b)(c$|d)e?$", ["ac", "bde", "ace"]),
    ],
)
def test_look_arounds_are_enforced(pattern, texts):
    for answer in answers(string(pattern)):
        assert re.search(pattern, json.loads(answer), re.ASCII), answer
    assert allowed(string(pattern), texts) == [text for text in texts if re.search(pattern, text)]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^a\.b\/\-\<\ ", "a.b/-< c", "a.b/- c"),
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^[^]{2}$", "a\n", "a"),
        (r"^[a[]{x}\cJ\0\e$", "[{x}\n\0e", "a"),
        (r"^\uD83D\uDEA3\u{1F30A}$", "🚣🌊", "🚣"),
        (r"^(?:[\uD800-\uDBFF][\uDC00-\uDFFF]|[^\uD800-\uDFFF])$", "a", "ab"),
        (r"^(?=[\s\S]*\p{Extended_Pictographic})[\p{Extended_Pictographic}\p{Emoji_Component}]+$", "1🚣", "1"),
        (r"^a{,2}\Z", "aa", "aaa"),
        # These are relaxed.
        (r"^(?<quote>['#])a+\k<quote>$", "#aa#", "aa"),
        (r"^x(?!\p{Lu})\p{L}$", "xA", "x1"),
        (r"^(?!.*a.{20}$)[ab]+$", "a" * 21, "c"),
    ],
)
def test_syntax_that_rust_lacks(pattern, good, bad):
    assert allowed(string(pattern), [good, bad]) == [good]


def random_pattern(chance, depth):
    if not depth:
        return chance.choice(["a", "b", "-", "[ab]", ".", "^", "$", r"\b", "(?<!a)", "(?<=b-)"])
    left, right = random_pattern(chance, depth - 1), random_pattern(chance, chance.randrange(depth))
    forms = ["{}{}", "{}{}", "(?:{}|{})", "(?:{})*{}", "{}(?:{}){{1,2}}", "(?={}){}", "(?!{}){}", "^{}{}$"]
    return chance.choice(forms).format(left, right)


def test_random_patterns_match_the_same_strings_after_rewriting():
    chance = random.Random(0)
    texts = ["".join(letters) for length in range(5) for letters in product("ab-", repeat=length)]
    for _ in range(200):
        pattern = random_pattern(chance, 3)
        result = enforceable(string(pattern))
        rules = [rule["pattern"] for rule in [result, *result.get("allOf", [])]]
        for text in texts:
            assert all(re.search(rule, text) for rule in rules) == bool(re.search(pattern, text)), (pattern, text)
        if matching := [text for text in texts[:13] if re.search(pattern, text)]:
            assert allowed(string(pattern), texts[:13]) == matching, pattern
