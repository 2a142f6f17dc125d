"""Looks up a checkpoint's tensors by the names that a model family asks for. It does not import torch."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from difflib import get_close_matches
from statistics import mode
from typing import TypeVar, cast

from trireme.checkpoint.headers import FLOATS, Stored
from trireme.checkpoint.names import INFIXES, renamed
from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError

log = logging.getLogger(__name__)

Found = TypeVar("Found")

# Patterns of the names that any model may leave unused, and what those tensors are.
_HARMLESS = {
    r".*\.(inv_freq|masked_bias|position_ids)|.*\.(attn|attention)\.bias|bias": "a buffer that is computed, not learnt",
    r"v_head\..*": "a value head from reinforcement learning",
    r"gptq_(bits|groupsize)": "a note from TGI's quantizer",
}
_NUMBER = re.compile(r"\.\d+\.")
_MOST_COMPARED = 2000  # Names, for an error. A large mixture has fifty times as many, and difflib is slow.


class Weights:
    """A checkpoint's tensor headers. It checks each shape that is asked for, and tracks what never is."""

    # For errors: what describes the model, and what to do if the tensors do not match it.
    _config = "config.json"
    _if_wrong = "Check that the config and the weights belong together."
    _if_unused = "Fix the config to match the weights. Remove those tensors only if the model never used them."

    def __init__(self, place: str, tensors: Sequence[Stored], renames: Mapping[str, str] = {}) -> None:
        """`place` is the checkpoint's folder or Hub id, for errors."""
        self._place = place
        self._tensors: dict[str, Stored] = {}  # By their names without prefixes and wrappers.
        self.notes: list[str] = []  # What was done to match the checkpoint to its family.
        for tensor in tensors:
            if (other := self._tensors.setdefault(renamed(tensor.name, renames), tensor)) is not tensor:
                raise LoadError(
                    f"{place} has both {other.name} and {tensor.name}, and either may be meant. Remove one."
                )
        # transformers saves a shared expert of no width as empty tensors.
        self._unused = {name: tensor for name, tensor in self._tensors.items() if 0 not in tensor.shape}
        self._found: dict[Hashable, object] = {}
        prefixes = {
            tensor.name.removesuffix(name) for name, tensor in self._tensors.items() if tensor.name.endswith(name)
        }
        self.notes += [f"prefix {prefix} removed" for prefix in sorted(prefixes - {""})]
        wrappers = {wrapper for tensor in tensors for wrapper in INFIXES.findall(tensor.name)}
        self.notes += [f"wrapper {wrapper} removed" for wrapper in sorted(wrappers)]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return self._tensors[name].shape if name in self._tensors else ()

    def stored_rows(self, name: str) -> int:
        """A matrix's first dimension as it lies in its file, even if it is quantized."""
        stored = self._tensors[name]
        shape = stored.marker.shape if isinstance(stored, Quantized) else stored.shape
        return shape[0] if shape else 0

    def remember(self, key: Hashable, search: Callable[[], Found]) -> Found:
        """Runs a search of many tensors only once, as a model is planned again for each rank and choice of flags."""
        if key not in self._found:
            self._found[key] = search()
        return cast(Found, self._found[key])

    def elements(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self._tensors.values())

    def dtype(self) -> str:
        """The checkpoint's dtype, taken from most of its matrices. Norms and embeddings are often kept wider.

        Quantizing leaves mostly the routers, which may be wider too. So then the largest matrix that is left tells.
        """
        matrices = [each for each in self._tensors.values() if len(each.shape) == 2 and each.dtype in FLOATS]
        if not matrices:
            return "float32"
        if self.formats():
            return FLOATS[max(matrices, key=lambda matrix: math.prod(matrix.shape)).dtype]
        return FLOATS[mode(matrix.dtype for matrix in matrices)]

    def formats(self) -> set[str]:
        """The quantized formats that it has, by --quantize's names."""
        return {tensor.format for tensor in self._tensors.values() if isinstance(tensor, Quantized)}

    def schemes(self) -> list[Scheme]:
        """The schemes of the quantized matrices that were asked for so far, the commonest first."""
        schemes = (tensor.scheme for tensor in self._tensors.values() if isinstance(tensor, Quantized))
        return [scheme for scheme, _ in Counter(filter(None, schemes)).most_common()]

    def example(self) -> str:
        """The name and dtype of one matrix in a layer, for an error."""
        for tensor in self._tensors.values():
            if len(tensor.shape) == 2 and re.search(r"\.\d+\.", tensor.name):
                return f"{tensor.name} is {FLOATS.get(tensor.dtype, tensor.dtype)}"
        return "it has no such tensors"

    def find(self, name: str, shape: tuple[int, ...], *others: str, quantized: tuple[int, int] | None = None) -> Stored:
        """The tensor with this name, or else the first with one of the other names.

        It must have this shape. If it may be stored quantized, `quantized` gives its [outputs, inputs].
        """
        found = next((each for each in (name, *others) if each in self._tensors), None)
        if found is None:
            raise self._missing(name)
        stored = self._tensors[found]
        if isinstance(stored, Quantized) and quantized:
            if not stored.scheme:
                stored = self._tensors[found] = stored.planned(*quantized)
        elif stored.dtype not in FLOATS:
            raise LoadError(
                f"{stored.name} in {stored.file} is {stored.dtype}, in no quantized format that can be read there. "
                "Use the unquantized checkpoint, with --quantize int8 or int4 if memory is short."
            )
        elif stored.shape != shape:
            raise LoadError(
                f"{stored.name} in {stored.file} has shape {list(stored.shape)}, but {self._config} calls for "
                f"{list(shape)}. {self._if_wrong}"
            )
        if found != name:
            self.notes.append(f"{stored.name} stands for {name}")
        self._unused.pop(found, None)
        return stored

    def find_integers(self, name: str, shape: tuple[int, ...]) -> Stored:
        """As `find`, for a buffer of 64-bit integers."""
        if name not in self._tensors:
            raise self._missing(name)
        stored = self._tensors[name]
        if (stored.dtype, stored.shape) != ("I64", shape):
            raise LoadError(
                f"{stored.name} in {stored.file} is {stored.dtype} of shape {list(stored.shape)}, but {self._config} "
                f"calls for I64 of shape {list(shape)}. {self._if_wrong}"
            )
        self._unused.pop(name, None)
        return stored

    def _missing(self, name: str) -> LoadError:
        return LoadError(
            f"{self._place} has no tensor {name}, which its {self._config} calls for. The nearest names are: "
            f"{', '.join(self._nearest_names(name)) or '(none)'}. {self._if_wrong}"
        )

    def _nearest_names(self, name: str) -> list[str]:
        """Prefers the unused tensors of the same layer, as every other layer has names that are nearly equal."""
        numbers = {each: _NUMBER.findall(each) for each in self._unused or self._tensors}
        wanted = _NUMBER.findall(name)  # Its layer's, and perhaps its expert's.
        candidates = (
            [each for each in numbers if numbers[each] == wanted]
            or [each for each in numbers if numbers[each][:1] == wanted[:1]]
            or sorted(numbers, key=lambda each: len(numbers[each]) != len(wanted))
        )
        return [self._tensors[each].name for each in get_close_matches(name, candidates[:_MOST_COMPARED], cutoff=0.4)]

    def find_tied(
        self, embedding: Sequence[str], head: Sequence[str], shape: tuple[int, int], tied: bool
    ) -> tuple[Stored, Stored]:
        """The embedding and the LM head, each of which may go by several names.

        If they are tied, either may be the only one saved. If both are saved, both are used, as in transformers.
        """
        table = self.find(embedding[0], shape, *embedding[1:], *(head if tied else ()), quantized=shape)
        for name in embedding:
            if (copy := self._unused.pop(name, None)) and not _same(copy, table):
                log.warning("Using %s and ignoring %s, which should be a copy of it.", table.name, copy.name)
                self.notes.append(f"{copy.name} ignored in favour of {table.name}")
        if any(name in self for name in head):
            own = self.find(next(name for name in head if name in self), shape, quantized=shape)
            return table, table if _same(own, table) else own
        if not tied:
            raise LoadError(
                f"{self._place} has no tensor {head[0]}, and its config.json does not tie the head to the embedding. "
                'Save the model with its language-model head; if the two are tied, set "tie_word_embeddings": true.'
            )
        self.notes.append(f"{head[0]} is tied to {table.name}")
        return table, table

    def spare_biases(self) -> dict[str, Stored]:
        """Biases that a packer such as GPTQ's added to its layers, and that the model has not asked for."""
        names = [
            name.removesuffix("weight") + "bias"
            for name, tensor in self._tensors.items()
            if isinstance(tensor, Quantized) and tensor.stored_format.adds_zero_biases
        ]
        return {name: self._unused[name] for name in names if name in self._unused}

    def note_ignored(self, names: Sequence[str], reason: str) -> None:
        more = f" and {len(names) - 1} like it" if names[1:] else ""
        self.notes.append(f"{names[0]}{more} ignored: {reason}")

    def account_for_unused(self, harmless: dict[str, str]) -> None:
        """Refuses tensors that the model never asked for. `harmless` adds the family's exceptions to _HARMLESS."""
        if biases := [self._unused.pop(name).name for name in self.spare_biases()]:
            self.notes.append(
                f"{len(biases)} biases that GPTQ's packers give every layer are ignored, if they are zero"
            )
        for format in {tensor.stored_format for tensor in self._tensors.values() if isinstance(tensor, Quantized)}:
            harmless = {**harmless, **format.ignores}
        for pattern, reason in (_HARMLESS | harmless).items():
            if ignored := [self._unused.pop(name).name for name in list(self._unused) if re.fullmatch(pattern, name)]:
                self.note_ignored(ignored, reason)
        if names := [tensor.name for tensor in self._unused.values()]:
            raise LoadError(
                f"{self._place} has {len(names)} tensors that the model in its {self._config} does not use "
                f"({', '.join(names[:3])}{', …' * (len(names) > 3)}), so it could answer wrongly. {self._if_unused}"
            )


def _same(one: Stored, other: Stored) -> bool:
    """Whether they are one tensor, as tied weights in a pickle are."""
    return one is other or (one.storage is not None and (one.file, one.storage) == (other.file, other.storage))
