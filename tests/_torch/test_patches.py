"""A trace patches PyTorch. Other threads must not notice, and nothing may stay patched."""

import contextlib
import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, P, shard
from funcpar._torch.patches import Patch, patched
from funcpar.capture import capture

MESH = Mesh(a=2)
PATIENCE = 120
"""Seconds after which a thread gives up, so that a deadlock is a failure."""
TRACERS = {"capture": lambda fn, x: capture(fn, (x,), {}), "profile": funcpar.profile}


class Pause(nn.Module):
    """Keeps its caller waiting until `resume` is released."""

    def __init__(self):
        super().__init__()
        self.reached, self.resume = threading.Lock(), threading.Lock()
        self.reached.acquire()
        self.resume.acquire()

    def forward(self, x):
        self.reached.release()
        assert self.resume.acquire(timeout=PATIENCE)
        return x


@contextlib.contextmanager
def in_the_middle_of(trace):
    """Runs the block while another thread traces a model, and yields that trace's future."""
    pause = Pause()
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), pause, nn.Tanh())
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(trace, model, torch.ones(3, 4))
        try:
            assert pause.reached.acquire(timeout=PATIENCE), future.exception(0)
            yield future
        finally:
            pause.resume.release()
    future.result()


def runs_of_a_checkpoint(reentrant):
    runs = []

    def block(x):
        runs.append(torch.is_grad_enabled())
        return x.sin()

    checkpoint(block, torch.ones(2, requires_grad=True), use_reentrant=reentrant).sum().backward()
    return runs


def runs_of_a_compiled_graph():
    runs = []

    def backend(graph, examples):
        return lambda *args: runs.append(True) or graph(*args)

    torch.compile(lambda x: x + 1, backend=backend)(torch.ones(2))
    return len(runs)


def what_pytorch_does():
    """Uses each function that a trace replaces, in a way that shows the difference."""
    torch.manual_seed(7)
    norm, x = nn.BatchNorm1d(4, momentum=None), torch.randn(2, 3, 4)
    norm(x[0])
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    causal = nn.Transformer.generate_square_subsequent_mask(3)
    with torch.no_grad():
        encoded = encoder(x, mask=causal)
    with torch.autocast("cuda", enabled=True):
        pass
    for check in (torch._check_tensor_all, lambda false: torch._assert(false, ""), torch._check):
        with pytest.raises((RuntimeError, AssertionError, TypeError)):
            check(torch.tensor(False))
    assert not torch.distributions.constraints.positive_definite.check(torch.ones(2, 2).triu())
    facts = {
        "is compiling": torch.compiler.is_compiling(),
        "is causal": nn.modules.transformer._detect_is_causal_mask(causal),
        "momentum": norm.momentum,
        "checkpoints": [runs_of_a_checkpoint(reentrant) for reentrant in (False, True)],
        "compiled runs": runs_of_a_compiled_graph(),
    }
    return facts, [x, norm.running_var, encoded, nn.init.trunc_normal_(torch.empty(5), a=-0.5, b=0.5)]


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("tracer", TRACERS)
def test_another_thread_gets_plain_pytorch_during_a_trace(tracer):
    facts, tensors = what_pytorch_does()
    assert facts == {
        "is compiling": False,
        "is causal": True,
        "momentum": None,
        "checkpoints": [[True, True], [False, True]],
        "compiled runs": 1,
    }
    with in_the_middle_of(TRACERS[tracer]):
        facts_meanwhile, tensors_meanwhile = what_pytorch_does()
    assert facts_meanwhile == facts
    assert_close(tensors_meanwhile, tensors)


def test_another_threads_ops_stay_out_of_the_graph_and_keep_their_kernels():
    with in_the_middle_of(TRACERS["capture"]) as alone:
        pass
    with in_the_middle_of(TRACERS["capture"]) as disturbed:
        assert torch.backends.mkldnn.enabled and torch.backends.cudnn.enabled
        nn.Linear(4, 4)(torch.ones(4)).sum().backward()
    expected, found = alone.result().graph, disturbed.result().graph
    assert found.fingerprint == expected.fingerprint
    assert [node.origin.module for node in found.nodes] == [node.origin.module for node in expected.nodes]


def patchable_state():
    owners = [torch, torch.random, torch.cuda, torch.utils.checkpoint, nn.init, nn.modules.transformer]
    owners += [nn.Module, nn.Linear, nn.RNNBase, nn.TransformerEncoderLayer, *nn.BatchNorm1d.__mro__]
    owners += [torch.utils.checkpoint.CheckpointFunction]
    found = {(owner, name): value for owner in owners for name, value in vars(owner).items()}
    functions = {key: value for key, value in found.items() if not isinstance(value, type(torch))}
    return functions, torch.compiler.is_compiling.__code__, torch.backends.mkldnn.enabled, gc.isenabled()


def test_two_threads_can_capture_and_leave_pytorch_as_it_was():
    models = [
        nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()).eval(),
        nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2)),
    ]
    x, together = torch.randn(6, 4), threading.Barrier(2, timeout=PATIENCE)

    def work(model):
        together.wait()
        results = [shard(model, MESH, in_specs=P("a"))(x) for _ in range(3)]
        return results, funcpar.profile(model, x).flops

    expected = [([model(x)] * 3, funcpar.profile(model, x).flops) for model in models]
    shard(models[0], MESH)(x)  # The first call imports parts of PyTorch, which add to its namespace.
    before = patchable_state()
    with ThreadPoolExecutor(2) as pool:
        assert_close(list(pool.map(work, models, timeout=PATIENCE)), expected)
    assert patchable_state() == before


def test_a_second_capture_waits_for_the_first():
    with ThreadPoolExecutor(1) as pool:
        with in_the_middle_of(TRACERS["capture"]):
            second = pool.submit(shard(torch.neg, MESH), torch.ones(2))
            with pytest.raises(TimeoutError):
                second.result(timeout=0.2)
        assert second.result(timeout=PATIENCE).tolist() == [-1, -1]


def test_an_inner_patch_gives_way_to_the_outer_one_after_an_error():
    layer, original = nn.RNN(2, 2), nn.RNNBase.flatten_parameters
    with patched(Patch.FLATTEN_RNN_WEIGHTS, lambda original, module: "outer"):
        with pytest.raises(KeyError), patched(Patch.FLATTEN_RNN_WEIGHTS, lambda original, module: "inner"):
            assert layer.flatten_parameters() == "inner"
            raise KeyError
        assert layer.flatten_parameters() == "outer"
    assert nn.RNNBase.flatten_parameters is original


def test_every_row_of_the_table_is_applied_somewhere():
    """A row that nothing names describes a patch that is gone, or one that is made without the lock."""
    named = set()
    for path in Path(funcpar.__file__).parent.rglob("*.py"):
        if path.name != "patches.py":
            named.update(re.findall(r"\bPatch\.([A-Z_]+)\b", path.read_text()))
    assert named == set(Patch.__members__)
