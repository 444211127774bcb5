"""Saved in one layout on real ranks, and loaded in every other."""

import itertools

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import funcpar
from funcpar import Mesh, P, Strided
from funcpar.checkpoint import chunks
from tests.checkpoint.samples import assert_same, error_of
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

WHOLE = {
    "even": torch.arange(8 * 24.0).view(8, 24),
    "uneven": torch.arange(5 * 15).view(5, 15).bfloat16(),
    "short": torch.arange(3 * 2).view(1, 3, 2),
    "empty": torch.zeros(0, 3),
}
SPECS = {
    (2, 2): [P(), P("a"), P("b", "a"), P(("a", "b")), P(None, ("b", "a")), P("a", Strided("b", 3))],
    (3,): [P(), P("a"), P(None, "a"), P(None, Strided("a", 3))],
}


def laid_out(grid, change):
    """Each tensor in each layout, by the spec's number."""
    specs = dict(enumerate(SPECS[grid]))

    def copies(whole):
        return {at: {name: change(x) for name, x in whole.items()} for at in specs}

    return funcpar.shard(copies, Mesh(**dict(zip("ab", grid))), out_specs=specs)(WHOLE)


def _save_and_load(folder, grid):
    chunks.CHUNK_BYTES = 100
    values, like = laid_out(grid, torch.clone), laid_out(grid, torch.zeros_like)
    tied = {name: x.detach() for name, x in values[1].items()}
    funcpar.save(values | {"tied": tied, "count": torch.tensor(7)}, folder / str(len(grid)))
    saved = [each for each in SPECS if (folder / str(len(each))).exists()]
    for other, target in itertools.product(saved, like):
        path, sources = folder / str(len(other)), [*range(len(SPECS[other])), "tied"]
        guide = like[target] if target % 2 else {name: x.to("meta") for name, x in like[target].items()}
        for source, loaded in funcpar.load(path, like=dict.fromkeys(sources, guide)).items():
            for name, x in loaded.items():
                assert x.placements == values[target][name].placements
                assert_same(x.to_local(), values[target][name].to_local(), f"{source} to {target}: {name}")
    assert not any(x.to_local().any() for each in like.values() for x in each.values())

    mesh, path = init_device_mesh("cpu", grid, mesh_dim_names=tuple("ab"[: len(grid)])), folder / "2"
    columns = distribute_tensor(WHOLE["uneven"], mesh["a"], [Shard(1)])  # on a sub-mesh, of the 2-D one
    dcp.load({"5": {"uneven": (theirs := torch.zeros_like(columns))}}, checkpoint_id=path)
    assert_same(theirs.to_local(), columns.to_local())
    tree = {
        "columns": columns,
        "scalar": distribute_tensor(torch.tensor(2.0), mesh, [Replicate()] * len(grid)),
    }
    funcpar.save(tree, path := folder.parent / "others")
    assert_same(
        funcpar.gather(funcpar.load(path, tree)), {"columns": WHOLE["uneven"], "scalar": torch.tensor(2.0)}
    )
    if dist.get_rank() == 1:  # without DTensors, one rank may load alone
        assert_same(funcpar.load(path)["columns"], WHOLE["uneven"])
    partial = DTensor.from_local(torch.ones(2), mesh["a"], [Partial()])
    assert 'tree["sum"] has the placements' in error_of(funcpar.save, {"sum": partial}, path)
    ragged = DTensor.from_local(
        torch.ones(dist.get_rank() + 1), mesh["a"], [Shard(0)], shape=(9,), stride=(1,)
    )
    assert "from_local" in error_of(funcpar.save, {"ragged": ragged}, path)


def test_every_layout_loads_into_every_other_and_into_pytorchs_tools(tmp_path):
    run_on_ranks(4, _save_and_load, tmp_path / "saved", (2, 2))
    run_on_ranks(3, _save_and_load, tmp_path / "saved", (3,))
    for grid, specs in SPECS.items():
        expected = dict.fromkeys([*range(len(specs)), "tied"], WHOLE) | {"count": torch.tensor(7)}
        assert_same(funcpar.load(path := tmp_path / "saved" / str(len(grid))), expected)
        dcp_to_torch_save(path, tmp_path / "whole.pt")
        assert_same(torch.load(tmp_path / "whole.pt"), {str(key): item for key, item in expected.items()})


def make_model():
    return nn.Sequential(nn.Embedding(31, 4), nn.Linear(4, 15), nn.Tanh(), nn.Linear(15, 2))


def _planned_initialised_and_loaded(file, ids):
    chunks.CHUNK_BYTES = 100
    with torch.device("meta"):
        model = make_model()
    mesh, shapes = Mesh(a=2), dict(model.named_parameters())
    pins = dict.fromkeys(shapes) | {"0.weight": P("a"), "1.weight": P(Strided("a", 3))}
    step = funcpar.shard(lambda p, x: torch.func.functional_call(model, p, x), mesh, in_specs=(pins, None))
    specs = step.plan(shapes, ids).in_specs[0]
    like = funcpar.shard(lambda: dict(make_model().named_parameters()), mesh, out_specs=specs)()
    params = funcpar.load(file, like)
    assert [x.placements for x in params.values()] == [x.placements for x in like.values()]
    return funcpar.gather((params, step(params, ids)))


def test_safetensors_load_into_layouts_that_were_planned_on_meta_tensors(tmp_path):
    model, ids = make_model().half(), torch.arange(31)
    safetensors.torch.save_file(model.state_dict(prefix="base."), file := tmp_path / "model.safetensors")
    for params, out in run_on_ranks(2, _planned_initialised_and_loaded, file, ids):
        assert_same(params, dict(model.float().named_parameters()))
        torch.testing.assert_close(out, model(ids))
