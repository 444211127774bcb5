"""Compiles the mock card, and gives the environment in which a process loads it in place of CUDA."""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = [HERE / "card.c", HERE / "nccl.c"]
LIBRARY = "libcuda.so.1"  # the name under which Triton and PyTorch look for the driver

_TORCH_LIBRARIES = ("libtorch_cuda.so", "libc10_cuda.so", "libtorch_python.so", "libcaffe2_nvrtc.so")
_CUDA_FUNCTION = re.compile(r"\b(?:__cuda|cuda[A-Z]|cu(?!File)[A-Z]|cublas|nccl)\w+")
_NEEDS_NO_CARD = re.compile(r"Get(ErrorString|ErrorName|Version)$|ncclGetLastError")


class Unavailable(Exception):
    """This machine cannot build the mock card. The message says why."""


def environment(values: bool) -> dict[str, str]:
    """The variables that put a process, and its children, on the mock card."""
    library = _library()
    folder = library.parent
    search_path = [HERE / "startup", HERE.parent.parent, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "LD_PRELOAD": str(library),
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "MOCK_GPU": str(library),
        "MOCK_GPU_VALUES": str(int(values)),
        "MOCK_GPU_COUNT": os.environ.get("MOCK_GPU_COUNT", "8"),
        "MOCK_GPU_MAIL": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        # What is tuned on the mock must never reach a real card's caches.
        "TRITON_CACHE_DIR": str(folder.parent / "triton"),
        "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
        "PYTORCH_KERNEL_CACHE_PATH": str(folder.parent),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if spec is None or not spec.submodule_search_locations:
        raise Unavailable(f"{name} is not installed")
    return Path(spec.submodule_search_locations[0])


def _library() -> Path:
    if sys.platform != "linux":
        raise Unavailable("it needs Linux")
    for tool in ("gcc", "nm"):
        if shutil.which(tool) is None:
            raise Unavailable(f"{tool} is not installed")
    torch = _package("torch")
    linked = [torch / "lib" / name for name in _TORCH_LIBRARIES]
    headers = torch.parent / "nvidia/cu13/include"
    if not all(path.exists() for path in (*linked, headers / "driver_types.h")):
        raise Unavailable("it needs PyTorch's build for CUDA 13")

    inputs = [*SOURCES, HERE / "mock.h", Path(__file__), torch / "version.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in inputs)).hexdigest()[:12]
    library = Path(tempfile.gettempdir(), f"funcpar-mock-gpu-{os.getuid()}", digest, LIBRARY)
    if not library.exists():
        # The runtime's headers include `crt/`, which only Triton ships.
        _compile(library, linked, [headers, _package("triton") / "backends/nvidia/include"])
    return library


def _compile(library: Path, linked: list[Path], headers: list[Path]) -> None:
    """Adds a function that does nothing for each that PyTorch links. They are weak, so ours win."""
    listing = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *linked], text=True)
    names = {word.partition("@")[0] for word in listing.split()}
    names = {name for name in names if _CUDA_FUNCTION.fullmatch(name) and not _NEEDS_NO_CARD.search(name)}
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
        rest, built = Path(scratch, "rest.c"), Path(scratch, LIBRARY)
        rest.write_text(
            "".join(f"__attribute__((weak)) int {name}(void) {{ return 0; }}\n" for name in names)
        )
        flags = ["-O2", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{LIBRARY}", *(f"-I{x}" for x in headers)]
        subprocess.run(["gcc", *flags, *SOURCES, rest, "-o", built, "-ldl"], check=True)
        built.rename(library)  # another process may be building it too
