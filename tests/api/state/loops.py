"""Small loops around Python state. Each yields what it observes, with funcpar or without.

A loop gets `run`, whose `shard` and `module` either shard or do nothing.
"""

import array
import collections
import concurrent.futures
import contextvars
import copy
import ctypes
import dataclasses
import enum
import functools
import io
import logging
import os
import pathlib
import random
import tempfile
import threading
import types
import weakref
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import funcpar

LOOPS = {}


def loop(function):
    LOOPS[function.__name__] = function
    return function


class Plain:
    def __init__(self, dtype):
        self.dtype = dtype

    def shard(self, fn, **options):
        return fn

    def module(self, module, *example):
        return module.to(self.dtype)

    def rows(self, width=6):
        return torch.randn(8, width).to(self.dtype)


class OnMesh(Plain):
    def __init__(self, dtype, mesh):
        self.dtype, self.mesh = dtype, mesh

    def shard(self, fn, **options):
        return funcpar.shard(fn, self.mesh, **options)

    def module(self, module, *example):
        split = funcpar.P("devices")
        return funcpar.shard_module(module.to(self.dtype), self.mesh, example, param_specs=split)


def observe(name, run):
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    return [copy.deepcopy(_detached(funcpar.gather(each))) for each in LOOPS[name](run)]


def _detached(tree):
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), tree)


def mlp():
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))


def gradients(module):
    return {name: x.grad for name, x in module.named_parameters()}


class Calling(nn.Module):
    """A linear layer, followed by a function of the module and its result."""

    def __init__(self, then, **attributes):
        super().__init__()
        self.linear, self.then = nn.Linear(6, 6), then
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.then(self, self.linear(x))


# What changes between calls


@loop
def attributes(run):
    model = Calling(lambda self, h: h / self.temperature if self.flag else -h, temperature=1.0, flag=True)
    model = run.module(model, x := run.rows())
    for model.flag, model.temperature in [(True, 1.0), (True, 2.0), (False, 2.0), (True, 1), (True, 2.0)]:
        yield model(x)


@loop
def a_submodules_attribute(run):
    model = run.module(nn.Sequential(nn.Linear(6, 8), nn.Dropout(0.5), nn.LeakyReLU(0.1)), x := run.rows())
    model(x)
    model[1].p = 0
    yield model(x)
    model[2].negative_slope = 0.5
    yield model(x)


@loop
def attributes_that_come_and_go(run):
    class Scaled(Calling):
        scale = 2

    def scaled(self, h):
        return h * getattr(self, "sca" + "le"[:2]) + getattr(self, "shift", 0)

    model = run.module(Scaled(scaled), x := run.rows())
    yield model(x)
    model.shift = 1
    yield model(x)
    Scaled.scale = 3
    yield model(x)
    model.scale = 4
    yield model(x)
    del model.scale, model.shift
    yield model(x)
    Calling.shift = 5
    try:
        yield model(x)
    finally:
        del Calling.shift


@loop
def methods_that_are_replaced(run):
    class Doubling(nn.Module):
        def forward(self, x):
            return x * 2

    model = run.module(nn.Sequential(nn.Linear(6, 8), Doubling()), x := run.rows())
    yield model(x)
    Doubling.forward = lambda self, x: x * 3
    yield model(x)
    model[1].forward = lambda x: x * 4
    yield model(x)
    model[1].forward = functools.partial(torch.mul, other=5)
    yield model(x)
    model[1].forward.keywords["other"] = 6
    yield model(x)


@loop
def submodules(run):
    model = run.module(mlp(), x := run.rows())
    yield model(x)
    model[1] = nn.ReLU()
    yield model(x)
    model.append(nn.Softmax(-1))
    yield model(x)
    del model[1]
    yield model(x)


@loop
def tensor_attributes(run):
    model = run.module(
        Calling(lambda self, h: h if self.gate is None else h * self.gate, gate=None), run.rows()
    )
    for shape in [(6,), (6,), (8, 1), ()]:
        model.gate = gate = torch.randn(shape).to(run.dtype).requires_grad_()
        model(run.rows()).sum().backward()
        yield gate.grad


@loop
def a_tensor_that_is_only_measured(run):
    model = run.module(Calling(lambda self, h: h * len(self.ruler), ruler=torch.ones(2)), x := run.rows())
    for size in (2, 3):
        model.ruler = torch.ones(size)
        yield model(x)


