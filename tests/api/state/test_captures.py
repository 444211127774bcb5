"""What a change of Python state costs, what is said of it, and what is refused."""

import collections
import contextlib
import copy
import cProfile
import gc
import importlib
import itertools
import queue
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, shard, shard_module
from tests.api.state.loops import Calling, mlp
from tests.ranks import run_on_ranks

pytestmark = pytest.mark.filterwarnings("error:.*captured again")

MESH, X = Mesh(devices=2), torch.linspace(-1, 1, 48).view(8, 6)


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    assert all(each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


def test_toggling_costs_nothing_after_the_first_time(counts):
    model = shard_module(Calling(lambda self, h: h * self.scale, scale=1), MESH, (X,))
    for model.scale, is_hooked in [(1, False), (2, False), (3, False), (1, True)] * 3:
        hook = model.linear.register_forward_hook(lambda module, args, y: -y) if is_hooked else None
        assert_close(model(X), model.linear(X) * model.scale)
        if hook:
            hook.remove()
    assert counts.captures.call_count == counts.searches.call_count == 4


def test_an_equal_graph_keeps_its_plan(counts):
    model = shard_module(Calling(lambda self, h: h * (self.step < 10), step=0), MESH, (X,))
    for model.step in range(3):
        assert model.forward.plan(X) is model.forward.plan()
    assert (counts.captures.call_count, counts.searches.call_count) == (3, 1)


def test_a_new_defaultdict_with_a_new_lambda_costs_nothing(counts):
    state = types.SimpleNamespace()

    def add_up(x):
        state.totals["x"] += x.abs().sum()
        return -x

    sharded = shard(add_up, MESH)
    for _ in range(3):
        state.totals = collections.defaultdict(lambda: 1.0)
        sharded(X)
        assert_close(state.totals["x"], 1 + X.abs().sum())
    assert counts.captures.call_count == 1


def test_state_that_the_trace_did_not_read_costs_nothing(counts):
    class Trainer:
        def __init__(self):
            self.model, self.history, self.loss = mlp(), [], None
            self.options, self.names = {"scale": 2, "step": 0}, types.SimpleNamespace(shift=1, step=0)

        def step(self, x):
            result = types.SimpleNamespace(loss=self.model(x).sum())
            self.history.append(result.loss.detach())
            self.model.last = result.loss
            return result.loss * self.options["scale"] + self.names.shift

    trainer = Trainer()
    step = shard(trainer.step, MESH)
    for number in range(6):
        trainer.loss = step(X).item()
        trainer.options["step"] = trainer.names.step = trainer.model.last = trainer.model[0].step = number
        random.random(), np.random.rand()
    assert counts.captures.call_count == 1 and len(trainer.history) == 6


def test_captures_own_patches_of_pytorch_are_no_writes(counts):
    names = dict(vars(nn.modules.transformer))
    model = shard_module(nn.Transformer(6, 2, 1, 1, 8, batch_first=True), MESH, (X, X))
    model(X, X), model(X, X)
    assert counts.captures.call_count == 1
    assert {name: vars(nn.modules.transformer)[name] for name in names} == names


def test_what_pytorch_reads_of_the_environment_costs_nothing(counts, monkeypatch):
    model = shard_module(mlp(), MESH, (X,))
    for value in "12":
        loss = model(X).sum()
        monkeypatch.setenv("STEP", value)
        loss.backward()
    assert counts.captures.call_count == 1


def test_new_tensors_and_equal_objects_cost_nothing(counts):
    class Options:
        def __init__(self):
            self.scale, self.inner = 0.25 * 2, [torch.randn(4)]

    model = mlp()
    sharded = shard(lambda options, x: model(x) * options.scale + options.inner[0], MESH)
    for _ in range(3):
        model[2], options = nn.Linear(8, 4), Options()
        assert_close(sharded(options, X), model(X) * 0.5 + options.inner[0])
    assert counts.captures.call_count == 1


def test_state_that_keeps_changing_warns_once_and_is_named():
    model = shard_module(nn.Sequential(nn.Linear(6, 6), nn.LeakyReLU()), MESH, (X,))

    def anneal():
        for model[1].negative_slope in range(2, 10):
            model(X)

    (message,) = warnings_of(anneal)
    assert "Sequential.1.negative_slope, which keeps changing" in message


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (random.random, "draws from random"),
        (np.random.rand, "draws from numpy.random"),
        (lambda: np.random.default_rng().random(), "from a random generator"),
        (lambda: random.Random().random(), "from a random generator"),
        (lambda: time.perf_counter() % 1, "reads the clock, in line"),
    ],
)
def test_what_differs_in_every_call_is_read_again_with_one_warning(counts, read, words):
    sharded, found = shard(lambda x: x + torch.tensor(read(), dtype=x.dtype), MESH), set()
    (message,) = warnings_of(lambda: found.update(sharded(X.double())[0, 0].item() for _ in range(6)))
    assert words in message and len(found) == 6 and counts.searches.call_count == 1


