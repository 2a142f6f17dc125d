"""OpenAI's /v1/models, and the meaning of a request's `model`: the base model or one of its LoRA adapters."""

from pathlib import PurePath

from fastapi import Response
from msgspec import Struct

from trireme.gateway.errors import GatewayError
from trireme.gateway.http import json_response
from trireme.gateway.service import Service

# These mean the base model. huggingface_hub sends "dummy" when it is given only an address.
_BASE_NAMES = ("", "tgi", "dummy")


class Model(Struct):
    id: str
    object: str = "model"
    created: int = 0
    owned_by: str = "trireme"


class ModelList(Struct):
    object: str
    data: list[Model]


async def list_models(service: Service) -> Response:
    status = await service.ensemble.status()
    ids = dict.fromkeys([status.model_id, *status.limits.adapters])
    return json_response(ModelList("list", [Model(id) for id in ids]))


async def retrieve_model(service: Service, name: str) -> Response:
    status = await service.ensemble.status()
    return json_response(Model(await adapter_id(service, name) or status.model_id))


async def adapter_id(service: Service, model: str) -> str:
    """The adapter that `model` names, or "" for the base model."""
    # If the cached status does not know the name, Triton may have loaded another model since.
    for get_status in (service.ensemble.cached_status, service.ensemble.status):
        status = await get_status()
        if model in status.limits.adapters:
            return model
        if model in (*_BASE_NAMES, service.settings.name) or PurePath(model).name == PurePath(status.model_id).name:
            return ""
    known = ", ".join(["tgi", status.model_id, *status.limits.adapters])
    raise GatewayError("not_found", f"There is no model {model[:100]!r}. Use one of: {known}.")
