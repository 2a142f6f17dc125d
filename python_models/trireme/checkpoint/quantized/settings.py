"""How a checkpoint says that it is quantized, and what --quantize means for it. No torch here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trireme.checkpoint.config import Config
from trireme.checkpoint.files import QUANTIZATION_FILES, present, require
from trireme.config.errors import LoadError

_INSTEAD = (
    "Use a GPTQ, AWQ, bitsandbytes or integer compressed-tensors checkpoint, or the unquantized one with "
    "--quantize int8 or int4."
)


@dataclass(frozen=True)
class Scheme:
    name: str
    bits: int
    group: int  # Inputs that share a scale.
    group_bytes: int  # Of that scale, and of its zero point if it has one.

    def row_bytes(self, inputs: int) -> int:
        return -(-inputs // 32) * 4 * self.bits + -(-inputs // self.group) * self.group_bytes

    def __str__(self) -> str:
        return f"{self.name} ({self.bits} bits, groups of {self.group})"


INT8, INT4 = Scheme("int8", 8, 128, 2), Scheme("int4", 4, 32, 4)
NF4, FP4 = Scheme("nf4", 4, 64, 4), Scheme("fp4", 4, 64, 4)
_WHILE_LOADING = {
    **dict.fromkeys(("int8", "eetq", "bitsandbytes"), INT8),
    "int4": INT4,
    "bitsandbytes-nf4": NF4,
    "bitsandbytes-fp4": FP4,
}


def for_vocabulary(scheme: Scheme | None) -> Scheme | None:
    """Four bits cost the embedding and the head the most. bitsandbytes leaves them alone, and QLoRA trains so."""
    return INT8 if scheme in (INT8, INT4) else None


@dataclass(frozen=True)
class Settings:
    """What the tensors' names and shapes cannot tell."""

    method: str = ""
    group: int = 0
    bits: tuple[int, ...] = ()  # Those that int8 tensors may hold.
    zero_less_one: bool = True  # GPTQ's first format.
    act_order: bool = False


def read_settings(folder: Path, flag: str | None) -> Settings:
    """Refuses a format that cannot be read. Without a config, the flag may say that it is GPTQ or AWQ."""
    config = Config.read(require(folder / "config.json"))
    text = Config(config.get("text_config", dict, {}), config.path)
    keys = ("quantization_config", "compression_config")
    side = next((Config.read(require(folder / name)) for name in QUANTIZATION_FILES if present(folder / name)), None)
    if values := config.get(keys, dict, None) or text.get(keys, dict, None):
        config = Config((side.values if side else {}) | values, config.path)
    elif side:
        config = side
    else:
        return Settings(flag) if flag in ("gptq", "awq") else Settings()
    implied = "awq" if "w_bit" in config.values else "bitsandbytes" if "load_in_8bit" in config.values else "gptq"
    method = config.get("quant_method", str, implied).lower().replace("compressed_", "compressed-")
    if method == "bitsandbytes":
        return Settings(method)
    if method == "compressed-tensors":
        return _compressed_tensors(config)
    if method not in ("gptq", "awq"):
        why = "its bytes are permuted for one GPU kernel" if method == "eetq" else "it cannot be read"
        raise config.error(f"quant_method {method} is not supported, as {why}. {_INSTEAD}", "quant_method")
    layout = config.get(("checkpoint_format", "version", "format"), str, "gptq" if method == "gptq" else "gemm").lower()
    layout = "marlin" if config.get("is_marlin_format", bool, False) else layout
    if layout not in (("gptq", "gptq_v2") if method == "gptq" else ("gemm",)):
        raise config.error(f"{method} weights in the {layout} layout cannot be read. {_INSTEAD}")
    if (bits := config.size(("bits", "w_bit"), 4)) not in ((4, 8) if method == "gptq" else (4,)):
        raise config.error(f"{method} weights of {bits} bits cannot be read. {_INSTEAD}", "bits")
    config.refuse("rotation", "adapter")
    group = max(config.get(("group_size", "q_group_size"), int, 0), 0)
    return Settings(method, group, zero_less_one=layout == "gptq", act_order=config.get("desc_act", bool, False))


def _compressed_tensors(config: Config) -> Settings:
    config = Config({key: value for key, value in config.values.items() if value != {}}, config.path)
    config.refuse("kv_cache_scheme", "transform_config")
    if (sparse := config.get("sparsity_config", dict, {}).get("format", "dense")) != "dense":
        raise config.error(f"sparse weights in the {sparse} format cannot be read. {_INSTEAD}")
    bits, groups = set(), set()
    for scheme in config.get("config_groups", dict[str, dict[str, Any]], {}).values():
        if scheme.get("input_activations") or scheme.get("output_activations"):
            raise config.error(f"it quantizes activations, and only weight-only schemes are supported. {_INSTEAD}")
        weights = Config(scheme.get("weights") or {}, config.path)
        kind, strategy = weights.get("type", str, "int"), weights.get("strategy", str, "group")
        bits.add(width := weights.size("num_bits", 8))
        groups.add(max(weights.get("group_size", int, 0), 0))
        if kind != "int" or width not in (4, 8) or strategy not in ("group", "channel", "tensor"):
            raise config.error(f"{width}-bit {kind} weights scaled by {strategy} cannot be read. {_INSTEAD}")
    if (layout := config.get("format", str, "")).startswith("marlin"):
        raise config.error(f"weights in the {layout} layout cannot be read. {_INSTEAD}", "format")
    return Settings("compressed-tensors", groups.pop() if len(groups) == 1 else 0, tuple(bits))


def scheme_to_apply(flag: str | None, stored: set[str], place: str, example: str) -> Scheme | None:
    """`stored` has the flag's name for each format in the checkpoint; `example` describes one of its matrices."""
    if flag is None or flag in stored:
        return None
    if stored:
        raise LoadError(
            f"Cannot load {place} with --quantize {flag}: its weights are already quantized, as {min(stored)}. "
            f"Drop the flag, or use --quantize {min(stored)}."
        )
    if flag not in _WHILE_LOADING:
        raise LoadError(
            f"Cannot load {place} with --quantize {flag}: its weights are not {flag.upper()}-quantized ({example}). "
            "Drop the flag, or use --quantize int4 or int8 to quantize while loading."
        )
    return _WHILE_LOADING[flag]
