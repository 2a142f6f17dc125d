"""pydantic validators for the bodies of the Responses and Messages APIs, whose errors name what is not served."""

from typing import Any

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

TEXT_AND_IMAGES = "Only text and images are served"


def refusal(message: str) -> PydanticCustomError:
    """An error that has no words of pydantic's own."""
    return PydanticCustomError("refused", "{message}", {"message": message})


def refused(why: str) -> BeforeValidator:
    """For a field that may only be false or empty."""

    def check(value: Any) -> None:
        if value:
            raise refusal(f"This field is not supported. {why}")

    return BeforeValidator(check)


def of_type(*served: str, why: str, default: str | None = None) -> BeforeValidator:
    """For an object whose `type` must be one of these. `default` is the type of one that names none."""

    def check(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        type = value.get("type") or default
        if type not in served:
            cause = f"The type {str(type)[:50]!r} is not supported" if type else "It has no type"
            raise refusal(f"{cause}. {why}. Use {' or '.join(served)}")
        return value | {"type": type}

    return BeforeValidator(check)


def string_as(key: str, **others: str) -> BeforeValidator:
    """For a list that may be given as a string, which then is the `key` of its only object."""
    return BeforeValidator(lambda value: [{key: value, **others}] if isinstance(value, str) else value)
