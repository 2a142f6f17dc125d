"""Chooses one model among the GGUF files of a folder or a Hub repository, by their names."""

import re
from collections.abc import Iterable

from trireme.config.errors import LoadError

_SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# A type at the end of a name, such as Q4_K_M, IQ4_XS, UD-Q4_K_XL or F16.
_TYPE = re.compile(r"(?i)(?:^|[-._/])((?:UD-)?(?:[IT]?Q\d\w*|B?FP?\d\d|MXFP4\w*))$")
_NOT_MODELS = re.compile(r"(?i)mmproj|imatrix[^-]*\.gguf$")  # A vision tower, and statistics for the quantizer.


def parts_of(name: str) -> list[str]:
    """The names of all the files of a model, given one of them."""
    if not (match := _SPLIT.search(name)):
        return [name]
    return [_SPLIT.sub(f"-{number:05}-of-{match[1]}", name) for number in range(1, int(match[1]) + 1)] or [name]


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each model."""
    files = (name for name in names if name.endswith(".gguf") and not _NOT_MODELS.search(name.rpartition("/")[2]))
    return sorted({parts_of(name)[0] for name in files})


def matching(models: list[str], selector: str | None) -> list[str]:
    """The models that have this type or file name. Without a selector, all."""
    if selector is None:
        return models
    wanted = selector.lower()
    exact = [name for name in models if wanted in (name.lower(), name.rpartition("/")[2].lower(), _label(name).lower())]
    return exact or [name for name in models if re.search(rf"[-._/]{re.escape(wanted)}$", _stem(name).lower())]


def choose(models: list[str], selector: str | None, place: str) -> list[str]:
    """The files of the one model that `selector` means. `place` is the folder or Hub id, for errors."""
    if not models:
        raise LoadError(f"{place} has no GGUF files, so it has no :{selector}. Drop that, or give a GGUF repository.")
    found = matching(models, selector)
    if len(found) == 1:
        return parts_of(found[0])
    labels = [_label(name) for name in models]
    choices = [_label(name) if labels.count(_label(name)) == 1 else name for name in found or models]
    problem = f"{len(found) or 'no'} GGUF models" + (f" of type {selector}" if selector else "")
    raise LoadError(f"{place} has {problem}. Choose one, as in {place}:{choices[0]}. It has: {', '.join(choices)}.")


def _stem(name: str) -> str:
    return _SPLIT.sub("", name).removesuffix(".gguf")


def _label(name: str) -> str:
    """The type that the name ends with, or else the name."""
    match = _TYPE.search(_stem(name))
    return match[1] if match else name