@loop
def a_closed_over_module(run):
    model, x = mlp().to(run.dtype), run.rows()
    sharded = run.shard(lambda x: model(x))
    yield sharded(x)
    model.load_state_dict(mlp().to(run.dtype).state_dict(), assign=True)
    sharded(x).sum().backward()
    yield gradients(model)
    model = mlp().to(run.dtype)
    yield sharded(x)
    model[2].bias = None
    yield sharded(x)


@loop
def closure_variables(run):
    scale, table = 1, run.rows()

    def helper(x):
        return sum(x * scale for _ in range(2))

    sharded, x = run.shard(lambda x: torch.func.grad(lambda x: (helper(x) * table).sum())(x)), run.rows()
    for _ in range(3):
        yield sharded(x)
        scale, table = scale + 1, run.rows()


SCALE, SETTINGS = 1, {"shift": 0, "nested": [{"power": 1}]}
VARIABLE, PER_THREAD = contextvars.ContextVar("variable", default=1), threading.local()


def _reads_globals(x):
    from_environment = int(os.environ.get("FUNCPAR_TEST_SCALE", "1"))
    scale = SCALE * VARIABLE.get() * getattr(PER_THREAD, "scale", 1) * from_environment
    return F.gelu(x * scale + SETTINGS["shift"]) ** SETTINGS["nested"][0]["power"]


@loop
def globals_of_all_kinds(run):
    global SCALE
    sharded, x, gelu = run.shard(_reads_globals), run.rows() / 8, F.gelu
    token = VARIABLE.set(1)
    try:
        yield sharded(x)
        SCALE = 2
        yield sharded(x)
        SETTINGS["shift"] = 1
        yield sharded(x)
        SETTINGS["nested"][0]["power"] = 2
        yield sharded(x)
        VARIABLE.set(-1)
        yield sharded(x)
        PER_THREAD.scale = 0.5
        yield sharded(x)
        os.environ["FUNCPAR_TEST_SCALE"] = "2"
        yield sharded(x)
        F.gelu = torch.sin
        yield sharded(x)
    finally:
        SCALE, SETTINGS["shift"], SETTINGS["nested"][0]["power"], F.gelu = 1, 0, 1, gelu
        VARIABLE.reset(token)
        vars(PER_THREAD).clear()
        os.environ.pop("FUNCPAR_TEST_SCALE", None)


@loop
def containers_of_all_kinds(run):
    class Target:
        value = 1

    target, chosen, table, recent = Target(), {0}, np.ones(6), collections.deque([1.0], maxlen=2)
    reference, cached = weakref.ref(target), functools.cache(lambda: types.SimpleNamespace(value=1))
    cached()

    def fn(x):
        x = x * torch.tensor(table, dtype=x.dtype) * sum(recent) * reference().value * cached().value
        return torch.stack([x[i] for i in range(8) if i in chosen])

    sharded, x = run.shard(fn), run.rows()
    for change in [
        lambda: None,
        lambda: chosen.add(3),
        lambda: table.put(2, 0.5),
        lambda: recent.append(2.0),
        lambda: setattr(target, "value", 2),
        lambda: setattr(cached(), "value", -1),
    ]:
        change()
        yield sharded(x)


@loop
def the_inside_of_an_argument(run):
    class Options:
        pass

    class Slotted:
        __slots__ = ("t",)

    options, x = Options(), run.rows()
    options.inner, options.values, options.slotted, options.t = Options(), [1], Slotted(), np.float32(1)
    options.inner.t = options.slotted.t = 1
    sharded = run.shard(lambda c, x: x * c.inner.t + c.values[0] * c.slotted.t - float(c.t))
    yield sharded(options, x)
    options.inner.t = 2
    yield sharded(options, x)
    options.values[0] = 3
    yield sharded(options, x)
    options.slotted.t = 4
    yield sharded(options, x)
    for options.t in map(np.float32, range(3)):
        yield sharded(options, x)
    for options.inner.t in (run.rows(), run.rows()):
        yield sharded(copy.deepcopy(options), x)


@loop
def functions_and_classes_as_arguments(run):
    sharded, x = run.shard(lambda make, fn, x: fn(make()(x))), run.rows()
    for make, scale in [(nn.ReLU, 1), (nn.Tanh, 1), (nn.Tanh, 2)]:
        yield sharded(make, lambda x, scale=scale: x * scale, x)


