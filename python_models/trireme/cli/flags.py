"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from trireme.config.options import ModelOptions, flag_name

Command = Callable[..., None]

Hostname = Annotated[str, typer.Option(help="The server's address.")]
GrpcPort = Annotated[int, typer.Option(min=1, max=65535, help="Triton's gRPC port.")]
Name = Annotated[str, typer.Option(help="The ensemble's name in Triton. The other models' then begin with it.")]
JsonOutput = Annotated[bool, typer.Option("--json-output", envvar="JSON_OUTPUT", help="Log one JSON object a line.")]


def keyword(name: str, kind: Any, default: Any, *names: str, **option: Any) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(*names or [flag_name(name)], **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(parameter: str, flags: list[inspect.Parameter], read: Callable[[dict[str, Any]], Any]) -> Any:
    """A decorator that gives a command these flags, in place of one parameter, which gets what `read` makes of them."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            value = read({flag.name: values.pop(flag.name) for flag in flags})
            command(**values, **{parameter: value})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        parameters = [*(each.replace(kind=each.KEYWORD_ONLY) for each in own), *flags]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _model_flags() -> list[inspect.Parameter]:
    flags = []
    for flag in fields(ModelOptions):
        names = [name for name in (flag.name, flag.metadata["alias"]) if name]
        variables = flag.metadata["variable"] or [name.upper() for name in names]
        option = {"help": flag.metadata["doc"], "envvar": variables, "rich_help_panel": "Model"}
        flags.append(keyword(flag.name, flag.type, flag.default, *map(flag_name, names), **option))
    return flags


with_model_flags: Callable[[Command], Command] = with_flags("options", _model_flags(), ModelOptions.parse)
