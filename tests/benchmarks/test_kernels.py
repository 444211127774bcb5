"""The kernel benchmarks' counting and verdicts, against figures worked out by hand."""

import importlib
import json
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

pytest.importorskip("triton")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    # Other libraries know a package called `kernels`, which must not be confused with the script.
    monkeypatch.delitem(sys.modules, "kernels", raising=False)
    yield importlib.import_module
    sys.modules.pop("kernels", None)


def test_each_case_compares_like_with_like_and_keeps_what_it_says(script, monkeypatch):
    cases = script("kernel_cases")
    monkeypatch.setattr(cases, "DROPOUT", 0.0)
    for case in cases.CASES.values():
        args, cotangent = case.make((2, 3, 5, 16), torch.float32)
        fused, eager = (
            (y := fn(*args), cases.gradients(y, args, cotangent)) for fn in (case.fused, case.eager)
        )
        assert_close(fused, eager, rtol=1e-4, atol=1e-4)
        assert cases.kept_bytes(case.fused, args) == case.least_bytes(args[0])["kept"]


@pytest.mark.parametrize(
    ("name", "forward", "backward"),
    [
        ("bias_gelu", 2 + 2, 3 + 1),
        ("bias_dropout_add", 2 + 2.25 + 3, 2.25 + 1),
        ("batch_norm_add_relu", 3 + 3 + 2, 3 + 5),
    ],
)
def test_eagers_bytes_are_the_sum_over_its_ops(script, name, forward, backward):
    case = script("kernel_cases").CASES[name]
    args, cotangent = case.make((2, 3, 5, 16), torch.float32)
    moved = script("kernel_traffic").eager_bytes(case, args, cotangent)
    assert moved == {"forward": forward * args[0].nbytes, "backward": backward * args[0].nbytes}


def test_each_language_case_compares_like_with_like(script):
    for case in script("language_cases").LANGUAGE_CASES.values():
        args = case.make((*case.shapes[0][:-1], 16), torch.float32).args
        assert_close(case.fused(*args), case.eager(*args), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "shape", "forward", "backward"),
    [
        ("rms_norm_residual", (64, 16), 4, 4 + 8 / (64 * 2)),  # One strip's float32 sums, written and read.
        ("swiglu_halves", (8, 16), 3, 5),
        ("rope", (1, 32, 4, 16), 2 + 2 / 40, 2 + 2 / 40),  # A token has two tables and 40 heads.
    ],
)
def test_a_language_kernels_bytes(script, name, shape, forward, backward):
    traffic, case = script("kernel_traffic"), script("language_cases").LANGUAGE_CASES[name]
    operands = case.make(shape, torch.bfloat16)
    moved = traffic.language_bytes(case.fused, operands, traffic.use)
    size = operands.activation_bytes
    assert moved == pytest.approx({"forward": forward * size, "backward": backward * size})


def test_a_launch_that_bypasses_the_runners_is_counted_alike(script):
    traffic, case = script("kernel_traffic"), script("language_cases").LANGUAGE_CASES["swiglu"]
    operands = case.make((8, 16), torch.bfloat16)

    def launch_directly(launch):
        tile = launch.tiles[0]
        launch.kernel[(launch.programs(tile),)](**launch.keywords(tile))

    with traffic.use(launch_directly):
        moved = traffic.language_bytes(case.fused, operands, script("foreign_launches").sent_to)
    assert moved == {"forward": 3 * 8 * 16 * 2, "backward": 5 * 8 * 16 * 2}


def test_a_kernels_ir_says_what_it_reads_and_writes(script):
    from funcpar.triton_kernels.aot import Compiler

    compiler = Compiler("sm_90")
    launches, _ = script("kernel_traffic").language_launches("rms_norm_residual", (64, 16), torch.bfloat16)
    compiler(launches[1])
    loaded, stored = script("bytes_moved").accessed_parameters(compiler.compiled[0].code["ttir"])
    assert (loaded, stored) == ({"grad", "x", "addend", "weight"}, {"dx", "partials"})


