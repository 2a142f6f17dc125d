"""transformers' image processor. Run as a program, it tells the layouts of images: see layouts.py."""

import json
import signal
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from PIL import Image

from trireme.checkpoint.files import IMAGE_PROCESSOR_FILES, clean_view, present
from trireme.models.families import spec_in
from trireme.models.vision.spec import Processed, VisionSpec
from trireme.text.images.layout import ImageLayout

# These change only the pixels' values, and take most of the time.
_SHAPES_ONLY = {"do_rescale": False, "do_normalize": False, "resample": Image.Resampling.NEAREST}


class ImageProcessor:
    def __init__(self, spec: VisionSpec, folder: Path) -> None:
        import transformers

        transformers.logging.set_verbosity_error()
        auto: Any = transformers.AutoImageProcessor
        names = [name for name in ("config.json", *IMAGE_PROCESSOR_FILES) if present(folder / name)]
        with clean_view(folder, names) as view:
            self._processor = auto.from_pretrained(view, trust_remote_code=False, local_files_only=True)
        self._spec = spec

    def process(self, image: Image.Image, **settings: object) -> Processed:
        processed = self._processor([image], return_tensors="np", **self._spec.processor_settings, **settings)
        return dict(processed)

    def layout(self, width: int, height: int) -> ImageLayout:
        return self._spec.layout(self.process(Image.new("RGB", (width, height)), **_SHAPES_ONLY))


def _tell_layouts(model: Path, processor_folder: Path) -> None:
    """Answers each line of the standard input, until that is closed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the parent decides.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]  # It then takes a third of the memory.
    answers, sys.stdout = sys.stdout, sys.stderr
    spec = spec_in(model).vision
    assert spec
    processor = ImageProcessor(spec, processor_folder)
    for line in sys.stdin:
        try:
            answer = asdict(processor.layout(*json.loads(line)))
        except Exception as error:  # The checkpoint's settings may make it raise anything.
            answer = {"error": str(error)[:200]}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _tell_layouts(*map(Path, sys.argv[1:]))
