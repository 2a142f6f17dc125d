"""The --version flag."""

from importlib.metadata import version
from typing import Annotated

import typer


def _show(asked: bool) -> None:
    if asked:
        print(f"trireme {version('trireme-llm')}")
        raise typer.Exit


Version = Annotated[bool, typer.Option("--version", "-V", callback=_show, is_eager=True, help="Print the version.")]
