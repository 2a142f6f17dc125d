"""Finds a layer's experts in whichever layout they are stored, and plans one rank's share of them. No torch here."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.settings import Scheme
from trireme.checkpoint.weights import Weights
from trireme.kernels.experts import ClampedGate
from trireme.kernels.operations import Activation
from trireme.loader.plan import MatrixPlan, Part

# The gate, up and down projections of `experts.N`.
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
# Tensors that hold all experts: the gate and up projections together, and the down projection.
_STACKED = (("experts.gate_up_proj", "experts.down_proj"), ("input_linear.weight", "output_linear.weight"))
# DBRX's gate, up and down projections. Each has all experts end to end, as [experts * size, hidden size].
_END_TO_END = ("experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A layer's routed experts. Each is an MLP."""

    count: int
    size: int  # Each one's inner width.
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    interleaved: bool = False  # Where the gate and up are one matrix, their rows alternate.
    clamped: ClampedGate | None = None  # In place of the activation.
    scales_input: bool = False  # A routing weight multiplies the expert's input, and not its output.


@dataclass(frozen=True)
class _Expert:
    inputs: tuple[Part, ...]  # The gate, if it has one, and up.
    down: Part
    input_biases: tuple[Part, ...] = ()
    down_bias: tuple[Part, ...] = ()


@dataclass(frozen=True, eq=False)
class StoredExperts:
    """One layer's experts, whole."""

    experts: list[_Expert]

    @cached_property
    def first_alike(self) -> list[int]:
        """For each expert, the first that takes as much memory. A model has too many to measure each."""
        firsts: dict[tuple[Scheme | None, ...], int] = {}
        schemes = (tuple(part.scheme for part in (*expert.inputs, expert.down)) for expert in self.experts)
        return [firsts.setdefault(each, number) for number, each in enumerate(schemes)]


@dataclass(frozen=True)
class ExpertsPlan:
    spec: ExpertsSpec
    stored: StoredExperts
    own_experts: range
    own_features: range  # Of each one's inner width.
    scheme: Scheme | None  # To quantize them to, if they are not quantized yet.

    def matrices(self, number: int) -> tuple[MatrixPlan, MatrixPlan]:
        """This rank's share of one expert: its gate and up projections, and its down projection."""
        spec, expert = self.spec, self.stored.experts[number]
        own = slice(self.own_features.start, self.own_features.stop)
        inputs = tuple(replace(part, rows=part.rows[own], scheme=part.scheme or self.scheme) for part in expert.inputs)
        biases = tuple(replace(part, rows=part.rows[own]) for part in expert.input_biases)
        gate_up = (
            MatrixPlan(inputs, biases) if spec.clamped else MatrixPlan(inputs, biases, spec.activation, spec.gated)
        )
        down = replace(expert.down, columns=expert.down.inputs[own], scheme=expert.down.scheme or self.scheme)
        return gate_up, MatrixPlan((down,), expert.down_bias if self.own_features.start == 0 else ())

    def nbytes(self, itemsize: int) -> int:
        counts = Counter(self.stored.first_alike[self.own_experts.start : self.own_experts.stop])
        return sum(count * plan.nbytes(itemsize) for first, count in counts.items() for plan in self.matrices(first))


def find_experts(weights: Weights, prefix: str, spec: ExpertsSpec, hidden_size: int) -> StoredExperts:
    """`prefix` is that of the whole mixture, such as "layers.3.mlp."."""
    return weights.remember((prefix, spec), lambda: _ExpertFinder(weights, prefix, spec, hidden_size).find())


