"""A short form of `funcpar check` on a GPU."""

from tests.cli import faults


def test_a_short_form_passes(tmp_path):
    chosen = faults.only(
        "Triton kernels: uniform",
        "Triton kernels: attention, causal and masked, bfloat16",
        "Triton kernels: bias_dropout_add, float16",
        "Triton kernels: rope, bfloat16",
        "Steps on 2 gloo ranks that share the GPU: the four collectives",
        "Steps on 1 NCCL rank: torch.distributed alone",
        "Speed: bias_gelu, [2, 32, 256]",
    )
    code, checks = faults.run(tmp_path, chosen)
    assert code == 0, (tmp_path / "report.txt").read_text()
    assert sorted(entry["status"] for entry in checks.values()) == [*["measured"] * 2, *["passed"] * 6]
    assert len(checks["attention, causal and masked, bfloat16"]["figures"]["triton_kernels"]) >= 2
    kinds = checks["the four collectives"]["figures"]["collectives"]
    assert kinds == ["all_gather", "all_reduce", "all_to_all", "reduce_scatter"]
