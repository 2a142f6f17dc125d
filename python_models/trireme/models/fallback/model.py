"""Any decoder that transformers can run through its attention interface, on our scheduler and cache."""

import inspect
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor

from trireme.checkpoint.bundle import Inventory
from trireme.checkpoint.files import clean_view
from trireme.errors import LoadError
from trireme.kernels.interface import Kernels
from trireme.layers.group import Group
from trireme.models.chunk import Chunk
from trireme.models.fallback import attention
from trireme.models.fallback.describe import USE_ANOTHER
from trireme.models.fallback.modules import refit
from trireme.models.model import Forward, lay_out
from trireme.models.spec import Spec

log = logging.getLogger(__name__)

_TRIAL_PROMPTS, _TRIAL_STEPS = (5, 3), 7
# The largest difference from transformers' logits, as a share of their spread. In 16 bits a token now and then goes
# to another expert, so there the worst quarter of the tokens is let off.
_TOLERANCES = {torch.float32: (1e-3, 1.0), torch.float16: (0.03, 0.75), torch.bfloat16: (0.1, 0.75)}


class Fallback:
    def __init__(
        self, spec: Spec, folder: Path, inventory: Inventory, kernels: Kernels, trust_remote_code: bool
    ) -> None:
        self.spec, self.kernels, self.group = spec, kernels, Group()
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        try:
            self._model = self._load(folder, trust_remote_code)
            self._keeps_rows = "logits_to_keep" in inspect.signature(self._model.forward).parameters
            self._adopt()
            if inventory.scheme or inventory.adapters[0]:
                refit(self._model, inventory, kernels)
                with (
                    torch.inference_mode()
                ):  # Code that reaches into a replaced module fails here, not under a request.
                    self.with_cache(1, spec.context)([Chunk([0], 0, 1, [0])], [0])
        except Exception as error:  # It is the model's own code that runs, and it may raise anything.
            cause = str(error) if isinstance(error, LoadError) else f"it fails with {type(error).__name__}: {error}"
            cause = " ".join(cause.split())[:400]
            raise LoadError(f"Cannot serve the {spec.family} model in {folder}: {cause}. {USE_ANOTHER}") from None

    def block_bytes(self) -> int:
        return self.kernels.block_bytes([layer.heads for layer in self._layers])

    def with_cache(self, blocks: int, max_length: int) -> Forward:
        caches = self.kernels.allocate_cache([layer.heads for layer in self._layers], blocks)
        layers = [self.kernels.prepare_attention(*pair) for pair in zip(self._layers, caches, strict=True)]

        def forward(chunks: Sequence[Chunk], rows: list[int]) -> Tensor:
            tokens, batch = lay_out(chunks, self.kernels)
            attention.attend_with(self.kernels, iter(layers), batch, self.kernels.activations)
            return self._run(tokens.ids, rows, position_ids=tokens.positions[None])

        return forward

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
        theirs = [self._run(ids.to(device), list(range(len(ids))))[-_TRIAL_STEPS - 1 :] for ids in trials]
        self._model.set_attn_implementation(attention.IMPLEMENTATION)
        self._layers = attention.trace(lambda: self._run(trials[0].to(device), [0]), self.spec.context)
        forward, ours, done = self.with_cache(len(trials), self.spec.context), [], [0] * len(trials)
        for step in range(_TRIAL_STEPS + 1):
            ends = [length + step for length in _TRIAL_PROMPTS]
            chunks = [Chunk(ids[done[n] : ends[n]].tolist(), done[n], 1, [n]) for n, ids in enumerate(trials)]
            ours.append(forward(chunks, [len(chunks[0].tokens) - 1, sum(len(chunk.tokens) for chunk in chunks) - 1]))
            done = ends
        expected = torch.stack(theirs, dim=1).float()
        errors = (torch.stack(ours).float() - expected).std(-1) / expected.std(-1)
        tolerance, share = _TOLERANCES[self.kernels.dtype]
        if not (error := float(errors.quantile(share))) <= tolerance:
            raise LoadError(f"on our attention its logits differ from transformers' by {error:.1%} of their spread")
        log.info("Served through transformers; its logits agree to %.1e of their spread", error)

    def _run(self, ids: Tensor, rows: list[int], **inputs: Tensor) -> Tensor:
        index = torch.tensor(rows or [0], device=ids.device)
        keep = {"logits_to_keep": index} if self._keeps_rows else {}
        logits: Tensor = self._model(input_ids=ids[None], use_cache=False, **keep, **inputs).logits[0]
        return (logits if self._keeps_rows else logits[index])[: len(rows)]
