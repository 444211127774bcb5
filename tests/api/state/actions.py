"""A small model, and what a training loop may do to it. `lockstep.py` does each with funcpar and without.

An action takes the loop and a seeded `choose`, which picks one of its arguments. It returns what the loop
would look at.
"""

import copy
import dataclasses
import functools

import torch
from torch import nn

import funcpar
from funcpar import P

WIDTH, DTYPE = 4, torch.float64
DRIVERS = ("module", "function", "both")
"""`shard_module`; `shard` of a function that closes over the module; and the one around the other."""


@dataclasses.dataclass
class Config:
    options: dict


class Net(nn.Module):
    """Has a tie, batch norm, rebound buffers, a stored loss, and a tensor that a call leaves to the next."""

    def __init__(self):
        super().__init__()
        self.first, self.last = linear(), linear(bias=False)
        self.last.weight = self.first.weight
        self.norm, self.middle = nn.BatchNorm1d(WIDTH, affine=False, dtype=DTYPE), nn.Tanh()
        self.register_buffer("level", randn(WIDTH))
        self.register_buffer("previous", randn(WIDTH))
        self.negate, self.config, self.temperature = False, Config({"scales": [2.0]}), 1.5
        self.gate, self.aux, self.memory = None, None, randn(WIDTH)

    def forward(self, x):
        h = self.middle(self.norm(self.first(x)))
        if self.gate is not None:
            h = h * self.gate
        self.aux = h.sum()
        y = self.last(h + self.memory) * self.previous
        self.memory = h.detach()[0]
        if self.training:
            self.previous, self.level = self.level, y.detach()[1].cos()
        scale = sum(self.config.options["scales"]) / self.temperature
        return y * (-scale if self.negate else scale)


def linear(**options):
    return nn.Linear(WIDTH, WIDTH, dtype=DTYPE, **options)


def randn(*shape):
    return torch.randn(shape, dtype=DTYPE)


class Loop:
    """A loop's variables. Without a mesh it is plain PyTorch."""

    def __init__(self, driver, mesh):
        self.model = Net()
        if mesh and driver != "function":
            specs = {"first.weight": P("devices"), "first.bias": P("devices")}
            funcpar.shard_module(self.model, mesh, torch.empty(4, WIDTH, dtype=DTYPE), param_specs=specs)

        def forward(x):
            return self.model(x)

        self.forward = forward
        if mesh and driver != "module":
            self.forward = funcpar.shard(forward, mesh, in_specs=P("devices"))
        self.other = None
        """A deep copy, such as a reference model."""
        self.pending, self.handles, self.collected = [], [], []
        self.make_optimizer = functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9)
        self.renew_optimizer()

    def renew_optimizer(self):
        self.optimizer = self.make_optimizer(self.model.parameters())

    def state(self):
        """All that must agree after each action."""
        return {
            "model": _state_of(self.model),
            "other": self.other and _state_of(self.other),
            "optimizer": self.optimizer.state_dict()["state"],
            "collected": self.collected,
        }


def _state_of(model):
    parameters = dict(model.named_parameters())
    return {
        "parameters": parameters,
        "gradients": {name: x.grad for name, x in parameters.items()},
        "buffers": dict(model.named_buffers()),
        "stored": {"aux": model.aux, "memory": model.memory},
        "gate": (model.gate, getattr(model.gate, "grad", None)),
    }


ACTIONS = {}
WEIGHTED = []
"""The names, each as often as it should be drawn."""


def action(weight):
    def add(function):
        ACTIONS[function.__name__] = function
        WEIGHTED.extend([function.__name__] * weight)
        return function

    return add


# Calls, backward passes and steps


@dataclasses.dataclass
class Pending:
    """A call that has had no backward pass yet."""

    x: torch.Tensor
    y: torch.Tensor
    aux: torch.Tensor
    reads_statistics: bool


def _forward(loop, x):
    if loop.model.norm.training:
        # PyTorch does not notice that the statistics change, and its backward pass would use the new ones.
        loop.pending = [each for each in loop.pending if not each.reads_statistics]
    return loop.forward(x)


@action(4)
def call(loop, choose):
    x = randn(choose(*[4] * 8, 3, 6), WIDTH).requires_grad_(choose(*[False] * 9, True))
    y = _forward(loop, x)
    if y.requires_grad:
        loop.pending.append(Pending(x, y, loop.model.aux, not loop.model.norm.training))
    return y


