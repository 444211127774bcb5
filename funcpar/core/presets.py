"""The figures of the hardware presets, as the fields of `Hardware`, with where each comes from.

FLOPs are for dense matrices, and a GPU's memory is what CUDA reports, which is less than the nominal.
`benchmarks/cost_model.py` fits the H100's efficiencies and latencies, and the other GPUs borrow them.
"""

import os
from typing import Any

Figures = dict[str, Any]

_GIB = 2**30
_NVIDIAS_FILES = "NVIDIA's system files in github.com/ai-dynamo/aiconfigurator"
_NOT_FITTED = "Not fitted: efficiencies and latencies follow the H100's, and the network is assumed."

_FITTED_TO_H100: Figures = {
    "launch": 2.7e-6,
    "memory_efficiency": 0.85,
    "matmul_efficiency": 0.853,
    "matmul_ramp": 180,
    "attention_efficiency": 0.79,
    "attention_ramp": 555,
    "attention_least_width": 91,
    "link_efficiency": 0.95,
    "link_latency": 1.9e-6,
    "ring_latency": 0.36e-6,
    "link_ramp": 19e-6,
    "reduce_scatter_speed": 0.89,
}
_ANY_GPU: Figures = _FITTED_TO_H100 | {
    "tile": 64,
    "attention_backward_speed": 0.85,
    "host_time": 20e-6,
    "overlap": 0.8,  # NCCL's kernels take up to 24 of an H100's 132 multiprocessors
    "node_size": 8,
    "adapters": 8,
    "network_efficiency": 0.9,
    "network_latency": 1e-5,
}
_BEFORE_HOPPER: Figures = _ANY_GPU | {"attention_efficiency": 0.7}
_PCIE_4: Figures = _BEFORE_HOPPER | {"link_bandwidth": 32e9, "link_efficiency": 0.6, "ring_latency": 2e-6}
_HOPPER: Figures = _ANY_GPU | {
    "flops_16": 989.4e12,
    "flops_tf32": 494.7e12,
    "flops_32": 66.9e12,
    "flops_64": 66.9e12,
    "processors": 132,
    "sustained_speed": 0.89,  # 730 TFLOP/s for a side of 8,192, on all eight cards for a minute
    "portable_attention_speed": 0.57,  # FlashAttention-3 is 1.5 to 2 times as quick as FlashAttention-2
    "link_bandwidth": 450e9,
    "network_bandwidth": 50e9,
}


def _host_memory() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError, OSError):
        return 16 * _GIB


PRESET_FIGURES: dict[str, Figures] = {
    "cpu": {
        "memory": _host_memory(),
        "flops_16": 7e10,
        "flops_32": 7e10,
        "flops_64": 3.5e10,
        "memory_bandwidth": 1.1e10,
        "launch": 4e-6,
        "node_size": 64,
        "link_bandwidth": 1.3e9,
        "link_latency": 4e-4,
        "network_bandwidth": 1e9,
        "network_latency": 5e-4,
        "source": "Rounded from one core of an AMD EPYC and gloo, with all of this host's memory. The "
        "network and 16-bit arithmetic, which some processors only emulate, are assumed.",
    },
    "a100": {
        **_BEFORE_HOPPER,
        "memory": int(79.1 * _GIB),
        "flops_16": 312e12,
        "flops_tf32": 156e12,
        "flops_32": 19.5e12,
        "flops_64": 19.5e12,
        "processors": 108,
        "memory_bandwidth": 2.039e12,
        "link_bandwidth": 300e9,
        "network_bandwidth": 25e9,
        "source": f"A100 SXM 80GB. Peaks from nvidia.com/en-us/data-center/a100 and {_NVIDIAS_FILES}. "
        f"{_NOT_FITTED}",
    },
    "h100": {
        **_HOPPER,
        "memory": int(79.1 * _GIB),
        "memory_bandwidth": 3.35e12,
        "basis": "fitted",
        "source": f"H100 SXM 80GB. Peaks from nvidia.com/en-us/data-center/h100 and {_NVIDIAS_FILES}. Fitted "
        "to NVIDIA's timings there of matmuls, attention, and NCCL within a node. The sustained speed "
        "follows github.com/huggingface/gpu-fryer. The network, the host's time, overlap and attention's "
        "backward are assumed.",
    },
    "h200": {
        **_HOPPER,
        "memory": int(139.7 * _GIB),
        "memory_bandwidth": 4.8e12,
        "source": f"H200 SXM. Peaks from nvidia.com/en-us/data-center/h200 and {_NVIDIAS_FILES}. "
        f"{_NOT_FITTED}",
    },
    "b200": {
        **_HOPPER,
        "memory": int(178.3 * _GIB),
        "flops_16": 2250e12,
        "flops_tf32": 1100e12,
        "flops_32": 75e12,
        "flops_64": 37e12,
        "processors": 148,
        "memory_bandwidth": 8e12,
        "matmul_efficiency": 0.77,
        "sustained_speed": 0.83,
        "attention_efficiency": 0.65,
        "portable_attention_speed": 0.3,
        "link_bandwidth": 900e9,
        "source": f"B200 in an HGX node. Peaks from nvidia.com/en-us/data-center/hgx and {_NVIDIAS_FILES}. "
        f"{_NOT_FITTED} Its matmuls follow the timings in github.com/stas00/ml-engineering.",
    },
    "l40s": {
        **_PCIE_4,
        "memory": int(44.3 * _GIB),
        "flops_16": 362.05e12,
        "flops_tf32": 183e12,
        "flops_32": 91.6e12,
        "flops_64": 1.4e12,
        "processors": 142,
        "memory_bandwidth": 864e9,
        "sustained_speed": 0.8,
        "network_bandwidth": 25e9,
        "source": f"Eight L40S on PCIe 4. Peaks from nvidia.com/en-us/data-center/l40s and {_NVIDIAS_FILES}. "
        f"{_NOT_FITTED}",
    },
    "workstation": {
        **_PCIE_4,
        "memory": int(23.5 * _GIB),
        "flops_16": 165.2e12,
        "flops_tf32": 82.6e12,
        "flops_32": 82.6e12,
        "flops_64": 1.3e12,
        "processors": 128,
        "memory_bandwidth": 1008e9,
        "node_size": 4,
        "adapters": 4,
        "link_efficiency": 0.4,  # GeForce cards reach each other only through the host's memory
        "network_bandwidth": 1.25e9 / 4,
        "network_latency": 5e-5,
        "source": "Four RTX 4090 on PCIe 4, which share 10 Gb/s of Ethernet. Peaks from NVIDIA's whitepaper "
        f"on the Ada architecture. {_NOT_FITTED}",
    },
}

_PEAKS = ("memory", "flops_16", "flops_32", "flops_64", "memory_bandwidth")
_LINKS = ("node_size", "link_bandwidth", "network_bandwidth")
_GPU_IN_VERSION_1: Figures = {"launch": 5e-6, "link_latency": 8e-6, "network_latency": 2e-5, "overlap": 0.8}

BASES_OF_VERSION_1: dict[str, Figures] = {"cpu": PRESET_FIGURES["cpu"]} | {
    name: {field: PRESET_FIGURES[name][field] for field in _PEAKS + _LINKS} | _GPU_IN_VERSION_1
    for name in ("a100", "h100", "h200")
}
"""What a hardware file of version 1 means by its `base`: a GPU that reaches its peaks."""
