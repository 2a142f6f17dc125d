"""Changes a model repository's files while a Triton in poll mode may be looking at them."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path


def update(repository: Path, ensemble: str, files: Mapping[str, str], removed: Sequence[str]) -> None:
    """Writes these texts by their paths, and removes these models. Triton never finds half of a file.

    Everything is written aside first. Then each file, or a new model's whole folder, is renamed into its place.
    """
    # Aside is within the ensemble, which costs nothing to reload. At the top, an entry that vanished while Triton
    # listed it would make Triton unload every model of the repository.
    aside = repository / ensemble / "1"
    aside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=aside) as temporary:
        staged = Path(temporary)
        for name, text in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_text(text)
        for model in sorted(staged.iterdir(), key=lambda model: model.name == ensemble):  # Its steps come before it.
            _move(model, repository / model.name)
        for name in removed:
            (repository / name).rename(staged / name)


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        for child in sorted(source.iterdir()):
            _move(child, target / child.name)
        return
    if target.name == "__pycache__" and target.is_dir():
        shutil.rmtree(target)
    source.replace(target)
