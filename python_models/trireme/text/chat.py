"""Turns a chat into a prompt with the checkpoint's template."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

import jinja2

from trireme.config.errors import LoadError, RequestError
from trireme.config.images import TEXT_ONLY
from trireme.config.request import SamplingParams
from trireme.text.control_tokens import MARK, Prompt
from trireme.text.images.layout import ImageMarks
from trireme.text.messages import IMAGE_SLOT, Message, Tool, parse_messages, parse_template_kwargs, parse_tools
from trireme.text.templates.conventions import Template
from trireme.text.templates.fitting import PLAINEST, Fit, fit_of
from trireme.text.templates.markup import Markup
from trireme.text.templates.rewrites import CallWriter, complete_tools, write_json_lines
from trireme.text.templates.sandbox import Program, compile_template
from trireme.text.templates.thinking import Thinking

# It shows where to cut a message that is continued, and its space shows whether the template trims that message.
_CONTINUE_MARK = f"{MARK[::-1]} "


def _refuse_images() -> ImageMarks:
    raise RequestError(TEXT_ONLY)


class ChatTemplate:
    """The counterpart of transformers' `apply_chat_template`. It also rewrites what a template would refuse or drop."""

    def __init__(
        self,
        source: str | None,
        special_tokens: dict[str, Any],
        tool_source: str | None = None,
        write_calls: CallWriter = write_json_lines,
        added_tokens: Mapping[str, bool] | None = None,
        image_source: str | None = None,
    ) -> None:
        """Some checkpoints have a `tool_source` for chats with tools, or an `image_source` for others with images.

        `write_calls` writes past calls for a template that does not. It may be replaced until the first chat.
        `added_tokens` are the tokenizer's, each with whether it is special.
        """
        self.write_calls = write_calls
        self.added_tokens = added_tokens or {}
        self._plain = None if source is None else _Renderer(Program(source, special_tokens), self)
        self._with_tools = _Renderer(Program(tool_source, special_tokens), self) if tool_source else self._plain
        self._with_images = _Renderer(Program(image_source, special_tokens), self) if image_source else None

    @property
    def source(self) -> str | None:
        """The template for chats with tools."""
        return self._with_tools.program.source if self._with_tools else None

    @property
    def reads_tools(self) -> bool:
        """Whether the template itself tells the model of tools."""
        return self._with_tools is not None and self._with_tools.template.reads_tools

    def control_tokens(self) -> set[str]:
        """The tokens that a prompt's breaks may lie in."""
        renderers = (self._plain, self._with_tools, self._with_images)
        return {token for each in renderers if each for token in each.markup.strict.tokens}

    def render(self, messages: str, tools: str | None = None) -> str:
        """The text of prompt() for a request with only these JSON fields."""
        return self.prompt(SamplingParams(messages=messages, tools=tools)).text

    def prompt(self, params: SamplingParams, image_marks: Callable[[], ImageMarks] = _refuse_images) -> Prompt:
        """The prompt for the assistant's next turn, or to continue the last message. It has each image's placeholder.

        `image_marks` is called only if there are images, and may refuse them.
        """
        tools = parse_tools(params.tools)
        if params.tool_choice == "none":
            tools = []
        renderer = self._with_tools if tools else self._plain
        if renderer is None:
            raise RequestError(
                "messages needs a chat template, and this model has none. Start the server with --chat-template, "
                "or send text_input instead."
            )
        try:
            return renderer.prompt(params, tools, image_marks, None if tools else self._with_images)
        except RequestError:
            raise
        except Exception as error:  # A template is the checkpoint's code, and may raise anything.
            cause = str(error).replace(MARK, "").replace(_CONTINUE_MARK.strip(), "")
            raise RequestError(f"The model's chat template refused these messages: {cause}") from None

    def render_turn(self, message: Message, tools: list[Tool]) -> str | None:
        """What the template itself writes for an assistant's message, from where the generation prompt begins.

        None if the template fails, or leaves the message's calls out.
        """
        if self._with_tools is None:
            return None
        template = self._with_tools.template
        chat = parse_messages(json.dumps([{"role": "user", "content": "Hello"}, message]))
        names = [call["function"]["name"] for call in chat[1].get("tool_calls", ())]
        mended, _ = Fit(numbered_calls=1, empty_reasoning=1).apply(chat, [], self.write_calls)
        for given in (tools, complete_tools(tools)):
            for each in (chat, mended):
                if answered := template.attempt(each, given, add_generation_prompt=False):
                    turn = answered[_start_of_turn(template, chat[0], given, answered) :]
                    return turn if all(name in turn for name in names) else None
        return None


