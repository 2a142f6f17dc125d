"""Sends a family to the transformers fallback, whether or not it is native."""

from trireme.models.families.registry import FAMILIES, Family, NotNative


def use_fallback(monkeypatch, model_type):
    """It holds only in this process. For a server, use a family that is not native, such as jetmoe or apertus."""

    def decline(config):
        raise NotNative("a test's setting")

    monkeypatch.setitem(FAMILIES, model_type, Family(model_type, decline))
