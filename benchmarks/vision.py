"""Measures a vision model on photographs: throughput beside its peers, other streams' pauses, and refusals.

No picture is sent twice, so no side gains from a cache.
"""

import argparse
import base64
import io
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from importlib.metadata import distribution
from itertools import count, pairwise
from pathlib import Path
from statistics import median
from typing import Any

import openai
import servers
import torch
import transformers
from PIL import Image, ImageDraw

from trireme.host import available_cores

# Among scikit-image's samples. All are in landscape, so transformers' batch needs little padding.
PHOTOGRAPHS = ("chelsea.png", "coffee.png", "rocket.jpg", "motorcycle_left.png")
QUESTION = "Describe this picture in detail."
_numbers = count()

# Answers one request for each picture, all at once. Returns the tokens of the first prompt.
Side = Callable[[list[bytes]], int]


def new_picture() -> bytes:
    number = next(_numbers)
    name = PHOTOGRAPHS[number % len(PHOTOGRAPHS)]
    picture = Image.open(str(distribution("scikit-image").locate_file(f"skimage/data/{name}"))).convert("RGB")
    ImageDraw.Draw(picture).text((5, 5), str(number))
    return encoded(picture, "JPEG")


def encoded(picture: Image.Image, format: str) -> bytes:
    file = io.BytesIO()
    picture.save(file, format)
    return file.getvalue()


def client_of(url: str) -> openai.OpenAI:
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", timeout=3600, max_retries=0)


def ask(client: openai.OpenAI, content: Any, tokens: int, stream: bool = False) -> Any:
    create: Any = client.chat.completions.create
    messages = [{"role": "user", "content": content}]
    more = {"ignore_eos": True}
    return create(model="tgi", messages=messages, max_tokens=tokens, temperature=0, stream=stream, extra_body=more)


def about(picture: bytes) -> list[dict[str, Any]]:
    url = f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]


def on_server(client: openai.OpenAI, tokens: int, pictures: list[bytes]) -> int:
    with ThreadPoolExecutor(len(pictures)) as clients:
        replies = list(clients.map(lambda picture: ask(client, about(picture), tokens), pictures))
    assert all(reply.usage.completion_tokens == tokens for reply in replies)
    return int(replies[0].usage.prompt_tokens)


def transformers_sides(model_id: str, tokens: int) -> dict[str, Side]:
    auto: Any = transformers
    processor = auto.AutoProcessor.from_pretrained(model_id, padding_side="left")
    model = auto.AutoModelForImageTextToText.from_pretrained(model_id, dtype=torch.bfloat16)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(chat, add_generation_prompt=True)

    def in_one_batch(pictures: list[bytes]) -> int:
        images = [[Image.open(io.BytesIO(picture))] for picture in pictures]
        inputs = processor(text=[prompt] * len(images), images=images, padding=True, return_tensors="pt")
        model.generate(**inputs, max_new_tokens=tokens, min_new_tokens=tokens, do_sample=False)
        return int(inputs.attention_mask[0].sum())

    def one_by_one(pictures: list[bytes]) -> int:
        lengths = [in_one_batch([picture]) for picture in pictures]
        return lengths[0]

    return {"transformers, one batch": in_one_batch, "transformers, one by one": one_by_one}


def compare(sides: dict[str, Side], clients: int, tokens: int, repeats: int) -> None:
    """The sides take turns, so that the machine's moods reach all of them."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for side in sides.values():
        side([new_picture()])
    for _ in range(repeats):
        for name, side in sides.items():
            pictures = [new_picture() for _ in range(clients)]
            began = time.monotonic()
            prompt_tokens = side(pictures)
            seconds[name].append(time.monotonic() - began)
            print(f"{name}: {seconds[name][-1]:.1f} s, with prompts of {prompt_tokens} tokens", flush=True)
    print("\n| | Seconds | Tokens/s | Trireme's lead |\n| --- | --- | --- | --- |")
    for name, own in seconds.items():
        lead = median(own) / median(seconds["Trireme"])
        print(f"| {name} | {median(own):.1f} | {clients * tokens / median(own):.1f} | {lead:.2f} |")


def pauses(client: openai.OpenAI, content: Any) -> list[float]:
    """Between the pieces of a stream of text, while a request with this content is served."""
    arrivals = []
    with ask(client, "Count from one to a thousand.", 4000, stream=True) as stream, ThreadPoolExecutor(1) as other:
        pieces: Iterator[Any] = iter(stream)
        next(pieces)
        request = other.submit(ask, client, content, 1)
        while not request.done():
            next(pieces)
            arrivals.append(time.monotonic())
        request.result()
    return [later - earlier for earlier, later in pairwise(arrivals)]


def report_pauses(client: openai.OpenAI, repeats: int) -> None:
    contents: dict[str, Callable[[], Any]] = {
        "a picture": lambda: about(new_picture()),
        "a text of about as many tokens": lambda: f"{next(_numbers)}" + " row" * 870,
    }
    for name, content in contents.items():
        longest = [max(pauses(client, content())) for _ in range(repeats)]
        print(f"A stream's longest pause beside {name}: {1000 * median(longest):.0f} ms")


def report_refusals(client: openai.OpenAI, clients: int) -> None:
    bad = {
        "A truncated file": new_picture()[:9000],
        "A file that is no picture": b"%PDF-1.7",
        "A billion pixels": encoded(Image.new("1", (40_000, 25_000)), "PNG"),
    }
    with ThreadPoolExecutor(1) as others:
        load = others.submit(on_server, client, 1, [new_picture() for _ in range(clients)])
        waits: dict[str, list[float]] = {name: [] for name in bad}
        while not load.done():
            for name, file in bad.items():
                began = time.monotonic()
                with suppress(openai.BadRequestError):
                    ask(client, about(file), 1)
                    raise SystemExit(f"{name} was not refused.")
                waits[name].append(time.monotonic() - began)
            time.sleep(0.5)
        load.result()
    for name, own in waits.items():
        print(f"{name} gets its 400 within {1000 * max(own):.0f} ms, in {len(own)} tries beside {clients} requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=("throughput", "pauses", "refusals"))
    parser.add_argument("--model-id", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--llama-cpp", type=Path, help="A built tree. It needs --gguf and --mmproj.")
    parser.add_argument("--gguf")
    parser.add_argument("--mmproj")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=64, help="In each answer.")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    clients, tokens = arguments.clients, arguments.tokens

    with ExitStack() as stack:
        ours = client_of(stack.enter_context(servers.trireme("--model-id", arguments.model_id)).gateway)
        if "throughput" in arguments.parts:
            sides: dict[str, Side] = {"Trireme": partial(on_server, ours, tokens)}
            sides |= transformers_sides(arguments.model_id, tokens)
            if arguments.llama_cpp:
                command = [str(arguments.llama_cpp / "build/bin/llama-server"), "-m", arguments.gguf]
                command += ["--mmproj", arguments.mmproj, "-t", str(available_cores()), "-np", str(clients)]
                command += ["-c", str(2048 * clients), "-fa", "on", "-ub", "1024", "--cache-ram", "0"]
                peer = stack.enter_context(servers.peer(command))
                sides["llama.cpp"] = partial(on_server, client_of(f"http://{peer.address}"), tokens)
            compare(sides, clients, tokens, arguments.repeats)
        if "pauses" in arguments.parts:
            report_pauses(ours, arguments.repeats)
        if "refusals" in arguments.parts:
            report_refusals(ours, clients)


if __name__ == "__main__":
    main()
