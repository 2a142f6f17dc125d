"""The bodies that OpenAI's routes take."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, StrictInt

from trireme.gateway.dialects.formats import Format
from trireme.gateway.http import Body


class StreamOptions(Body):
    include_usage: bool = False


class OpenAIRequest(Body):
    """The fields that completions and chats share."""

    model: str = ""
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop: str | list[str] = []
    logit_bias: dict[str, float] | list[float] = {}  # TGI's schema has a list here. Only an empty one is served.
    response_format: Format | None = None
    temperature: float = 1
    top_p: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int | None = None
    # OpenAI itself does not have these. vLLM has them under the same names.
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    min_tokens: int = 0
    ignore_eos: bool = False
    skip_special_tokens: bool = True


class CompletionRequest(OpenAIRequest):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    max_tokens: int = 16
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=20)  # How many alternatives to give for each token.
    best_of: int | None = None
    suffix: str = ""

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
    # A JSON Schema. TGI calls it `arguments`.
    parameters: dict[str, Any] = Field({}, validation_alias=AliasChoices("parameters", "arguments"))


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class ChatRequest(OpenAIRequest):
    messages: list[dict[str, Any]]  # The `tokenizer` model checks them. A chat template may read any key.
    max_tokens: int | None = None
    max_completion_tokens: int | None = None  # The newer name, which wins.
    logprobs: bool = False
    top_logprobs: int = 0
    tools: list[Tool] = []
    tool_choice: str | Tool = "auto"  # In TGI a string may also be a function's name.
    parallel_tool_calls: bool = True
    tool_prompt: str = ""  # TGI's: text to add to the last message when there are tools.
    functions: list[Any] = []  # The older form of tools, which is refused.

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")
