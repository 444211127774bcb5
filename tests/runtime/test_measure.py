"""`Hardware.measure`, with a clock that gives known times."""

import dataclasses

import pytest
import torch

from funcpar import Hardware, Mesh, shard
from funcpar.core.hardware import PRESETS
from funcpar.rules.reshard.costs import time_without_casts
from funcpar.runtime.measure import links, timer


@pytest.fixture(autouse=True)
def _small_probes(monkeypatch):
    monkeypatch.setitem(timer._SIZES, "cpu", timer.ProbeSizes(256, 32, 1 << 16, 1 << 24))


@pytest.mark.parametrize("preset", ["cpu", "h100"])
def test_the_measured_hardware_predicts_the_times_that_were_measured(monkeypatch, preset):
    def seconds(self, run, repeats=1):
        run()
        return 1e-2 if getattr(run, "func", None) is torch.matmul else 1e-5

    monkeypatch.setattr(timer.Timer, "seconds", seconds)
    with torch.inference_mode(), torch.autocast("cpu"):
        hardware = Hardware.measure(Mesh(a=1, hardware=preset, device="cpu"))
    matrix = torch.empty(256, 256, device="meta")
    plan = shard(torch.mm, Mesh(a=1, hardware=hardware)).plan(matrix, matrix)
    assert plan.time == pytest.approx(1e-2, rel=0.01) and "measured by Hardware.measure" in str(plan)
    assert hardware.memory_bandwidth * hardware.memory_efficiency == pytest.approx(2 * (1 << 16) / 1e-5)


def test_the_links_of_a_known_machine_are_recovered(monkeypatch):
    known = dataclasses.replace(PRESETS["h100"], ring_latency=0, link_bandwidth=3e10, link_ramp=4e-5)

    def seconds_of(kind, nbytes, ranks=4):
        return time_without_casts(
            kind, (0,), nbytes, nbytes // ranks if kind == "reduce_scatter" else nbytes, (ranks,), known
        )

    monkeypatch.setattr(links, "communicator_of", lambda mesh: type("Stub", (), {"group": lambda *_: None})())
    monkeypatch.setattr(links._AxisProbe, "_starter", lambda self, kind, nbytes: (kind, nbytes))
    monkeypatch.setattr(links._AxisProbe, "_seconds", lambda self, start, repeats=1: seconds_of(*start))
    monkeypatch.setattr(links._AxisProbe, "overlap", lambda self: 0.5)
    mesh = Mesh(a=4)
    found = links.with_link_figures(PRESETS["h100"], mesh, timer.Timer(mesh))
    for kind in ("all_reduce", "all_gather", "reduce_scatter"):
        for nbytes in (1 << 20, 1 << 22, 1 << 30):
            written = nbytes // 4 if kind == "reduce_scatter" else nbytes
            predicted = time_without_casts(kind, (0,), nbytes, written, (4,), found)
            assert predicted == pytest.approx(seconds_of(kind, nbytes), rel=0.06)
    assert found.link_ramp == pytest.approx(4e-5, rel=0.2)
