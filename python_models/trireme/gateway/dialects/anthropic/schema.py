"""What the Messages API answers with: a message, its blocks, and the events of a stream."""

from typing import Any, Literal

from msgspec import Struct

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


ContentBlock = TextBlock | ThinkingBlock | ToolUseBlock


class OutputTokensDetails(Struct):
    thinking_tokens: int


class Usage(Struct, kw_only=True):
    input_tokens: int  # Without those read from the cache.
    cache_read_input_tokens: int = 0
    cache_creation_input_tokens: int = 0
    output_tokens: int = 0
    output_tokens_details: OutputTokensDetails | None = None


class Message(Struct, tag="message", kw_only=True):
    id: str
    role: str = "assistant"
    model: str
    content: tuple[ContentBlock, ...] = ()
    stop_reason: StopReason | None = None
    stop_sequence: str | None = None
    usage: Usage


class TokenCount(Struct):
    input_tokens: int


class TextDelta(Struct, tag="text_delta"):
    text: str


class ThinkingDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


class Stop(Struct):
    stop_reason: StopReason
    stop_sequence: str | None


class MessageStart(Struct):
    message: Message
    type: str = "message_start"


class BlockStart(Struct):
    index: int
    content_block: ContentBlock
    type: str = "content_block_start"


class BlockDelta(Struct):
    index: int
    delta: TextDelta | ThinkingDelta | SignatureDelta | InputJsonDelta
    type: str = "content_block_delta"


class BlockStop(Struct):
    index: int
    type: str = "content_block_stop"


class MessageDelta(Struct):
    delta: Stop
    usage: Usage
    type: str = "message_delta"


class MessageStop(Struct):
    type: str = "message_stop"


Event = MessageStart | BlockStart | BlockDelta | BlockStop | MessageDelta | MessageStop
