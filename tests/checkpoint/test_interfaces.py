"""Our planners, writer and readers, each run by PyTorch's own `save` or `load` with a part of PyTorch's."""

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import funcpar
from funcpar import Mesh, P, Strided
from funcpar.checkpoint import chunks
from funcpar.checkpoint.format.folder import new_save_id
from funcpar.checkpoint.format.names import flatten
from funcpar.checkpoint.format.reader import CheckpointReader
from funcpar.checkpoint.format.writer import AtomicWriter
from funcpar.checkpoint.importers.safetensors_files import SafetensorsReader
from funcpar.checkpoint.load_planner import PiecePlanner
from funcpar.checkpoint.save_planner import ChunkPlanner
from tests.checkpoint.samples import assert_same, error_of, placed
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")

WHOLE = {"strided": torch.arange(48.0).view(4, 12), "replicated": torch.arange(30), "step": 7}


def laid_out(change):
    return WHOLE | {
        "strided": placed(change(WHOLE["strided"]), Mesh(a=2), P(None, Strided("a", 3))),
        "replicated": placed(change(WHOLE["replicated"]), Mesh(a=2), P()),
    }


def _planners_with_pytorchs_files(path):
    chunks.CHUNK_BYTES = 16
    state, paths = flatten(laid_out(torch.clone))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path), planner=ChunkPlanner(paths, ties={}))
    loaded = laid_out(torch.zeros_like) | {"step": None}
    dcp.load(loaded, storage_reader=dcp.FileSystemReader(path), planner=PiecePlanner())
    assert_same(funcpar.gather(loaded), WHOLE)

    metadata = dcp.FileSystemReader(path).read_metadata()
    files = [
        place.relative_path for index, place in metadata.storage_data.items() if index.fqn == "replicated"
    ]
    assert len(files) == 15  # 240 bytes, each of them once
    assert files.count(f"__{dist.get_rank()}_0.distcp") in (7, 8)


def test_the_planners_work_with_pytorchs_writer_and_reader(tmp_path):
    run_on_ranks(2, _planners_with_pytorchs_files, tmp_path / "saved")
    dcp_to_torch_save(tmp_path / "saved", tmp_path / "whole.pt")
    assert_same(torch.load(tmp_path / "whole.pt"), WHOLE)


def test_plans_that_miss_a_chunk_make_no_table_of_contents(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    state, paths = flatten({"params": {"w": WHOLE["strided"]}})
    planner = ChunkPlanner(paths, ties={})
    planner.set_up_planner(state, is_coordinator=True)
    plan = planner.create_local_plan()
    plan.items.pop()
    assert 'tree["params"]["w"] do not make one tensor' in error_of(planner.create_global_plan, [plan])


def test_the_writer_and_the_reader_work_with_pytorchs_planners(tmp_path):
    dcp.save(dict(WHOLE), storage_writer=AtomicWriter(tmp_path, new_save_id(), outline=None, ties={}))
    for reader in dcp.FileSystemReader(tmp_path), CheckpointReader(tmp_path):
        loaded = {"strided": torch.zeros(4, 12), "replicated": torch.zeros(30, dtype=torch.int64), "step": 0}
        dcp.load(loaded, storage_reader=reader)
        assert_same(loaded, WHOLE)


def test_the_safetensors_reader_works_with_pytorchs_planner(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 16)
    safetensors.torch.save_file({"w": WHOLE["strided"]}, tmp_path / "model.safetensors")
    loaded = {"w": torch.zeros(4, 12)}
    dcp.load(loaded, storage_reader=SafetensorsReader(tmp_path))
    assert_same(loaded, {"w": WHOLE["strided"]})
