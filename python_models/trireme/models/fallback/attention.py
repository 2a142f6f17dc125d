"""Our paged attention, behind transformers' attention interface."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from trireme.config.errors import LoadError
from trireme.kernels.interface import Batch
from trireme.kernels.operations import AttentionSettings, Heads, SequenceKernel

IMPLEMENTATION = "trireme"
# Tensors that attention is handed but never reads.
_IGNORED = {"position_ids", "cache_position", "position_embeddings", "logits_to_keep"}


@dataclass(frozen=True)
class Mask:
    """transformers' rule for which keys a query sees. It is no tensor, so a model that edits its mask fails."""

    sees: Callable[..., Tensor]


@dataclass
class _ForwardContext:
    """What attention does in the current forward pass. Not all models hand keyword arguments down to it."""

    attend: Callable[..., Tensor] | None = None


_context = _ForwardContext()


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *mask: object, **options: object
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, head_dim] tensors, and returns [1, tokens, heads, head_dim]."""
    assert _context.attend
    return _context.attend(query, key, value, *mask, **options), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, lambda *, mask_function, **_: Mask(mask_function))


def trace(forward: Callable[[], object], context: int) -> list[AttentionSettings]:
    """What each call of attention computes during a forward pass, in order."""
    layers = []

    def attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object = None,
        scaling: float | None = None,
        softcap: float | None = None,
        **options: object,
    ) -> Tensor:
        for name, option in options.items():
            if isinstance(option, Tensor) and name not in _IGNORED:
                raise LoadError(f"its attention takes {name}, which ours does not")
        if not isinstance(attention_mask, Mask) or query.shape[2] != key.shape[2]:
            raise LoadError("its attention has a mask or keys of its own making")
        heads = Heads(query.shape[1], key.shape[1], max(query.shape[3], value.shape[3]))
        scale = float(scaling or query.shape[3] ** -0.5)
        window = _window(attention_mask, context, torch.device("cpu") if query.is_meta else query.device)
        layers.append(AttentionSettings(heads, scale, window=window, softcap=softcap or 0.0))
        return query.new_zeros(1, query.shape[2], heads.query, value.shape[3])

    _context.attend = attend
    forward()
    if not layers:
        raise LoadError("it does not use transformers' attention interface")
    return layers


def attend_with(layers: Iterator[tuple[SequenceKernel, Batch]], dtype: torch.dtype) -> None:
    """Sets up the next forward pass, with a kernel and a batch for each call. `dtype` is the kernels' activations'."""

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
        kernel, batch = next(layers)
        dim = max(query.shape[3], value.shape[3])  # Latent attention has narrower values than keys.
        qkv = torch.cat([F.pad(x[0].transpose(0, 1), (0, dim - x.shape[3])) for x in (query, key, value)], dim=1)
        attended = kernel(qkv.flatten(1).to(dtype).contiguous(), batch)
        return attended.view(1, len(attended), -1, dim)[:, :, :, : value.shape[3]].to(query.dtype).contiguous()

    _context.attend = attend


def _window(mask: Mask, context: int, device: torch.device) -> int:
    """The sliding window, or 0. Asks the mask about the whole context, which no trial prompt could cover."""
    keys = torch.arange(context, device=device)
    zero = torch.zeros((), dtype=torch.int64, device=device)  # The index in the batch, and the head.
    window = int(mask.sees(zero, zero, keys[-1], keys).sum())
    for query in (keys[0], keys[1], keys[context // 3], keys[-2], keys[-1]):
        expected = (keys <= query) & (keys > query - window)
        if not torch.equal(mask.sees(zero, zero, query, keys).expand(context), expected):
            raise LoadError("its attention is neither causal nor a sliding window")
    return 0 if window == context else window