@pytest.mark.parametrize(
    ("op", "make_args", "tensors_moved"),
    [
        ("add.Tensor", lambda x, y: (x, y), 3),
        ("add.Tensor", lambda x, y: (x, x), 2),
        ("add.Tensor", lambda x, y: (x, y[0].expand(4, 4)), 2.25),
        ("add_.Tensor", lambda x, y: (x, y), 3),
        ("copy_.default", lambda x, y: (x, y), 2),
        ("zeros_like.default", lambda x, y: (x,), 1),
        ("_unsafe_view.default", lambda x, y: (x, [16]), 0),
        ("mm.default", lambda x, y: (x, y), 0),
    ],
)
def test_an_aten_ops_bytes(script, op, make_args, tensors_moved):
    name, overload = op.split(".")
    op, args = getattr(getattr(torch.ops.aten, name), overload), make_args(torch.ones(4, 4), torch.ones(4, 4))
    assert script("bytes_moved").op_bytes(op, args, {}, op(*args)) == tensors_moved * 64


@pytest.mark.parametrize(
    ("column", "value", "met"),
    [("launches", 10, True), ("launches", 11, False), ("host_ms", 11, False), ("peak_gib", 10, False)],
)
def test_the_verdict_against_the_peers(script, column, value, met):
    verdict = script("gpu_step").PARTS["llama-1b"].verdict
    ours, peer = (dict.fromkeys(("launches", "host_ms", "peak_gib", "moved_gb"), each) for each in (9, 10))
    rows = {"funcpar.shard": ours, "funcpar.shard_module": ours | {column: value}, "torch.compile": peer}
    assert verdict({"contenders": rows | {"Liger Kernel": peer}})[0] is met
    assert not verdict({"contenders": rows | {"Liger Kernel": peer | {"moved_gb": 8}}})[0]
    assert "not installed" in verdict({"contenders": rows})[1]


def test_narrow_accesses_miss_the_target(script):
    traffic, case = script("kernel_traffic"), script("kernel_cases").CASES["bias_gelu"]
    for width, is_wide in (1024, True), (1023, False):
        forward = traffic.launches_of(case, (64, width), torch.bfloat16)[0]
        assert traffic.inspect(forward, "sm_90", 64 * width, every_tile=False)["met"] is is_wide


@pytest.mark.parametrize(
    ("backward_us", "missed"),
    [
        (100, set()),
        (105, {"compiled"}),
        (112, {"compiled", "bandwidth"}),
        (130, {"compiled", "bandwidth", "eager"}),
    ],
)
def test_the_gpu_targets(script, backward_us, missed):
    size, sides = 100e6, {"fused": (60, backward_us), "eager": (140, 150), "compiled": (70, 104)}
    times = {side: dict(zip(("forward", "backward"), pair)) for side, pair in sides.items()}
    least, moved = {"forward": 2 * size, "backward": 3 * size}, {"forward": 4 * size, "backward": 4 * size}
    row = script("kernels").judge_gpu(times, 3e6, least, moved, size)
    assert {target for target, met in row["met"].items() if not met} == missed


def test_a_quick_run_writes_its_results(script, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", "--quick", "--ops", "add_relu", "--out", str(tmp_path)])
    script("kernels").main()
    script("kernel_traffic").main()
    cpu, gpu, traffic = (
        json.loads((tmp_path / f"{name}.json").read_text())
        for name in ("kernels_cpu", "kernels_cuda", "kernel_traffic")
    )
    assert [row["kept_bytes"]["fused"] for row in cpu["rows"]] == [2 * 8 * 8 * 64 // 8] * 2
    assert gpu["status"] == ("measured" if torch.cuda.is_available() else "not measured")
    assert all(row["met"] for row in traffic["traffic"] + traffic["code"])
    assert (tmp_path / "kernels_cpu.png").exists() == bool(importlib.util.find_spec("matplotlib"))