def test_every_call_prints(capsys):
    sharded = shard(lambda x: print("called") or -x, MESH)
    sharded(X), sharded(X)
    assert capsys.readouterr().out == "called\n" * 2


def _meddles(self, h):
    self.aux, self.count, self.buffer = h, self.count + 1, self.buffer + random.random()
    self.log.append(h)
    del self.spare
    self.linear.weight.cached = h
    return h if not self.fails or h.sum() > 0 else -h


@pytest.mark.filterwarnings("ignore:.*captured again")
@pytest.mark.parametrize("how", ["fails", "plan", "warmup", "profile"])
def test_a_capture_that_is_no_call_changes_nothing(how):
    model = Calling(
        _meddles, count=0, log=[], spare=1, fails=how == "fails", buffer=nn.Buffer(torch.ones(()))
    )
    before = dict(vars(model)), model.buffer, model.linear.weight, random.getstate(), dict(vars(nn.Linear))
    if how == "fails":
        with pytest.raises(funcpar.Error, match="control flow"):
            shard_module(model, MESH, (X,))
    elif how == "profile":
        funcpar.profile(model, X)
    else:
        getattr(shard(model, MESH), how)(X)
    assert (vars(model), model.buffer, model.linear.weight, random.getstate(), vars(nn.Linear)) == before
    assert not model.log and not vars(model.linear.weight)


def test_a_stand_in_where_capture_cannot_see_is_an_error_to_use():
    hidden = queue.SimpleQueue()
    shard(lambda x: hidden.put(x * 2), MESH)(X)
    escaped = hidden.get()
    for use in (lambda: escaped + 1, escaped.sum, lambda: shard(lambda x: x + escaped, MESH)(X)):
        with pytest.raises(funcpar.Error, match="has no data"):
            use()


def _counts_in_backward(self, h):
    h.register_hook(lambda _: setattr(self, "count", self.count + 1))
    return h * 2


def _accumulates_in_backward(self, h):
    h.register_hook(lambda gradient: setattr(self, "total", self.total + gradient.sum()))
    return h * 2


@pytest.mark.parametrize(
    ("then", "words"),
    [
        (lambda self, h: h * next(self.steps), "Calling.steps, an iterator"),
        (lambda self, h: setattr(self, "later", lambda: h) or h, "function in Calling.later"),
        (lambda self, h: setattr(self, "new", nn.Parameter(h.detach())) or h, "makes Calling.new"),
        (lambda self, h: torch.vmap(lambda row: setattr(self, "row", row) or row)(h), "Under vmap"),
        (lambda self, h: h * sum(itertools.islice(self.steps, 1)), "Calling.steps, an iterator"),
        (lambda self, h: self.linear.bias.register_hook(torch.neg) and h, "gradient hook on a parameter"),
        (lambda self, h: h * self.linear.bias._version, "_version"),
        (
            lambda self, h: h * self.scales.get(self.linear.bias, 1),
            "looks a parameter .* up in Calling.scales",
        ),
        (_counts_in_backward, "changes Calling.count"),
        (_accumulates_in_backward, "Calling.total from its old value"),
    ],
)
def test_what_cannot_be_repeated_is_refused(then, words):
    model = Calling(then, steps=itertools.count(), count=0, total=torch.zeros(()))
    model.scales = {model.linear.bias: 2}
    with pytest.raises(funcpar.Error, match=words):
        shard_module(model, MESH, (X,))(X).sum().backward()
    assert next(model.steps) == model.count == model.total == 0


def _counting():
    yield from itertools.count()


@pytest.mark.parametrize("kind", ["generator", "method", "queue"])
def test_a_source_of_values_is_refused_before_it_loses_one(kind):
    generator, method, waiting = _counting(), itertools.count().__next__, queue.SimpleQueue()
    waiting.put(0)
    take = {
        "generator": lambda: generator.send(None),
        "method": lambda: method(),
        "queue": lambda: waiting.get(),
    }
    chosen = take[kind]
    with pytest.raises(funcpar.Error, match="an iterator or a queue"):
        shard(lambda x: x + chosen(), MESH)(X)
    assert chosen() == 0


