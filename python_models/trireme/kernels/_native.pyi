from enum import Enum

CHUNK: int
BLOCK: int

class Dtype(Enum):
    float32 = 0
    bfloat16 = 1
    float16 = 2

class Activation(Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    relu = 4

class Quantization:
    def __init__(self, bits: int, runs: int, groups: int, /, *others: int) -> None: ...

class Linear:
    inputs: int
    def __init__(
        self,
        weight: int,
        bias: int,
        dtype: Dtype,
        inputs: int,
        outputs: int,
        act: Activation,
        gated: bool,
        q: Quantization,
        /,
    ) -> None: ...

class Change:
    def __init__(
        self,
        down: Linear | None,
        up: Linear | None,
        gain: int,
        bias: int,
        outputs: int,
        act: Activation,
        gated: bool,
        /,
    ) -> None: ...

class Composite:
    def __init__(self, pieces: list[Linear], changes: list[Change], /) -> None: ...

class Norm:
    def __init__(self, weight: int, bias: int, size: int, eps: float, centered: bool, /) -> None: ...

class Attention:
    def __init__(self, data: int, block_stride: int, dtype: Dtype, /, *others: float) -> None: ...

class Mixer:
    def __init__(
        self, data: int, block_stride: int, channels: int, taps: int, states: int, weights: int, /
    ) -> None: ...

class Batch:
    def __init__(
        self,
        slots: int,
        query_starts: int,
        lengths: int,
        tables: int,
        sequences: int,
        table_width: int,
        cos: int,
        sin: int,
        pairs: int,
        /,
    ) -> None: ...

class Exchange:
    RANK_BYTES: int
    def __init__(self, memory: int, rank: int, size: int, /) -> None: ...
    def gather(self, own: int, all: int, size: int, /) -> None: ...

class Variant:
    name: str
    lanes: int
    def embed(self, table: Linear, ids: int, y: int, rows: int, /) -> None: ...

class Program:
    def __init__(self, variant: Variant, /) -> None: ...
    def linear(self, linear: Linear | Composite, x: int, residual: int, y: int, /) -> None: ...
    def norm(self, norm: Norm, x: int, residual: int, y: int, /) -> None: ...
    def by_adapter(
        self, programs: list[Program], inputs: int, outputs: int, x: int, residual: int, y: int, /
    ) -> None: ...
    def sum(self, exchange: Exchange, width: int, x: int, residual: int, y: int, /) -> None: ...
    def attention(self, attention: Attention, batch: int, qkv: int, y: int, /) -> None: ...
    def convolve(self, mixer: Mixer, batch: int, x: int, y: int, /) -> None: ...
    def scan(
        self, mixer: Mixer, batch: int, width: int, x: int, step: int, selection: int, gate: int, y: int, /
    ) -> None: ...
    def run(self, addresses: list[int], batches: list[Batch], rows: int, adapters: int, /) -> None: ...

def has_integer_dots(variant: Variant, /) -> bool: ...
def set_threads(count: int, /) -> None: ...
def variants() -> list[Variant]: ...
