"""What a stored quantization format implements, and the quantized matrix that it finds in a checkpoint."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, ClassVar, Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes, ceil_div
from trireme.checkpoint.quantized.settings import Scheme
from trireme.config.errors import LoadError

if TYPE_CHECKING:
    from torch import Tensor

USE_ANOTHER_FORMAT = (
    "Use a GPTQ, AWQ, bitsandbytes, compressed-tensors, FP8 or MXFP4 checkpoint, or the unquantized one with "
    "--quantize int8 or int4."
)
# What a checkpoint stores for rounding its activations and its KV cache. Its weights mean the same without them.
ACTIVATION_SCALES = MappingProxyType(
    {
        r".*[._]((input|output)_(scale|scale_ub|global_scale|zero_point)|activation_scale|qscale_act)": (
            "a scale for quantized activations, which are kept more exact"
        ),
        r".*\.(q|k|v|kv|prob)_(scale|zero_point)": "a scale for a quantized KV cache, which is kept more exact",
    }
)


@dataclass(frozen=True)
class StoredFormat(ABC):
    """One way in which checkpoints store quantized matrices, such as GPTQ.

    A subclass's fields hold what only the quantization config can tell, and each has a default. `trireme check` calls
    every method but `decode`, and never imports torch. So `decode` imports torch and `packing` in its own body.
    """

    method: ClassVar[str]  # Its `quant_method` in a quantization config.
    named_by_tensors: ClassVar[bool] = False  # Its tensors' names are unmistakable, so it needs no config.
    named_by_flag: ClassVar[bool] = False  # `--quantize <method>` may stand in for a missing config.
    adds_zero_biases: ClassVar[bool] = False  # Its packers save a bias even for a layer that has none.
    ignores: ClassVar[Mapping[str, str]] = {}  # Patterns of the tensors that it leaves unused, and what they are.

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Reads a quantization config that names this method. Refuses the variants that cannot be decoded."""
        return cls()

    @abstractmethod
    def recognise(self, headers: Mapping[str, Stored]) -> Iterator[Quantized]:
        """Finds this format's matrices among a checkpoint's tensors, which are given by name."""

    @abstractmethod
    def plan(self, matrix: Quantized) -> Scheme:
        """Checks the matrix's members against `matrix.shape`, the [outputs, inputs] that the model calls for."""

    @abstractmethod
    def decode(self, matrix: Quantized, tensors: Mapping[str, Tensor], rows: range) -> Codes:
        """Unpacks consecutive rows of a planned matrix. `tensors` has its members, mapped into memory, by suffix."""

    def _matrices(
        self, headers: Mapping[str, Stored], marker: str, *others: str, name: str = ""
    ) -> Iterator[Quantized]:
        """A matrix for each module that has a `marker` tensor, with whichever of the other suffixes it has too.

        `name` is --quantize's name for the format, if that is not its method.
        """
        ending = f".{marker}"
        for tensor in headers.values():
            if tensor.name.endswith(ending):
                prefix = tensor.name.removesuffix(marker)
                members = {
                    suffix: headers[prefix + suffix] for suffix in (marker, *others) if prefix + suffix in headers
                }
                yield self._matrix(f"{prefix}weight", members, name or self.method)

    def _matrix(self, weight_name: str, members: dict[str, Stored], name: str) -> Quantized:
        file = next(iter(members.values())).file
        return Quantized(file, weight_name, shape=(), dtype=name, format=name, stored_format=self, members=members)

    def _experts(
        self, prefix: str, projection: str, members: dict[str, Stored], name: str, transposed: bool = False
    ) -> Iterator[Quantized]:
        """A matrix `<prefix>.N.<projection>.weight` for each expert of a stack. Each member has them all, first."""
        stack = self._matrix("", members, name)
        for number in range(stack.marker.shape[0]):
            yield replace(stack, name=f"{prefix}.{number}.{projection}.weight", expert=number, transposed=transposed)


@dataclass(frozen=True, kw_only=True)
class Quantized(Stored):
    """The tensors of one quantized matrix, standing in for `<module>.weight`.

    Packed shapes are ambiguous, so its shape and its scheme are known only once it is `planned`.
    """

    format: str  # --quantize's name for it.
    stored_format: StoredFormat
    members: dict[str, Stored] = field(compare=False)  # By suffix, such as "qweight". The format's marker is first.
    scheme: Scheme | None = None
    # Which expert's it is, if its members are stacks of them all. `decode` gets only its own. A member that is a
    # single number is every expert's.
    expert: int | None = None
    transposed: bool = False  # For a format that may store it either way round.

    @property
    def marker(self) -> Stored:
        """The tensor that it was recognised by."""
        return next(iter(self.members.values()))

    def planned(self, outputs: int, inputs: int) -> Self:
        """With the shape that the model's config calls for. Raises LoadError if the members do not fit it."""
        shaped = replace(self, shape=(outputs, inputs))
        return replace(shaped, scheme=self.stored_format.plan(shaped))

    def member(self, suffix: str) -> Stored:
        if suffix not in self.members:
            raise LoadError(
                f"{self.file} lacks {self.name.removesuffix('weight')}{suffix}, which its {self.format} weights need. "
                "Copy or quantize the checkpoint again."
            )
        return self.members[suffix]

    def member_shape(self, suffix: str) -> tuple[int, ...]:
        """Of a stack, that of one expert's part."""
        shape = self.member(suffix).shape
        return shape if self.expert is None else shape[1:]

    def expect(self, suffix: str, *shapes: tuple[int, ...], dtype: str = "") -> int:
        """Requires a member to have one of these shapes, and the dtype if one is given. Returns the shape's index."""
        stored = self.member(suffix)
        dtype = dtype or stored.dtype
        if self.expert is not None and stored.shape:
            shapes = tuple((self.marker.shape[0], *shape) for shape in shapes)
        if stored.shape not in shapes or stored.dtype != dtype:
            raise LoadError(
                f"{stored.name} in {stored.file} is {stored.dtype} {list(stored.shape)}, but as {self.format} "
                f"config.json calls for {dtype} {list(shapes[0])}. Check that the config and the weights belong "
                "together."
            )
        return shapes.index(stored.shape)

    def group_size(self, groups: int, configured: int) -> int:
        """How many inputs share a scale, given that a row has so many scales. `configured` is the config's, or 0."""
        inputs = self.shape[1]
        if configured and ceil_div(inputs, configured) == groups:
            return configured
        if groups and (inputs % groups == 0 or "g_idx" in self.members):
            return ceil_div(inputs, groups)
        raise LoadError(
            f"{self.name} in {self.file} has scales for {groups} groups, which do not fit its {inputs} inputs. "
            "Check group_size in the checkpoint's quantization config."
        )


def int32_words(codes: int, bits: int) -> int:
    """How many int32 words so many codes are packed into."""
    return ceil_div(codes * bits, 32)
