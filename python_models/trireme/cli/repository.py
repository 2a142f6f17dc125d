"""trireme build and trireme tritonserver."""

import os
from pathlib import Path
from typing import Annotated

import typer

from trireme.cli.flags import Name, with_model_flags
from trireme.config.options import DEFAULT_NAME, ModelOptions


@with_model_flags
def build(
    options: ModelOptions,
    output: Annotated[Path, typer.Option(help="The model repository's folder.")] = Path("model_repository"),
    name: Name = DEFAULT_NAME,
) -> None:
    """Write a model repository, for `tritonserver --model-repository`."""
    from trireme.preflight.setup import prepare
    from trireme.repository.configs import write_repository

    write_repository(prepare(options, refresh=True), output, name)
    print(f"Wrote {output}. Serve it with: trireme tritonserver --model-repository {output}")


def tritonserver(context: typer.Context) -> None:
    """Run the tritonserver on PATH, else the embedded one, with these arguments."""
    from trireme.repository.tritonserver import tritonserver_command

    command = tritonserver_command(context.args)
    os.execve(command.arguments[0], command.arguments, command.environment)
