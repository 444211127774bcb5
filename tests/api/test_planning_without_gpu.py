"""`torch.autocast("cuda")` on a machine with no GPU: plans follow it, and calls on the CPU do not."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import funcpar
from funcpar import Mesh

pytestmark = pytest.mark.filterwarnings("ignore:.*Disabling")
BFLOAT16, FLOAT32 = torch.bfloat16, torch.float32
ON_GPU, PLAIN = [BFLOAT16, FLOAT32, FLOAT32], [FLOAT32] * 3
"""CUDA's autocast widens a norm and a softmax again, which the CPU's does not."""


def layers(x):
    product = x @ x
    return product, F.layer_norm(product, (4,)), product.softmax(-1)


def inside(x):
    with torch.autocast("cuda", BFLOAT16):
        return layers(x)


def by_device(x):
    with torch.autocast(x.device.type, BFLOAT16):
        return layers(x)


def disabled_by_device(x):
    with torch.autocast("cuda", BFLOAT16), torch.autocast(x.device.type, enabled=False):
        return layers(x)


def result_dtypes(plan):
    return [node.meta["val"].dtype for node in plan.program.graph.output_node().args[0]]


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: inside, ON_GPU),
        (lambda: by_device, ON_GPU),
        (lambda: torch.autocast("cuda", BFLOAT16)(layers), ON_GPU),
        (lambda: torch.autocast("cuda")(layers), [torch.float16, FLOAT32, FLOAT32]),
        (lambda: torch.autocast("cuda", BFLOAT16, enabled=False)(layers), PLAIN),
        (lambda: disabled_by_device, PLAIN),
    ],
)
def test_a_plan_for_a_gpu_follows_cudas_autocast_and_a_call_on_the_cpu_does_not(make, expected):
    fn, x = make(), torch.randn(4, 4)
    sharded = funcpar.shard(fn, Mesh(data=2, hardware="h100"))
    assert result_dtypes(sharded.plan(x)) == expected
    assert_close(sharded(x), fn(x))
    assert result_dtypes(sharded.plan(x)) == expected
    assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")


@pytest.mark.parametrize("options", [{"hardware": "a100"}, {"device": "cuda"}])
def test_autocast_around_the_call_counts(options):
    sharded, x = funcpar.shard(layers, Mesh(data=2, **options)), torch.empty(4, 4, device="meta")
    with torch.autocast("cuda", BFLOAT16):
        assert result_dtypes(sharded.plan(x)) == ON_GPU
        with torch.autocast("cuda", enabled=False):
            assert result_dtypes(sharded.plan(x)) == PLAIN
    assert result_dtypes(sharded.plan(x)) == PLAIN


@pytest.mark.parametrize("options", [{}, {"device": "cpu", "hardware": "h100"}])
def test_a_plan_for_a_cpu_follows_the_cpus_autocast(options):
    mesh, x = Mesh(data=2, **options), torch.randn(4, 4)
    assert result_dtypes(funcpar.shard(inside, mesh).plan(x)) == PLAIN
    assert result_dtypes(funcpar.shard(by_device, mesh).plan(x)) == [y.dtype for y in by_device(x)]


def test_a_modules_backward_is_planned_in_the_low_precision_too():
    with torch.autocast("cuda", BFLOAT16):
        model = funcpar.shard_module(torch.nn.Linear(4, 4), Mesh(data=2, hardware="h100"), torch.ones(4, 4))
    nodes = model.forward.plan().program.graph.nodes
    assert [node.meta["val"].dtype for node in nodes if "mm" in str(node.target)] == [BFLOAT16] * 2


def test_a_plan_for_a_gpu_can_be_followed_on_the_cpu():
    x = torch.randn(4, 4)
    plan = funcpar.shard(inside, Mesh(data=2, hardware="h100")).plan(x)
    following = funcpar.shard(inside, Mesh(data=2), plan=plan)
    assert result_dtypes(following.plan(x)) == ON_GPU
    assert_close(following(x), inside(x))


def test_without_autocast_planning_and_calling_share_one_capture(counts):
    x = torch.ones(4)
    sharded = funcpar.shard(lambda x: x * 2, Mesh(data=2, hardware="h100"))
    sharded.plan(x)
    sharded(x)
    assert counts.captures.call_count == 1
