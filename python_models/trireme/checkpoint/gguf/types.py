"""The types that a GGUF file stores tensors in."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BlockType:
    """A quantized type. A row is a sequence of blocks, each with its own scales and codes."""

    size: int  # How many weights a block has,
    nbytes: int  # and how many bytes.
    bits: int  # Of a code in memory.
    group: int  # How many weights share a scale.
    has_minimum: bool = False  # A group has an offset as well.


FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
BLOCK_TYPES = {
    "Q8_0": BlockType(32, 34, bits=8, group=32),
    "Q4_0": BlockType(32, 18, bits=4, group=32),
    "Q4_1": BlockType(32, 20, bits=4, group=32, has_minimum=True),
    "Q5_0": BlockType(32, 22, bits=5, group=32),
    "Q5_1": BlockType(32, 24, bits=5, group=32, has_minimum=True),
    "Q2_K": BlockType(256, 84, bits=4, group=16, has_minimum=True),
    "Q3_K": BlockType(256, 110, bits=4, group=16),
    "Q4_K": BlockType(256, 144, bits=4, group=32, has_minimum=True),
    "Q5_K": BlockType(256, 176, bits=5, group=32, has_minimum=True),
    "Q6_K": BlockType(256, 210, bits=6, group=16),
    "IQ4_NL": BlockType(32, 18, bits=4, group=32),
    "IQ4_XS": BlockType(256, 136, bits=4, group=32),
    "MXFP4": BlockType(32, 17, bits=4, group=32),
}
# By their numbers in the file, with those that cannot be read. The gaps are types that llama.cpp has dropped.
TYPE_NAMES = {
    **dict(enumerate(["F32", "F16", "Q4_0", "Q4_1"])),
    **dict(enumerate(["Q5_0", "Q5_1", "Q8_0", "Q8_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_K"], start=6)),
    **dict(enumerate(["IQ2_XXS", "IQ2_XS", "IQ3_XXS", "IQ1_S", "IQ4_NL", "IQ3_S", "IQ2_S", "IQ4_XS"], start=16)),
    **dict(enumerate(["I8", "I16", "I32", "I64", "F64", "IQ1_M", "BF16"], start=24)),
    **{34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"},
}


def row_bytes(dtype: str, columns: int) -> int:
    """The stored size of one row."""
    if block := BLOCK_TYPES.get(dtype):
        return columns // block.size * block.nbytes
    return columns * FLOAT_BYTES[dtype]
