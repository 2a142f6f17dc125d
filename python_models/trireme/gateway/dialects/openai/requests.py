"""The bodies that OpenAI's routes take, with vLLM's extensions."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ModelWrapValidatorHandler, PrivateAttr, StrictInt, model_validator

from trireme.gateway.dialects.openai.constraints import ConstraintFields
from trireme.gateway.dialects.openai.unsupported import IN_CHATS, IN_COMPLETIONS, Unsupported, refuse_unsupported
from trireme.gateway.http import Body

# TGI's Python client spells out every one of these in a chat, mostly as null. No other client does.
_TGI_CLIENT_KEYS = {
    *("model", "messages", "repetition_penalty", "frequency_penalty", "presence_penalty", "logit_bias", "logprobs"),
    *("top_logprobs", "max_tokens", "n", "stream", "seed", "temperature", "top_p", "tools", "tool_choice"),
}


class StreamOptions(Body):
    include_usage: bool = False


class OpenAIRequest(ConstraintFields):
    """The fields that completions and chats share. A sampling field that is None gets the server's default."""

    unsupported: ClassVar[dict[str, Unsupported]]

    model: str = ""
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: str | list[str] = []
    logit_bias: dict[str, float] | list[float] = {}  # TGI's schema has a list here. Only an empty one is served.
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    # OpenAI itself does not have these. vLLM has them under the same names, but for typical_p.
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stop_token_ids: list[int] = []
    include_stop_str_in_output: bool = False
    bad_words: list[str] = []
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None  # -1 is as many as fit.
    prompt_logprobs: int | None = Field(None, ge=0, le=20)  # How many alternatives to give for each token.
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, values: Any) -> Any:
        if isinstance(values, dict):
            refuse_unsupported(values, cls.unsupported)
        return values


class CompletionRequest(OpenAIRequest):
    unsupported = IN_COMPLETIONS

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)  # How many alternatives to give for each token.
    best_of: int | None = None

    @property
    def prompts(self) -> list[Any]:
        """Each is a string or a list of ids."""
        is_single = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        return [self.prompt] if is_single else list(self.prompt)

    @property
    def only_scores_prompt(self) -> bool:
        """This is how evaluation harnesses ask for a text's log-probabilities."""
        return self.echo and self.max_tokens == 0


class Function(Body):
    name: str
    description: str | None = None
    parameters: dict[str, Any] = {}  # A JSON Schema.
    strict: bool = False  # If true, a schema that no grammar can hold calls to is refused.


class Tool(Body):
    """A function to tell the model of, or a reference to one by its name."""

    type: Literal["function"] = "function"
    function: Function
    _written: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_written(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(values, dict) and isinstance(function := values.get("function"), dict):
            function = _without_nulls(function)
            if "arguments" in function:  # TGI's name for the parameters.
                function.setdefault("parameters", function.pop("arguments"))
            values = _without_nulls(values) | {"function": function}
        tool = validate(values)
        tool._written = values if "type" in values else {"type": "function", **values}
        return tool

    @property
    def written(self) -> dict[str, Any]:
        """With the client's own keys in the client's order, because a template may print it as JSON."""
        return self._written


class AllowedTools(Body):
    mode: Literal["auto", "required"]
    tools: list[Tool]


class AllowedToolsChoice(Body):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatRequest(OpenAIRequest):
    unsupported = IN_CHATS

    messages: list[dict[str, Any]]  # The `tokenizer` model checks them. A chat template may read any key.
    max_tokens: int | None = None
    max_completion_tokens: int | None = None  # The newer name, which wins.
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: str | Tool | AllowedToolsChoice = "auto"  # In TGI a string may also be a function's name.
    parallel_tool_calls: bool = True
    reasoning_effort: str = ""
    tool_prompt: str = ""  # TGI's: text to add to the last message when there are tools.
    # These are vLLM's.
    chat_template_kwargs: dict[str, Any] = {}
    documents: list[dict[str, Any]] | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool = True
    thinking_token_budget: int | None = None  # -1 is no limit.
    include_reasoning: bool = True

    _from_tgi_client: bool = PrivateAttr(False)

    @model_validator(mode="wrap")
    @classmethod
    def _recognise_client(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        request = validate(values)
        request._from_tgi_client = values.keys() >= _TGI_CLIENT_KEYS
        return request

    @property
    def wants_role_in_each_chunk(self) -> bool:
        """TGI's client fails on a chunk without a role, and OpenAI's would join them all into one."""
        return self._from_tgi_client


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
