"""What the sampling fields are when a request leaves them out, under --generation-config auto."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class SamplingDefaults:
    """Values for the SamplingParams of the same names. None is a field that has no value here."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def fill(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A request's fields, with a default for each that is absent or None."""
        return {**values, **{name: value for name, value in self.given().items() if values.get(name) is None}}

    def __str__(self) -> str:
        return ", ".join(f"{name} {value:g}" for name, value in self.given().items())
