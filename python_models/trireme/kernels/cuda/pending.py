"""Puts off an addition to the residual stream, so that the next norm can make it on its way."""

from collections.abc import Callable
from typing import Self

from torch import Tensor
from torch.fx.node import map_aggregate


class PendingSum(Tensor):
    """value + addend, not yet computed. Any use of it but the fused norm's computes it first."""

    value: Tensor
    addend: Tensor | None  # None once it has been added to `value`.

    @classmethod
    def of(cls, value: Tensor, addend: Tensor) -> Self:
        pending = value.as_subclass(cls)
        pending.value = value
        pending.addend = computed(addend)
        return pending

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        def plain(argument: object) -> object:
            return computed(argument) if isinstance(argument, Tensor) else argument

        args, kwargs = map_aggregate((args, kwargs or {}), plain)  # type: ignore[type-var, arg-type]
        return function(*args, **kwargs)


def computed(x: Tensor) -> Tensor:
    """x as an ordinary tensor."""
    if not isinstance(x, PendingSum):
        return x
    if x.addend is not None:
        x.value = x.value + x.addend
        x.addend = None
    return x.value
