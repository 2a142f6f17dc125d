"""The signature of a thinking block. It proves nothing, but clients send back only the blocks that have one.

Where a client asks not to be shown the thinking, the signature carries it to the next turn.
"""

from base64 import b64decode, b64encode

_PREFIX = "trireme:"


def sign(hidden_thinking: str) -> str:
    return _PREFIX + b64encode(hidden_thinking.encode()).decode()


def hidden_thinking(signature: str) -> str:
    """Empty for the signature of another server."""
    try:
        return b64decode(signature.removeprefix(_PREFIX)).decode() if signature.startswith(_PREFIX) else ""
    except ValueError:
        return ""
