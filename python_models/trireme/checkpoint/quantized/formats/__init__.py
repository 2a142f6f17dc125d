"""Finds the several tensors that make one quantized matrix, from the headers alone. No torch here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.settings import Scheme, Settings
from trireme.config.errors import LoadError

_BNB_4BIT = ("weight", "weight.absmax", "weight.quant_map", "weight.nested_absmax", "weight.nested_quant_map")
_COMPRESSED = ("weight_scale", "weight_zero_point", "weight_g_idx", "weight_shape")
# By --quantize's name for it: the tensor that marks a format, and the others that it may have, the codes first.
_FORMATS = (
    ("gptq", "qweight", ("qweight", "qzeros", "scales", "g_idx")),
    ("bitsandbytes-nf4", "weight.quant_state.bitsandbytes__nf4", _BNB_4BIT),
    ("bitsandbytes-fp4", "weight.quant_state.bitsandbytes__fp4", _BNB_4BIT),
    ("bitsandbytes", "SCB", ("weight", "weight_format")),
    ("compressed-tensors", "weight_packed", ("weight_packed", *_COMPRESSED)),
    ("compressed-tensors", "weight_scale", ("weight", *_COMPRESSED)),
)


@dataclass(frozen=True, kw_only=True)
class Quantized(Stored):
    """Stands for `<module>.weight`, as [outputs, inputs]. Its shape and scheme are known once it is fitted."""

    format: str
    settings: Settings
    members: dict[str, Stored] = field(compare=False)
    scheme: Scheme | None = None

    def fitted(self, outputs: int, inputs: int) -> Self:
        """Checks the members against the shape that the config calls for."""
        if self.format in ("gptq", "awq"):
            bits, group = self._fit_gptq(outputs, inputs)
        elif self.format == "compressed-tensors":
            bits, group = self._fit_compressed(outputs, inputs)
        elif self.format == "bitsandbytes":
            bits, group = 8, inputs
            self._expect("weight", (outputs, inputs), dtype="I8")
            self._expect("SCB", (outputs,))
        else:
            bits, group = 4, math.gcd(inputs, self._fit_bnb_4bit(outputs * inputs))
        return replace(self, shape=(outputs, inputs), scheme=Scheme(self.format, bits, group, 4))

    def _fit_gptq(self, outputs: int, inputs: int) -> tuple[int, int]:
        if self.format == "awq":
            bits = 4
            self._expect("qweight", (inputs, _words(outputs, 4)), dtype="I32")
        else:
            shapes = [(_words(inputs, bits), outputs) for bits in (4, 8)]
            bits = (4, 8)[self._expect("qweight", *shapes, dtype="I32")]
        groups = (*self._member("scales").shape, 1)[0]
        self._expect("scales", (groups, outputs))
        self._expect("qzeros", (groups, _words(outputs, bits)), dtype="I32")
        if "g_idx" in self.members or self.settings.act_order:
            self._expect("g_idx", (inputs,))
        return bits, self._group(inputs, groups)

    def _fit_compressed(self, outputs: int, inputs: int) -> tuple[int, int]:
        scales = self._member("weight_scale").shape
        groups = scales[1] if len(scales) == 2 else 1
        self._expect("weight_scale", (outputs, groups), (1,), ())
        if "weight_packed" in self.members:
            shapes = [(outputs, _words(inputs, bits)) for bits in (4, 8)]
            bits = (4, 8)[self._expect("weight_packed", *shapes, dtype="I32")]
        else:
            bits = 4 if self.settings.bits == (4,) else 8
            self._expect("weight", (outputs, inputs), dtype="I8")
        if zeros := self.members.get("weight_zero_point"):
            self._expect("weight_zero_point", (_words(outputs, bits), groups) if zeros.dtype == "I32" else scales)
        if "weight_g_idx" in self.members:
            self._expect("weight_g_idx", (inputs,))
        return bits, self._group(inputs, groups)

    def _fit_bnb_4bit(self, elements: int) -> int:
        """Returns the size of its blocks, which run on from one row into the next."""
        width = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4}.get(self._member("weight").dtype, 1)
        self._expect("weight", (-(-elements // 2) // width, 1))
        self._expect("weight.quant_map", (16,))
        if self._member("weight.absmax").dtype == "U8":
            self._expect("weight.nested_quant_map", (256,))
            self._member("weight.nested_absmax")
        sizes = (64, 32, 128, 256, 512, 1024, 2048, 4096)
        return sizes[self._expect("weight.absmax", *((-(-elements // size),) for size in sizes))]

    def _group(self, inputs: int, groups: int) -> int:
        size = self.settings.group
        if size and -(-inputs // size) == groups:
            return size
        if groups and (inputs % groups == 0 or "g_idx" in self.members):
            return -(-inputs // groups)
        raise LoadError(
            f"{self.name} in {self.file} has scales for {groups} groups, which do not fit its {inputs} inputs. "
            "Check group_size in the checkpoint's quantization config."
        )

    def _member(self, suffix: str) -> Stored:
        if suffix not in self.members:
            raise LoadError(
                f"{self.file} lacks {self.name.removesuffix('weight')}{suffix}, which its {self.format} weights need. "
                "Copy or quantize the checkpoint again."
            )
        return self.members[suffix]

    def _expect(self, suffix: str, *shapes: tuple[int, ...], dtype: str = "") -> int:
        """Returns which of the shapes it has."""
        stored = self._member(suffix)
        if stored.shape not in shapes or stored.dtype != (dtype or stored.dtype):
            raise LoadError(
                f"{stored.name} in {stored.file} is {stored.dtype} {list(stored.shape)}, but as {self.format} "
                f"config.json calls for {dtype or stored.dtype} {list(shapes[0])}. Check that the config and the "
                "weights belong together."
            )
        return shapes.index(stored.shape)


def gather(tensors: Sequence[Stored], settings: Settings) -> list[Stored]:
    """The same tensors, with one in place of those of each quantized matrix."""
    found = {tensor.name: tensor for tensor in tensors}
    for format, mark, others in _FORMATS:
        if format == "compressed-tensors" and settings.method != format:
            continue
        for name in [name for name in found if name.endswith(f".{mark}")]:
            module, file = name.removesuffix(mark), found[name].file
            if mark == "qweight" and (format := settings.method) not in ("gptq", "awq"):
                raise LoadError(
                    f"{file} has quantized weights ({name}), but no config beside it says how. Copy the checkpoint's "
                    "quantize_config.json or quant_config.json too, or pass --quantize gptq or --quantize awq."
                )
            members = {suffix: found.pop(module + suffix) for suffix in (mark, *others) if module + suffix in found}
            if (whole := f"{module}weight") in found:
                raise LoadError(f"{file} has both {name} and {whole}, and either may be meant. Remove one.")
            found[whole] = Quantized(file, whole, (), format, format=format, settings=settings, members=members)
    return list(found.values())


def _words(count: int, bits: int) -> int:
    return -(-count * bits // 32)
