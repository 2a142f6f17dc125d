"""OpenAI's /v1/models."""

from fastapi import Response
from msgspec import Struct

from trireme.gateway.catalog import Catalog
from trireme.gateway.http import json_response


class Model(Struct):
    id: str
    object: str = "model"
    created: int = 0
    owned_by: str = "trireme"


class ModelList(Struct):
    object: str
    data: list[Model]


async def list_models(catalog: Catalog) -> Response:
    return json_response(ModelList("list", [Model(id) for id in (await catalog.names()).all()]))


async def retrieve_model(catalog: Catalog, name: str) -> Response:
    names = await catalog.names()
    return json_response(Model(names.listed(await catalog.find(name))))
