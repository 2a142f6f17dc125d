"""The bodies that /v1/messages and /v1/messages/count_tokens take."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from trireme.gateway.dialects.validators import TEXT_AND_IMAGES, of_type, refusal, refused, string_as
from trireme.gateway.errors import AnthropicDetails, GatewayError
from trireme.gateway.http import Body

_ONLY_CLIENT_TOOLS = "The only tools are those that the client describes and runs"
_EDIT_IN_CLIENT = "Shorten the messages in the client"


class Cacheable(Body):
    cache_control: dict[str, Any] | None = None


class TextBlock(Cacheable):
    type: Literal["text"]
    text: str


Texts = Annotated[
    list[Annotated[TextBlock, of_type("text", why="system holds only text")]], string_as("text", type="text")
]


class Base64Source(Body):
    type: Literal["base64"]
    media_type: str = ""
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class UrlSource(Body):
    type: Literal["url"]
    url: str


class ImageBlock(Cacheable):
    type: Literal["image"]
    source: Annotated[
        Base64Source | UrlSource,
        Field(discriminator="type"),
        of_type("base64", "url", why="This server stores no files"),
    ]


ResultBlock = Annotated[
    TextBlock | ImageBlock, Field(discriminator="type"), of_type("text", "image", why=TEXT_AND_IMAGES)
]


class ThinkingBlock(Cacheable):
    """A redacted one is another server's, and has nothing that can be read."""

    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = {}


class ToolResultBlock(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[ResultBlock], string_as("text", type="text")] = []
    is_error: bool = False


ContentBlock = Annotated[
    TextBlock | ImageBlock | ThinkingBlock | ToolUseBlock | ToolResultBlock,
    Field(discriminator="type"),
    of_type("text", "image", "thinking", "redacted_thinking", "tool_use", "tool_result", why=TEXT_AND_IMAGES),
]


class Message(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], string_as("text", type="text")]


def _check_roles(message: Message) -> Message:
    for block in message.content:
        role = "user" if block.type == "tool_result" else "assistant"
        if block.type not in ("text", "image") and message.role != role:
            raise refusal(f"A {block.type} block belongs in a message whose role is {role}")
    return message


class Tool(Cacheable):
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: list[Any] = []
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"


class OutputFormat(Body):
    type: Literal["json_schema"]
    json_schema: dict[str, Any] = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str = ""


class ContextManagement(Body):
    edits: list[dict[str, Any]] = []


def _check_edits(management: ContextManagement) -> ContextManagement:
    """Claude Code sends an edit that keeps all thinking, and so changes nothing."""
    for edit in management.edits:
        if edit.get("keep") not in ("all", {"type": "all"}):
            raise refusal(f"The edit {str(edit.get('type'))[:50]!r} is not supported. {_EDIT_IN_CLIENT}")
    return management


def _refuse_thread(_: Any) -> None:
    """The tool runner of Anthropic's client asks for a thread by default. On this code it goes on without one."""
    message = "thread is not supported, as this server stores nothing. Send the whole conversation as messages."
    raise GatewayError("validation", message, AnthropicDetails("thread_unsupported_request"))


class CountTokensRequest(Cacheable):
    """All that goes into the prompt."""

    model: str = ""
    system: Texts = []
    messages: list[Annotated[Message, AfterValidator(_check_roles)]] = Field(min_length=1)
    tools: list[Annotated[Tool, of_type("custom", why=_ONLY_CLIENT_TOOLS, default="custom")]] = []
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The older place of output_config.format.
    chat_template_kwargs: dict[str, Any] = {}  # vLLM's.

    context_management: Annotated[ContextManagement, AfterValidator(_check_edits)] = ContextManagement()
    compaction: Annotated[None, refused(_EDIT_IN_CLIENT)] = None
    mcp_servers: Annotated[None, refused(_ONLY_CLIENT_TOOLS)] = None
    container: Annotated[None, refused(_ONLY_CLIENT_TOOLS)] = None
    thread: Annotated[None, BeforeValidator(_refuse_thread)] = None

    @property
    def asks_for_caching(self) -> bool:
        blocks = [block for message in self.messages for block in message.content]
        return any(each.cache_control for each in (self, *self.system, *self.tools, *blocks))


class MessagesRequest(CountTokensRequest):
    max_tokens: int
    stop_sequences: list[str] = []
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stream: bool = False
