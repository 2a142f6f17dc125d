"""How Trireme's own callers of the ensemble, `ensemble_unary` and the gateway, ask it for more than others get."""

import re

# A request parameter. "unary" gets one response, after heartbeats; "gateway" gets timings among the token details.
# "status" and "tokens" get JSON in text_output, and generate nothing. All get an error's code in its text, because
# neither a call between models nor a gRPC stream keeps the code itself.
PARAMETER = "trireme_caller"
OVERLOADED = "The server is at its max_concurrent_requests"


def overloaded(capacity: int) -> str:
    return f"{OVERLOADED} of {capacity}. Try again later."


def with_code(message: str, code: str) -> str:
    return f"<{code}>{message}"


def split_code(text: str) -> tuple[str, str | None]:
    match = re.search("<(INVALID_ARG|UNAVAILABLE|INTERNAL|CANCELLED)>", text)
    return (text[match.end() :], match[1]) if match else (text, None)
