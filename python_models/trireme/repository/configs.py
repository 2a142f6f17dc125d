"""Writes a Triton model repository for a checkpoint.

It has five models: the ensemble, its three steps, and a unary model that calls the ensemble and joins its responses.
With --allow-adapter-updates, a sixth loads and unloads adapters.
"""

from collections.abc import Mapping
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from trireme.config.errors import LoadError
from trireme.config.options import DEFAULT_NAME, FORMAT_VERSION, model_name
from trireme.config.request import ADAPTER_INPUTS, ADAPTER_OUTPUTS, INPUTS, OUTPUTS, tensor_of
from trireme.config.tensor import Tensor
from trireme.preflight.setup import Setup
from trireme.repository.update import update

_HEADER = "# Written by `trireme build`"
_INPUTS = {name: tensor_of(entry) for name, entry in INPUTS.items()}
_REQUEST = {"request": Tensor("UINT8", "The tokenized request.", many=True)}
_PROGRESS = {"progress": Tensor("UINT8", "New tokens, or a heartbeat.", many=True)}
# The ensemble's steps in order, with their inputs and outputs.
_STEPS = {"tokenizer": (_INPUTS, _REQUEST), "llm": (_REQUEST, _PROGRESS), "detokenizer": (_PROGRESS, OUTPUTS)}


def write_repository(setup: Setup, output: Path, ensemble: str = DEFAULT_NAME) -> None:
    """Leaves other models in `output` alone, and refuses to overwrite one that Trireme did not write.

    A file that would stay the same is not touched, because Triton reloads a model whose folder has a newer time.
    """
    files = repository_files(setup, ensemble)
    try:
        for name in files:
            path = output / name
            if path.name == "config.pbtxt" and path.exists() and not _is_ours(path):
                raise LoadError(f"{path} is another model's. Move that model, or choose another --output.")
        outdated = _older_than_checkpoint(setup, output, ensemble)
        changed = {name: text for name, text in files.items() if name in outdated or not _holds(output / name, text)}
        adapters = output / model_name(ensemble, "adapters")
        is_stale = not setup.options.allow_adapter_updates and _is_adapters_model(adapters)
        if changed or is_stale:
            update(output, ensemble, changed, removed=[adapters.name] if is_stale else [])
    except OSError as error:
        raise LoadError(f"Cannot write {error.filename}: {error.strerror}. Choose another --output.") from None


def repository_files(setup: Setup, ensemble: str) -> dict[str, str]:
    """The text of each file, by its path in the repository."""
    spec = setup.spec
    header = (
        f"{_HEADER} from the config of a {spec.family} model with {spec.vocab_size} tokens and a context of\n"
        f"# {spec.context}. To change it, build again with other flags.\n"
    )
    files = {
        f"{config.name}/config.pbtxt": header + text_format.MessageToString(config, use_short_repeated_primitives=True)
        for config in _configs(setup, ensemble)
    }
    callers = ("unary", "adapters") if setup.options.allow_adapter_updates else ("unary",)
    for part in (*_STEPS, *callers):
        files[f"{model_name(ensemble, part)}/1/model.py"] = f"from trireme.backend.{part} import TritonPythonModel\n"
        # Python would make a folder of this name as the model loads, and Triton would take that for a change.
        files[f"{model_name(ensemble, part)}/1/__pycache__"] = ""
    files[f"{ensemble}/1/.keep"] = ""  # Triton wants a version folder, and git keeps no empty one.
    return files


def _older_than_checkpoint(setup: Setup, output: Path, ensemble: str) -> set[str]:
    """The steps' model.py files that must be written again, for Triton to load a checkpoint that was saved anew."""
    bundle = setup.bundle
    times = [source.changed_at() for source in filter(None, (bundle.base, bundle.adapter, *bundle.named.values()))]
    times += [file.stat().st_ctime_ns for file in setup.tokenizer_files]
    if (template := setup.options.chat_template) and "{" not in template:
        times.append(Path(template).stat().st_ctime_ns)
    names = [f"{model_name(ensemble, step)}/1/model.py" for step in _STEPS]
    return {name for name in names if (output / name).exists() and (output / name).stat().st_mtime_ns < max(times)}


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _is_ours(config: Path) -> bool:
    return config.read_bytes().startswith(_HEADER.encode())


def _is_adapters_model(folder: Path) -> bool:
    """Not someone else's model of that name, nor an ensemble that was built with it as its --name."""
    return (folder / "1/model.py").exists() and (folder / "config.pbtxt").exists() and _is_ours(folder / "config.pbtxt")


def _configs(setup: Setup, name: str) -> list[pb.ModelConfig]:
    ensemble = _config(name, _INPUTS, OUTPUTS)
    ensemble.platform = "ensemble"
    configs = [ensemble]
    for part, (inputs, outputs) in _STEPS.items():
        config = _config(model_name(name, part), inputs, outputs)
        instances = setup.options.detokenizer_count if part == "detokenizer" else None
        _use_python_backend(config, setup.options.to_parameters(), instances or 1)
        if part == "tokenizer":
            _spell_out_batch(config, -1)  # An ensemble requires -1 for a step's batch dimension.
        else:
            config.model_transaction_policy.decoupled = True
        configs.append(config)
        step = ensemble.ensemble_scheduling.step.add(model_name=config.name, model_version=-1)
        step.input_map.update({tensor: tensor for tensor in inputs})
        step.output_map.update({tensor: tensor for tensor in outputs})
    unary = _config(model_name(name, "unary"), _INPUTS, OUTPUTS)
    of_caller = {"format_version": str(FORMAT_VERSION), "ensemble": ensemble.name}
    _use_python_backend(unary, of_caller)
    _spell_out_batch(unary, 1)
    configs.append(unary)
    if setup.options.allow_adapter_updates:
        adapters = _config(model_name(name, "adapters"), ADAPTER_INPUTS, ADAPTER_OUTPUTS)
        _use_python_backend(adapters, of_caller)
        adapters.max_batch_size = 0
        configs.append(adapters)
    return configs


def _config(name: str, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> pb.ModelConfig:
    # A batch dimension of 1, as TensorRT-LLM's clients send. The engine does the batching across requests.
    config = pb.ModelConfig(name=name, max_batch_size=1)
    for entries, tensors in ((config.input, inputs), (config.output, outputs)):
        for tensor_name, tensor in tensors.items():
            entries.add(name=tensor_name, data_type=f"TYPE_{tensor.datatype}", dims=[-1 if tensor.many else 1])
    for entry in config.input:
        entry.optional = entry.name in _INPUTS or entry.name == "lora_path"
    return config


def _use_python_backend(config: pb.ModelConfig, parameters: Mapping[str, str], instances: int = 1) -> None:
    config.backend = "python"
    # On the CPU, even for `llm`: its engine processes pick their own GPUs.
    config.instance_group.add(count=instances, kind=pb.ModelInstanceGroup.KIND_CPU)
    for name, value in parameters.items():
        config.parameters[name].string_value = value


def _spell_out_batch(config: pb.ModelConfig, size: int) -> None:
    """Turns Triton's batching off, and puts the batch dimension into each tensor's shape instead.

    With batching on, Triton itself refuses a request whose only input is misspelt, before we can name the typo.
    """
    config.max_batch_size = 0
    for tensor in (*config.input, *config.output):
        tensor.dims.insert(0, size)
