"""Any decoder that transformers can run through its attention interface, on our scheduler and cache."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.files import clean_view
from trireme.config.errors import LoadError
from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels
from trireme.kernels.operations import PagedAttention
from trireme.kvcache.layout import CacheLayout
from trireme.kvcache.specs import PagedKV
from trireme.models.cache import allocate_caches
from trireme.models.fallback import attention
from trireme.models.fallback.modules import refit
from trireme.models.fallback.spec import USE_ANOTHER, FallbackSpec
from trireme.models.inputs import Inputs, prepare_inputs
from trireme.scheduler.chunk import Chunk

log = logging.getLogger(__name__)

_TRIAL_PROMPTS = (5, 3)  # Their lengths.
_TRIAL_STEPS = 7
# The largest difference from transformers' logits, as a share of their spread. In 16 bits a token now and then goes
# to another expert, so there the worst quarter of the tokens is let off.
_TOLERANCES = {torch.float32: (1e-3, 1.0), torch.float16: (0.03, 0.75), torch.bfloat16: (0.1, 0.75)}


@contextmanager
def _refusing(what: str, fix: str) -> Iterator[None]:
    """Turns a failure inside into a LoadError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It is the model's own code that runs, and it may raise anything.
        cause = str(error) if isinstance(error, LoadError) else f"it fails with {type(error).__name__}: {error}"
        raise LoadError(f"Cannot serve {what}: {' '.join(cause.split())[:400]}. {fix}") from None


class FallbackModel:
    def __init__(
        self, spec: FallbackSpec, folder: Path, inventory: Inventory, kernels: Kernels, trust_remote_code: bool
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.group = Group()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with _refusing(spec.name_in_errors(folder), USE_ANOTHER):
            self._model = self._load(folder, trust_remote_code)
            self._keeps_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters
            self._swap_attention()
        if inventory.scheme or inventory.adapters[0]:
            refit(self._model, inventory, kernels)
            # Code that reaches into a replaced module fails here, not under a request.
            with (
                _refusing(f"the {spec.family} model so", "Drop --quantize, or merge the adapter."),
                torch.inference_mode(),
            ):
                self._last_logits([self._trial_chunk([0], 0, block=0)])

    def allocate_cache(self, blocks: Sequence[int], max_length: int) -> None:
        caches = allocate_caches(self._cache_specs, blocks, self.kernels, self.group)
        self._attentions = [
            self.kernels.prepare(PagedAttention(settings, cache))
            for settings, cache in zip(self._layers, caches, strict=True)
        ]

    def forward(self, inputs: Inputs, rows: Tensor | None) -> Tensor:
        batches = [inputs.batches[group] for group in self._group_of_layer]
        attention.attend_with(zip(self._attentions, batches, strict=True), self.kernels.activations)
        return self._run(inputs.ids, rows, position_ids=inputs.positions[None])

    def decode(self, inputs: Inputs) -> Tensor:
        return self.logits(self.forward(inputs, None))

    def logits(self, hidden: Tensor) -> Tensor:
        """transformers' forward pass has already made them, with whatever scaling its head has."""
        return hidden.float()

    def _load(self, folder: Path, trust_remote_code: bool) -> Any:
        auto: Any = transformers.AutoModelForCausalLM
        with clean_view(folder) as view:
            model, report = auto.from_pretrained(
                view,
                dtype=self.kernels.dtype,
                attn_implementation="eager",
                trust_remote_code=trust_remote_code,
                weights_only=True,
                output_loading_info=True,
            )
        for kind, problem in (("missing_keys", "lacks"), ("unexpected_keys", "has no use for")):
            if names := sorted(report[kind]):
                raise LoadError(f"it {problem} {len(names)} tensors ({', '.join(names[:3])}); check config.json")
        return model.to(self.kernels.device).eval()

    @torch.inference_mode()
    def _swap_attention(self) -> None:
        """Puts our attention in, and checks chunked, batched and cached steps against transformers' own."""
        device = self.kernels.device
        generator = torch.Generator().manual_seed(0)
        vocab_size = self.spec.stored_vocab_size or self.spec.vocab_size
        trials = [torch.randint(vocab_size, (n + _TRIAL_STEPS,), generator=generator) for n in _TRIAL_PROMPTS]
        expected = torch.stack([self._run(ids.to(device))[-_TRIAL_STEPS - 1 :] for ids in trials], dim=1).float()

        self._model.set_attn_implementation(attention.IMPLEMENTATION)
        self._layers = attention.trace(lambda: self._run(trials[0].to(device)), self.spec.context)
        self._cache_specs = [PagedKV(layer.heads.kv, layer.heads.dim, layer.window) for layer in self._layers]
        self.cache_layout = CacheLayout(self._cache_specs)
        self._group_of_layer = [self.cache_layout.groups.index(spec) for spec in self._cache_specs]

        errors = (self._decode_trials(trials).float() - expected).std(-1) / expected.std(-1)
        tolerance, share = _TOLERANCES[self.kernels.dtype]
        if not (error := float(errors.quantile(share))) <= tolerance:
            raise LoadError(f"on our attention its logits differ from transformers' by {error:.1%} of their spread")
        log.info("Served through transformers; its logits agree to %.1e of their spread", error)

    def _decode_trials(self, trials: list[Tensor]) -> Tensor:
        """Prefills the trial prompts together, then feeds them a token at a time. Returns [steps, trials, vocab]."""
        self.allocate_cache([len(trials)] * len(self.cache_layout.pools), self.spec.context)
        logits = []
        starts = [0] * len(trials)
        for step in range(_TRIAL_STEPS + 1):
            ends = [length + step for length in _TRIAL_PROMPTS]
            chunks = [
                self._trial_chunk(ids[start:end].tolist(), start, block)
                for block, (ids, start, end) in enumerate(zip(trials, starts, ends, strict=True))
            ]
            logits.append(self._last_logits(chunks))
            starts = ends
        return torch.stack(logits)

    def _trial_chunk(self, tokens: list[int], start: int, block: int) -> Chunk:
        return Chunk(tokens, start, 1, [[block]] * len(self.cache_layout.groups))

    def _last_logits(self, chunks: list[Chunk]) -> Tensor:
        inputs = prepare_inputs(chunks, self.cache_layout, self.kernels)
        return self.forward(inputs, inputs.batches[0].query_starts[1:].long() - 1)

    def _run(self, ids: Tensor, rows: Tensor | None = None, **inputs: Tensor) -> Tensor:
        """transformers' logits for these rows, or for all."""
        rows = torch.arange(len(ids), device=ids.device) if rows is None else rows
        index = rows if len(rows) else rows.new_zeros(1)  # Not every model can keep no rows.
        keep = {"logits_to_keep": index} if self._keeps_rows else {}
        logits: Tensor = self._model(input_ids=ids[None], use_cache=False, **keep, **inputs).logits[0]
        return (logits if self._keeps_rows else logits[index])[: len(rows)]
