"""Asks transformers a question in a child process, once: importing it takes seconds and brings in torch."""

import hashlib
import json
import logging
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from trireme import host
from trireme.config.errors import LoadError, cause_of

log = logging.getLogger(__name__)

# Collecting garbage and an orderly exit would take a third of the child's time.
_RUN = "import gc, os, runpy; gc.disable(); runpy.run_module(%r, run_name='__main__'); os._exit(0)"


def cached_answer(module: str, files: Sequence[Path], arguments: Sequence[str], *, doing: str, failure: str) -> Path:
    """Runs `module` on the folder of these files, if any, and returns the JSON file that it wrote.

    The answer is kept for as long as transformers, the module, the files and the arguments stay the same.
    `doing` is logged before a run, and `failure` has {} for the cause.
    """
    found = find_spec(module)
    assert found and found.origin
    has_mistral_common = bool(find_spec("mistral_common"))  # With it, transformers gives a tekken.json a template.
    digest = hashlib.sha256(repr([version("transformers"), has_mistral_common, *arguments]).encode())
    for file in [Path(found.origin), *files]:
        digest.update(file.name.encode() + file.read_bytes())
    path = host.cache_folder("answers") / f"{digest.hexdigest()[:32]}.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            log.info("%s; later starts skip this", doing)
            folder = files[0].parent if files else path.parent
            command = [host.python(), "-P", "-c", _RUN % module, str(path), str(folder), *arguments]
            result = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
            if result.returncode:
                cause = (result.stderr.strip().splitlines() or [f"exit code {result.returncode}"])[-1]
                raise LoadError(failure.replace("{}", cause))
    return path


def answer(function: Callable[..., Mapping[str, object]]) -> None:
    """The child's side: calls the function with the folder and the arguments."""
    target, folder, *arguments = sys.argv[1:]
    try:
        result = function(Path(folder), *arguments)
    except Exception as error:
        sys.exit("\n" + cause_of(error)[:600])
    partial = Path(target).with_suffix(".partial")
    partial.write_text(json.dumps(result))
    partial.replace(target)
