"""How large a request's parts may be. They are checked before anything is tokenized."""

import json
from typing import Any

from trireme.config.errors import RequestError

PROMPT_BYTES = 16 << 20  # Also of `tools` and `logit_bias`.
PROMPT_IDS = 4 << 20
GUIDE_BYTES = 256 << 10
WORDS, WORD_LENGTH = 256, 1024
MESSAGES = 10_000
JSON_DEPTH = 64


def parse_json(name: str, text: str, example: str) -> Any:
    too_deep = RequestError(f"The JSON in {name} may be nested {JSON_DEPTH} deep, and this is deeper. Flatten it.")
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Python reads NaN, and half a surrogate pair.
    except ValueError as error:
        raise RequestError(f"{name} must be JSON like {example}: {error}.") from None
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(JSON_DEPTH):
        nests = [each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list)]
        level = [inner for nest in nests for inner in nest]
    if any(isinstance(each, dict | list) for each in level):
        raise too_deep
    return value
