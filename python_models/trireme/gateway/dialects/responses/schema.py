"""What /v1/responses answers with: a response, its items, and the events of a stream. UNSET fields are left out."""

from typing import Any, Literal

from msgspec import UNSET, Raw, Struct, UnsetType

from trireme.gateway.errors import OpenAIError

ItemStatus = Literal["in_progress", "completed", "incomplete"]


class OutputText(Struct, tag="output_text"):
    text: str
    logprobs: list[Raw]  # Each is an encoded Logprob.
    annotations: tuple[()] = ()


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class Message(Struct, tag="message"):
    id: str
    status: ItemStatus
    content: list[OutputText]
    role: str = "assistant"


class Reasoning(Struct, tag="reasoning"):
    id: str
    status: ItemStatus
    content: list[ReasoningText]
    summary: tuple[()] = ()


class FunctionCall(Struct, tag="function_call"):
    id: str
    status: ItemStatus
    call_id: str
    name: str
    arguments: str
    namespace: str | UnsetType = UNSET


Item = Message | Reasoning | FunctionCall


class InputTokensDetails(Struct):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokensDetails(Struct):
    reasoning_tokens: int


class Usage(Struct):
    input_tokens: int
    input_tokens_details: InputTokensDetails
    output_tokens: int
    output_tokens_details: OutputTokensDetails
    total_tokens: int


class IncompleteDetails(Struct):
    reason: str = "max_output_tokens"


class Failure(Struct):
    message: str
    code: str = "server_error"


class Response(Struct, kw_only=True):
    id: str
    object: str = "response"
    created_at: int
    completed_at: int | None = None
    model: str
    status: ItemStatus | Literal["failed"] = "in_progress"
    output: tuple[Item, ...] = ()
    usage: Usage | None = None
    error: Failure | None = None
    incomplete_details: IncompleteDetails | None = None
    # The rest repeats the request's settings.
    instructions: str | None
    tools: list[dict[str, Any]]
    tool_choice: str | dict[str, Any]
    parallel_tool_calls: bool
    text: dict[str, Any]
    reasoning: dict[str, Any]
    max_output_tokens: int | None
    temperature: float
    top_p: float
    top_logprobs: int
    metadata: dict[str, Any]
    truncation: str = "disabled"
    store: bool = False
    background: bool = False
    previous_response_id: None = None


class Event(Struct, kw_only=True):
    type: str
    sequence_number: int = 0


class ResponseEvent(Event, kw_only=True):
    response: Response


class ItemEvent(Event, kw_only=True):
    output_index: int
    item: Item


class ContentEvent(Event, kw_only=True):
    """Of what an item holds: its one part of text, or its arguments."""

    item_id: str
    output_index: int
    content_index: int | UnsetType = UNSET
    part: OutputText | ReasoningText | UnsetType = UNSET
    delta: str | UnsetType = UNSET
    text: str | UnsetType = UNSET
    logprobs: list[Raw] | UnsetType = UNSET
    name: str | UnsetType = UNSET
    arguments: str | UnsetType = UNSET


class ErrorEvent(Event, kw_only=True):
    code: str
    message: str
    param: None = None
    error: OpenAIError  # The same again. OpenAI's clients raise an exception only for this field.