@loop
def what_is_shared_and_what_is_not(run):
    state = types.SimpleNamespace(a=[], b=[], u=run.rows(), v=run.rows())

    def fn(x):
        state.a.append(1)
        return x * len(state.b) + state.u - state.v + (state.u is state.v)

    sharded, x = run.shard(fn), run.rows()
    for share_lists, share_tensors in [(False, False), (True, False), (False, True), (False, False)]:
        state.a = []
        state.b, state.v = state.a if share_lists else [], state.u if share_tensors else run.rows()
        yield sharded(x)


@loop
def hooks_that_come_and_go(run):
    model, x = mlp(), run.rows()
    model = run.module(model, x)
    for scale in (2, 3):
        with model[0].register_forward_hook(lambda module, args, y, scale=scale: y * scale):
            yield model(x)
            with model[2].register_forward_pre_hook(lambda module, args: -args[0]):
                yield model(x)
        yield model(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1):
        yield model(x)


@loop
def marks_on_parameters(run):
    model = Calling(lambda self, h: h * getattr(self.linear.weight, "scale", 1))
    model.linear.weight.scale = 2
    model = run.module(model, x := run.rows())
    yield model(x)
    model.linear.weight.scale = 3
    yield model(x)
    del model.linear.weight.scale
    yield model(x)
    model.linear.weight.scale = 4
    yield model(x)


@loop
def marks_on_arguments_and_results(run):
    def scaled(x):
        x.calls, y = getattr(x, "calls", 0) + 1, x * getattr(x, "scale", 1)
        x.total, y.source = x.sum(), "scaled"
        return y

    fn, x = run.shard(scaled), run.rows()
    for x.scale in (2, 3, run.rows(), run.rows()):
        yield fn(x).source, fn(x), x.calls, x.total
    yield fn(fresh := run.rows()), fresh.calls, x.calls


@loop
def whether_a_tensor_is_a_parameter(run):
    fn, x = run.shard(lambda x: x * isinstance(x, nn.Parameter)), run.rows()
    yield fn(x), fn(nn.Parameter(x, requires_grad=False))
    yield run.module(Calling(lambda self, h: h * isinstance(self.linear.bias, nn.Parameter)), x)(x)


@loop
def flags_that_forward_sets(run):
    def freezes(self, h):
        self.bias.requires_grad = False
        return h + self.bias

    model = run.module(Calling(freezes, bias=nn.Parameter(torch.ones(6))), run.rows())
    saliency = run.shard(lambda x: x.requires_grad_().square().sum())
    for _ in range(2):
        model.requires_grad_()(run.rows()).sum().backward()
        saliency(x := run.rows()).backward()
        yield model.bias.requires_grad, gradients(model), x.grad


@loop
def numbers_that_are_kept_in_c(run):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = 1.0

        def forward(self, x):
            return x + self.shift if self.training else x - self.shift

    numbers, shared, objects = array.array("d", [1]), ctypes.c_double(1), np.array([1.0, None])
    scripted = torch.jit.script(nn.Sequential(Scaled()))
    fn, x = run.shard(lambda x: scripted(x) * numbers[0] * shared.value * objects[0]), run.rows()
    yield fn(x)
    for holder in numbers, objects:
        holder[0] = 2.0
        yield fn(x)
    shared.value = 3
    yield fn(x)
    next(scripted.children()).shift = 5.0
    yield fn(x)
    scripted.eval()
    yield fn(x)


@loop
def a_scripted_submodule(run):
    model = run.module(nn.Sequential(torch.jit.script(nn.Linear(6, 6)), nn.Tanh()), x := run.rows())
    for _ in range(2):
        model(x).sum().backward()
        yield gradients(model)


@loop
def files_logs_and_threads(run):
    logger, lines, settings = logging.Logger("loop", logging.ERROR), io.StringIO(), Calling(None, scale=1)
    logger.addHandler(logging.StreamHandler(lines))
    with tempfile.TemporaryDirectory() as folder, concurrent.futures.ThreadPoolExecutor(1) as pool:
        path, mapped = pathlib.Path(folder, "scale"), np.memmap(f"{folder}/mapped", float, "w+", shape=1)
        readers = [
            lambda x: x * float(path.read_text()),
            lambda x: x * float(mapped[0]),
            lambda x: x * pool.submit(lambda: settings.scale).result(),
            lambda x: logger.warning("called") or x * logger.level,
        ]
        readers, x = list(map(run.shard, readers)), run.rows()
        for scale, level in (1, logging.ERROR), (2, logging.INFO), (3, logging.INFO):
            path.write_text(str(scale))
            mapped[0], settings.scale, logger.level = scale, scale, level
            logger._cache.clear()
            yield [read(x) for read in readers], lines.getvalue()


