"""`funcpar check` on a CPU: a short form of it, and what it does when checks go wrong."""

import functools
import json
import multiprocessing
import os
import runpy
import socket
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from funcpar import cli
from funcpar.cli.check import command, kernels, llama_speed, machine, peers, speed, suite
from funcpar.cli.check.jobs import Check, Job
from funcpar.cli.check.models import DecoderSize, llama
from funcpar.cli.check.supervisor import Budget
from funcpar.core.files import read_file
from funcpar.errors import RankError
from funcpar.ops.table import FUSED_OPS
from tests.cli import faults

ROOT = Path(__file__).parents[2]
PROBE = "the device answers"
on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the command would use the GPU")


def statuses(checks):
    return {name: entry["status"] for name, entry in checks.items() if name != PROBE}


def job_of(*functions, **options):
    return Job("Faults", [Check(f"{i} {f.__name__}", f) for i, f in enumerate(functions)], **options)


@on_a_cpu
def test_a_short_form_passes_and_reports_in_the_stored_format(tmp_path, capsys):
    chosen = faults.only(
        "Triton kernels: all",
        "Fused ops on the PyTorch path: uniform",
        "Fused ops on the PyTorch path: attention, causal and masked, float32",
        "Fused ops on the PyTorch path: batch_norm, bfloat16",
        "Fused ops on the PyTorch path: bias_dropout_add, float16",
        "Steps on 2 gloo ranks: shard, pinned decoder, float32",
        "Speed: add_relu, [1, 56, 56, 256]",
    )
    code, checks = faults.run(tmp_path, chosen)
    assert code == 0
    assert sorted(statuses(checks).values()) == ["measured", *["passed"] * 5, "skipped"]
    step = checks["shard, pinned decoder, float32"]["figures"]
    assert step["collectives"] == ["all_gather", "all_reduce", "all_to_all", "reduce_scatter"]
    for text in (capsys.readouterr().out, (tmp_path / "report.txt").read_text()):
        assert "not all was checked: 5 passed, 2 measured, 1 skipped" in text
        assert "Triton kernels: all. PyTorch sees no GPU" in text

    paths = tmp_path / "report.json", ROOT / "tests/fixtures/check_v1.json"
    written, stored = (read_file(path, "check", 1, 1 << 20) for path in paths)
    assert written["finished"] and written["machine"]["kernel_path"] == "PyTorch"
    assert fields_of(stored) <= fields_of(written)


def fields_of(value, path=""):
    if isinstance(value, dict):
        return {field for key, item in value.items() for field in fields_of(item, f"{path}.{key}")}
    if isinstance(value, list):
        return {field for item in value for field in fields_of(item, f"{path}[]")}
    return {path}


@on_a_cpu
def test_a_wrong_kernel_gives_exit_code_1_and_later_checks_run(tmp_path):
    pytest.importorskip("triton")
    good = next(check for check in kernels.small_checks() if check.name == "bias_gelu, bfloat16")
    wrong = Check("wrong", functools.partial(faults.with_a_wrong_kernel, good.run))
    code, checks = faults.run(tmp_path, faults.these(Job("Kernels", [wrong, good])))
    assert code == 1
    assert statuses(checks) == {"wrong": "wrong", good.name: "passed"}
    assert checks["wrong"]["note"].startswith("[2, 32, 256] dense, call 1, result: the largest error")
    assert "FAILED: 1 passed, 1 measured, 1 wrong" in (tmp_path / "report.txt").read_text()


def test_it_goes_on_after_an_error_a_crash_and_a_hang(tmp_path):
    fine = faults.gives_its_process
    job = job_of(fine, faults.raises, fine, faults.breaks_the_device, fine, faults.is_killed, fine)
    job.checks.extend([Check("hang", faults.hangs_holding_the_lock, seconds=1), Check("last", fine)])
    code, checks = faults.run(tmp_path, faults.these(job))
    assert code == 1
    assert list(statuses(checks).values()) == [*["passed", "crashed"] * 3, "passed", "timed out", "passed"]
    first, *others = (entry["figures"]["process"] for entry in checks.values() if entry["status"] == "passed")
    assert first == others[0] and len(set(others)) == 4  # only a plain error keeps its worker
    assert checks["1 raises"]["note"] == "ValueError: no such tile"
    assert "signal 9" in checks["5 is_killed"]["note"] and "last words" in checks["5 is_killed"]["details"]
    assert "faults.py" in (tmp_path / "report.txt").read_text()
    for process in others:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)


def test_the_report_is_true_while_checks_run(tmp_path):
    looks = Check("looks", functools.partial(faults.copies_the_report, tmp_path))
    job = job_of(faults.gives_its_process)
    job.checks.append(looks)
    code, checks = faults.run(tmp_path, faults.these(job))
    midway = checks["looks"]["figures"]
    assert code == 0 and not midway["finished"]
    assert [entry["status"] for entry in midway["checks"]] == ["measured", "passed", "skipped"]


def test_checks_that_time_does_not_reach_are_skipped_not_passed(tmp_path):
    budget = Budget(last_correctness_start=0)
    _, checks = faults.run(tmp_path, faults.these(job_of(faults.gives_its_process)), budget)
    assert statuses(checks) == {"0 gives_its_process": "skipped"}
    assert "no time left" in checks["0 gives_its_process"]["note"]


