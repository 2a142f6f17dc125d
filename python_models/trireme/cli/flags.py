"""Flags that several commands share, and a decorator that adds a whole group of them to a command."""

import functools
import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Annotated, Any

import typer

from trireme.cli.tgi_variables import SAGEMAKER_MODEL, with_tgi_variables
from trireme.config.options import ModelOptions, flag_name, flag_of

Command = Callable[..., None]

Hostname = Annotated[str, typer.Option(help="The server's address.")]
GrpcPort = Annotated[int, typer.Option(min=1, max=65535, help="Triton's gRPC port.")]
Name = Annotated[str, typer.Option(help="The ensemble's name in Triton. The other models' then begin with it.")]
JsonOutput = Annotated[bool, typer.Option("--json-output", envvar="JSON_OUTPUT", help="Log one JSON object a line.")]


def flag_parameter(name: str, kind: Any, default: Any, *spellings: str, **option: Any) -> inspect.Parameter:
    """A flag as typer reads it from a function's signature. `option` goes to typer.Option."""
    annotation = Annotated[kind, typer.Option(*spellings or [flag_name(name)], **option)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def with_flags(
    parameter: str, flags: Iterable[inspect.Parameter], build: Callable[..., object]
) -> Callable[[Command], Command]:
    """A decorator that replaces one parameter of a command with a group of flags, which typer cannot do itself.

    The flags' values go to `build` as keywords, and the command gets the result as that parameter.
    """
    flags = list(flags)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**values: Any) -> None:
            group = build(**{flag.name: values.pop(flag.name) for flag in flags})
            command(**values, **{parameter: group})

        own = [each for each in inspect.signature(command).parameters.values() if each.name != parameter]
        parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in (*own, *flags)]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapper

    return decorate


def _model_flags() -> Iterable[inspect.Parameter]:
    for entry in fields(ModelOptions):
        flag = flag_of(entry)
        names = [name for name in (entry.name, flag.alias) if name]
        variables = [flag.variable] if flag.variable else [name.upper() for name in names]
        if entry.name == "model_id":
            variables.append(SAGEMAKER_MODEL)
        spellings = map(flag_name, names)
        yield flag_parameter(
            entry.name, entry.type, entry.default, *spellings, help=flag.doc, envvar=variables, rich_help_panel="Model"
        )


with_model_flags = with_flags(
    "options", _model_flags(), lambda **values: ModelOptions.parse(with_tgi_variables(values))
)
