"""The `trireme` command."""

import logging
import sys

import typer

from trireme.cli.bench import bench
from trireme.cli.generate import generate
from trireme.cli.inspect import check, verify
from trireme.cli.serve import build, serve, tritonserver
from trireme.errors import EngineError, TriremeError

app = typer.Typer(
    help="An LLM server inside NVIDIA Triton Inference Server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve, build, check, verify, generate, bench):
    app.command()(command)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, add_help_option=False)(
    tritonserver
)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("WARNING: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def main(arguments: list[str] | None = None) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.getLogger("trireme").addHandler(handler)
    logging.getLogger("trireme").setLevel(logging.INFO)
    try:
        app(arguments, prog_name="trireme")
    except TriremeError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1 if isinstance(error, EngineError) else 2)