@loop
def containers_with_the_same_items_and_other_settings(run):
    state = types.SimpleNamespace(window=collections.deque(maxlen=2), scales=collections.defaultdict(int))
    fn, x = run.shard(lambda x: x * state.window.maxlen + state.scales.default_factory()), run.rows()
    yield fn(x)
    state.window = collections.deque(maxlen=3)
    yield fn(x)
    state.scales.default_factory = lambda: 5
    yield fn(x)


@loop
def state_that_a_default_factory_reads(run):
    default = 1
    scales = collections.defaultdict(lambda: default)
    fn, x = run.shard(lambda x: x * scales["missing"]), run.rows()
    yield fn(x)
    default = 2
    scales.clear()
    yield fn(x)


@loop
def state_without_a_name_in_the_code(run):
    class Size(enum.Enum):
        SMALL = 1

    settings = types.ModuleType("settings")
    remembered = functools.cache(lambda: settings.hidden)
    settings.scale_2, settings.hidden, Size.SMALL.factor = 1, 1, 1

    def scaled(x):
        factors = (
            getattr(settings, f"scale_{x.ndim}"),
            Size.SMALL.factor,
            remembered(),
            int(os.getenv("SCALE", 1)),
        )
        return x * max(factors)

    fn, x = run.shard(scaled), run.rows()
    remembered()
    yield fn(x)
    settings.scale_2 = 2
    yield fn(x)
    Size.SMALL.factor, settings.hidden = 3, 4
    yield fn(x)
    remembered.cache_clear()
    yield fn(x)
    with mock.patch.dict(os.environ, SCALE="5"):
        yield fn(x)
    with_builtin = run.shard(lambda x: x * A_BUILTIN)  # noqa: F821
    for scale in 1, 2:
        with mock.patch("builtins.A_BUILTIN", scale, create=True):
            yield with_builtin(x)


@loop
def classes_and_functions_that_are_patched(run):
    class Layers(nn.Sequential):
        pass

    model = run.module(Layers(nn.Linear(6, 6), nn.ReLU()), x := run.rows())
    yield model(x)
    with mock.patch.object(F, "relu", lambda x, inplace: x.tanh()):
        yield model(x)
    Layers.forward = lambda self, x: -nn.Sequential.forward(self, x)
    yield model(x)
    model.__class__ = nn.Sequential
    yield model(x)


@loop
def pytorchs_own_settings(run):
    class Negated(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **kwargs or {}) * -1 if func is torch.tanh else func(*args, **kwargs or {})

    fn, x = run.shard(lambda x: torch.tanh(x) + torch.is_inference_mode_enabled()), run.rows()
    for setting in torch.no_grad, torch.inference_mode, torch.enable_grad, Negated:
        with setting():
            y = fn(x)
        yield y


# What forward stores


def _stores_aux(self, h):
    self.aux = h.square().mean()
    return h.tanh()


@loop
def an_auxiliary_loss(run):
    for start in (None, 0.0, torch.zeros(())):
        model = run.module(Calling(_stores_aux, aux=start), run.rows())
        yield model.aux
        for _ in range(2):
            (model(run.rows()).sum() + 10 * model.aux).backward()
            yield model.aux, gradients(model)


@loop
def cached_views_of_a_parameter(run):
    def cached(self, h):
        if self.views is None:
            self.views = self.linear.weight.detach(), self.linear.weight.detach().t()[1:]
        self.row = self.linear.weight[2]
        return h @ self.views[0] + self.views[1].sum(0)

    model = run.module(Calling(cached, views=None), x := run.rows())
    for _ in range(3):
        ((y := model(x)).sum() + model.row.sum()).backward()
        yield y, gradients(model)
        with torch.no_grad():
            model.linear.weight.add_(1)
        yield model.row.detach()


@loop
def an_accumulated_loss(run):
    def accumulate(self, h):
        self.total = self.total + h.square().mean()
        return h

    model = run.module(Calling(accumulate, total=0.0), run.rows())
    for _ in range(2):
        for _ in range(3):
            model(run.rows())
        model.total.backward()
        yield model.total, gradients(model)
        model.total = 0.0


