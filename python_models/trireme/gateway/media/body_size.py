"""How large a body with images may be, if --payload-limit is not set."""

import re

from trireme.config import limits
from trireme.gateway.settings import DEFAULT_PAYLOAD_LIMIT

# Base64 has four characters for three bytes. The rest is for its line breaks, and for JSON's escapes.
MOST_BYTES_WITH_IMAGES = DEFAULT_PAYLOAD_LIMIT + limits.ALL_IMAGES_BYTES * 3 // 2

# In a data URL, or in Anthropic's `source`. In valid JSON, what follows either is inside a string.
_BASE64_START = re.compile(rb';base64,|"data"\s*:\s*"', re.IGNORECASE)
_MOST_STRINGS = 10 * limits.IMAGES  # So that a request with too many images gets the error that says so.


def is_small_besides_images(body: bytes) -> bool:
    """Whether it is within the usual limit, but for its strings of Base64. It is not parsed.

    A long string is quick to parse. So such a body holds no more JSON values than one without images can.
    """
    room = DEFAULT_PAYLOAD_LIMIT
    position = 0
    for _ in range(_MOST_STRINGS):
        start = _BASE64_START.search(body, position, position + room)
        if not start:
            break
        room -= start.end() - position
        position = body.find(b'"', start.end())
        if position < 0:  # The body is cut short, and the parser will say so.
            return True
    return len(body) - position <= room
