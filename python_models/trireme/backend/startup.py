"""What each Triton model does in initialize(): it sets up logging, and reads its settings from config.pbtxt."""

import gc
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
import triton_python_backend_utils as pb_utils

from trireme.config.errors import LoadError, TriremeError
from trireme.config.options import LOG_MARK, MODEL_PROCESS, ModelOptions

log = logging.getLogger("trireme")

_YOUNG_OBJECTS = 50_000  # Between garbage collections. One message of tokens has thousands, and no cycles.
InitializeArgs = dict[str, str]  # What Triton passes to initialize().


class _Parameter(msgspec.Struct):
    string_value: str


class _Output(msgspec.Struct):
    name: str


class _InstanceGroup(msgspec.Struct):
    name: str
    count: int
    gpus: list[int] = []


class _ModelConfig(msgspec.Struct):
    """The part of config.pbtxt that the models read. Triton hands it over as JSON."""

    parameters: dict[str, _Parameter] = {}
    output: list[_Output] = []
    instance_group: list[_InstanceGroup] = []


@contextmanager
def starting(args: InitializeArgs) -> Iterator[None]:
    """Wraps a model's start. A failure is logged in one line, before Triton buries it in a traceback.

    `trireme serve` reads this log. It learns each model's process id there, and takes an ERROR for the user's mistake
    and a CRITICAL for a fault.
    """
    _set_up_logging()
    log.info(MODEL_PROCESS, args["model_name"], os.getpid())
    _unlink_shared_memory()
    try:
        yield
    except TriremeError as error:
        log.log(logging.ERROR if isinstance(error, LoadError) else logging.CRITICAL, "%s", error)
        raise pb_utils.TritonModelException(str(error)) from None
    gc.freeze()  # Or a full collection would walk every imported module while streams wait.
    gc.set_threshold(_YOUNG_OBJECTS)


def config_parameters(args: InitializeArgs) -> dict[str, str]:
    config = msgspec.json.decode(args["model_config"], type=_ModelConfig)
    return {name: parameter.string_value for name, parameter in config.parameters.items()}


def declared_outputs(args: InitializeArgs) -> list[str]:
    return [output.name for output in msgspec.json.decode(args["model_config"], type=_ModelConfig).output]


def model_options(args: InitializeArgs) -> ModelOptions:
    return ModelOptions.from_parameters(config_parameters(args))


def require_one_instance(args: InitializeArgs) -> None:
    """For `llm`. Each instance would be an engine, and an adapter, a query or a limit would reach only one of them."""
    groups = msgspec.json.decode(args["model_config"], type=_ModelConfig).instance_group
    count = sum(group.count * max(len(group.gpus), 1) for group in groups)
    # If only the instance group has changed, Triton adds instances to the running model, with its old config.
    is_first = args["model_instance_name"] in (groups[0].name, f"{groups[0].name}_0")
    if count > 1 or not is_first:
        raise LoadError(
            f"The model {args['model_name']} must have one instance: its engine batches all requests, and holds the "
            "cache and the adapters. Give its instance_group count 1 and KIND_CPU. For more GPUs use --num-shard, "
            "and for a second engine build another repository with its own --name."
        )


class _Escaping(logging.Formatter):
    """`trireme serve` obeys the lines that begin with LOG_MARK, and a message may quote a client's text."""

    def format(self, record: logging.LogRecord) -> str:
        lines = super().format(record).split("\n")
        return "\n  ".join("".join(each if each.isprintable() else repr(each)[1:-1] for each in line) for line in lines)


def _set_up_logging() -> None:
    if log.handlers:
        return
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_Escaping(f"{LOG_MARK} %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False


def _unlink_shared_memory() -> None:
    """Removes the name of the region that this process shares with tritonserver. Both have mapped it by now.

    Without a name, no other user can open it, and it cannot outlive a server that is killed.
    """
    mapped = Path("/proc/self/maps").read_text(errors="replace")
    arguments = Path("/proc/self/cmdline").read_text(errors="replace").split("\0")[1:]
    for argument in arguments:  # One of them is the region's name.
        region = f"/dev/shm/{argument.lstrip('/')}"
        if f" {region}\n" in mapped:
            with suppress(OSError):
                os.unlink(region)
