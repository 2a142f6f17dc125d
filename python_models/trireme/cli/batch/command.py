"""The command `trireme batch`."""

import logging
import re
import resource
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trireme.cli.flags import with_model_flags
from trireme.cli.gateway_flags import AllowedMediaDomains
from trireme.cli.servers import stop_on_signals
from trireme.config.errors import LoadError
from trireme.config.options import ModelOptions

if TYPE_CHECKING:
    from trireme.cli.batch.client import GatewayClient
    from trireme.cli.batch.output_file import OutputFile

log = logging.getLogger(__name__)

_INTERRUPTED = 130  # The shell's code for Ctrl-C.
_OPEN_FILES = 65536


@with_model_flags
def batch(
    options: ModelOptions,
    input_file: Annotated[Path, typer.Option("--input-file", "-i", help="Requests, in OpenAI's batch format.")],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Where results go. If it has some, the run resumes.")
    ],
    url: Annotated[
        str | None, typer.Option(help="A running server, such as http://127.0.0.1:3000, instead of loading the model.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="API_KEY", help="The key of the server at --url.")] = None,
    retry_timeout: Annotated[
        float, typer.Option(min=0, help="Seconds for which the server may be down before the run stops.")
    ] = 600,
    allowed_media_domains: AllowedMediaDomains = None,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show all of Triton's log.")] = False,
) -> None:
    """Answer a file of requests in OpenAI's batch format. Run it again to resume."""
    from trireme.cli.batch.client import GatewayClient
    from trireme.cli.batch.input_file import read_lines, read_requests
    from trireme.cli.batch.output_file import OutputFile
    from trireme.cli.batch.private_server import PrivateServer
    from trireme.cli.batch.progress import showing_progress
    from trireme.cli.batch.run import Run

    if url is not None:
        _check_remote_flags(url, api_key, options)
        if allowed_media_domains:
            log.warning("With --url, --allowed-media-domains has no effect. Give it to that server.")
    digests = {line.number: line.digest for line in read_lines(input_file)}
    if not digests:
        raise LoadError(f"--input-file {input_file} is empty. Write one request a line.")
    if output_file.exists() and output_file.samefile(input_file):
        raise LoadError("--input-file and --output-file are the same file. Choose another --output-file.")
    with ExitStack() as stack:
        output = stack.enter_context(closing(OutputFile(output_file, digests)))
        if len(output.done) == len(digests):
            return _report(output, len(digests))
        if output.done:
            log.info("Resuming: %d of %d lines have a result.", len(output.done), len(digests))
        stop_on_signals()
        _allow_many_connections()
        try:
            server = None if url else PrivateServer(stack, options, verbose, allowed_media_domains)
            client = GatewayClient(server.url if server else str(url), None if server else api_key, retry_timeout)
            models = client.models()
            _require_same_models(output, client, models)
            capacity = options.max_concurrent_requests or min(map(client.capacity, models))
            stack.callback(_report, output, len(digests))
            with showing_progress(output, len(digests)):
                run = Run(client, capacity, output)
                if server:
                    run.watch(server.check)
                run.answer(read_requests(input_file, output.earlier_ids))
        except KeyboardInterrupt:
            raise typer.Exit(_INTERRUPTED) from None


def _check_remote_flags(url: str, api_key: str | None, options: ModelOptions) -> None:
    if not re.match(r"https?://[^/\s]", url):
        raise LoadError(f"--url cannot be {url!r}. Give the gateway's address, such as http://127.0.0.1:3000.")
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise LoadError("--api-key has a line break, or another character that a header cannot hold. Check it.")
    if replace(options, max_concurrent_requests=None) != ModelOptions.parse({}):
        log.warning("With --url, the only model flag that has an effect is --max-concurrent-requests.")


def _require_same_models(output: "OutputFile", client: "GatewayClient", models: list[str]) -> None:
    for model in filterfalse(client.knows, output.earlier_models.difference(models)):
        raise LoadError(
            f"{output.path} has answers of {model}, and this run has {', '.join(models)}. "
            "Give the same --model-id or --url as before, or choose another --output-file."
        )


def _allow_many_connections() -> None:
    """A request in flight has a socket at each end, and 512 of them pass the usual limit on open files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


def _report(output: "OutputFile", total: int) -> None:
    from trireme.cli.batch.progress import summary

    log.info("%s", summary(output, total))
    if error := output.first_error:
        log.warning("The first error is that of line %d: %s", error.line, error.message)
    if len(output.done) < total:
        log.info("Run the same command again for the rest.")
