"""Reads and validates what `llm` and `detokenizer` are sent. Triton lets any client call them directly."""

import re
from dataclasses import replace
from typing import Annotated

import msgspec
from msgspec import Meta, Raw, Struct

from trireme.backend.request_log import MOST_ID_CHARACTERS
from trireme.backend.wire import ChangeAdapters, Heartbeat, Open, ToDetokenizer, Tokenized, ToLlm
from trireme.config.callers import AdapterUpdate, Caller
from trireme.config.errors import RequestError
from trireme.config.limits import ALL_IMAGES_BYTES
from trireme.config.request import MOST_BANNED_SEQUENCES, Limits, SamplingParams

_MOST_BYTES = 32 << 20  # Of a request to generate, beside its images.
_MOST_PART_BYTES = 4 << 20  # Of a part of it that is slow to decode.
_MOST_PARSING_BYTES = 1 << 20  # Still slower, as it has a list for each argument.
_MOST_PATH_CHARACTERS = 4096
_MOST_VALIDATION_SECONDS = 1e6
_REQUEST_ID = re.compile("[0-9a-f]{16}:[0-9a-f]{32}")  # As Listener.new_id() makes them.
# The tokenizer leaves these out, as the engine needs only what was made of them.
_SPENT_FIELDS = (
    "text_input",
    "messages",
    "input_ids",
    "images",
    "tools",
    "chat_template_kwargs",
    "logit_bias",
    "guided_decoding_guide",
)


class BadMessageError(RequestError):
    def __init__(self, text: str, caller: Caller = "") -> None:
        super().__init__(text)
        self.caller = caller


class _RequestOutline(Struct):
    banned: Annotated[list[Raw], Meta(max_length=MOST_BANNED_SEQUENCES)] = []
    params: Raw = Raw()
    bias: Raw = Raw()
    parsing: Raw = Raw()
    images: Raw = Raw()


class _Outline(Struct):
    """A message whose parts are only measured. Decoding millions of lists would hold up every stream."""

    request: _RequestOutline | None = None
    caller: Caller = ""
    start: "_Outline | None" = None


_OUTLINE = msgspec.msgpack.Decoder(_Outline)
_TO_LLM = msgspec.msgpack.Decoder(ToLlm)
_TO_DETOKENIZER = msgspec.msgpack.Decoder(ToDetokenizer)


def read_for_llm(data: bytes) -> ToLlm:
    """Raises BadMessageError. The relay goes on to check a request against the running engine's limits."""
    try:
        _check_sizes(data)
        message: ToLlm = _TO_LLM.decode(data)
        if isinstance(message, Tokenized):
            _validate(message)
        elif isinstance(message, ChangeAdapters):
            _check_update(message.update)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _refusal(error, "request is not the tokenizer's output") from None
    return message


def read_for_detokenizer(data: bytes, limits: Limits) -> ToDetokenizer:
    """Raises BadMessageError."""
    try:
        _check_sizes(data)
        message: ToDetokenizer = _TO_DETOKENIZER.decode(data)
        if isinstance(message, Open | Heartbeat) and not _REQUEST_ID.fullmatch(message.id):
            raise ValueError("llm makes no such id")
        if isinstance(message, Open):
            _validate(message.start)
            request = message.start.request
            # Only `llm` knows the present adapters, and during a reload it may allow more tokens than this build does.
            adapters = (request.params.adapter_id,)
            request.check(replace(limits, adapters=adapters, max_input_tokens=2**31, max_total_tokens=2**32))
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _refusal(error, "progress is not llm's output") from None
    return message


def _refusal(error: Exception, what: str) -> BadMessageError:
    if isinstance(error, BadMessageError):  # A client of the ensemble can cause these too.
        return error
    cause = str(error)[:300].replace("\0", "")  # Triton would end the text there.
    return BadMessageError(f"{what} ({cause}). Call the model ensemble instead.")


def _check_sizes(data: bytes) -> None:
    outline = _OUTLINE.decode(data)
    for each in (outline, outline.start):
        if each is None or each.request is None:
            continue
        sizes = {
            "The request": (len(data) - len(each.request.images), _MOST_BYTES),
            "The images": (len(each.request.images), ALL_IMAGES_BYTES + _MOST_PARSING_BYTES),
            "The request's fields": (len(each.request.params), _MOST_PART_BYTES),
            "logit_bias": (len(each.request.bias), _MOST_PART_BYTES),
            "The names and arguments in tools": (len(each.request.parsing), _MOST_PARSING_BYTES),
        }
        for name, (size, most) in sizes.items():
            if size > most:
                raise BadMessageError(
                    f"{name} may take {most} bytes once tokenized, not {size}. Send less.", each.caller
                )


def _validate(message: Tokenized) -> None:
    """Also puts its fields in the form that SamplingParams.parse() gives them."""
    changed = message.request.params.changed()
    if spent := [name for name in _SPENT_FIELDS if name in changed]:
        raise ValueError(f"it still has {spent[0]}")
    message.request = replace(message.request, params=SamplingParams.parse(changed))
    if not 0 <= message.validation_seconds <= _MOST_VALIDATION_SECONDS:
        raise ValueError(f"validation_seconds is {message.validation_seconds}")
    if max(len(message.request_id), len(message.bundle_key)) > MOST_ID_CHARACTERS:
        raise ValueError(f"request_id and bundle_key may have {MOST_ID_CHARACTERS} characters")


def _check_update(update: AdapterUpdate) -> None:
    for name, text in {"lora_name": update.lora_name, "lora_path": update.lora_path}.items():
        if len(text) > _MOST_PATH_CHARACTERS or "\0" in text:
            raise BadMessageError(f"{name} may have {_MOST_PATH_CHARACTERS} characters, and no NUL.", "adapters")
