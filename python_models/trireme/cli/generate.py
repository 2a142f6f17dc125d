"""trireme generate."""

import json
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from trireme.cli.flags import GrpcPort, Hostname, Name
from trireme.config.errors import RequestError
from trireme.config.limits import IMAGE_BYTES
from trireme.config.options import DEFAULT_NAME
from trireme.repository.address import Address


def generate(
    prompt: Annotated[str, typer.Argument(help="The text to continue, or with --chat the user's message.")],
    chat: Annotated[bool, typer.Option("--chat", help="Apply the model's chat template.")] = False,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="A picture to go before the prompt; may be repeated.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens to generate.")] = 128,
    temperature: Annotated[float | None, typer.Option(help="0 is greedy. Default: the server's.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Sample among the likeliest tokens with this mass.")] = None,
    seed: Annotated[int | None, typer.Option(help="The same seed gives the same sample.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="A stop string; may be repeated.")] = None,
    hostname: Hostname = "127.0.0.1",
    grpc_port: GrpcPort = 8001,
    name: Name = DEFAULT_NAME,
) -> None:
    """Stream an answer from a running server."""
    from trireme.client import Client
    from trireme.config.request import SamplingParams
    from trireme.config.sampling_defaults import SamplingDefaults

    images = tuple(map(_read_image, image or ()))
    sampling = SamplingDefaults(temperature=temperature, top_p=top_p)
    params = SamplingParams(
        text_input=None if chat else prompt,
        messages=json.dumps([{"role": "user", "content": prompt}]) if chat else None,
        images=images,
        max_tokens=max_tokens,
        seed=seed,
        stop_words=tuple(stop or ()),
        stream=True,
        **sampling.given(),
    )
    with closing(Client(str(Address(hostname, grpc_port)), name)) as client:
        for output in client.generate(params, unset=vars(sampling).keys() - sampling.given().keys()):
            print(output.text, end="", flush=True)
    print()


def _read_image(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(IMAGE_BYTES + 1)
    except OSError as error:
        raise RequestError(f"Cannot read --image {path} ({error.strerror}). Give a local file.") from None
    if len(data) > IMAGE_BYTES:
        raise RequestError(f"--image {path} may have {IMAGE_BYTES} bytes, and has more. Scale it down.")
    return data
