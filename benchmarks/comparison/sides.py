"""The names of the sides that can be compared."""

from dataclasses import dataclass

GGUF_TYPES = {"": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
OURS = ("trireme", "trireme-gateway", "trireme-shards", "trireme-other", "trireme-other-gateway", "engine")
LLAMA_CPPS = ("llama.cpp", "ik_llama.cpp")
PEERS = (*LLAMA_CPPS, "openvino", "vllm")
# The flags without which a program cannot start.
NEEDED_FLAGS = {
    "llama.cpp": ("--llama-cpp", "--gguf"),
    "ik_llama.cpp": ("--ik-llama-cpp", "--llama-cpp", "--gguf"),
    "openvino": ("--openvino",),
    "vllm": ("--vllm",),
    "trireme-other": ("--other",),
    "trireme-other-gateway": ("--other",),
}


@dataclass(frozen=True)
class Side:
    program: str
    scheme: str = ""  # What follows the colon: a quantization, or vLLM's dtype.

    @classmethod
    def parse(cls, name: str) -> "Side":
        program, _, scheme = name.partition(":")
        if program not in (*OURS, *PEERS):
            raise ValueError(f"there is no side {program!r}. Choose among {', '.join((*OURS, *PEERS))}")
        schemes = ("bfloat16", "float16", "float32") if program == "vllm" else ("int8", "int4")
        if program in PEERS and scheme and scheme not in schemes:  # Trireme checks its own --quantize.
            raise ValueError(f"{program} cannot be {scheme!r}. Choose among {', '.join(schemes)}")
        return cls(program, scheme)

    @property
    def name(self) -> str:
        """In tables and plots."""
        if self.program in LLAMA_CPPS:
            return f"{self.program} {GGUF_TYPES[self.scheme]}"
        return f"{self.program}:{self.scheme}" if self.scheme else self.program

    @property
    def quantize(self) -> str:
        """Empty for floating point. Two sides with the same value are of equal precision."""
        return "" if self.program == "vllm" else self.scheme