def test_a_change_to_what_backward_reads_is_refused_until_the_next_call():
    class Reversal(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            return -Reversal.strength * gradient

    sharded, x = shard(lambda x: Reversal.apply(x).sum(), MESH), X.clone().requires_grad_()
    for strength in 2.0, 1.0, 2.0:  # the last two start from a cached trace
        loss = sharded(x)
        Reversal.strength = strength
        with pytest.raises(funcpar.Error, match=r"Reversal\.strength, which has changed"):
            loss.backward()
        assert_close(torch.autograd.grad(sharded(x), x)[0], torch.full_like(x, -strength))


def _caught(attempt):
    def run(x):
        with contextlib.suppress(Exception):
            return attempt(x)
        return x * 2

    return run


def _caught_in_backward(x):
    (y := x * 2).register_hook(_caught(lambda gradient: gradient / gradient.max().item()))
    return y


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (_caught(lambda x: x / x.max().item()), "control flow"),
        (_caught(lambda x: x[x > 0]), "depends on data"),
        (_caught(lambda x: x + x.detach().numpy().sum()), "reads a tensor's memory"),
        (_caught(lambda x: x * len(str(x))), "prints or formats"),
        (_caught_in_backward, "control flow"),
        (lambda x: x * len(f"{x.sum():.3f}"), "prints or formats"),
        (lambda x: x + torch.tensor([x.min(), x.max()]).sum(), "torch.stack"),
        (lambda x: x + copy.deepcopy(x.detach()), r"(?s)clone\(\).*test_captures"),
    ],
)
def test_what_needs_data_is_refused_even_if_the_function_catches_that(fn, words):
    with pytest.raises(funcpar.Error, match=words):
        shard(fn, MESH)(X.clone().requires_grad_()).sum().backward()


