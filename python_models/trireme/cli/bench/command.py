"""trireme bench."""

import json
import os
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table

from trireme.cli.flags import GrpcPort, Hostname, Name
from trireme.config.errors import LoadError
from trireme.config.options import DEFAULT_NAME, ModelOptions
from trireme.repository.address import Address

if TYPE_CHECKING:
    from trireme.cli.bench.run import Figures


@dataclass(frozen=True)
class BenchReport:
    """What --json writes."""

    model_id: str
    repeats: int
    results: list["Figures"]


def bench(
    workloads: Annotated[str, typer.Option(help="Which to run, with commas between.")] = "W1,W2,W3,W4,W5",
    baseline: Annotated[
        str, typer.Option(help="The dtypes to run transformers' generate in, with commas between, or none.")
    ] = "bfloat16",
    peer: Annotated[
        list[str] | None, typer.Option(help="NAME=URL of a server with OpenAI's routes and the same model; repeatable.")
    ] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each, whose median is shown.")] = 3,
    output: Annotated[Path | None, typer.Option("--json", dir_okay=False, help="Also write the figures here.")] = None,
    image: Annotated[Path | None, typer.Option("--plot", dir_okay=False, help="Also draw them, as SVG.")] = None,
    hostname: Hostname = "127.0.0.1",
    grpc_port: GrpcPort = 8001,
    name: Name = DEFAULT_NAME,
) -> None:
    """Measure a running server, side by side with other servers and transformers on the same prompts."""
    from trireme.cli.bench.openai import OpenAITarget
    from trireme.cli.bench.plot import plot
    from trireme.cli.bench.run import measure
    from trireme.cli.bench.targets import ServerTarget, Target, TransformersTarget, ordinary_ids
    from trireme.cli.bench.workloads import WORKLOADS, those_that_fit
    from trireme.client import Client
    from trireme.preflight.setup import prepare

    for flag, path in (("--json", output), ("--plot", image)):
        if path and not os.access(path if path.exists() else path.parent, os.W_OK):
            raise LoadError(f"Cannot write {path}. Give {flag} a file in a folder that exists and is yours.")
    peers = _peer_urls(peer or [])
    chosen = [WORKLOADS[name] for name in _choices("--workloads", workloads, list(WORKLOADS))]
    dtypes = [] if baseline == "none" else _choices("--baseline", baseline, ["bfloat16", "float16", "float32"])
    address = str(Address(hostname, grpc_port))
    with closing(Client(address, name)) as client:
        options = ModelOptions.from_parameters(client.parameters)
    setup = prepare(options)
    if dtypes:
        setup.bundle.base.download_weights()
    targets: list[Target] = [ServerTarget(address, ensemble=name)]
    targets += [OpenAITarget(name, url) for name, url in peers.items()]
    targets += [TransformersTarget(setup, dtype) for dtype in dtypes]
    ids = ordinary_ids(setup)
    figures = []
    for workload in those_that_fit(chosen, setup.limits):
        figures += measure(workload, targets, ids, repeats)
    Console(width=130).print(table(options.model_id, figures))
    if image:
        image.write_text(plot(options.model_id, figures))
    if output:
        output.write_text(json.dumps(asdict(BenchReport(options.model_id, repeats, figures)), indent=2))


def _peer_urls(given: list[str]) -> dict[str, str]:
    """Parses each NAME=URL of --peer."""
    urls: dict[str, str] = {}
    for entry in given:
        name, _, url = entry.partition("=")
        if name in ("", "trireme", *urls) or not url.startswith("http"):
            raise LoadError("Each --peer needs a name of its own and a URL, as in --peer vllm=http://127.0.0.1:8080.")
        urls[name] = url
    return urls


def _choices(flag: str, given: str, known: list[str]) -> list[str]:
    """Parses a list with commas, without repeats."""
    names = list(dict.fromkeys(name.strip() for name in given.split(",")))
    for name in names:
        if name not in known:
            raise LoadError(f"{flag} cannot be {name!r}. Choose among {', '.join(known)}.")
    return names


def table(title: str, figures: list["Figures"]) -> Table:
    from trireme.cli.bench.workloads import WORKLOADS

    table = Table("Workload", "Target", title=title)
    for heading in ("Tokens/s", "First token, ms (p99)", "Per token, ms (p99)", "Peak GB", "Trireme's lead"):
        table.add_column(heading, justify="right")
    ours = {row.workload: row for row in reversed(figures)}  # Each workload's first target.
    for row in figures:
        first = ours[row.workload]
        table.add_row(
            f"{row.workload} {WORKLOADS[row.workload].purpose}",
            row.target,
            f"{row.tokens_per_second:.1f}",
            f"{row.first_token_ms:.0f} ({row.first_token_p99_ms:.0f})",
            "" if row.per_token_ms is None else f"{row.per_token_ms:.1f} ({row.per_token_p99_ms:.1f})",
            f"{row.peak_bytes / 1e9:.2f}" if row.peak_bytes else "",
            "" if row is first else f"{first.tokens_per_second / row.tokens_per_second:.2f}x",
        )
    return table
