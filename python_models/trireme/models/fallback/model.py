"""Any decoder that transformers can run through its attention interface, on our scheduler and cache."""

import inspect
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.files import clean_view
from trireme.config.errors import LoadError
from trireme.distributed.group import Group
from trireme.kernels.interface import Kernels
from trireme.models.fallback import attention
from trireme.models.fallback.describe import USE_ANOTHER
from trireme.models.fallback.modules import refit
from trireme.models.inputs import Inputs, View, lay_out
from trireme.models.model import Forward
from trireme.models.spec import Spec
from trireme.scheduler.chunk import Chunk

log = logging.getLogger(__name__)

_TRIAL_PROMPTS, _TRIAL_STEPS = (5, 3), 7
# The largest difference from transformers' logits, as a share of their spread. In 16 bits a token now and then goes
# to another expert, so there the worst quarter of the tokens is let off.
_TOLERANCES = {torch.float32: (1e-3, 1.0), torch.float16: (0.03, 0.75), torch.bfloat16: (0.1, 0.75)}


@contextmanager
def _refusing(what: str, fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # It is the model's own code that runs, and it may raise anything.
        cause = str(error) if isinstance(error, LoadError) else f"it fails with {type(error).__name__}: {error}"
        raise LoadError(f"Cannot serve {what}: {' '.join(cause.split())[:400]}. {fix}") from None


class Fallback:
    def __init__(
        self, spec: Spec, folder: Path, inventory: Inventory, kernels: Kernels, trust_remote_code: bool
    ) -> None:
        self.spec, self.kernels, self.group = spec, kernels, Group()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        with _refusing(f"the {spec.family} model in {folder}", USE_ANOTHER):
            self._model = self._load(folder, trust_remote_code)
            self._keeps_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters
            self._adopt()
        if inventory.scheme or inventory.adapters[0]:
            refit(self._model, inventory, kernels)
            # Code that reaches into a replaced module fails here, not under a request.
            with (
                _refusing(f"the {spec.family} model so", "Drop --quantize, or merge the adapter."),
                torch.inference_mode(),
            ):
                self._try(self.with_cache(1, spec.context), [Chunk([0], 0, 1, [0])])

    def block_bytes(self) -> int:
        return self.kernels.block_bytes([layer.heads for layer in self._layers])

    def with_cache(self, blocks: int, max_length: int) -> Forward:
        caches = self.kernels.allocate_cache([layer.heads for layer in self._layers], blocks)
        layers = [self.kernels.prepare_attention(*pair) for pair in zip(self._layers, caches, strict=True)]

        def compute(inputs: Sequence[Inputs], rows: Tensor | None) -> Tensor:
            attention.attend_with(self.kernels, iter(layers), inputs[0].batch, self.kernels.activations)
            return self._run(inputs[0].ids, rows, position_ids=inputs[0].positions[None])

        return Forward(compute)

    def logits(self, hidden: Tensor) -> Tensor:
        """The forward pass has already made them, with whatever scaling its head has."""
        return hidden.float()

    def on(self, adapters: Tensor | None) -> Self:
        return self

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
    def _adopt(self) -> None:
        """Swaps our attention in, and checks chunked, batched and cached steps against transformers' own."""
        device, generator = self.kernels.device, torch.Generator().manual_seed(0)
        size = self.spec.stored_vocab_size or self.spec.vocab_size
        trials = [torch.randint(size, (n + _TRIAL_STEPS,), generator=generator) for n in _TRIAL_PROMPTS]
        theirs = [self._run(ids.to(device))[-_TRIAL_STEPS - 1 :] for ids in trials]
        self._model.set_attn_implementation(attention.IMPLEMENTATION)
        self._layers = attention.trace(lambda: self._run(trials[0].to(device)), self.spec.context)
        forward, ours, done = self.with_cache(len(trials), self.spec.context), [], [0] * len(trials)
        for step in range(_TRIAL_STEPS + 1):
            ends = [length + step for length in _TRIAL_PROMPTS]
            chunks = [Chunk(ids[done[n] : ends[n]].tolist(), done[n], 1, [n]) for n, ids in enumerate(trials)]
            ours.append(self._try(forward, chunks))
            done = ends
        expected = torch.stack(theirs, dim=1).float()
        errors = (torch.stack(ours).float() - expected).std(-1) / expected.std(-1)
        tolerance, share = _TOLERANCES[self.kernels.dtype]
        if not (error := float(errors.quantile(share))) <= tolerance:
            raise LoadError(f"on our attention its logits differ from transformers' by {error:.1%} of their spread")
        log.info("Served through transformers; its logits agree to %.1e of their spread", error)

    def _try(self, forward: Forward, chunks: list[Chunk]) -> Tensor:
        """Each chunk's last logits."""
        inputs = lay_out(View(chunks), self.kernels)
        return forward.compute([inputs], inputs.batch.query_starts[1:].long() - 1)

    def _run(self, ids: Tensor, rows: Tensor | None = None, **inputs: Tensor) -> Tensor:
        rows = torch.arange(len(ids), device=ids.device) if rows is None else rows
        index = rows if len(rows) else rows.new_zeros(1)
        keep = {"logits_to_keep": index} if self._keeps_rows else {}
        logits: Tensor = self._model(input_ids=ids[None], use_cache=False, **keep, **inputs).logits[0]
        return (logits if self._keeps_rows else logits[index])[: len(rows)]