@loop
def hooks_that_collect_features(run):
    model, appended, by_name, by_module = mlp(), [], {}, {}
    for name, layer in model.named_children():
        layer.register_forward_hook(lambda module, args, y: appended.append(y))
        layer.register_forward_hook(
            lambda module, args, y, name=name: by_name.update({name: (args, y.detach())})
        )
        layer.register_forward_hook(lambda module, args, y: by_module.__setitem__(module, y.mean()))
    model = run.module(model, run.rows())
    for _ in range(3):
        y = model(x := run.rows())
        (appended[-3].square().sum() + by_module[model[1]]).backward()
        yield appended, by_name, gradients(model), appended[-1] is y, by_name["0"][0][0] is x


@loop
def hooks_that_collect_gradients(run):
    model, by_name, appended = mlp(), {}, []

    def keep_gradient(module, args, y):
        y.register_hook(appended.append)

    model[1].register_full_backward_hook(lambda module, inputs, outputs: by_name.update(tanh=outputs))
    model[0].register_forward_hook(keep_gradient)
    model = run.module(model, run.rows())
    for _ in range(3):
        first, second = model(run.rows()), model(run.rows())
        yield len(appended)
        for y in (first, second):
            by_name.clear()
            y.square().sum().backward()
            yield by_name, appended, gradients(model)


@loop
def gradients_that_are_kept_beside_their_activations(run):
    def keep(self, h):
        self.record = record = {"activation": h}
        h.register_hook(lambda gradient: record.update(gradient=gradient))
        (unused := h.sin()).register_hook(lambda gradient: setattr(self, "of_unused", gradient))
        return h.tanh(), unused

    model = run.module(Calling(keep, of_unused=None), run.rows())
    for chosen in (0, 0, 1):
        model(run.rows())[chosen].square().sum().backward()
        yield model.record, model.of_unused


@loop
def state_in_a_closed_over_dict(run):
    state = {"w": torch.randn(6, 6).to(run.dtype), "steps": 0}

    def step(x):
        state["w"] = state["w"] - 0.1 * torch.func.grad(lambda w: (x @ w).square().mean())(state["w"])

    sharded = run.shard(step)
    for state["steps"] in range(3):
        sharded(run.rows())
        yield state


@dataclasses.dataclass
class TrainState:
    w: torch.Tensor
    last: torch.Tensor | None = None


@loop
def containers_that_are_arguments(run):
    def step(state, record, history, batch):
        x = batch.pop("x")
        state["w"], record.w, record.last = state["w"] * 0.5, record.w + 1, x
        history.append(x.sum())

    state, record, history, sharded = {"w": run.rows()}, TrainState(run.rows()), [], run.shard(step)
    for batch in ({"x": run.rows(), "y": 1}, {"x": run.rows(), "y": 1}, collections.UserDict(x=run.rows())):
        x = batch["x"]
        sharded(state, record, history, batch=batch)
        yield state, record.w, record.last is x, history, dict(batch)


LAST = None


@loop
def variables_that_are_assigned(run):
    total, calls = run.rows(), 0

    class Statistics:
        mean = None

    def fn(x):
        global LAST
        nonlocal total, calls
        total, calls, LAST, Statistics.mean = total + x, calls + 1, -x, x.mean()

    sharded = run.shard(fn)
    for _ in range(3):
        sharded(run.rows())
        yield total, calls, LAST, Statistics.mean


@loop
def plain_values_that_are_written(run):
    def note(self, h):
        self.was_called, self.shape, self.parts = True, h.shape, [[1], {"h": h}]
        self.log.append("called")
        self.counts["calls"] += 1
        self.array[0] += 1
        return h

    model = Calling(note, was_called=True, log=[], counts=collections.Counter(), array=np.zeros(2))
    model = run.module(model, run.rows())
    for _ in range(3):
        model(run.rows())
        yield model.was_called, model.shape, model.parts, model.log, dict(model.counts), model.array.tolist()
        model.was_called = False
        model.parts[0].append(2)


@loop
def objects_that_hold_tensors(run):
    class Record:
        def __init__(self, h):
            self.h, self.itself = h, self

    def keep(self, h):
        self.record, self.largest = Record(h * 2), h.max(0)
        self.normal = torch.distributions.Normal(h, h.exp(), validate_args=False)
        return h

    model = run.module(Calling(keep), run.rows())
    for _ in range(2):
        model(run.rows())
        model.normal.entropy().sum().backward()
        yield model.record.itself.h, model.largest.values, gradients(model)


