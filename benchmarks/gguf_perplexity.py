"""Converts a model to GGUF with llama.cpp's tools, and has llama-perplexity and Trireme score the same files."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from comparison import llama_cpp_peer, perplexity

from trireme.config.options import DEFAULT_MODEL, ModelOptions
from trireme.preflight.check import check, fetch


def converted(tree: Path, model_id: str, folder: str) -> Path:
    source, target = fetch(ModelOptions(model_id)).bundle.base.folder, Path(folder, "BF16.gguf")
    command = [sys.executable, str(tree / "convert_hf_to_gguf.py"), str(source), "--outtype=bf16"]
    subprocess.run([*command, f"--outfile={target}"], check=True, capture_output=True)
    return target


def row(tree: Path, file: Path) -> str:
    """The file's size and its weights' in memory, and both perplexities."""
    memory = check(fetch(ModelOptions(str(file)))).memory
    assert memory
    ours, theirs = perplexity.of_trireme(str(file)), perplexity.of_llama_cpp(tree, file)
    sizes = f"file {file.stat().st_size / 1e6:.0f} MB, weights {memory.weights / 1e6:.0f} MB"
    return f"{sizes}, perplexity {ours:.3f}, llama.cpp's {theirs:.3f} ({ours / theirs - 1:+.2%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q8_0", "Q4_K_M"], help="As llama-quantize names them")
    parser.add_argument("--model-id", default=DEFAULT_MODEL, help="One whose tokenizer adds no BOS")
    parser.add_argument("--llama-cpp", type=Path, required=True, help="Its source tree, with a build in build/")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        whole = converted(arguments.llama_cpp, arguments.model_id, folder)
        for kind in arguments.types:
            file = llama_cpp_peer.quantized(arguments.llama_cpp, whole, kind, Path(folder))
            print(f"{kind}: {row(arguments.llama_cpp, file)}", flush=True)


if __name__ == "__main__":
    main()
