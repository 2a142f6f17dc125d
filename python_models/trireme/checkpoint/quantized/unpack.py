"""Reads rows of each stored format as Codes. No weight changes its value."""

import json
from collections.abc import Callable

import torch
from torch import Tensor

from trireme.checkpoint.headers import Stored
from trireme.checkpoint.quantized.codes import Codes
from trireme.checkpoint.quantized.formats import Quantized
from trireme.checkpoint.quantized.rounding import from_blocks
from trireme.config.errors import LoadError

_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of a word's eight outputs is.


def unpack(stored: Quantized, rows: range, view: Callable[[Stored], Tensor]) -> Codes:
    tensors = {suffix: view(member) for suffix, member in stored.members.items()}
    if stored.format in ("gptq", "awq"):
        return _gptq(stored, tensors, rows)
    if stored.format == "compressed-tensors":
        return _compressed(stored, tensors, rows)
    return (_bnb_8bit if stored.format == "bitsandbytes" else _bnb_4bit)(stored, tensors, rows)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Splits each row's int32 words, low bits first."""
    data = words.flatten().contiguous().view(torch.uint8).view(len(words), -1)
    return data if bits == 8 else torch.stack([data & 15, data >> 4], dim=-1).flatten(1)


def _outputs(words: Tensor, rows: range, bits: int, awq: bool = False) -> Tensor:
    """These rows of a matrix that is stored transposed, with several outputs in a word."""
    count = 32 // bits
    fields = _fields(words[:, rows.start // count : -(-rows.stop // count)], bits)
    if awq:
        fields = fields.unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1)
    return fields.narrow(1, rows.start % count, len(rows)).T


def _groups(stored: Quantized, index: Tensor | None, count: int) -> Tensor:
    assert stored.scheme
    if index is None or bool((index == -1).all()):
        return torch.arange(stored.shape[1]) // stored.scheme.group
    if not 0 <= int(index.min()) <= int(index.max()) < count:
        raise LoadError(f"The g_idx of {stored.name} in {stored.file} names groups that it lacks. Quantize it again.")
    return index.long()


def _gptq(stored: Quantized, tensors: dict[str, Tensor], rows: range) -> Codes:
    assert stored.scheme
    bits, awq, own = stored.scheme.bits, stored.format == "awq", slice(rows.start, rows.stop)
    values = _outputs(tensors["qweight"], rows, 4, awq) if awq else _fields(tensors["qweight"][:, own].T, bits)
    zeros, scales = _outputs(tensors["qzeros"], rows, bits, awq), tensors["scales"][:, own].T
    if stored.settings.zero_less_one and not awq:
        zeros = (zeros + 1) & (1 << bits) - 1
    groups = _groups(stored, tensors.get("g_idx"), scales.shape[1])
    return Codes(bits, values[:, : stored.shape[1]], groups, scales, zeros.to(scales.dtype))


def _compressed(stored: Quantized, tensors: dict[str, Tensor], rows: range) -> Codes:
    assert stored.scheme
    bits, own = stored.scheme.bits, slice(rows.start, rows.stop)

    def by_row(tensor: Tensor) -> Tensor:
        return tensor[own] if tensor.dim() == 2 else tensor.reshape(1, 1).expand(len(rows), 1)

    def unsigned(signed: Tensor) -> Tensor:
        return (signed.short() + (1 << bits - 1)).byte()

    packed, scales = tensors.get("weight_packed"), by_row(tensors["weight_scale"])
    values = unsigned(tensors["weight"][own]) if packed is None else _fields(packed[own], bits)[:, : stored.shape[1]]
    if (zeros := tensors.get("weight_zero_point")) is not None:
        zeros = _outputs(zeros.T, rows, bits) if zeros.dtype == torch.int32 else unsigned(by_row(zeros))
        zeros = zeros.to(scales.dtype)
    return Codes(bits, values, _groups(stored, tensors.get("weight_g_idx"), scales.shape[1]), scales, zeros)


def _bnb_8bit(stored: Quantized, tensors: dict[str, Tensor], rows: range) -> Codes:
    if "weight_format" in tensors and int(tensors["weight_format"]):
        raise LoadError(
            f"{stored.name} in {stored.file} is tiled for one kind of GPU. "
            "Save it again with a newer bitsandbytes, or use the unquantized checkpoint with --quantize int8."
        )
    own = slice(rows.start, rows.stop)
    values = tensors["weight"][own].view(torch.uint8) ^ 128
    return Codes(8, values, _groups(stored, None, 1), tensors["SCB"][own, None].float() / 127)


def _bnb_4bit(stored: Quantized, tensors: dict[str, Tensor], rows: range) -> Codes:
    try:
        state = json.loads(next(t for name, t in tensors.items() if "quant_state" in name).numpy().tobytes())
        size, shape = int(state["blocksize"]), tuple(state["shape"])
        nested = (int(state["nested_blocksize"]), state["nested_offset"]) if "weight.nested_absmax" in tensors else None
    except (ValueError, LookupError, TypeError) as error:
        raise LoadError(f"The quant_state of {stored.name} is damaged ({error!r}). Copy {stored.file} again.") from None
    if shape != stored.shape:
        raise LoadError(
            f"{stored.name} in {stored.file} has shape {list(shape)}, but config.json calls for {list(stored.shape)}. "
            "Check that the config and the weights belong together."
        )
    start, stop = rows.start * shape[1], rows.stop * shape[1]
    blocks = torch.arange(start // size, -(-stop // size))
    scales = tensors["weight.absmax"][blocks]
    if nested:
        scales = tensors["weight.nested_quant_map"][scales.int()] * tensors["weight.nested_absmax"][blocks // nested[0]]
        scales += nested[1]
    data = tensors["weight"].flatten().view(torch.uint8)[start // size * size // 2 : -(-stop // 2)]
    values = torch.stack([data >> 4, data & 15], dim=-1).flatten()
    return from_blocks(values, scales.float(), size, rows, shape[1], tensors["weight.quant_map"].float())