def _launched_rank(rank, port, folder):
    place = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": 2,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
    }
    os.environ.update({name: str(value) for name, value in place.items()}, GLOO_SOCKET_IFNAME="lo")
    job = job_of(faults.loses_rank_1, faults.is_wrong_on_rank_1, faults.gives_its_process, backend="gloo")
    sys.exit(command.check(folder, faults.these(job), Budget(), multiprocessing.get_context("fork")))


@on_a_cpu
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_launched_ranks_make_a_new_group_after_losing_one_and_all_exit_with_1(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    ranks = [faults.forkserver.Process(target=_launched_rank, args=(rank, port, tmp_path)) for rank in (0, 1)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(100)
        process.kill()
    assert [process.exitcode for process in ranks] == [1, 1]
    checks = faults.checks_in(tmp_path)
    assert list(statuses(checks).values()) == ["crashed", "wrong", "passed"]
    assert checks["0 loses_rank_1"]["note"].startswith("rank 1: The process was killed by signal 9")
    assert checks["1 is_wrong_on_rank_1"]["note"] == "rank 1: 2 + 2 = 5"


def gpu_facts(card=0, **changes):
    facts = json.loads((ROOT / "tests/fixtures/check_v1.json").read_text())["checks"][0]["figures"]
    gpu = {"device_type": "cuda", "card": [None, card, ""], "cards": 2, "uses_triton": True, "has_nccl": True}
    return facts | gpu | {"jobs_at_once": 8} | changes


def test_a_gpu_gets_every_kernel_in_every_precision_once_and_skips_have_reasons(tmp_path):
    facts = gpu_facts(full_size=True, card_can_be_shared=False)
    facts["versions"]["transformers"] = None
    jobs = suite.suite_for(machine.of_ranks([facts]), tmp_path).correctness
    names = [check.name for job in jobs if job.section == "Triton kernels" for check in job.checks]
    assert len(names) == len(set(names))
    for op in ("bias_gelu", "bias_dropout_add", "add_relu", "batch_norm", "attention, grouped heads"):
        assert {f"{op}, {dtype}" for dtype in ("float32", "bfloat16", "float16")} < set(names)
    assert {check.why_skipped for job in jobs for check in job.checks if not check.run} == {
        "transformers is not installed.",
        "The GPU's compute mode allows only one process.",
        "Launch with `torchrun --nproc-per-node 2 -m funcpar check`.",
    }


def test_a_peer_that_is_missing_or_fails_is_skipped_with_the_reason(monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(peers, "has_liger", lambda: False)
    facts = gpu_facts()
    facts["versions"]["transformers"] = "5"
    checks = llama_speed.checks(machine.of_ranks([facts]))
    assert [check.why_skipped for check in checks] == ["", "Liger Kernel is not installed.", ""]

    outcome = llama_speed.time_beside("a peer", faults.raises, DecoderSize(), torch.device("cpu"))
    assert outcome.status == "skipped" and "under a peer: ValueError: no such tile" in outcome.note


def test_ligers_globals_hold_only_while_its_own_model_runs(monkeypatch):
    modeling = pytest.importorskip("transformers.models.llama.modeling_llama")
    original, calls = modeling.apply_rotary_pos_emb, []

    def noted(*args):
        calls.append(args)
        return original(*args)

    def patch(model):
        monkeypatch.setattr(modeling, "apply_rotary_pos_emb", noted)

    liger = SimpleNamespace(_apply_liger_kernel_to_instance=patch)
    monkeypatch.setitem(sys.modules, "liger_kernel.transformers", liger)
    patched, plain = llama(), llama()
    peers.patch_with_liger(patched.model)
    for model, calls_so_far in (plain, 0), (patched, 1), (plain, 1):
        model(model.batch(1))
        assert len(calls) == calls_so_far


@pytest.mark.parametrize("name", speed._OPS)
def test_an_op_is_timed_on_its_small_shape(name, monkeypatch):
    def call_each_once(calls, device, budget):
        for call in calls:
            call()
        return [1.0, 4.0]

    monkeypatch.setattr(speed, "seconds_per_call", call_each_once)
    op = speed._OPS[name]
    assert "0.25 of eager's time" in speed.time_op(op.contenders, op.small_shape, torch.device("cpu")).note


def test_ranks_that_cannot_work_together_are_named():
    assert machine.of_ranks([gpu_facts(0), gpu_facts(1), gpu_facts(0, host="other")]).hosts == 2
    with pytest.raises(RankError, match="One GPU was given to ranks 0, 2"):
        machine.of_ranks([gpu_facts(0), gpu_facts(1), gpu_facts(0)])
    with pytest.raises(RankError, match="device is cuda on rank 0, but cpu on rank 1"):
        machine.of_ranks([gpu_facts(0), gpu_facts(1, device_type="cpu")])


@pytest.mark.parametrize(
    ("folder", "message"),
    [("file", "which is a file"), ("file/below", "Cannot write in"), ("", "empty"), ("s3://bucket", "URL")],
)
def test_a_bad_folder_is_a_clear_error(folder, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    monkeypatch.setattr(sys, "argv", ["funcpar", "check", "--out", folder])
    with pytest.raises(SystemExit) as caught:
        runpy.run_module("funcpar", run_name="__main__")
    assert caught.value.code == 2 and message in capsys.readouterr().err


def test_the_console_script_is_the_same_command():
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert scripts == {"funcpar": f"{cli.__name__}:{cli.main.__name__}"}


def test_every_fused_op_is_checked():
    titles = {check.name.partition(",")[0] for check in kernels.small_checks()}
    assert {op.name for op in FUSED_OPS} <= titles
