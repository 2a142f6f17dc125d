"""Encodes the images that running sequences will need next, in turns that take a share of each step's budget."""

import logging
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from torch import Tensor

from trireme import host
from trireme.config.images import PromptImage
from trireme.engine.images.cache import EncoderCache
from trireme.engine.images.turns import Turns
from trireme.engine.messages import Update
from trireme.models.vision.spec import Processed, VisionSpec
from trireme.scheduler.images import SequenceImages
from trireme.scheduler.scheduler import Scheduler
from trireme.scheduler.sequence import Sequence

if TYPE_CHECKING:
    from trireme.models.vision.tower import Tower

log = logging.getLogger(__name__)

_IMAGES_AHEAD = 2  # Of each sequence, so many of its next images are encoded and kept.
_CORES_FOR_A_PREPROCESSOR = 8  # A GPU encodes images faster than one core scales them.
_MOST_PREPROCESSORS = 4
_IDLE_SECONDS = 0.01  # How long an engine with nothing to compute waits for pixels, before it looks for new requests.


@dataclass
class _Task:
    image: PromptImage
    sequence_id: str  # Of the oldest that needs it.
    processed: Future[Processed] | None = None
    features: Future[Tensor] | None = None  # Set once the tower has begun.


class ImageEncoder:
    def __init__(self, tower: "Tower", spec: VisionSpec, scheduler: Scheduler, token_cost: int) -> None:
        """`token_cost` is about how many multiplications the text model makes for a token."""
        self.refused_adapters: Collection[str] = ()  # The ids of those that change the tower, which all share.
        self.encoded = 0  # Images, since this engine started.
        self._tower = tower
        self._spec = spec
        self._scheduler = scheduler
        self._token_cost = token_cost
        self._cache = EncoderCache()
        self._turns = Turns[Tensor]()
        threads = min(max(host.available_cores() // _CORES_FOR_A_PREPROCESSOR, 1), _MOST_PREPROCESSORS)
        self._preprocessor = ThreadPoolExecutor(threads)
        self._most_preprocessed = 1 + threads  # Images whose pixels are held at once.
        self._tasks: dict[bytes, _Task] = {}  # By digest, in the order in which they came to be needed.
        self._needed: set[bytes] = set()
        self._failures: list[Update] = []
        self._sequence_ids: set[str] = set()  # Of the live ones that have images.

    @property
    def is_in_use(self) -> bool:
        return bool(self._sequence_ids)

    def add(self, sequence: Sequence) -> bool:
        """For a new sequence that has images. If it cannot be served, this returns False and notes the failure."""
        self._sequence_ids.add(sequence.id)
        images = sequence.request.images
        is_bidirectional = self._spec.bidirectional != "none"
        sequence.images = SequenceImages(images, self._cache.features, is_bidirectional, bool(self._spec.rope))
        longest_run = max(run.stop - run.start for image in images for run in image.runs)
        if sequence.request.params.adapter_id in self.refused_adapters:
            refusal = (
                "This adapter changes the vision tower, which all adapters share, so it takes no images. "
                "Serve it alone, as --model-id."
            )
        elif is_bidirectional and not self._scheduler.cache.can_hold_chunk(len(sequence.tokens), longest_run):
            refusal = (
                f"An image's {longest_run} tokens must be computed together, and the cache has no room for them "
                "beside its sliding window. Start the server with a higher --max-batch-total-tokens."
            )
        else:
            return True
        self._failures.append(Update(sequence.id, error=refusal, mistake=True))
        return False

    def remove(self, id: str) -> None:
        """For a sequence that has left the scheduler."""
        if id in self._sequence_ids:
            self._sequence_ids.remove(id)
            self.plan()

    def take_failures(self) -> list[Update]:
        failures, self._failures = self._failures, []
        return failures

    def plan(self) -> str:
        """Finds the images to encode. Returns the id of the sequence whose image is next, if there is one."""
        wanted: dict[bytes, _Task] = {}
        self._needed = set()
        for sequence in self._scheduler.running.values():
            upcoming = sequence.images.remaining(sequence.computed)[:_IMAGES_AHEAD] if sequence.images else ()
            for image in upcoming:
                self._needed.add(image.digest)
                if not self._cache.use(image.digest):
                    wanted.setdefault(image.digest, _Task(image, sequence.id))
                    break
        for digest in [digest for digest in self._tasks if digest not in wanted]:
            self._drop(self._tasks.pop(digest))
        for digest, task in wanted.items():
            self._tasks.setdefault(digest, task).sequence_id = task.sequence_id
        return next((task.sequence_id for task in self._tasks.values()), "")

    def take_turn(self, is_idle: bool, is_alone: bool) -> int:
        """Works on the next image that plan() found. Returns how many tokens of the step's budget that was worth.

        If the turn `is_alone`, no work on any image outlasts it, so that a crash is blamed on the right request.
        """
        for each in islice(self._tasks.values(), 1 if is_alone else self._most_preprocessed):
            each.processed = each.processed or self._preprocessor.submit(self._tower.preprocess, each.image.data)
        task = next(iter(self._tasks.values()))
        assert task.processed
        patience = _IDLE_SECONDS if is_idle else 0
        if not wait([task.processed], None if is_alone else patience).done:
            return 0
        if error := task.processed.exception():
            self._fail(task, error)
            return 0
        task.features = task.features or self._turns.begin(partial(self._tower.encode, task.processed.result()))
        budget = self._scheduler.token_budget
        tokens = max(budget // 2, 1) if self._scheduler.can_prefill else budget
        spent = self._turns.give(tokens * self._token_cost)
        if task.features.done():
            self._finish(task, task.features)
        return min(spent // self._token_cost, tokens)

    def _drop(self, task: _Task) -> None:
        if task.features:
            self._turns.abandon()
        elif task.processed:
            task.processed.cancel()

    def _finish(self, task: _Task, features: Future[Tensor]) -> None:
        if error := features.exception():
            return self._fail(task, error)
        if (rows := len(features.result())) != task.image.tokens:
            mismatch = f"the tower gives {rows} rows for {task.image.tokens} tokens"
            return self._fail(task, ValueError(f"{mismatch}; check that its config and its processor belong together"))
        del self._tasks[task.image.digest]
        self._cache.add(task.image.digest, features.result(), self._needed)
        self.encoded += 1

    def _fail(self, task: _Task, error: BaseException) -> None:
        """Any other sequence with that image tries for itself."""
        del self._tasks[task.image.digest]
        message = f"An image could not be encoded ({type(error).__name__}: {str(error)[:300]})."
        log.warning("%s", message)
        self._failures.append(Update(task.sequence_id, error=message))
