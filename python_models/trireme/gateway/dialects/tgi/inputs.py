"""TGI's `inputs`, in which an image is written as in Markdown: ![](URL)."""

import re
from dataclasses import replace
from functools import partial

from trireme.config import limits
from trireme.config.images import IMAGE_MARK
from trireme.config.request import SamplingParams
from trireme.gateway.errors import GatewayError
from trireme.gateway.http import reading
from trireme.gateway.media.load import load_images
from trireme.gateway.service import Service

_IMAGE = re.compile(r"!\[\]\(([^)]*)\)")


async def with_inputs(service: Service, params: SamplingParams, inputs: str) -> SamplingParams:
    """Sets `text_input` and `images`. As in TGI, all is text for a model that takes no images."""
    if "![](" not in inputs or (await service.ensemble.cached_status()).limits.image_refusal:
        return replace(params, text_input=inputs)
    text, urls = await reading(len(inputs), partial(_take_images, inputs))
    return replace(params, text_input=text, images=await load_images(service, urls))


def _take_images(inputs: str) -> tuple[str, list[str]]:
    """The text with a mark in each image's place, and the images' URLs."""
    end = inputs.rfind(")") + 1  # Past it, each opening would make the pattern search to the text's end in vain.
    pieces = _IMAGE.split(inputs[:end], maxsplit=limits.IMAGES + 1)
    texts, urls = pieces[::2], pieces[1::2]
    if len(urls) > limits.IMAGES:
        raise GatewayError("validation", f"A request may have {limits.IMAGES} images, and this has more. Send fewer.")
    return IMAGE_MARK.join(texts) + inputs[end:], urls
