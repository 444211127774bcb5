"""The Lightning strategy and the recipe for accelerate, each against its library's DDP on real ranks.

Importing the libraries costs more than any case, so only the ranks do, and one launch runs all cases.
"""

import os
import traceback
import warnings

import pytest
import torch.distributed as dist

from tests.ranks import run_on_ranks

CASES = [
    "layers_called_in_the_step",
    "mixed_precision_and_manual_optimization",
    "a_transformers_model_on_ragged_batches",
    "a_module_that_takes_packed_sequences",
    "refusals",
    "the_recipe_for_accelerate",
    "a_checkpoint_resumes_on_one_rank",
]


def run_cases(folder):
    from tests.integrations import lightning_cases

    warnings.simplefilter("ignore")
    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", ACCELERATE_USE_CPU="1")
    failures = {}
    for case in CASES:
        try:
            getattr(lightning_cases, case)(folder)
        except (Exception, pytest.fail.Exception):
            failures[case] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures_by_rank(tmp_path_factory):
    return run_on_ranks(2, run_cases, tmp_path_factory.mktemp("lightning"), patience=120)


@pytest.mark.parametrize("case", CASES)
def test_on_two_ranks(case, failures_by_rank):
    for failures in failures_by_rank:
        assert case not in failures, failures[case]
