"""Finds a PEFT LoRA adapter's tensors by the modules that they change. It does not import torch."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from trireme.checkpoint.adapter_config import AdapterConfig
from trireme.checkpoint.headers import FLOATS, Stored
from trireme.checkpoint.names import INFIXES, bare, in_towers, renamed
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError

log = logging.getLogger(__name__)

# The groups are the module, the tensor's role (such as A or embedding_B), and ".bias" if it is that role's bias.
_LORA = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|embed_out|embeddings|shared|lm_head)\.weight"
)


@dataclass(frozen=True)
class Lora:
    """One module's LoRA. It adds scale * b @ a to a weight of [outputs, inputs], or to an embedding's transpose."""

    a: Stored  # [rank, inputs]
    b: Stored  # [outputs, rank]
    scale: float
    magnitude: Stored | None  # DoRA's: the norm that each row of the sum is given.
    bias: Stored | None  # lora_B's, which `scale` multiplies too.
    embedding: bool


class Adapter:
    """Hands out an adapter's tensors as the model asks for them, and tracks which were never asked for."""

    def __init__(self, source: Source, renames: Mapping[str, str] = {}, alone: bool = True) -> None:
        """It is `alone` if it is served as --model-id."""
        self.place = source.name
        self._other_base = "; --base-model names another" if alone else ""
        self._config = AdapterConfig.open(source.folder)
        self._loras: dict[str, dict[str, Stored]] = {}  # By module, then by role.
        self._saved: dict[str, Stored] = {}  # Whole tensors that replace the base's, as modules_to_save makes.
        # These two are sets that keep their order.
        self._unused: dict[Stored, None] = {}
        self._absent: dict[str, None] = {}  # Modules that the config targets, but that have no tensors.
        # A whole state dict has both a saved module's original and its trained copy. The copy comes last, and wins.
        for tensor in sorted(source.headers() or (), key=lambda tensor: ".modules_to_save." in tensor.name):
            if tensor.dtype not in FLOATS:
                raise LoadError(f"{tensor.name} in {tensor.file} is {tensor.dtype}. Save the adapter unquantized.")
            self._unused[tensor] = None
            if match := _LORA.fullmatch(tensor.name):
                module, role, bias = match.groups(default="")
                self._loras.setdefault(renamed(module, renames), {})[role + bias] = tensor
            else:
                name = renamed(_WRAPPERS.sub("", tensor.name), renames)
                if name in self._saved:
                    self._unused.pop(self._saved[name], None)
                self._saved[name] = tensor
        if not self._unused:
            raise LoadError(f"The adapter {self.place} holds no tensors: it was saved empty. Save it again.")

    def vocab_size(self) -> int | None:
        """The size of the embedding or LM head that it saved, as PEFT does when the vocabulary was resized."""
        tables = (tensor for name, tensor in self._saved.items() if _VOCABULARY.fullmatch(name) and tensor.shape)
        return next((table.shape[0] for table in tables), None)

    def module_like(self, pattern: str, with_bias: bool = False) -> str | None:
        """The first module with a LoRA whose name matches, and if asked, whose LoRA has a bias."""
        modules = (module for module, tensors in self._loras.items() if "B.bias" in tensors or not with_bias)
        return next((module for module in modules if re.fullmatch(pattern, module)), None)

    def saved(self, names: Sequence[str], shape: tuple[int, ...], tied: Sequence[str] = ()) -> Stored | None:
        """The adapter's replacement for a tensor of the base, which goes by `names` and is tied to the `tied` ones.

        A trained copy replaces only its own module. Any other saved tensor replaces all that are tied to it.
        """
        own = [self._saved[name] for name in names if name in self._saved]
        others = [self._saved[name] for name in tied if name in self._saved]
        copies = [tensor for tensor in own if self._is_copy(tensor)]
        shared = [tensor for tensor in own + others if not self._is_copy(tensor)]
        found = copies + sorted(shared, key=lambda tensor: tensor.name)
        for tensor in found:
            self._take(tensor, shape)
        return found[0] if found else None

    def lora(self, modules: Sequence[str], outputs: int, inputs: int, embedding: bool = False) -> Lora | None:
        """The LoRA of a module that goes by any of these names, with its shapes checked. None if it has none."""
        config = self._config
        tensors = next((self._loras[module] for module in modules if module in self._loras), None)
        if tensors is None:
            if modules and config.requires(modules[0]):
                self._absent[modules[0]] = None
            return None
        module = _module(next(iter(tensors.values())))
        if not config.targets(module):
            return None
        if embedding:
            outputs, inputs = inputs, outputs
        role_a, role_b = ("embedding_A", "embedding_B") if embedding else ("A", "B")
        rank = config.rank(module)
        shapes: dict[str, tuple[int, ...]] = {role_a: (rank, inputs), role_b: (outputs, rank)}
        if config.get("use_dora", bool, False):
            shapes["magnitude_vector"] = (outputs,)
        if config.get("lora_bias", bool, False) and not embedding:
            shapes["B.bias"] = (outputs,)
        for role, shape in shapes.items():
            if role not in tensors:
                raise LoadError(f"The adapter {self.place} lacks lora_{role} for {module}. Save it again.")
            self._take(tensors[role], shape)
        return Lora(
            a=tensors[role_a],
            b=tensors[role_b],
            scale=config.scale(module),
            magnitude=tensors.get("magnitude_vector"),
            bias=tensors.get("B.bias"),
            embedding=embedding,
        )

    def unused_in(self, towers: Collection[str]) -> list[Stored]:
        """Its tensors for these top-level modules that were never asked for."""
        return [tensor for tensor in self._unused if in_towers(tensor.name, towers)]

    def account_for_unused(self, harmless: Collection[str] = (), towers: Collection[str] = ()) -> None:
        """Refuses tensors that the model never asked for, unless they match a pattern in `harmless` or a tower."""
        names = [
            tensor.name
            for tensor in self._unused
            if not any(re.fullmatch(pattern, bare(tensor.name)) for pattern in harmless)
            and not in_towers(tensor.name, towers)
        ]
        if names:
            raise LoadError(
                f"The adapter {self.place} has {len(names)} tensors that reach no module of the base, or none that "
                f"its config targets ({', '.join(names[:3])}{', …' * (len(names) > 3)}). Check that it was trained "
                f"on this base, to generate text{self._other_base}."
            )
        if self._absent:  # PEFT too only warns.
            log.warning(
                "The adapter %s has no tensors for %d modules that its config targets, such as %s. They stay as in the "
                "base. If they were trained, the save is incomplete.",
                self.place,
                len(self._absent),
                next(iter(self._absent)),
            )

    def _is_copy(self, tensor: Stored) -> bool:
        return ".original_module." not in tensor.name and self._config.copies(_module(tensor))

    def _take(self, tensor: Stored, shape: tuple[int, ...]) -> None:
        """Checks a tensor's shape, and marks it as used."""
        if tensor.shape != shape:
            raise LoadError(
                f"{tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but the base and the adapter's config "
                f"call for {list(shape)}. Check that it was trained on this base{self._other_base}. If its "
                "vocabulary was resized, save it with save_embedding_layers=True."
            )
        self._unused.pop(tensor, None)


def _module(tensor: Stored) -> str:
    """The name of the tensor's module in transformers' model, which is what the config's patterns match."""
    name = _WRAPPERS.sub("", INFIXES.sub("", tensor.name)).removeprefix("base_model.model.")
    return match[1] if (match := _LORA.fullmatch(name)) else name.rpartition(".")[0]