@action(2)
def call_without_grad(loop, choose):
    with torch.no_grad():
        return _forward(loop, randn(4, WIDTH))


@action(3)
def backward(loop, choose):
    count = choose(1, 1, 2)
    calls = [loop.pending.pop(choose(0, -1)) for _ in range(min(count, len(loop.pending)))]
    parts = choose("both", "both", "both", "y", "aux")
    losses = [(each.y * randn(*each.y.shape)).mean() for each in calls if parts != "aux"]
    losses += [each.aux.sin() for each in calls if parts != "y"]
    loss = sum(losses, randn())
    if loss.requires_grad:
        if choose(*[False] * 5, True):
            loss.backward(retain_graph=True)
        loss.backward()
    return loss, [each.x.grad for each in calls]


def _before_writing(loop, choose):
    """A write makes the backward pass of an earlier call an error, which ends the sequence."""
    if choose(*[True] * 5, False):
        loop.pending.clear()


@action(2)
def step(loop, choose):
    _before_writing(loop, choose)
    norm_type = choose(None, 2.0, float("inf"))
    norm = norm_type and nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1, norm_type).item()
    loop.optimizer.step()
    loop.optimizer.zero_grad(set_to_none=choose(True, True, False))
    return norm


@action(8)
def train(loop, choose):
    return [each(loop, choose) for each in (call, backward, step)[: choose(2, 3)]]


@action(1)
def change_optimizer(loop, choose):
    sgd = functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    adamw = functools.partial(torch.optim.AdamW, eps=1e-3)
    loop.make_optimizer = functools.partial(choose(adamw, adamw, sgd), lr=0.05, foreach=choose(False, True))
    loop.renew_optimizer()


# What loops do between them


@action(3)
def set_attribute(loop, choose):
    model, value = loop.model, choose(0.5, 1.5, 2)
    match choose("flag", "number", "submodule's", "item", "append", "dict", "object"):
        case "flag":
            model.negate = not model.negate
        case "number":
            model.temperature = value
        case "submodule's":
            model.norm.momentum = value / 4
        case "item":
            model.config.options["scales"][0] = value
        case "append":
            model.config.options["scales"].append(value)
        case "dict":
            model.config.options = {"scales": [value]}
        case "object":
            model.config = copy.deepcopy(model.config)


@action(2)
def set_tensor(loop, choose):
    model = loop.model
    match choose("gate", "trained gate", "tied gate", "no gate", "memory", "aux"):
        case "gate":
            vars(model)["gate"] = randn(WIDTH)
        case "trained gate":
            vars(model)["gate"] = randn(*choose((), (WIDTH,))).requires_grad_()
        case "tied gate":  # a plain attribute that is the parameter, as in a list of those to decay
            vars(model)["gate"] = model.first.bias
        case "no gate":
            vars(model)["gate"] = None
        case "memory":
            model.memory = choose(randn(WIDTH), 0.0, model.level)
        case "aux":
            model.aux = choose(None, 0.0, randn())


@action(2)
def swap_submodule(loop, choose):
    model = loop.model
    match choose("activation", "layer", "wrap", "twice", "last", "tie"):
        case "activation":
            model.middle = choose(nn.Tanh, nn.Sigmoid, nn.Identity)()
        case "layer":
            model.middle = linear()
        case "wrap":
            model.middle = nn.Sequential(model.middle, nn.Tanh())
        case "twice":
            model.middle = model.first
        case "last":
            model.last = linear(bias=False)
        case "tie":
            model.last.weight = model.first.weight
    loop.renew_optimizer()


@action(3)
def add_module_hook(loop, choose):
    module = choose(loop.model, loop.model.first, loop.model.middle, loop.model.last)
    seen, latest = [], {}
    loop.collected.append((seen, latest))

    def collect(module, args, result):
        seen.append(result)

    def keep_latest(module, args):
        latest["input"] = args[0].detach()

    def collect_gradient(module, input_gradients, result_gradients):
        seen.append(result_gradients[0])

    def scale_gradients(module, gradients, *others):
        return tuple(None if each is None else each * 2 for each in gradients)

    def hook_result(module, args, result):
        if result.requires_grad:
            result.register_hook(result_hook)

    result_hook = choose(torch.neg, seen.append)
    register, hook = choose(
        (module.register_forward_hook, collect),
        (module.register_forward_hook, lambda module, args, result: result + 1),
        (module.register_forward_hook, hook_result),
        (module.register_forward_pre_hook, keep_latest),
        (module.register_forward_pre_hook, lambda module, args: args[0] * 0.5),
        (module.register_full_backward_hook, collect_gradient),
        (module.register_full_backward_hook, scale_gradients),
        (module.register_full_backward_pre_hook, scale_gradients),
    )
    loop.handles.append(register(hook))


