"""Flags that several commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from trireme.options import ModelOptions, flag_name

Hostname = Annotated[str, typer.Option(help="The server's address.")]
GrpcPort = Annotated[int, typer.Option(min=1, max=65535, help="Triton's gRPC port.")]


def endpoint(hostname: str, port: int) -> str:
    return f"[{hostname}]:{port}" if ":" in hostname else f"{hostname}:{port}"


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command every model flag, in place of its first parameter, a ModelOptions."""
    flags = []
    for flag in fields(ModelOptions):
        names = [name for name in (flag.name, flag.metadata["alias"]) if name]
        option = typer.Option(
            *map(flag_name, names),
            help=flag.metadata["doc"],
            envvar=flag.metadata["variable"] or [name.upper() for name in names],
            rich_help_panel="Model",
        )
        annotation = Annotated[flag.type, option]  # type: ignore[name-defined]
        flags.append(
            inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=flag.default, annotation=annotation)
        )

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(ModelOptions.parse({flag.name: values.pop(flag.name) for flag in flags}), **values)

    parameters = [*list(inspect.signature(command).parameters.values())[1:], *flags]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
