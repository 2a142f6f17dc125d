"""Reads blocks of tool calls, in any CallFormat."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from trireme.config.parsing import Parsing
from trireme.text.parsers import arguments
from trireme.text.parsers.parts import Call
from trireme.text.parsers.scanner import MismatchError, Reading, Scanner
from trireme.text.parsers.syntax import CallFormat, Json, Literals, Tagged
from trireme.text.parsers.write import fill

# A call that the model chose to make is held back until it is whole or has this many characters of arguments. Until
# then it can still turn out to be text, or be dropped if the answer is cut short. What is sent cannot be taken back.
HELD_CHARACTERS = 64

_NAME_KEYS = ("name", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters")
_IGNORED_KEYS = ("type", "id", "tool_call_id")


@dataclass(frozen=True)
class OpenBlock:
    """A block of calls that has begun. In its usual form it reads as `lead`, and then the text from `start` on."""

    start: int
    lead: str = ""


class _PendingCall:
    """A call whose arguments are being read."""

    def __init__(self, call: Call, send: Callable[[Call], None], held_characters: int) -> None:
        self.is_sent = False
        self._call = call
        self._send = send
        self._held_characters = held_characters
        self.write("")

    def write(self, fragment: str) -> None:
        if self.is_sent:
            if fragment:
                self._send(Call(self._call.index, fragment))
            return
        self._call.arguments += fragment
        if len(self._call.arguments) >= self._held_characters:
            self._release()

    def finish(self) -> None:
        if not self.is_sent:
            if not isinstance(_decode(self._call.arguments), dict):
                raise MismatchError
            self._release()

    def _release(self) -> None:
        self.is_sent = True
        self._send(self._call)


class CallReader:
    def __init__(self, scanner: Scanner, parsing: Parsing, send: Callable[[Call], None]) -> None:
        self.open_block: OpenBlock | None = None
        self.started = 0  # Calls that were sent, whole or in part.
        self.finished = 0
        self.cut_short = False  # Set with the end of the text, if the model did not end it itself.
        self._scanner = scanner
        self._parsing = parsing
        self._on_call = send
        self._pending: _PendingCall | None = None

    def block(self, format: CallFormat) -> Reading[bool]:
        """Reads a block if one stands here. Otherwise it takes nothing."""
        scanner = self._scanner
        start = scanner.position
        if not (yield from scanner.accept([format.trigger])):
            return False
        scanner.ran_out = False
        if not format.bare:
            self.open_block = OpenBlock(start)
        rest_of_opening = format.opening.removeprefix(format.trigger)
        found = (yield from self._calls(format)) if (yield from scanner.find(rest_of_opening)) else self._drop_if_cut()
        self.open_block = None
        if not found:
            scanner.position = start
        return found

    def _calls(self, format: CallFormat) -> Reading[bool]:
        scanner = self._scanner
        found = False
        while True:
            before = scanner.position
            if format.closing and (found or not format.bare):
                scanner.ran_out = False
                if (yield from scanner.find(format.closing)):
                    return True
                if found and scanner.ran_out:  # The closing's last token may be the one that ends an answer.
                    yield from scanner.skip_rest()
                    return True
            try:
                if found:
                    if format.separator is None:
                        raise MismatchError
                    if not format.closing:  # Any text may follow, so a grammar has nothing more to say.
                        self.open_block = None
                    yield from scanner.find(format.separator)
                yield from self._call(format)
            except MismatchError:
                pending, self._pending = self._pending, None
                if self._drop_if_cut() or (pending and pending.is_sent):
                    return True
                scanner.position = before
                return found
            found = True
            if not self._parsing.parallel_calls:  # The token that ends the call may reach into the next mark.
                yield from scanner.skip_rest()
                return True

    def _drop_if_cut(self) -> bool:
        """A block that the model could not finish is neither a call nor text."""
        is_cut = self._scanner.ran_out and self.cut_short and self.open_block is not None
        if is_cut:
            self._scanner.position = len(self._scanner.text)
        return is_cut

    def _call(self, format: CallFormat) -> Reading[None]:
        if isinstance(format.arguments, Json) and format.arguments.in_object:
            pending = yield from self._object(format)
        else:
            pending = yield from self._head_and_arguments(format)
        pending.finish()
        self._pending = None
        self.finished += 1

    def _head_and_arguments(self, format: CallFormat) -> Reading[_PendingCall]:
        scanner = self._scanner
        name = yield from self._head(format)
        pending = self._start(format, name)
        types = self._parsing.tools[name]
        match format.arguments:
            case Json():
                yield from self._json_arguments(pending)
            case Tagged() as syntax:
                yield from arguments.read_tagged(scanner, pending.write, syntax, format.tails[0], types)
            case Literals() as syntax:
                yield from arguments.read_literals(scanner, pending.write, syntax, format.tails[0], types)
        # A tail may be missing at the very end, as it can be the token that ends an answer.
        if not (yield from scanner.find(*format.tails)) and ((yield from scanner.skip_space()) or self.cut_short):
            raise MismatchError
        return pending

    def _head(self, format: CallFormat) -> Reading[str]:
        """Returns the function's name."""
        scanner = self._scanner
        start = scanner.position
        for head in format.heads:
            first, *others = head.split("{name}")
            try:
                yield from scanner.expect(first)
                for mark in others:
                    yield from scanner.skip_space()
                    name = yield from scanner.longest(self._parsing.tools)
                    yield from scanner.expect(mark)
                return name
            except MismatchError:
                scanner.position = start
        raise MismatchError

    def _object(self, format: CallFormat) -> Reading[_PendingCall]:
        """A call that is one JSON object."""
        scanner = self._scanner
        name = None
        pending = None
        early_arguments = "{}"  # Those that came before the name.
        yield from scanner.expect("{")
        while True:
            key = _decode((yield from arguments.read_json_text(scanner)))
            yield from scanner.expect(":")
            if key in _ARGUMENT_KEYS and name and not pending:
                pending = self._start(format, name)
                yield from self._json_arguments(pending)
            elif key in _ARGUMENT_KEYS and not pending:
                early_arguments = yield from arguments.read_json_text(scanner)
            elif key in _NAME_KEYS and not name:
                name = _decode((yield from arguments.read_json_text(scanner)))
                if not isinstance(name, str) or name not in self._parsing.tools:
                    raise MismatchError
            elif key in _IGNORED_KEYS:
                yield from arguments.read_json_text(scanner)
            else:
                raise MismatchError
            if (yield from scanner.expect(",", "}"))[0] == "}":
                break
        if not name:
            raise MismatchError
        if not pending:
            pending = self._new_call(format, name)
            pending.write(early_arguments)
        return pending

    def _json_arguments(self, pending: _PendingCall) -> Reading[None]:
        if (yield from self._scanner.skip_space()) == '"':  # JSON inside a string, as OpenAI's API has it.
            pending.write(_decode((yield from arguments.read_json_text(self._scanner))))
        else:
            yield from arguments.read_json(self._scanner, pending.write)

    def _start(self, format: CallFormat, name: str) -> _PendingCall:
        """The arguments come next."""
        if self.open_block is None:
            self.open_block = OpenBlock(self._scanner.position, format.opening + fill(format.heads[0], name).rstrip())
        return self._new_call(format, name)

    def _new_call(self, format: CallFormat, name: str) -> _PendingCall:
        # Mistral's templates insist on nine letters or digits.
        id = fill(format.id, name, self._parsing.earlier_calls + self.started) or secrets.token_hex(5)[:9]
        held_characters = 0 if self._parsing.must_call else HELD_CHARACTERS
        self._pending = _PendingCall(Call(self.started, "", name, id), self._send, held_characters)
        return self._pending

    def _send(self, call: Call) -> None:
        self.started = call.index + 1
        if call.index == 0 or self._parsing.parallel_calls:
            self._on_call(call)


def _decode(text: str) -> Any:
    try:
        value = json.loads(text)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # Rejects NaN and lone surrogates.
    except (ValueError, RecursionError):
        raise MismatchError from None
    return value
