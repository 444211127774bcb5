import contextlib
import gc
import os

import pytest
import torch

with contextlib.suppress(ImportError):  # the GPU tests also run where only PyTorch and pytest are installed
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test builds


def pytest_collection_finish():
    """Spares the garbage collector the millions of objects that the libraries and the tests have made."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _validating_distributions():
    """An earlier test's `torch.compile` has turned that off for the whole process."""
    torch.distributions.Distribution.set_default_validate_args(True)


@pytest.fixture
def counts():
    from tests.captures import counting

    with counting() as counted:
        yield counted
