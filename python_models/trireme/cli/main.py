"""The `trireme` command. Subcommands import what they need in their bodies, so that each starts quickly."""

import logging
import sys

import typer

from trireme.cli import logs
from trireme.cli.batch.command import batch
from trireme.cli.bench.command import bench
from trireme.cli.generate import generate
from trireme.cli.inspect import check, verify
from trireme.cli.repository import build, tritonserver
from trireme.cli.serve import gateway, serve, worker
from trireme.cli.version import Version
from trireme.config.errors import EngineError, TriremeError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["--help", "-h"]},
)
for command in (serve, gateway, worker, build, check, verify, generate, batch, bench):
    app.command()(command)
# Every argument, even --help, is tritonserver's.
_PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
app.command(context_settings=_PASS_THROUGH, add_help_option=False)(tritonserver)


@app.callback()
def _trireme(_version: Version = False) -> None:
    """An LLM server inside NVIDIA Triton Inference Server."""


def main(arguments: list[str] | None = None) -> None:
    """Exits 2 for a user's mistake and 1 for the engine's failure, with a message and no traceback."""
    logs.set_up()
    try:
        app(arguments, prog_name="trireme")
    except TriremeError as error:
        logging.getLogger(__name__).error("%s", error)
        sys.exit(1 if isinstance(error, EngineError) else 2)
