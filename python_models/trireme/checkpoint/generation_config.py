"""The sampling defaults in a checkpoint's generation_config.json, which --generation-config auto applies."""

from dataclasses import fields
from pathlib import Path

from trireme.checkpoint.bundle import Bundle
from trireme.checkpoint.config import Config
from trireme.config.errors import LoadError, RequestError
from trireme.config.request import SamplingParams
from trireme.config.sampling_defaults import SamplingDefaults


def read_sampling_defaults(bundle: Bundle) -> SamplingDefaults:
    """Those of an adapter that is served alone, if it has the file, or else those of the base."""
    for source in filter(None, (bundle.adapter, bundle.base)):
        if (path := source.folder / "generation_config.json").exists():
            return _read(path)
    return SamplingDefaults()


def notes_on_sampling_defaults(bundle: Bundle, applied: bool) -> list[str]:
    """For the start-up log and `trireme check`. A file that is not applied may be wrong without harm."""
    try:
        defaults = read_sampling_defaults(bundle)
    except LoadError:
        if applied:
            raise
        return []
    if not defaults.given():
        return []
    if applied:
        return [f"requests default to generation_config.json's {defaults}"]
    return [f"generation_config.json suggests {defaults}; --generation-config auto makes that the default"]


def _read(path: Path) -> SamplingDefaults:
    config = Config.read(path)
    values = {entry.name: config.nullable(entry.name, entry.type) for entry in fields(SamplingDefaults)}
    if values["top_k"] == -1:  # vLLM's way to say "all".
        values["top_k"] = 0
    # transformers takes a missing do_sample for false. But whoever wrote a temperature meant it, and vLLM obeys it.
    do_sample = config.nullable("do_sample", bool)
    if do_sample is False:
        values["temperature"] = 0.0
    elif do_sample and values["temperature"] is None:
        values["temperature"] = 1.0
    for name, value in values.items():
        try:
            SamplingParams.parse({name: value})
        except RequestError as error:
            raise config.error(f"{error} Fix that value, or drop --generation-config.", name) from None
    return SamplingDefaults(**values)