class _Renderer:
    """One of a checkpoint's templates, with what probing it has shown. It is probed when it is first used."""

    def __init__(self, program: Program, owner: ChatTemplate) -> None:
        self.program = program
        self._owner = owner

    @cached_property
    def template(self) -> Template:
        return Template.probe(self.program)

    @cached_property
    def markup(self) -> Markup:
        return Markup(self.template, self._owner.added_tokens, self._owner.write_calls)

    @cached_property
    def _thinking(self) -> Thinking:
        return Thinking.probe(self.template)

    def prompt(
        self,
        params: SamplingParams,
        tools: list[Tool],
        image_marks: Callable[[], ImageMarks],
        for_images: "_Renderer | None" = None,
    ) -> Prompt:
        """A chat that turns out to have images goes to `for_images`, if there is one."""
        urls: list[str | None] = []
        chat = parse_messages(params.messages or "", not self.template.arguments_as_text, urls)
        if for_images and (urls or params.images):
            return for_images.prompt(params, tools, image_marks)
        if params.images and not urls:  # They have no places, so they open the last question.
            question = next((message for message in reversed(chat) if message["role"] == "user"), chat[-1])
            question["content"] = IMAGE_SLOT * len(params.images) + question["content"]
            urls = [None] * len(params.images)
        variables = parse_template_kwargs(params.chat_template_kwargs)
        if variables or params.reasoning_effort:
            variables = self._thinking.variables(params.reasoning_effort, variables)
        answers = variables.get("add_generation_prompt", params.add_generation_prompt)
        continues = _continues(
            chat[-1], variables.get("continue_final_message", params.continue_final_message), answers
        )
        variables["add_generation_prompt"] = answers and not continues

        continued = chat[-1]["content"] if continues else None
        marker = self.markup.strict
        chat = [self.markup.mark(message) for message in chat]
        if continues:
            chat[-1]["content"] += _CONTINUE_MARK
        fill = partial(self._fill, tools=marker.mark(tools), variables=marker.mark(variables))
        text = _fill_with_images(fill, chat, image_marks(), len(urls)) if urls else fill(chat)
        prompt = marker.prompt(_cut_to_continue(text) if continues else text)
        return replace(prompt, continued=continued, image_urls=tuple(urls))

    def _fill(self, chat: list[Message], tools: list[Tool], variables: dict[str, Any]) -> str:
        fit = fit_of(self.template, chat, bool(tools), self._least_fit(bool(tools)))
        try:
            return self.template.fill(*fit.apply(chat, tools, self._write_calls), **variables)
        except OverflowError:
            raise
        except Exception:  # The fit was found without the real schemas and arguments, which may be at fault.
            if tools:
                with suppress(Exception):
                    return self.template.fill(*fit.apply(chat, complete_tools(tools), self._write_calls), **variables)
            if tools or any("tool_calls" in message for message in chat):
                with suppress(Exception):
                    return self.template.fill(*PLAINEST.apply(chat, tools, self._write_calls), **variables)
            raise

    def _least_fit(self, has_tools: bool) -> Fit:
        """What to rewrite although the template would print it, because its model has never seen the like."""
        described = has_tools and not self.template.reads_tools
        # Past calls must look as the description asks for them.
        asks_for_json = described and self._owner.write_calls is write_json_lines
        return Fit(
            tools_as_text=described,
            calls_as_text=asks_for_json,
            results_as_text=asks_for_json or "tool" not in self.program.source,
            system=not self.template.knows_developer,
        )

    def _write_calls(self, calls: list[tuple[str, dict[str, Any]]]) -> str:
        """Arguments that were JSON text until now may spell a token with escapes, so they are marked again."""
        return self._owner.write_calls(self.markup.strict.mark(calls))


def _fill_with_images(fill: Callable[[list[Message]], str], chat: list[Message], marks: ImageMarks, count: int) -> str:
    """The template writes the placeholders if it can. Many know images only from the user, and some know none."""

    def written_out(message: Message) -> Message:
        return message | {"content": message["content"].replace(IMAGE_SLOT, marks.framed)}

    only_users = [message if message["role"] == "user" else written_out(message) for message in chat]
    for each in (chat, only_users):
        with suppress(Exception):
            if (text := fill(each)).count(marks.placeholder) == count:
                return text
    return fill([*map(written_out, chat)])


def _continues(last: Message, asked: bool | None, answers: bool) -> bool:
    if asked is None:
        return answers and last["role"] == "assistant" and bool(last["content"]) and "tool_calls" not in last
    if asked and "tool_calls" in last:
        raise RequestError("continue_final_message cannot continue a message with tool_calls. Send their results.")
    return asked


def _cut_to_continue(text: str) -> str:
    before, mark, after = text.rpartition(_CONTINUE_MARK.strip())
    if not mark:
        raise RequestError(
            "The model's chat template leaves out the last message, so it cannot be continued. "
            "Set continue_final_message to false."
        )
    return before if after.startswith(" ") else before.rstrip()


def _start_of_turn(template: Template, question: Message, tools: list[Tool], answered: str) -> int:
    asked = template.attempt([question], tools, add_generation_prompt=False)
    shared = commonprefix([asked, template.attempt([question], tools), answered])  # noqa: RUF071
    if shared != asked:  # The texts may part inside a token, as <|endoftext|> and <|assistant|> do.
        shared = re.sub(r"<[^<>\s]*\Z", "", shared)
    return len(shared)


def read_template(given: str) -> str:
    """The template that --chat-template gives: a Jinja file, a tokenizer_config.json, or the template's own text."""
    try:
        source = given if "{" in given else Path(given).read_text()
        if given.endswith(".json"):
            source = json.loads(source)["chat_template"]
            if isinstance(source, list):
                source = {each["name"]: each["template"] for each in source}["default"]
        compile_template(source)
    except (OSError, ValueError, LookupError, TypeError, jinja2.TemplateError) as error:
        raise LoadError(
            f"Cannot read a template from --chat-template {given[:200]} ({type(error).__name__}: {error}). "
            "Give a Jinja file, or a tokenizer_config.json that has a chat_template."
        ) from None
    return source
