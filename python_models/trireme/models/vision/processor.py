"""transformers' image processor. Run as a program, it tells the layouts of images: see layouts.py."""

import json
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from pathlib import Path
from typing import Any

from PIL import Image

from trireme.checkpoint.files import IMAGE_PROCESSOR_FILES, clean_view, present
from trireme.config.errors import LoadError
from trireme.models.families import spec_in
from trireme.models.vision.spec import Processed, VisionSpec
from trireme.text.images.layout import ImageLayout

# These change only the pixels' values, and take nearly all of the time.
_SHAPES_ONLY = {"do_convert_rgb": False, "do_rescale": False, "do_normalize": False, "resample": 0}
_DROPPED_NAMES = {b"Qwen2_5_VLImageProcessor": b"Qwen2VLImageProcessor"}  # Many fine-tunes still have the first.


class ImageProcessor:
    def __init__(self, spec: VisionSpec, folder: Path) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        auto: Any = transformers.AutoImageProcessor
        names = [name for name in ("config.json", *IMAGE_PROCESSOR_FILES) if present(folder / name)]
        with clean_view(folder, names) as view:
            for file in view.iterdir():
                for old, new in _DROPPED_NAMES.items():
                    file.write_bytes(file.read_bytes().replace(old, new))
            try:
                self._processor = auto.from_pretrained(view, trust_remote_code=False, local_files_only=True)
            except Exception as error:  # transformers raises many kinds, and its messages may list all of its models.
                cause = " ".join(str(error).replace(str(view), str(folder)).split())[:200]
                raise LoadError(
                    f"transformers cannot read the image processor's settings ({cause}). "
                    "Copy preprocessor_config.json from the base model."
                ) from None
        self._spec = spec

    def process(self, image: Image.Image, **settings: object) -> Processed:
        processed = self._processor([image], return_tensors="np", **self._spec.processor_settings, **settings)
        return dict(processed)

    def layout(self, width: int, height: int) -> ImageLayout:
        return self._spec.layout(self.process(Image.new("L", (width, height)), **_SHAPES_ONLY))


def _tell_layouts(model: Path, processor_folder: Path) -> None:
    """Answers each line of the standard input, until that is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # It then takes a third of the memory.
    answers, sys.stdout = sys.stdout, sys.stderr
    spec = spec_in(model).vision
    assert spec
    processor = cache(partial(ImageProcessor, spec, processor_folder))
    with suppress(LoadError):
        processor()
    for line in sys.stdin:
        print(json.dumps(_answer(processor, *json.loads(line))), file=answers, flush=True)


def _answer(processor: Callable[[], ImageProcessor], width: int, height: int) -> dict[str, Any]:
    try:
        return asdict(processor().layout(width, height))
    except LoadError as error:
        return {"error": f"The model takes no images, as {error}"}
    except Exception as error:  # The checkpoint's settings may make it raise anything.
        cause = f"The model cannot take an image of {width} x {height} pixels ({str(error)[:200]})."
        return {"error": f"{cause} Send it in another size."}


if __name__ == "__main__":
    _tell_layouts(*map(Path, sys.argv[1:]))
