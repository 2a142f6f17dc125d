"""trireme check and trireme verify."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trireme.cli.flags import with_model_flags
from trireme.config.errors import EngineError, LoadError
from trireme.config.options import ModelOptions

if TYPE_CHECKING:
    from trireme.preflight.check import Report


@with_model_flags
def check(options: ModelOptions, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Say whether and how a checkpoint would load, reading only its configs, tokenizer and headers."""
    from trireme.preflight import check as preflight
    from trireme.preflight.setup import prepare

    report = None
    try:
        setup = prepare(options, refresh=True, with_weights=True)
        report = preflight.check(setup)
        if not as_json:
            print(_describe(report))
        report.raise_if_unfit()
        preflight.check_tokenizer(setup)
    except LoadError as error:
        if as_json:
            print(_to_json(report, error))
        raise
    print(_to_json(report) if as_json else "Nothing stands in the way of loading it.")


def _to_json(report: "Report | None", error: LoadError | None = None) -> str:
    """There is no report if the check stopped at an error."""
    verdict = {"ok": error is None, "error": str(error) if error else None}
    return json.dumps(verdict | (asdict(report) if report else {}), indent=2)


def _describe(report: "Report") -> str:
    from trireme.preflight.memory import gigabytes

    rows = [
        ("Model", report.model_id),
        ("Family", report.family + (", served through transformers" if report.served_by == "transformers" else "")),
        *(("Note", note) for note in report.notes),
        ("Limits", f"{report.max_input_tokens} tokens in a prompt, {report.max_total_tokens} with its answer"),
        ("Shards", str(report.shards)),
    ]
    if memory := report.memory:
        rows += [
            ("Weights", f"{gigabytes(memory.weights)} a shard, in {report.dtype}"),
            ("Cache", f"{gigabytes(memory.cache_for_one_request)} a shard for each request of full length"),
        ]
        if memory.tower:
            rows.append(("Tower", f"{gigabytes(memory.tower)} of the first shard's weights"))
        if memory.snapshots:
            size = gigabytes(memory.snapshots * memory.cache_for_one_snapshot)
            rows.append(("States", f"{size} a shard for up to {memory.snapshots} snapshots in the prefix cache"))
        rows.append(("Free", f"{gigabytes(memory.free)} a shard, on the {memory.device}"))
    return "\n".join(f"{label:8} {text}" for label, text in rows)


@with_model_flags
def verify(
    options: ModelOptions,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt of your own; may be repeated.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="Tokens to generate for each.")] = 24,
) -> None:
    """Compare the engine's greedy tokens and log-probabilities with transformers' on this checkpoint."""
    from trireme.llm import LLM
    from trireme.preflight.verify import PROMPTS, compare

    dtype, results = compare(LLM, options, prompt or PROMPTS, max_tokens)
    table = Table(
        "Prompt", "Tokens that agree", "Largest log-probability error", title=f"Against transformers in {dtype}"
    )
    for result in results:
        table.add_row(Text(repr(result.prompt[:40])), f"{result.agreeing}/{result.tokens}", f"{result.error:.2e}")
    Console(width=110).print(table)
    agreeing = sum(result.agreeing for result in results)
    tokens = sum(result.tokens for result in results)
    error = max(result.error for result in results)
    print(f"{agreeing} of {tokens} tokens agree. The largest log-probability error is {error:.2e}.")
    if not all(result.passed for result in results):
        hint = "" if dtype == "float32" else " Try --dtype float32 to rule out rounding."
        raise EngineError(f"The engine differs from transformers by more than rounding explains.{hint}")