@action(1)
def add_tensor_hook(loop, choose):
    tensors = [*loop.model.parameters(), *(each.y for each in loop.pending)]
    x, seen = choose(*tensors), []
    loop.collected.append(seen)
    hook = choose(lambda gradient: gradient.clamp(-0.1, 0.1), lambda gradient: seen.append(gradient.clone()))
    if x.requires_grad and x.is_leaf and choose(False, True):
        loop.handles.append(x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone())))
    elif x.requires_grad:
        loop.handles.append(x.register_hook(hook))


@action(1)
def remove_hook(loop, choose):
    if loop.handles:
        loop.handles.pop(choose(0, -1)).remove()


@action(2)
def freeze_or_thaw(loop, choose):
    part = choose(*loop.model.parameters(), loop.model, loop.model.middle)
    part.requires_grad_(not any(x.requires_grad for x in _parameters_of(part)))


def _parameters_of(part):
    return part.parameters() if isinstance(part, nn.Module) else [part]


@action(1)
def rebind_buffer(loop, choose):
    model = loop.model
    match choose("new", "swap", "alias", "register", "statistics"):
        case "new":
            model.level = randn(WIDTH)
        case "swap":
            model.level, model.previous = model.previous, model.level
        case "alias":
            model.previous = model.level
        case "register":
            model.register_buffer("previous", model.previous * 2)
        case "statistics":
            model.norm.running_var = randn(WIDTH).exp()


@action(2)
def edit_in_place(loop, choose):
    model = loop.model
    x = choose(*model.parameters(), model.first.weight, model.previous)
    how = choose("slice", "mask", "scale", "init", "data row", "data copy", "data")
    _before_writing(loop, choose)
    if how.startswith("data"):  # PyTorch does not notice it, and a backward pass would mix old and new
        loop.pending.clear()
    with torch.no_grad():
        match how:
            case "slice":
                x[1:3] = randn(*x[1:3].shape)
            case "mask":
                x[x.abs() < 0.2] = 0
            case "scale":
                x.div_(x.norm() + 1)
            case "init":
                choose(nn.init.normal_, nn.init.uniform_, nn.init.ones_)(x)
            case "data row":
                x.data[choose(0, -1)].zero_()
            case "data copy":
                x.data.copy_(randn(*x.shape))
            case "data":
                x.data = randn(*x.shape)


@action(1)
def load_state_dict(loop, choose):
    state = choose(funcpar.gather, dict)(loop.model.state_dict())
    state = {name: x.cos().abs() if x.is_floating_point() else x + 1 for name, x in state.items()}
    assign = choose(False, True)
    _before_writing(loop, choose)
    loop.model.load_state_dict(state, assign=assign)
    if assign:
        loop.renew_optimizer()
    else:
        loop.optimizer.load_state_dict(choose(funcpar.gather, copy.deepcopy)(loop.optimizer.state_dict()))


@action(1)
def deep_copy(loop, choose):
    """Makes a copy, or goes on with the one that was made."""
    if loop.other is None or choose(True, False):
        loop.model.aux = None  # PyTorch cannot copy a tensor that has a history
        loop.other = copy.deepcopy(loop.model)
        if choose(True, False):
            return
    loop.model, loop.other = loop.other, loop.model
    loop.pending.clear()
    loop.renew_optimizer()


@action(2)
def switch_mode(loop, choose):
    module = choose(loop.model, loop.model, loop.model.norm)
    module.train(not module.training)


@action(1)
def read_numbers(loop, choose):
    tensors = [*loop.model.parameters(), *loop.model.buffers(), *(each.y for each in loop.pending)]
    tensors += [x.grad for x in loop.model.parameters() if x.grad is not None]
    tensors = [x.detach().to(DTYPE) for x in tensors]
    return [(x.norm().item(), float(x.max()), bool((x > -0.25).all()), x.tolist()) for x in tensors]
