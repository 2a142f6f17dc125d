"""A LoRA adapter's tensors, by the modules that they change. No torch here."""

import logging
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from trireme.checkpoint.adapter_config import AdapterConfig
from trireme.checkpoint.headers import FLOATS, Stored
from trireme.checkpoint.names import INFIXES, bare
from trireme.checkpoint.source import Source
from trireme.config.errors import LoadError

log = logging.getLogger(__name__)

_LORA = re.compile(r"(.+)\.lora_((?:embedding_)?[AB]|magnitude_vector)(?:\.default)?(?:\.weight|(\.bias))?")
_WRAPPERS = re.compile(r"\.(base_layer|original_module|modules_to_save(\.default)?)(?=\.)")
_VOCABULARY = re.compile(
    r"(.*\.)?(embed_tokens|wte|word_embeddings|embed_in|embed_out|embeddings|shared|lm_head)\.weight"
)


@dataclass(frozen=True)
class Lora:
    """Adds scale * b @ a to a weight of [outputs, inputs]. For an embedding, that is the transposed table."""

    a: Stored
    b: Stored
    scale: float
    magnitude: Stored | None  # DoRA's: the length that each row then gets.
    bias: Stored | None  # Scaled like the rest.
    embedding: bool


class Adapter:
    def __init__(self, source: Source) -> None:
        self.place = source.repo or str(source.folder)
        self._config = AdapterConfig.open(source.folder)
        self._loras: dict[str, dict[str, Stored]] = {}
        self._saved: dict[str, Stored] = {}
        self._unused: dict[Stored, None] = {}
        self._absent: dict[str, None] = {}
        # A whole state dict also has the originals of saved modules, which their copies replace.
        for tensor in sorted(source.headers() or (), key=lambda tensor: ".modules_to_save." in tensor.name):
            if tensor.dtype not in FLOATS:
                raise LoadError(f"{tensor.name} in {tensor.file} is {tensor.dtype}. Save the adapter unquantized.")
            self._unused[tensor] = None
            if match := _LORA.fullmatch(tensor.name):
                self._loras.setdefault(bare(match[1]), {})[match[2] + (match[3] or "")] = tensor
            else:
                name = bare(_WRAPPERS.sub("", tensor.name))
                self._unused.pop(self._saved.get(name), None)  # type: ignore[arg-type]
                self._saved[name] = tensor
        if not self._unused:
            raise LoadError(f"The adapter {self.place} holds no tensors: it was saved empty. Save it again.")

    def vocab_size(self) -> int | None:
        """Known if it saved an embedding or a head, as PEFT does when the vocabulary was resized."""
        return next((t.shape[0] for name, t in self._saved.items() if _VOCABULARY.fullmatch(name) and t.shape), None)

    def module_like(self, pattern: str) -> str | None:
        return next((module for module in self._loras if re.fullmatch(pattern, module)), None)

    def saved(self, names: Sequence[str], shape: tuple[int, ...], tied: Sequence[str] = ()) -> Stored | None:
        """What replaces the base's tensor, which goes by these names and shares its memory with the `tied` ones."""
        own, others = ([self._saved[name] for name in each if name in self._saved] for each in (names, tied))
        shared = sorted((tensor for tensor in own + others if not self._is_copy(tensor)), key=lambda t: t.name)
        found = [tensor for tensor in own if self._is_copy(tensor)] + shared
        for tensor in found:
            self._take(tensor, shape)
        return found[0] if found else None

    def lora(self, modules: Sequence[str], outputs: int, inputs: int, embedding: bool = False) -> Lora | None:
        tensors = next((self._loras[module] for module in modules if module in self._loras), None)
        if tensors is None:
            self._absent |= dict.fromkeys(filter(self._config.lists, modules[:1]))
            return None
        config, kind = self._config, "embedding_" * embedding
        module = _module(next(iter(tensors.values())))
        if not config.targets(module):
            return None
        if embedding:
            outputs, inputs = inputs, outputs
        rank, shapes = config.rank(module), dict[str, tuple[int, ...]]()
        shapes |= {f"{kind}A": (rank, inputs), f"{kind}B": (outputs, rank)}
        if config.get("use_dora", bool, False):
            shapes["magnitude_vector"] = (outputs,)
        if config.get("lora_bias", bool, False) and not embedding:
            shapes["B.bias"] = (outputs,)
        for role, shape in shapes.items():
            if role not in tensors:
                raise LoadError(f"The adapter {self.place} lacks lora_{role} for {module}. Save it again.")
            self._take(tensors[role], shape)
        a, b = tensors[f"{kind}A"], tensors[f"{kind}B"]
        return Lora(a, b, config.scale(module), tensors.get("magnitude_vector"), tensors.get("B.bias"), embedding)

    def account_for_unused(self, harmless: Collection[str] = ()) -> None:
        """`harmless` has patterns of names, in parts of the base that are not served."""
        if names := [t.name for t in self._unused if not any(re.fullmatch(each, bare(t.name)) for each in harmless)]:
            raise LoadError(
                f"The adapter {self.place} has {len(names)} tensors that reach no module of the base, or none that "
                f"its config targets ({', '.join(names[:3])}{', …' * (len(names) > 3)}). Check that it was trained "
                "on this base, to generate text; --base-model names another."
            )
        if self._absent:  # PEFT too only warns.
            log.warning(
                "The adapter %s has no tensors for %d modules that its config targets, such as %s. They stay as in the "
                "base. If they were trained, the save is incomplete.",
                *(self.place, len(self._absent), next(iter(self._absent))),
            )

    def _is_copy(self, tensor: Stored) -> bool:
        return ".original_module." not in tensor.name and self._config.copies(_module(tensor))

    def _take(self, tensor: Stored, shape: tuple[int, ...]) -> None:
        if tensor.shape != shape:
            raise LoadError(
                f"{tensor.name} in {tensor.file} has shape {list(tensor.shape)}, but the base and the adapter's config "
                f"call for {list(shape)}. Check that it was trained on this base; --base-model names another. If its "
                "vocabulary was resized, save it with save_embedding_layers=True."
            )
        self._unused.pop(tensor, None)


def _module(tensor: Stored) -> str:
    """Its name in transformers' model, which is what the config's patterns match."""
    name = _WRAPPERS.sub("", INFIXES.sub("", tensor.name)).removeprefix("base_model.model.")
    return match[1] if (match := _LORA.fullmatch(name)) else name.rpartition(".")[0]