class _ExpertFinder:
    def __init__(self, weights: Weights, prefix: str, spec: ExpertsSpec, hidden_size: int) -> None:
        self._weights = weights
        self._prefix = prefix
        self._spec = spec
        self._hidden_size = hidden_size
        self._fused_size = spec.size * (2 if spec.gated else 1)

    def find(self) -> StoredExperts:
        numbers = range(self._spec.count)
        if stacked := next((names for names in _STACKED if self._has(names[0]) or self._has(names[1])), None):
            return StoredExperts(self._stacked(*stacked))
        if self._has(_END_TO_END[0]):
            return StoredExperts([self._end_to_end(number) for number in numbers])
        if self._has("experts.0.gate_up_proj.weight"):  # As a stack is presented if it is quantized.
            return StoredExperts([self._fused(number) for number in numbers])
        names = next((names for names in _SEPARATE if self._has(f"experts.0.{names[2]}.weight")), _SEPARATE[0])
        return StoredExperts([self._separate(number, *names) for number in numbers])

    def _separate(self, number: int, gate: str, up: str, down: str) -> _Expert:
        size, hidden_size = self._spec.size, self._hidden_size
        modules = [f"experts.{number}.{name}" for name in ((gate, up) if self._spec.gated else (up,))]
        inputs = tuple(self._matrix(module, size, hidden_size) for module in modules)
        output = self._matrix(f"experts.{number}.{down}", hidden_size, size)
        if not self._spec.bias:
            return _Expert(inputs, output)
        biases = tuple(self._vector(f"{module}.bias", size) for module in modules)
        return _Expert(inputs, output, biases, (self._vector(f"experts.{number}.{down}.bias", hidden_size),))

    def _fused(self, number: int) -> _Expert:
        gate_up = self._matrix(f"experts.{number}.gate_up_proj", self._fused_size, self._hidden_size)
        return self._split(
            number, gate_up, self._matrix(f"experts.{number}.down_proj", self._hidden_size, self._spec.size)
        )

    def _end_to_end(self, number: int) -> _Expert:
        size, hidden_size = self._spec.size, self._hidden_size
        shape = (self._spec.count * size, hidden_size)
        gate, up, down = (self._weights.find(self._prefix + name, shape) for name in _END_TO_END)
        own = range(number * size, (number + 1) * size)
        return _Expert((Part(gate, own), Part(up, own)), Part(down, range(hidden_size), own, transposed=True))

    def _stacked(self, gate_up_name: str, down_name: str) -> list[_Expert]:
        """Each is [experts, outputs, inputs], or both are transposed. If one is square, the other is not, and tells."""
        shapes = {gate_up_name: (self._fused_size, self._hidden_size), down_name: (self._hidden_size, self._spec.size)}
        transposed = any(
            self._weights.shape(self._prefix + name)[1:] == shape[::-1] != shape for name, shape in shapes.items()
        )
        gate_up, down = (
            Part(
                self._weights.find(self._prefix + name, (self._spec.count, *(shape[::-1] if transposed else shape))),
                range(shape[0]),
                transposed=transposed,
            )
            for name, shape in shapes.items()
        )
        numbers = range(self._spec.count)
        return [self._split(number, replace(gate_up, index=number), replace(down, index=number)) for number in numbers]

    def _split(self, number: int, gate_up: Part, down: Part) -> _Expert:
        if not self._spec.bias:
            return _Expert(self._halves(gate_up), down)
        gate_up_bias = self._stacked_vector("experts.gate_up_proj_bias", self._fused_size, number)
        down_bias = self._stacked_vector("experts.down_proj_bias", self._hidden_size, number)
        return _Expert(self._halves(gate_up), down, self._halves(gate_up_bias), (down_bias,))

    def _halves(self, part: Part) -> tuple[Part, ...]:
        if not self._spec.gated:
            return (part,)
        size, rows = self._spec.size, part.rows
        halves = (rows[0::2], rows[1::2]) if self._spec.interleaved else (rows[:size], rows[size:])
        return tuple(replace(part, rows=half) for half in halves)

    def _has(self, name: str) -> bool:
        return self._prefix + name in self._weights

    def _matrix(self, module: str, outputs: int, inputs: int) -> Part:
        stored = self._weights.find(f"{self._prefix}{module}.weight", (outputs, inputs), quantized=(outputs, inputs))
        return Part(stored, range(outputs), scheme=stored.scheme if isinstance(stored, Quantized) else None)

    def _vector(self, name: str, size: int) -> Part:
        return Part(self._weights.find(self._prefix + name, (size,)), range(size))

    def _stacked_vector(self, name: str, size: int, number: int) -> Part:
        return Part(self._weights.find(self._prefix + name, (self._spec.count, size)), range(size), index=number)
