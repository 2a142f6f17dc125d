"""The largest sizes that a request's fields may have. They are checked before anything is tokenized."""

import json
from typing import Any

from trireme.config.errors import RequestError

PROMPT_BYTES = 16 << 20  # Also applies to `tools` and `logit_bias`.
PROMPT_IDS = 4 << 20
GRAMMAR_BYTES = 256 << 10
WORDS = 256  # Strings in `stop_words` or `bad_words`, and ids in `stop_token_ids`.
WORD_LENGTH = 1024  # Characters in each of them.
MESSAGES = 10_000
JSON_DEPTH = 64


def parse_json(name: str, text: str, example: str) -> Any:
    """Decodes the request field `name`. If it is not valid JSON, the error shows `example`."""
    too_deep = RequestError(f"The JSON in {name} may be nested {JSON_DEPTH} deep, and this is deeper. Flatten it.")
    try:
        value = json.loads(text)
        # Python's decoder accepts NaN and lone surrogates. Encoding the value again rejects both.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise RequestError(f"{name} must be JSON like {example}: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(value):
        raise too_deep
    return value


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(JSON_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    return any(isinstance(item, dict | list) for item in level)