@loop
def what_is_made_in_the_first_call(run):
    positions = functools.lru_cache(4)(lambda size, dtype: torch.arange(size, dtype=dtype))

    def lazily(self, h):
        if self.mask is None or len(self.mask) < len(h):
            self.mask, self.activation = torch.ones(len(h), 6, dtype=h.dtype).tril(), lambda h: h.sin()
        return self.activation(h * self.mask[: len(h)]) + positions(6, h.dtype)

    model = run.module(Calling(lazily, mask=None), x := run.rows())
    for rows in (4, 4, 8, 2):
        yield model(x[:rows]), model.mask, positions(6, run.dtype)


@loop
def buffers_that_are_rebound(run):
    class Delay(nn.Linear):
        def __init__(self):
            super().__init__(6, 6)
            self.prev, self.cur = nn.Buffer(torch.zeros(8, 6)), nn.Buffer(torch.ones(8, 6))
            self.level, self.seen = nn.Buffer(torch.ones(())), nn.Buffer(torch.zeros(0))

        def forward(self, x):
            self.prev = self.cur
            self.cur = x
            y = super().forward(self.prev) * self.level
            self.level = self.level * 0.5 + y.detach().mean()
            self.seen = torch.cat([self.seen, x.mean()[None]])
            return y

    model = run.module(Delay(), run.rows())
    for _ in range(3):
        level = model.level
        model(run.rows()).sum().backward()
        yield dict(model.state_dict()), level, gradients(model)


@loop
def a_recurrent_state(run):
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.state = nn.LSTM(6, 4), None

        def forward(self, x):
            y, self.state = self.lstm(x[:2], self.state)
            return y

    model = run.module(Stateful(), run.rows())
    for _ in range(2):
        sum(model(run.rows()).sum() for _ in range(2)).backward()
        model.state = tuple(x.detach() for x in model.state)
        yield model.state, gradients(model)


@loop
def a_submodule_registered_twice(run):
    shared = nn.Linear(6, 6)
    model = run.module(nn.Sequential(shared, nn.Tanh(), shared), run.rows())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(run.rows()).sum().backward()
        optimizer.step()
        yield shared.weight


@loop
def weight_norm(run):
    for make in (
        lambda: nn.utils.weight_norm(nn.Linear(6, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(6, 4)),
    ):
        for wrap in (lambda layer: layer, nn.Sequential):
            model = run.module(wrap(layer := make()), run.rows())
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                (y := model(run.rows())).sum().backward()
                optimizer.step()
                yield y, layer.weight


@loop
def a_pre_hook_that_makes_the_arguments_fit(run):
    model = mlp()
    model.register_forward_pre_hook(lambda module, args: args[0][:, :6])
    yield run.module(model, x := run.rows(9))(x)


@loop
def an_optimizer_inside(run):
    for make in (functools.partial(torch.optim.SGD, momentum=0.9), torch.optim.RMSprop):
        model = mlp().to(run.dtype)
        optimizer = make(model.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 2)

        def step(x, model=model, optimizer=optimizer, schedule=schedule):
            (loss := model(x).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            return loss.detach()

        sharded = run.shard(step)
        for _ in range(4):
            yield sharded(run.rows()), optimizer.state_dict()["state"], schedule.get_last_lr()


@loop
def a_sharded_function_inside_another(run):
    def count(state, x):
        state["total"] = state["total"] + x
        return x * settings.scale

    settings, state = types.SimpleNamespace(scale=1), {"total": run.rows()}
    inner = run.shard(count, in_specs=funcpar.P("devices"))
    outer = run.shard(lambda x: inner(state, x))
    for settings.scale in (1, 2):
        yield outer(run.rows()), state


# Other generators


@loop
def draws(run):
    own, modern = random.Random(1), np.random.default_rng(2)

    def draw(self, h):
        if random.random() < 0.5:
            h = h.tanh()
        return h * torch.from_numpy(np.random.rand(6) + modern.random(6)).to(h.dtype) + own.choice([0, 1])

    model = run.module(Calling(draw), x := run.rows())
    for _ in range(5):
        yield model(x)
    yield random.random(), np.random.rand(), own.random(), modern.random()
