"""Saves that fail or are killed, and checkpoints that are damaged afterwards."""

import gc
import itertools
import json
import os
import pickle
import resource
import shutil
import signal
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import funcpar
from funcpar import Mesh, P
from funcpar.checkpoint import saving
from funcpar.checkpoint.format import folder, writer
from tests.checkpoint.samples import assert_same, error_of, placed
from tests.ranks import run_on_ranks

OLD = {"w": torch.arange(4000.0).view(4, 1000), "step": 1234}
NEW = {"w": -OLD["w"], "step": 2}


@pytest.fixture
def path(tmp_path):
    funcpar.save(OLD, tmp_path / "checkpoint")
    return tmp_path / "checkpoint"


def test_a_missing_truncated_or_changed_file_is_named(path):
    for file in list(path.iterdir()):
        data = file.read_bytes()
        changed = [bytearray(data) for _ in range(60)]
        for at, each in enumerate(changed):
            each[at * (len(data) - 1) // len(changed)] ^= 1
        for damage in data[:-2], data[: len(data) // 2], b"", *changed:
            file.write_bytes(damage)
            message = error_of(funcpar.load, path)
            assert file.name in message or (file.name == ".metadata" and "incomplete" in message)
        file.unlink()
        with pytest.raises(funcpar.Error, match=file.name) as caught:
            funcpar.load(path)
        assert not isinstance(caught.value, FileNotFoundError)
        file.write_bytes(data)
    assert_same(funcpar.load(path), OLD)


def test_a_changed_step_count_or_a_newer_version_is_refused(path):
    (manifest,) = path.glob("*.json")
    body = json.loads(text := manifest.read_text())
    manifest.write_text(text.replace("1234]", "1235]"))
    assert "checksum" in error_of(funcpar.load, path)
    manifest.write_text(json.dumps(body | {"version": 2}))
    assert "version 2, which is newer than 1. Upgrade funcpar" in error_of(funcpar.load, path)


def test_no_checkpoint_is_a_file_not_found_error(tmp_path):
    for absent in tmp_path, tmp_path / "absent":
        with pytest.raises(FileNotFoundError, match=absent.name):
            funcpar.load(absent)


def test_a_pickle_runs_no_code(path, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (path / ".metadata").write_bytes(pickle.dumps(MakesFolder()))
    assert "mkdir" in error_of(funcpar.load, path)
    assert not (tmp_path / "ran").exists()
    funcpar.save(NEW, path)
    assert_same(funcpar.load(path), NEW)


def drop_the_last_row(metadata):
    (chunk,) = metadata.state_dict_metadata["w"].chunks
    chunk.sizes = torch.Size([3, 1000])


def drop_a_dimension(metadata):
    (chunk,) = metadata.state_dict_metadata["w"].chunks
    chunk.sizes = torch.Size([4000])


def transpose_the_shape(metadata):
    entry = metadata.state_dict_metadata["w"]
    entry.size = entry.chunks[0].sizes = torch.Size([1000, 4])


def point_outside(metadata):
    for place in metadata.storage_data.values():
        place.relative_path = f"../{place.relative_path}"


def mark_as_compressed(metadata):
    for place in metadata.storage_data.values():
        place.transform_descriptors = ["stream.zstd/1"]


def nest_below_a_tensor(metadata):
    metadata.planner_data = {"w": ("w",), "step": ("w", "step")}


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (drop_the_last_row, "holds only a part of 'w'"),
        (drop_a_dimension, "a chunk has other dimensions than its tensor"),
        (transpose_the_shape, "holds something else in place of 'w'"),
        (point_outside, "outside the folder"),
        (mark_as_compressed, "which funcpar cannot undo"),
        (nest_below_a_tensor, "its names form no tree"),
    ],
)
def test_a_wrong_table_of_contents_is_refused_even_without_checksums(change, words, tmp_path):
    dcp.save(dict(OLD), checkpoint_id=tmp_path)
    metadata = dcp.FileSystemReader(tmp_path).read_metadata()
    change(metadata)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))
    assert words in error_of(funcpar.load, tmp_path)


def test_other_files_are_never_touched(path, tmp_path):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    assert "is no checkpoint" in error_of(funcpar.save, NEW, tmp_path)
    assert "is a file" in error_of(funcpar.save, NEW, notes)
    assert "Cannot write" in error_of(funcpar.save, NEW, notes / "below")
    assert sorted(os.listdir(tmp_path)) == ["checkpoint", "notes.txt"]
    shutil.copy(notes, path / "config.json")
    (tmp_path / "latest").symlink_to(path)
    funcpar.save(NEW, tmp_path / "latest")
    assert_same(funcpar.load(path), NEW)
    assert notes.read_text() == (path / "config.json").read_text() == "mine"
    assert len(os.listdir(path)) == 4


def test_two_jobs_cannot_save_to_one_path_at_once(path):
    with folder.claimed(path):
        assert "Another process" in error_of(funcpar.save, NEW, path)
    assert_same(funcpar.load(path), OLD)


