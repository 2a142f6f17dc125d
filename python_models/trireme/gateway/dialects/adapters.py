"""vLLM's routes that load and unload LoRA adapters."""

from fastapi import Response
from fastapi.responses import PlainTextResponse

from trireme.config.callers import NO_ADAPTER_UPDATES, AdapterUpdate
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import Body
from trireme.gateway.service import Service


class UnloadAdapterRequest(Body):
    lora_name: str
    model: str = ""  # Its base model, where there are several.


class LoadAdapterRequest(UnloadAdapterRequest):
    lora_path: str


async def load_adapter(service: Service, request: LoadAdapterRequest) -> Response:
    await _check_allowed(service)
    name = request.lora_name
    if await service.catalog.is_taken(name):
        fix = "Unload it first if it is an adapter, or choose another lora_name."
        raise GatewayError("validation", f"The name {name[:100]!r} already means a model here. {fix}")
    await service.ensemble.update_adapters(AdapterUpdate("load", name, request.lora_path))
    return PlainTextResponse(f"The adapter {name!r} is loaded.")


async def unload_adapter(service: Service, request: UnloadAdapterRequest) -> Response:
    await _check_allowed(service)
    name = request.lora_name
    loaded = (await service.ensemble.status()).limits.adapters
    if name not in loaded:
        known = f"This model has: {', '.join(loaded) or 'none'}. For another model's adapter, set `model` too."
        raise GatewayError("not_found", f"There is no adapter {name[:100]!r}. {known}")
    await service.ensemble.update_adapters(AdapterUpdate("unload", name))
    return PlainTextResponse(f"The adapter {name!r} is unloaded.")


async def _check_allowed(service: Service) -> None:
    if not (await service.ensemble.cached_status()).allows_adapter_updates:
        raise GatewayError("not_found", NO_ADAPTER_UPDATES)
