"""Takes the images out of a chat in OpenAI's form, as the ensemble wants them beside its `messages`."""

from dataclasses import replace
from typing import Any

from trireme.config.request import SamplingParams
from trireme.gateway.dialects.validators import TEXT_AND_IMAGES
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import as_json
from trireme.gateway.media.load import load_images
from trireme.gateway.service import Service

Message = dict[str, Any]


async def with_chat(service: Service, params: SamplingParams, messages: list[Message]) -> SamplingParams:
    """Sets `messages` and `images`."""
    messages, urls = _take_images(messages)
    return replace(params, messages=as_json(messages), images=await load_images(service, urls))


def _take_images(messages: list[Message]) -> tuple[list[Message], list[str]]:
    """The chat with a bare part in each image's place, and the images' URLs. The `tokenizer` model checks the rest."""
    messages = list(messages)
    urls = []
    for index, message in enumerate(messages):
        if not isinstance(message.get("content"), list):
            continue
        parts = list(message["content"])
        for place, part in enumerate(parts):
            if isinstance(part, dict) and not _is_text(part):
                urls.append(_image_url(part, where=f"messages.{index}.content.{place}"))
                parts[place] = {"type": "image"}
        messages[index] = message | {"content": parts}
    return messages, urls


def _is_text(part: dict[str, Any]) -> bool:
    """Clients give text several types, or none."""
    if part.get("type") in ("image_url", "image", "input_image"):
        return False
    return part.get("type") == "text" or isinstance(part.get("text", part.get("refusal")), str)


def _image_url(part: dict[str, Any], where: str) -> str:
    """`detail` has no effect, as the model's own processor chooses the size."""
    type = part.get("type") or ("image_url" if "image_url" in part else None)  # As in vLLM.
    if type != "image_url":
        cause = f"The type {str(type)[:50]!r} is not supported" if type else "It has no type"
        raise GatewayError("validation", f"{where}: {cause}. {TEXT_AND_IMAGES}. Use text or image_url.")
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str):
        raise GatewayError("validation", f'{where}: It has no URL. Add "image_url": {{"url": "data:image/png;…"}}.')
    return url
