"""The quantized formats that checkpoints are stored in. To add one, subclass StoredFormat and list it in FORMATS."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trireme.checkpoint.config import Config
from trireme.checkpoint.files import QUANTIZATION_FILES, present, require
from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.formats.awq import AWQ
from trireme.checkpoint.quantized.formats.base import USE_ANOTHER_FORMAT, Quantized, StoredFormat
from trireme.checkpoint.quantized.formats.bitsandbytes_4bit import Bitsandbytes4Bit
from trireme.checkpoint.quantized.formats.bitsandbytes_8bit import Bitsandbytes8Bit
from trireme.checkpoint.quantized.formats.compressed_floats import CompressedFloat4, CompressedFloat8
from trireme.checkpoint.quantized.formats.compressed_tensors import CompressedTensors
from trireme.checkpoint.quantized.formats.float8 import Float8
from trireme.checkpoint.quantized.formats.gptq import GPTQ
from trireme.checkpoint.quantized.formats.modelopt import ModelOpt
from trireme.checkpoint.quantized.formats.mxfp4 import MXFP4
from trireme.config.errors import LoadError

__all__ = ["FORMATS", "Quantization", "Quantized", "StoredFormat"]

# Each looks among the tensors that those before it have left.
FORMATS: list[type[StoredFormat]] = [
    GPTQ,
    AWQ,
    Bitsandbytes4Bit,
    Bitsandbytes8Bit,
    CompressedFloat8,
    CompressedFloat4,
    CompressedTensors,
    Float8,
    ModelOpt,
    MXFP4,
]
_SAME_METHODS = {"compressed_tensors": "compressed-tensors", "fbgemm_fp8": "fp8", "mxfp8": "fp8"}


@dataclass(frozen=True)
class Quantization:
    """What a checkpoint says of how it is quantized."""

    method: str  # Its `quant_method`, or "" if it has none.
    formats: list[StoredFormat]  # Those to look for among its tensors.

    @classmethod
    def read(cls, folder: Path, flag: str | None) -> Self:
        """Reads the configs, and refuses a format that cannot be decoded. `flag` is --quantize."""
        config = _quantization_config(folder)
        if config:
            method = _method(config)
        else:
            method = next((format.method for format in FORMATS if format.named_by_flag and format.method == flag), "")
        formats = []
        for format in FORMATS:
            if format.method == method:
                formats.append(format.from_config(config) if config else format())
            elif format.named_by_tensors:
                formats.append(format())
        return cls(method, formats)

    def gather(self, tensors: Sequence[Stored]) -> list[Stored]:
        """The same tensors, with one Quantized in place of the members of each quantized matrix."""
        headers = {tensor.name: tensor for tensor in tensors}
        for format in self.formats:
            for matrix in list(format.recognise(headers)):
                for member in matrix.members.values():
                    headers.pop(member.name, None)  # A stack's experts share their members.
                if matrix.name in headers:
                    raise LoadError(
                        f"{matrix.file} has both {matrix.marker.name} and {matrix.name}, and either may be meant. "
                        "Remove one."
                    )
                headers[matrix.name] = matrix
        _refuse_undeclared(headers)
        return list(headers.values())


def _quantization_config(folder: Path) -> Config | None:
    """The settings in config.json, over those in the separate file that AutoGPTQ and AutoAWQ write."""
    config = Config.read(require(folder / "config.json"))
    text_config = Config(config.get("text_config", dict, {}), config.path)
    paths = [folder / name for name in QUANTIZATION_FILES if present(folder / name)]
    separate = Config.read(require(paths[0])) if paths else None
    keys = ("quantization_config", "compression_config")
    if values := config.get(keys, dict, None) or text_config.get(keys, dict, None):
        return Config((separate.values if separate else {}) | values, config.path)
    return separate


def _method(config: Config) -> str:
    # Configs from before `quant_method` existed are told apart by their keys.
    implied = "awq" if "w_bit" in config.values else "bitsandbytes" if "load_in_8bit" in config.values else "gptq"
    method: str = config.get("quant_method", str, implied).lower()
    method = _SAME_METHODS.get(method, method)
    if not any(format.method == method for format in FORMATS):
        why = "its bytes are permuted for one GPU kernel" if method == "eetq" else "it cannot be read"
        raise config.error(f"quant_method {method} is not supported, as {why}. {USE_ANOTHER_FORMAT}", "quant_method")
    return method


def _refuse_undeclared(headers: dict[str, Stored]) -> None:
    """GPTQ and AWQ give their tensors the same names, so only a config or the flag can tell which it is."""
    if matrix := next(GPTQ().recognise(headers), None):
        raise LoadError(
            f"{matrix.file} has quantized weights ({matrix.marker.name}), but no config beside it says how. Copy "
            "the checkpoint's quantize_config.json or quant_config.json too, or pass --quantize gptq or --quantize awq."
        )
