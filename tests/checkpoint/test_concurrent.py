"""A load while another process saves to the same path. Each point of a load is tried as the save's moment."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import funcpar
from funcpar import Mesh, P
from funcpar.checkpoint import loading, open_files
from tests.checkpoint.samples import error_of, placed
from tests.ranks import run_on_ranks


def tree(step):
    return {"a": torch.full((4,), step), "b": torch.full((6,), step), "step": step}


@pytest.fixture
def folder(tmp_path):
    for step in (0, 1):
        funcpar.save(tree(step), tmp_path / str(step))
    return tmp_path


def switch(folder, step):
    """Does to the path what a save in another process would: adds files, renames one, and removes the old."""
    path, new = folder / "path", folder / str(step)
    path.mkdir(exist_ok=True)
    for file in new.glob("funcpar-*"):
        shutil.copy(file, path)
    os.replace(shutil.copy(new / ".metadata", path / "draft"), path / ".metadata")
    for name in set(os.listdir(path)) - set(os.listdir(new)):
        (path / name).unlink()


@contextlib.contextmanager
def before_each_read(action):
    """Calls `action` with a count before each file is opened, and before each tensor is read."""
    count = itertools.count()

    def after_action(function):
        def patched(*args, **kwargs):
            action(next(count))
            return function(*args, **kwargs)

        return patched

    with (
        mock.patch.object(Path, "open", after_action(Path.open)),
        mock.patch.object(loading, "read_into", after_action(loading.read_into)),
    ):
        yield


def loads(folder):
    rank = dist.get_rank() if dist.is_initialized() else 0
    barrier = dist.barrier if dist.is_initialized() else lambda: None
    like = tree(0) | {"a": placed(tree(0)["a"], Mesh(a=2), P("a"))}
    steps = []
    for most_open, moment in itertools.product((200, 0), range(12)):
        if rank == 0:
            switch(folder, 0)
        barrier()

        def save_at_the_moment(count, moment=moment):
            if count == moment and rank == 0:
                switch(folder, 1)

        with mock.patch.object(open_files, "_MOST_OPEN", most_open), before_each_read(save_at_the_moment):
            loaded = funcpar.gather(funcpar.load(folder / "path", like))
        torch.testing.assert_close(loaded, tree(loaded["step"]))
        steps.append(loaded["step"])
    assert set(steps) == {0, 1}
    return steps


def test_a_load_gives_the_old_checkpoint_or_the_new(folder):
    loads(folder)
    first, second = run_on_ranks(2, loads, folder, patience=60)
    assert first == second


def test_a_load_that_has_begun_to_read_need_not_start_again(folder):
    switch(folder, 0)
    read_into = loading.read_into

    def after_a_save(*args):
        switch(folder, 1)
        read_into(*args)

    with mock.patch.object(loading, "read_into", after_a_save):
        torch.testing.assert_close(funcpar.load(folder / "path"), tree(0))
    assert funcpar.load(folder / "path")["step"] == 1


def test_a_file_that_goes_missing_during_a_load_is_no_reason_to_start_afresh(folder):
    read_into = loading.read_into

    def after_removal(*args):
        for file in folder.glob("0/*.distcp"):
            file.unlink()
        read_into(*args)

    with (
        mock.patch.object(loading, "read_into", after_removal),
        mock.patch.object(open_files, "_MOST_OPEN", 0),
    ):
        assert "is incomplete" in error_of(funcpar.load, folder / "0")
