"""The body that /v1/responses takes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trireme.config.limits import PROMPT_BYTES
from trireme.gateway.dialects.openai.unsupported import IN_BOTH_ROUTES, Unsupported, refuse_unsupported
from trireme.gateway.dialects.validators import TEXT_AND_IMAGES, of_type, refusal, refused, string_as
from trireme.gateway.http import Body

_STATELESS = "This server stores nothing. Send the whole conversation as input"
_ONLY_FUNCTIONS = "The only tools are functions that the client runs"
_UNSUPPORTED = IN_BOTH_ROUTES | {
    # The other routes' advice for these names fields that this one lacks.
    "allowed_token_ids": IN_BOTH_ROUTES["allowed_token_ids"]._replace(fix="Use text.format."),
    "repetition_detection": IN_BOTH_ROUTES["repetition_detection"]._replace(fix="Use repetition_penalty."),
    "structural_tag": Unsupported(fix="Use text.format."),
    "truncation_side": IN_BOTH_ROUTES["truncation_side"]._replace(fix="Leave it out, and shorten the input."),
    "use_beam_search": IN_BOTH_ROUTES["use_beam_search"]._replace(fix="Send a request for each sample."),
    "ignore_eos": Unsupported((False,), "Use /v1/chat/completions."),
    "include_stop_str_in_output": Unsupported((False,), "Use /v1/chat/completions."),
    "logit_bias": Unsupported(({},), "Use /v1/chat/completions."),
    "previous_input_messages": Unsupported(([],), "Send them as input."),
    "response_format": Unsupported(fix="Use text.format."),
    "skip_special_tokens": Unsupported((True,), "Use /v1/chat/completions."),
    "structured_outputs": Unsupported(({},), "Use text.format."),
}


class TextPart(Body):
    text: str = ""
    refusal: str = ""


class ContentPart(TextPart):
    """Text or an image. An image's `detail` has no effect, as the model's own processor chooses the size."""

    type: str
    image_url: str | None = None
    file_id: Annotated[None, refused("This server stores no files. Send a data URL as image_url")] = None

    @model_validator(mode="after")
    def _check_image(self) -> Self:
        if self.type == "input_image" and self.image_url is None:
            raise refusal("An input_image needs image_url. Set it to a data URL")
        return self


_PART_TYPES = ("input_text", "output_text", "text", "refusal", "input_image")
Content = Annotated[
    list[Annotated[ContentPart, of_type(*_PART_TYPES, why=TEXT_AND_IMAGES)]], string_as("text", type="text")
]


class MessageItem(Body):
    type: Literal["message"]
    role: Literal["user", "assistant", "system", "developer"]
    content: Content = []
    status: str = "completed"


class ReasoningItem(Body):
    type: Literal["reasoning"]
    content: list[TextPart] = []
    summary: list[TextPart] = []


class CallItem(Body):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""


class ResultItem(Body):
    type: Literal["function_call_output"]
    call_id: str
    output: Content


def _refuse_reference(item: Any) -> Any:
    """A reference need not name its type."""
    if isinstance(item, dict):
        is_bare_id = "id" in item and not item.get("type") and "role" not in item
        if is_bare_id or item.get("type") == "item_reference":
            raise refusal(f"The type 'item_reference' is not supported. {_STATELESS}")
    return item


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | ResultItem,
    Field(discriminator="type"),
    of_type("message", "reasoning", "function_call", "function_call_output", why=_ONLY_FUNCTIONS, default="message"),
    BeforeValidator(_refuse_reference),  # It runs first.
]


class Function(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] = {}
    strict: bool | None = None


class Namespace(Body):
    """A group of functions. Codex has one for each MCP server."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: list[Annotated[Function, of_type("function", why=_ONLY_FUNCTIONS)]]


Tool = Annotated[
    Function | Namespace, Field(discriminator="type"), of_type("function", "namespace", why=_ONLY_FUNCTIONS)
]


class NamedFunction(Body):
    type: Literal["function"]
    name: str
    namespace: str | None = None


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[Annotated[NamedFunction, of_type("function", why=_ONLY_FUNCTIONS)]]


class Mode(Body):
    """A tool_choice that is a string."""

    type: Literal["auto", "none", "required"]


ToolChoice = Annotated[
    Mode | NamedFunction | AllowedTools,
    Field(discriminator="type"),
    of_type("auto", "none", "required", "function", "allowed_tools", why=_ONLY_FUNCTIONS),
    BeforeValidator(lambda choice: {"type": choice} if isinstance(choice, str) else choice),
]


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    json_schema: dict[str, Any] | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextOptions(Body):
    format: TextFormat = TextFormat()
    verbosity: Literal["medium"] = "medium"  # No open model has this setting.


class ReasoningOptions(Body):
    effort: str | None = None


class ResponsesRequest(Body):
    model: str = ""
    instructions: str | None = None
    input: Annotated[list[Item], string_as("content", role="user")] = []
    tools: list[Tool] = []
    tool_choice: ToolChoice = Mode(type="auto")
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    include: list[str] = []
    top_logprobs: int = 0
    stream: bool = False
    metadata: dict[str, Any] = {}
    # OpenAI itself does not have these. vLLM has them under the same names.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    stop: str | list[str] = []
    chat_template_kwargs: dict[str, Any] = {}
    thinking_token_budget: int | None = None

    previous_response_id: Annotated[None, refused(_STATELESS)] = None
    conversation: Annotated[None, refused(_STATELESS)] = None
    prompt: Annotated[None, refused("This server stores no prompts. Send instructions")] = None
    background: Annotated[None, refused("This server stores nothing. Wait for the response, or stream it")] = None
    context_management: Annotated[None, refused("Shorten the input in the client")] = None
    moderation: Annotated[None, refused("This server has no moderation model. Leave it out")] = None
    truncation: Literal["disabled"] = "disabled"

    @model_validator(mode="before")
    @classmethod
    def _refuse_vllm_fields(cls, values: Any) -> Any:
        if isinstance(values, dict):
            refuse_unsupported(values, _UNSUPPORTED)
        return values

    @model_validator(mode="after")
    def _check_namespaces(self) -> Self:
        namespaces = [tool for tool in self.tools if isinstance(tool, Namespace)]
        size = sum((len(each.name) + len(each.description)) * len(each.tools) for each in namespaces)
        if size > PROMPT_BYTES:
            cause = f"In tools, each function repeats its namespace's name and description, {size} characters in all"
            raise refusal(f"{cause}, and {PROMPT_BYTES} are allowed. Shorten them")
        return self

    @property
    def wants_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include or self.top_logprobs > 0

    @property
    def functions(self) -> dict[str, tuple[Namespace | None, Function]]:
        """By the names under which the model knows them."""
        functions: dict[str, tuple[Namespace | None, Function]] = {}
        for tool in self.tools:
            if isinstance(tool, Namespace):
                functions |= {full_name(tool.name, function.name): (tool, function) for function in tool.tools}
            else:
                functions[tool.name] = (None, tool)
        return functions


def full_name(namespace: str | None, name: str) -> str:
    """Chat templates have no namespaces. Many formats of calls give a dot a meaning of their own."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
