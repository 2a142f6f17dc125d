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

class Linear:
    def __init__(
        self, weight: int, bias: int, dtype: Dtype, inputs: int, outputs: int, act: Activation, gated: bool, /
    ) -> None: ...

class Norm:
    def __init__(self, weight: int, bias: int, size: int, eps: float, centered: bool, /) -> None: ...

class Cache:
    def __init__(
        self, data: int, block_stride: int, dtype: Dtype, heads: int, kv_heads: int, head_dim: int, /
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

class Variant:
    name: str
    lanes: int
    def linear(self, linear: Linear, x: int, residual: int, y: int, rows: int, /) -> None: ...
    def norm(self, norm: Norm, x: int, y: int, rows: int, /) -> None: ...
    def attention(self, cache: Cache, batch: Batch, qkv: int, scale: float, y: int, /) -> None: ...

class Program:
    def __init__(self, variant: Variant, /) -> None: ...
    def linear(self, linear: Linear, x: int, residual: int, y: int, /) -> None: ...
    def norm(self, norm: Norm, x: int, y: int, /) -> None: ...
    def attention(self, cache: Cache, scale: float, qkv: int, y: int, /) -> None: ...
    def run(self, workspace: int, rows: int, batch: Batch, /) -> None: ...

def set_threads(count: int, /) -> None: ...
def variants() -> list[Variant]: ...