@pytest.mark.filterwarnings("ignore:.* is deprecated", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("export", [torch.export.export, torch.jit.trace])
def test_exporting_a_sharded_module_is_refused(export):
    with pytest.raises(funcpar.Error, match="into a plain model"):
        export(shard_module(mlp(), MESH, (X,)), (X,))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_block_that_changes_a_tensor_gets_a_warning(reentrant):
    def through(block):
        return shard(lambda x: checkpoint(block, x, use_reentrant=reentrant), MESH)(
            X.clone().requires_grad_()
        )

    with pytest.warns(UserWarning, match="does it again when it recomputes"):
        through(nn.BatchNorm1d(6))
    assert not warnings_of(lambda: through(nn.BatchNorm1d(6).eval()))


def test_a_string_that_keeps_changing_warns_once():
    sharded = shard(lambda batch: -batch["x"], MESH)
    (message,) = warnings_of(lambda: [sharded({"x": X, "name": name}) for name in "abcdef"])
    assert "is a Python string that keeps changing" in message


def test_a_hook_that_is_removed_before_backward_does_not_run():
    model = Calling(lambda self, h: self.handles.append(h.register_hook(torch.neg)) or h * 2, handles=[])
    loss = shard_module(model, MESH, (X,))(X).sum()
    model.handles.pop().remove()
    with pytest.raises(funcpar.Error, match=r"the hook of Calling\.handles"):
        loss.backward()


def test_zero_grad_inside_does_not_leave_a_gradient():
    model = shard_module(Calling(lambda self, h: self.zero_grad() or h), MESH, (X,))
    model(X).sum().backward()
    with pytest.raises(funcpar.Error, match=r"zero_grad\(\) outside"):
        model(X)


def test_two_pending_calls_do_not_lose_what_a_hook_accumulates():
    model = shard_module(Calling(_accumulates_in_backward, total=0.0), MESH, (X,))
    first, second = model(X), model(X)
    first.sum().backward()
    with pytest.raises(funcpar.Error, match=r"Calling\.total, which has changed"):
        second.sum().backward()
    assert model.total == 96


def test_adamw_inside_a_function_is_right_or_refused():
    model, eager = mlp(), mlp()
    eager.load_state_dict(model.state_dict())

    def step(model, optimizer, x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    optimizer, eager_optimizer, sharded = (
        *(torch.optim.AdamW(m.parameters()) for m in (model, eager)),
        shard(step, MESH),
    )
    with pytest.raises(funcpar.Error, match=r"funcpar\.optim.*optimizer\.step\(\) outside"):
        for _ in range(2):
            sharded(model, optimizer, X)
            step(eager, eager_optimizer, X)
    assert_close(model.state_dict(), eager.state_dict())
    assert_close(optimizer.state_dict(), eager_optimizer.state_dict())


def test_a_gradient_that_was_left_between_calls_is_not_ignored():
    w = torch.ones(6, requires_grad=True)

    def step(x):
        (x @ w).sum().backward()
        gradient, w.grad = w.grad, None
        return gradient

    sharded = shard(step, MESH)
    assert_close(sharded(X), X.sum(0))
    w.sum().backward()
    with pytest.raises(funcpar.Error, match="grad"):
        sharded(X)


def test_a_container_that_is_changed_and_reached_in_two_ways_is_refused():
    state = {"x": X}
    with pytest.raises(funcpar.Error, match="second way"):
        shard(lambda given: given.update(x=-X) or state["x"] * 2, MESH)(state)
    assert state["x"] is X


def test_an_import_during_capture_stays(tmp_path, monkeypatch):
    (tmp_path / "a_registry.py").write_text("TABLE = {}")
    (tmp_path / "a_plugin.py").write_text("import a_registry\na_registry.TABLE['double'] = 2")
    monkeypatch.syspath_prepend(tmp_path)
    table = importlib.import_module("a_registry").TABLE
    sharded = shard(lambda x: importlib.import_module("a_plugin") and x * sum(table.values()), MESH)
    sharded.plan(X)
    assert table == {"double": 2}
    assert_close(sharded(X), X * 2)
    table["double"] = 3
    assert_close(sharded(X), X * 3)


def test_another_threads_changes_are_not_the_functions():
    model = Calling(None, progress=0)
    started, finished = threading.Lock(), threading.Lock()
    started.acquire(), finished.acquire()

    def report():
        started.acquire()
        model.progress = 1
        finished.release()

    threading.Thread(target=report).start()
    model.then = lambda self, h: started.release() or (finished.acquire() and h)
    shard(model, MESH).plan(X)
    assert model.progress == 1


def test_a_profiler_goes_on_after_a_capture():
    def later():
        pass

    with cProfile.Profile() as profiler:
        shard(torch.neg, MESH)(X)
        later()
    assert later.__code__ in {entry.code for entry in profiler.getstats()} and sys.getprofile() is None


def test_a_trace_that_serves_one_call_does_not_keep_its_tensors():
    state, references = {}, []
    sharded = shard(lambda x: x * state["weight"] * (random.random() < 2), MESH)
    with pytest.warns(UserWarning, match="every call is captured again"):
        for _ in range(5):
            state["weight"] = torch.ones(4)
            references.append(weakref.ref(state["weight"]))
            sharded(torch.ones(4))
    gc.collect()
    # The first trace stays with the plan, and the last weight is still in use.
    assert [reference() is None for reference in references[1:-1]] == [True] * 3


def test_stored_tensors_of_earlier_calls_are_freed():
    def keep(self, h):
        self.record = record = {"activation": h}
        h.register_hook(lambda gradient: record.update(gradient=gradient))
        self.state = self.state.detach() + h.mean()
        return h.tanh()

    model, stored = shard_module(Calling(keep, state=torch.zeros(()), record=None), MESH, (X,)), []
    for _ in range(6):
        model(X).sum().backward()
        stored += map(weakref.ref, [model.state, *model.record.values()])
    gc.collect()
    assert not any(reference() is not None for reference in stored[6:-3])


def draws_on_ranks_that_are_seeded_apart():
    def drop(self, h):
        return (h.tanh() if random.random() < 0.5 else h) * torch.tensor(np.random.rand(6), dtype=h.dtype)

    def seed(number):
        random.seed(number)
        np.random.seed(number)

    torch.manual_seed(0)
    model = Calling(drop)
    seed(0)
    expected, next_draw = [model(X) for _ in range(5)], random.random()
    seed(dist.get_rank())
    shard_module(model, Mesh(devices=2), (X,))
    assert_close([model(X) for _ in range(5)], expected)
    assert random.random() == (next_draw if dist.get_rank() == 0 else random.Random(1).random())


def state_that_differs_between_ranks():
    torch.manual_seed(0)
    model = shard_module(Calling(lambda self, h: h * min(self.scale, 2), scale=2), Mesh(devices=2), (X,))
    expected = model(X)
    model.scale += dist.get_rank()  # one rank captures again, and finds the same graph
    model(X).sum().backward()
    assert_close(model(X), expected)
    model.scale = 1 + dist.get_rank()
    with pytest.raises(funcpar.Error, match="different calls"):
        model(X)


def on_ranks():
    draws_on_ranks_that_are_seeded_apart()
    state_that_differs_between_ranks()


def test_on_real_ranks():
    run_on_ranks(2, on_ranks)
