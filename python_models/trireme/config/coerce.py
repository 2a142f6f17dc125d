"""Converts a value from JSON or the command line to a type. A number or a truth value may be in quotes.

pydantic would do this, but the engine may need only the packages that transformers brings.
"""

from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_NAMES = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    tuple: "a list",
    dict: "an object",
}
_TRUTHS = {"true": True, "1": True, "false": False, "0": False}


def coerce(value: Any, kind: Any) -> Any:
    """`kind` is an annotation such as `int | list[int]`. Raises ValueError, saying what was expected."""
    origin = get_origin(kind) or kind
    arguments = get_args(kind)
    if origin is Any or (origin is Literal and value in arguments) or (origin is NoneType and value is None):
        return value
    if origin in (Union, UnionType):
        for each in arguments:
            with suppress(ValueError):
                return coerce(value, each)
    elif origin in (list, tuple) and isinstance(value, list):
        return origin(coerce(item, arguments[0] if arguments else Any) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: coerce(item, arguments[1] if arguments else Any) for key, item in value.items()}
    elif origin is str and isinstance(value, str):
        return value
    elif origin is bool and str(value).lower() in _TRUTHS:
        return _TRUTHS[str(value).lower()]
    elif origin in (int, float) and type(value) in (int, float, str):
        with suppress(ValueError, OverflowError):
            if origin is float or float(value).is_integer():
                return origin(value if type(value) is int else float(value))
    raise ValueError(f"expected {_describe(kind)}")


def _describe(kind: Any) -> str:
    origin = get_origin(kind) or kind
    arguments = get_args(kind)
    if origin is Literal:
        return f"one of {', '.join(arguments)}"
    if origin in (Union, UnionType):
        return " or ".join(_describe(each) for each in arguments if each is not NoneType)
    return _NAMES[origin]
