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
    relu2 = 5
    sigmoid = 6
    softplus = 7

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
        key_ends: int,
        /,
    ) -> None: ...

class Exchange:
    RANK_BYTES: int
    address: int
    def __init__(self, memory: int, rank: int, size: int, /) -> None: ...
    def gather(self, own: int, all: int, size: int, /) -> None: ...

class Variant:
    name: str
    lanes: int

class Kernel:
    address: int
    def __init__(self, variant: Variant, name: str, operands: dict[str, int | float], /) -> None: ...

class Program:
    def add(self, kernel: Kernel, inputs: list[tuple[int, int]], output: tuple[int, int], batch: int, /) -> None: ...
    def run(self, addresses: list[int], batches: list[Batch], rows: int, adapters: int, /) -> None: ...

def has_integer_dots(variant: Variant, /) -> bool: ...
def set_threads(count: int, /) -> None: ...
def variants() -> list[Variant]: ...