@pytest.mark.parametrize("first", [False, True], ids=["over_old", "first"])
def test_a_save_may_stop_at_any_line(path, first):
    """What a kill would leave is what the folder holds at that moment."""
    if first:
        shutil.rmtree(path)
    states = []

    def note(frame, event, arg):
        if frame.f_code.co_filename not in (folder.__file__, saving.__file__, writer.__file__):
            return None
        state = {file.name: file.read_bytes() for file in path.glob("*")} if path.exists() else {}
        if state not in states:
            states.append(state)
        return note

    before = sys.gettrace()
    sys.settrace(note)
    try:
        funcpar.save(NEW, path)
    finally:
        sys.settrace(before)
    seen = []
    for state in states:
        shutil.rmtree(path)
        path.mkdir()
        for name, data in state.items():
            (path / name).write_bytes(data)
        try:
            loaded = funcpar.load(path)
            assert_same(loaded, OLD if loaded["step"] == OLD["step"] else NEW)
            seen.append(loaded["step"])
        except FileNotFoundError:
            seen.append(None)
        funcpar.save(NEW, path)
        assert len(os.listdir(path)) == 3
    assert len(states) > 7
    assert [step for step, _ in itertools.groupby(seen)] == [None if first else OLD["step"], NEW["step"]]


def _failures(path):
    rank, mesh = dist.get_rank(), Mesh(a=2)
    new = NEW | {"w": placed(NEW["w"], mesh, P("a"))}
    before = sorted(os.listdir(path))

    def fails(words, tree=new, to=path):
        assert words in error_of(funcpar.save, tree, to)
        assert_same(funcpar.load(path), OLD)

    funcpar.load(path)  # an import under the limit below would leave a truncated .pyc
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    # Either rank's data does not fit; then the data fits, and the manifest does not.
    for full, room, tree in (0, 5000, new), (1, 5000, new), (0, 50_000, new | {"log": b"x" * 25_000}):
        if rank == full:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        fails("File too large", tree)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        dist.barrier()
        assert sorted(os.listdir(path)) == before

    def hide_rank_1s_file(descriptor):
        for file in path.glob("*-1.distcp"):
            file.unlink()

    # Rank 0 misses the file, as it would if rank 1 wrote to another file system.
    with mock.patch.object(os, "fsync", hide_rank_1s_file if rank == 1 else os.fsync):
        fails("Rank 0 does not see what another rank wrote")
    fails('tree["bad"] is a object', new | {"bad": object() if rank else 0})
    fails('but rank 1 saves tree["x"] as torch.float32[1]', new | {"x": torch.ones(rank)})
    fails("same path", to=path.parent / str(rank))
    assert '["v"] is not in' in error_of(funcpar.load, path, new | {"v": new["w"]} if rank else new)

    with pytest.warns(UserWarning, match=r'tree\["own"\] differs between ranks'):
        funcpar.save(new | {"own": torch.tensor(rank)}, other := path.parent / "other")
    like = new | {"own": None}
    assert funcpar.load(other, like)["own"] == 0
    assert "different checkpoints" in error_of(funcpar.load, other if rank else path, like if rank else new)
    if rank == 0:
        (file,) = other.glob("*-1.distcp")
        file.write_bytes(file.read_bytes()[::-1])
    dist.barrier()
    assert "-1.distcp is corrupted: 'w'" in error_of(funcpar.load, other, like)  # only rank 1 reads it


def test_a_failure_on_one_rank_is_an_error_on_all(path):
    run_on_ranks(2, _failures, path)


def _donating(path):
    mesh = Mesh(a=2)
    negate = funcpar.shard(lambda x: -x, mesh, in_specs=P("a"), out_specs=P("a"), donate_argnums=(0,))
    gc.disable()  # a cycle that `save` or `load` left would keep the memory from being reused
    try:
        w = funcpar.load(path, like=OLD | {"w": placed(NEW["w"], mesh, P("a"))})["w"]
        funcpar.save(OLD | {"w": w}, path)
        assert_same(funcpar.gather(negate(w)), NEW["w"])
    finally:
        gc.enable()
    assert 'tree["w"] was donated' in error_of(funcpar.save, {"w": w}, path)
    assert_same(funcpar.load(path), OLD)


def test_a_loaded_value_can_be_donated_and_then_cannot_be_saved(path):
    _donating(path)
    run_on_ranks(2, _donating, path)


def _killed(path, victim):
    new = NEW | {"w": placed(NEW["w"], Mesh(a=2), P("a"))}
    if dist.get_rank() == victim:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
    funcpar.save(new, path)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_leaves_the_old_checkpoint(path, victim):
    with pytest.raises(AssertionError, match=r"another rank died|exit codes"):
        run_on_ranks(2, _killed, path, victim)
    assert_same(funcpar.load(path), OLD)
    funcpar.save(NEW, path)
    assert len(os.listdir(path)) == 3
