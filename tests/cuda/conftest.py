import pytest
import torch

from tests.mock_gpu import counters as mock_counters


@pytest.fixture(autouse=True)
def _needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, or the mock card: python -m tests.mock_gpu -m pytest tests/cuda")


@pytest.fixture
def counters():
    if not mock_counters.on_mock():
        pytest.skip("only the mock card counts")
    return mock_counters
