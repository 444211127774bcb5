"""A trace on the CPU that stands for a GPU's, against the card's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import funcpar
from funcpar import Mesh, P
from funcpar._torch.cuda_autocast import POLICIES, autocast_ops

WITHOUT_GPU = Mesh(data=2, hardware="h100")
"""Its arguments are on the CPU, so it is traced there, as every mesh is on a machine with no GPU."""


def test_every_op_that_cudas_autocast_treats_has_a_policy():
    names = {op.overloadpacket.__name__ for op in autocast_ops("cuda")}
    assert [name for name in names - set(POLICIES) if "cudnn" not in name and "miopen" not in name] == []


def test_results_have_the_cards_dtypes():
    def ops(low, wide, labels):
        with torch.autocast(low.device.type, torch.bfloat16):
            with torch.autocast("cuda", enabled=False):
                disabled = wide @ wide, low.exp()
            return (
                *disabled,
                *(wide @ wide, wide.double() @ wide.double(), F.linear(low, wide)),
                *(low.exp(), low**2, F.layer_norm(low, (4,)), low.norm(), F.cross_entropy(low, labels)),
                *(low.softmax(0), low.sum(), low.sum(dtype=torch.float16), labels.sum(), low.mean()),
                *(torch.addcmul(low, low, low), torch.dot(low[0], wide[0])),
                *(low.trace(), F.pad(low, (1, 1), "reflect"), torch.linalg.matrix_power(wide, 2)),
            )

    def dtypes(mesh):
        given = torch.ones(4, 4, dtype=torch.bfloat16), torch.ones(4, 4), torch.ones(4, dtype=torch.int64)
        outputs = funcpar.shard(ops, mesh).plan(*given).program.graph.output_node().args[0]
        return [node.meta["val"].dtype for node in outputs]

    assert dtypes(WITHOUT_GPU) == dtypes(Mesh(data=2, device="cuda"))


def training_step(width):
    model = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU(), nn.Linear(width, width))

    def loss(params, x):
        with torch.autocast("cuda", torch.bfloat16):
            return torch.func.functional_call(model, params, x).square().mean()

    return torch.func.grad(loss), {name: p.detach() for name, p in model.named_parameters()}


def test_time_and_memory_are_the_cards():
    with torch.device("meta"):
        (step, params), x = training_step(4096), torch.empty(16384, 4096)
    meshes = WITHOUT_GPU, Mesh(data=2, device="cuda", hardware="h100")
    without, on_card = (funcpar.shard(step, mesh).plan(params, x) for mesh in meshes)
    assert without.time == pytest.approx(on_card.time, rel=0.01)
    assert without.peak_memory == pytest.approx(on_card.peak_memory, rel=0.01)


@pytest.mark.parametrize("made_on", [WITHOUT_GPU, Mesh(data=2, device="cpu")], ids=["h100", "cpu"])
def test_a_plan_made_without_a_gpu_runs_on_the_card(made_on, tmp_path):
    (step, params), x = training_step(8), torch.randn(6, 8)
    made = funcpar.shard(step, made_on, in_specs=(P("data"), P())).plan(params, x)
    made.save(tmp_path / "plan.json")
    sharded = funcpar.shard(step, Mesh(data=2), plan=funcpar.load_plan(tmp_path / "plan.json"))
    params, x = {name: p.cuda() for name, p in params.items()}, x.cuda()
    assert sharded.plan(params, x).in_specs == made.in_specs
    torch.testing.assert_close(sharded(params, x), step(params, x), rtol=3e-2, atol=1e-2)
