"""Our paged attention, behind transformers' attention interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from trireme.config.errors import LoadError
from trireme.kernels.interface import Attention, Batch, Heads, Kernels, Prepared

IMPLEMENTATION = "trireme"
# Tensors that attention is handed but never reads.
_IGNORED = {"position_ids", "cache_position", "position_embeddings", "logits_to_keep"}


@dataclass(frozen=True)
class Mask:
    """transformers' rule for which keys a query sees. It is no tensor, so a model that edits its mask fails."""

    sees: Callable[..., Tensor]


@dataclass
class _Pass:
    attend: Callable[..., Tensor] | None = None


_current = _Pass()  # Models do not all hand their keyword arguments down to attention.


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *mask: Any, **options: Any
) -> tuple[Tensor, None]:
    assert _current.attend
    return _current.attend(module, query, key, value, *mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *, mask_function, **_: Mask(mask_function))


def trace(run: Callable[[], Any], context: int) -> list[Attention]:
    """What each call of attention computes during a forward pass, in order."""
    layers = []

    def attend(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _IGNORED:
                raise LoadError(f"its attention takes {name}, which ours does not")
        if not isinstance(attention_mask, Mask) or query.shape[2] != key.shape[2]:
            raise LoadError("its attention has a mask or keys of its own making")
        heads = Heads(query.shape[1], key.shape[1], max(query.shape[3], value.shape[3]))
        scale, softcap = options.get("scaling") or query.shape[3] ** -0.5, options.get("softcap") or 0.0
        layers.append(
            Attention(heads, float(scale), window=_window(attention_mask, context, query.device), softcap=softcap)
        )
        return query.new_zeros(1, query.shape[2], heads.query, value.shape[3])

    _current.attend = attend
    run()
    if not layers:
        raise LoadError("it does not use transformers' attention interface")
    return layers


def attend_with(kernels: Kernels, layers: Iterator[Prepared], batch: Batch, dtype: torch.dtype) -> None:
    """Sets up the next forward pass. `dtype` is that of the kernels' activations."""

    def attend(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        dim = max(query.shape[3], value.shape[3])  # Latent attention has narrower values than keys.
        qkv = torch.cat([F.pad(x[0].transpose(0, 1), (0, dim - x.shape[3])) for x in (query, key, value)], dim=1)
        attended = kernels.attention(qkv.flatten(1).to(dtype).contiguous(), next(layers), batch)
        return attended.view(1, len(attended), -1, dim)[:, :, :, : value.shape[3]].to(query.dtype).contiguous()

    _current.attend = attend


def _window(mask: Mask, context: int, device: torch.device) -> int:
    """Asks the mask about the whole context, which no trial prompt could cover."""
    keys, zero = torch.arange(context, device=device), torch.zeros((), dtype=torch.int64, device=device)
    window = int(mask.sees(zero, zero, keys[-1], keys).sum())
    for query in (keys[0], keys[1], keys[context // 3], keys[-2], keys[-1]):
        if not torch.equal(
            mask.sees(zero, zero, query, keys).expand(context), (keys <= query) & (keys > query - window)
        ):
            raise LoadError("its attention is neither causal nor a sliding window")
    return 0 if window == context else window
