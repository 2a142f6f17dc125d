"""The largest sizes that a request and its answer may have.

Most of them keep a single call into C short. It holds the interpreter's lock, so even in a thread it stalls all others.
"""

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
JSON_VALUES = 300_000  # In one field.
JSON_DIGITS = 1000  # Of an integer. Printing it takes quadratic time.
BODY_CONTAINERS = 100_000  # Objects and arrays in a body that the gateway takes.
TOKENIZE_BYTES = 4 << 20  # Of a text that is only tokenized. No context bounds its tokens.
REPEATED_BYTES = 32 << 20  # The settings of a request to the gateway, which Triton gets again for each choice.
# Log-probabilities: one for each token, and one for each of its alternatives.
PROMPT_LOGPROBS = 1 << 19  # They pass through the engine, `llm` and `detokenizer` in one message.
UNSTREAMED_LOGPROBS = 4_000_000  # Over all choices of a request to the gateway.

IMAGES = 100  # In one request.
IMAGE_BYTES = 20 << 20  # Of one file.
ALL_IMAGES_BYTES = 24 << 20
IMAGE_PIXELS = 1 << 26  # A phone's 50 megapixels fit.
ALL_IMAGES_PIXELS = 1 << 28
IMAGE_ASPECT_RATIO = 200  # Some processors scale the shorter side up, and the longer one with it.

_SCANNED_BYTES = 64 << 10  # In one call.


def parse_json(name: str, text: str, example: str) -> Any:
    """Decodes the request field `name`. If it is not valid JSON, the error shows `example`."""
    if len(text) > JSON_VALUES and has_more_marks(text.encode(errors="replace"), b",[{", JSON_VALUES):
        raise RequestError(f"The JSON in {name} may hold {JSON_VALUES} values, and this has more. Shorten it.")
    too_deep = RequestError(f"The JSON in {name} may be nested {JSON_DEPTH} deep, and this is deeper. Flatten it.")
    try:
        value = json.loads(text, parse_int=_parse_integer)
        # Python's decoder accepts NaN and lone surrogates. Encoding the value again rejects both.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except ValueError as error:
        raise RequestError(f"{name} must be JSON like {example}: {error}.") from None
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(value):
        raise too_deep
    return value


def has_more_marks(data: bytes, marks: bytes, most: int) -> bool:
    """Whether JSON has more than `most` of these characters outside its strings. It is not parsed."""
    if len(data) <= most or sum(map(data.count, marks)) <= most:
        return False
    data = data.replace(b"\\\\", b"").replace(b'\\"', b"")  # Each quote that is left opens or closes a string.
    count = 0
    is_in_string = False
    for start in range(0, len(data), _SCANNED_BYTES):
        pieces = data[start : start + _SCANNED_BYTES].split(b'"')
        count += sum(map(b"".join(pieces[is_in_string::2]).count, marks))
        if count > most:
            return True
        is_in_string ^= len(pieces) % 2 == 0
    return False


def _parse_integer(digits: str) -> int:
    if len(digits) > JSON_DIGITS:
        raise ValueError(f"an integer may have {JSON_DIGITS} digits. Send a longer one as a string")
    return int(digits)


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(JSON_DEPTH):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [child for each in containers for child in (each.values() if isinstance(each, dict) else each)]
    return any(isinstance(item, dict | list) for item in level)
