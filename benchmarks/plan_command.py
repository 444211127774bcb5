"""Times `funcpar plan` from the shell, with Python's start, and keeps the tables that it prints.

    python benchmarks/plan_command.py

Llama-3-8B's repository is gated, so its config is written here. GPT-2's comes from the hub.
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import transformers
from measuring import write_results

LLAMA_3_8B = transformers.LlamaConfig(
    vocab_size=128256, intermediate_size=14336, num_key_value_heads=8, max_position_embeddings=8192
)
CASES = {
    "gpt2": "openai-community/gpt2 --hardware h100 --devices 1,8,64 --batch 512 --sequence 1024",
    "llama-8b": "./Llama-3-8B --hardware h100 --devices 8,16,64 --batch 64 --sequence 4096",
}


def run(arguments: str, folder: str) -> dict[str, Any]:
    started = time.perf_counter()
    command = [sys.executable, "-m", "funcpar", "plan", *arguments.split()]
    printed = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
    seconds = time.perf_counter() - started
    print(f"{printed}\n{seconds:.1f} s\n")
    return {"command": f"funcpar plan {arguments}", "seconds": seconds, "printed": printed.splitlines()}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        LLAMA_3_8B.save_pretrained(Path(folder, "Llama-3-8B"))
        write_results("plan_command", {name: run(arguments, folder) for name, arguments in CASES.items()})


if __name__ == "__main__":
    main()
