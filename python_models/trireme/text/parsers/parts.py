"""What a chat's answer is made of. The parser yields these in the order in which the model wrote them."""

from dataclasses import dataclass, field


@dataclass
class Content:
    """More of the text that is meant for the user."""

    text: str


@dataclass
class Thought:
    """More of the model's reasoning."""

    text: str


@dataclass
class Call:
    """The start of a tool call, or more of its arguments. One call is over before the next starts."""

    index: int  # Among the answer's calls.
    arguments: str  # A fragment of JSON.
    name: str | None = None  # At the start only.
    id: str | None = None  # At the start only.


Part = Content | Thought | Call


@dataclass
class Message:
    """Parts, joined by kind."""

    content: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)  # One for each index.


def join(parts: list[Part]) -> Message:
    message = Message()
    for part in parts:
        if isinstance(part, Content):
            message.content += part.text
        elif isinstance(part, Thought):
            message.reasoning += part.text
        elif message.calls and message.calls[-1].index == part.index:
            message.calls[-1].arguments += part.arguments
        else:
            message.calls.append(Call(part.index, part.arguments, part.name, part.id))
    return message
