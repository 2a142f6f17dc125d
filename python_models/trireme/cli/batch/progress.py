"""Shows how far a batch is: a bar on a terminal, and a line of the log now and then anywhere else."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from trireme.cli.batch.output_file import OutputFile

log = logging.getLogger(__name__)

_BAR_SECONDS = 0.25
_LOG_SECONDS = 10


def summary(output: OutputFile, total: int) -> str:
    return f"{len(output.done)} of {total} lines are in {output.path}, {output.errors} of them with an error."


@contextmanager
def showing_progress(output: OutputFile, total: int) -> Iterator[None]:
    console = Console(stderr=True)
    errors = TextColumn("lines, {task.fields[errors]} with an error")
    columns = (BarColumn(), MofNCompleteColumn(), errors, TimeElapsedColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_interactive)
    task = bar.add_task("", total=total, completed=len(output.done), errors=output.errors)
    stopped = threading.Event()

    def show() -> None:
        while not stopped.wait(_LOG_SECONDS if bar.disable else _BAR_SECONDS):
            if bar.disable:
                log.info("%s", summary(output, total))
            else:
                bar.update(task, completed=len(output.done), errors=output.errors, refresh=True)

    thread = threading.Thread(target=show, daemon=True)
    with bar:
        thread.start()
        try:
            yield
        finally:
            stopped.set()
            thread.join()
