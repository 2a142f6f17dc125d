"""Makes the peers' model files once, and keeps them."""

import subprocess
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path


def convert_once(
    target: Path, command: Callable[[Path], list[str]], environment: Mapping[str, str] | None = None
) -> Path:
    """`command` is given the path to write to. A conversion that is cut short leaves no `target`."""
    if target.exists():
        return target
    print(f"Making {target}", flush=True)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        result = subprocess.run(command(draft), env=environment, capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise SystemExit(f"{' '.join(result.args)} failed:\n{result.stdout}{result.stderr}")
        return draft.rename(target)
