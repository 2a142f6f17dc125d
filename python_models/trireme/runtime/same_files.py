"""Keeps a rank from adopting files that were replaced on disk, which would join two models' text. No torch here."""

from trireme.config.errors import LoadError
from trireme.runtime.messages import Launch, ServedAdapter


class ModelChangedError(LoadError):
    """The model's own files are not those that the server began with."""


class AdapterError(LoadError):
    """One adapter cannot be loaded, and the engine could run without it."""

    def __init__(self, adapter: ServedAdapter, cause: str) -> None:
        super().__init__(cause)
        self.id = adapter.id


def require_same_model(launch: Launch) -> None:
    for fingerprint in launch.fingerprints:
        if change := fingerprint.change():
            raise ModelChangedError(
                f"The model's files are not those that the server started with: {change}. Restart the server to serve "
                "the new ones. Put each version of a model into a folder of its own."
            )


def require_same_adapter(adapter: ServedAdapter) -> None:
    if change := adapter.files.change():
        cause = f"The files of the adapter {adapter.name!r} are not those that it was loaded from: {change}."
        raise AdapterError(adapter, f"{cause} Put each version of an adapter into a folder of its own.")
