"""The list of fused ops' records."""

import pickle

import pytest

from funcpar.ops.table import FUSED_OPS


@pytest.mark.parametrize("fused", FUSED_OPS, ids=lambda fused: fused.name)
def test_a_record_can_be_sent_to_another_process(fused):
    assert pickle.loads(pickle.dumps(fused)) is fused
