"""Each of CUDA's attention kernels, and ours, split along the sequence."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tests.attention import attention_calls
from tests.long_sequences import check_decoder, slow_mesh


@pytest.mark.parametrize(
    ("kind", "dtype", "backend", "kernel"),
    [
        ("causal", torch.bfloat16, SDPBackend.FLASH_ATTENTION, "flash"),
        ("causal", torch.bfloat16, SDPBackend.CUDNN_ATTENTION, "cudnn"),
        ("padded", torch.float32, SDPBackend.EFFICIENT_ATTENTION, "efficient"),
        ("window", torch.bfloat16, SDPBackend.EFFICIENT_ATTENTION, "funcpar::attention"),
        ("packed", torch.float32, SDPBackend.EFFICIENT_ATTENTION, "funcpar::attention"),
    ],
)
def test_a_decoder_with_one_head(kind, dtype, backend, kernel):
    with sdpa_kernel(backend):
        plan = check_decoder(kind, slow_mesh(a=2, device="cuda"), 514, dtype)
    assert all(kernel in call.op.name() for call in attention_calls(plan))
