"""Small ordinary loops. Each runs plain and sharded, and must return the same values.

A program takes a `Setting`, and builds its modules with `Setting.build`, which seeds the ranks apart.
"""

import collections
import copy
import dataclasses
import functools
import io
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import SGD, AdamW

import funcpar
from funcpar import P

PROGRAMS = {}
"""Each program by name, with the words of the error that real ranks raise in place of running it, if any."""


def program(function=None, *, refused=None, each=None):
    """Adds a program to the table, once for `each` of the named values that it takes."""
    if function is None:
        return functools.partial(program, refused=refused, each=each)
    if each is None:
        PROGRAMS[function.__name__] = function, refused
    for name, value in (each or {}).items():
        PROGRAMS[f"{function.__name__}[{name}]"] = functools.partial(function, value), refused
    return function


@dataclasses.dataclass
class Setting:
    mesh: funcpar.Mesh | None
    """None for plain PyTorch."""

    @property
    def rank(self):
        return dist.get_rank() if self.mesh and dist.is_initialized() else 0

    def build(self, make=None):
        torch.manual_seed(self.rank)
        module = (make or Net)()
        torch.manual_seed(100)
        return module

    def shard(self, module, example=None, spec=None):
        if self.mesh is None:
            return module
        return funcpar.shard_module(
            module, self.mesh, X if example is None else example, param_specs=spec or P("a")
        )

    def model(self, make=None):
        return self.shard(self.build(make))


X = torch.linspace(-1, 2, 20, dtype=torch.float64).view(5, 4).sin()
TOKENS = torch.tensor([[1, 0, 4], [3, 1, 2]])


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 4)
        self.head.weight = self.body.weight
        self.decayed = [self.body.weight]

    forward = Net.forward


def normed():
    return nn.Sequential(nn.Linear(4, 4, bias=False), nn.BatchNorm1d(4))


def train(model, optimizer=None, steps=2, x=X):
    """The losses, and then the parameters."""
    optimizer, losses = optimizer or AdamW(model.parameters(), 0.1), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return losses, [p.detach().clone() for p in model.parameters()]


def is_laid_out_alike(a, b):
    return getattr(a, "placements", None) == getattr(b, "placements", None)


# What pointed at a parameter or a buffer before shard_module.


@program
def hooks(s):
    model, seen = s.build(), []
    model.body.weight.register_hook(lambda gradient: gradient * 2)
    handle = model.head.weight.register_hook(torch.zeros_like)
    model.head.bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    optimizer = SGD(s.shard(model).parameters(), 0.1)
    first = train(model, optimizer)
    handle.remove()
    return first, train(model, optimizer), seen


@program
def an_optimizer_for_each_parameter_in_backward(s):
    model = s.build()
    optimizers = {p: AdamW([p], 0.1) for p in model.parameters()}

    def step(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    s.shard(model)
    for _ in range(2):
        model(X).square().mean().backward()
    return model.state_dict()


@program
def references_of_every_kind(s):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Slotted:
        weight: torch.Tensor

    model = s.build()
    weight, pair = model.body.weight, collections.namedtuple("Pair", "name weight")
    weight.marked = True
    model.decayed, model.nested = [weight], {"a": ((1, pair("w", weight)), weight)}
    holder = type("Holder", (), {"shared": weight})()
    holder.own, slotted, queue, members = (
        holder.shared,
        Slotted(weight),
        collections.deque([weight]),
        {weight},
    )
    by_default, partial = lambda w=weight: w, functools.partial(lambda w: w, weight)
    keyed, frozen = collections.OrderedDict([(weight, 0), ("last", 1)]), frozenset([weight])
    s.shard(model)
    found = [weight, model.decayed[0], model.nested["a"][0][1].weight, model.nested["a"][1], holder.shared]
    found += [
        holder.own,
        slotted.weight,
        queue[0],
        *members,
        by_default(),
        partial(),
        next(iter(keyed)),
        *frozen,
    ]
    return [x is model.body.weight for x in found], weight.marked, train(model), weight, weight.grad


@program(refused="'body.weight' from before shard_module")
def a_reference_that_cannot_follow(s):
    model = s.build()
    total = model.body.weight.sum
    train(s.shard(model))
    return total()


@program(refused="before shard_module replaced it")
def a_graph_from_before(s):
    model = s.build()
    loss = model(X).sum()
    s.shard(model)
    loss.backward()
    return model.body.weight.grad


@program
def weak_references_and_an_idle_graph(s):
    model = s.build()
    reference, result = weakref.ref(model.body.weight), model(X)
    return train(s.shard(model)), result.shape, reference is not None


@program
def forward_reads_a_list_of_parameters(s):
    class Decayed(Tied):
        def forward(self, x):
            return super().forward(x) + sum(w.square().sum() for w in self.decayed)

    return train(s.model(Decayed))


@program(each={"fresh": 0, "stepped": 2})
def an_optimizer_from_before(steps, s):
    torch.manual_seed(0)
    model = Net()
    optimizer = AdamW(model.parameters(), 0.1)
    train(model, optimizer, steps)
    result = train(s.shard(model), optimizer)
    return result, [is_laid_out_alike(p, optimizer.state[p]["exp_avg"]) for p in model.parameters()]


@program
def gradients_from_before(s):
    model = s.build()
    model(X).sum().backward()
    gradient = model.body.weight.grad
    s.shard(model)(X).square().sum().backward()
    return [p.grad for p in model.parameters()], gradient


@program
def a_buffer_from_before(s):
    model = s.build(normed)
    mean, kept = model[1].running_mean.normal_() if not s.rank else model[1].running_mean, []
    kept.append(mean[:2])
    return train(s.shard(model)), mean, kept, mean is model[1].running_mean


@program(each={"alike": P("a"), "apart": P(None, "a")})
def a_tie_between_sharded_modules(spec, s):
    first, second = s.build(lambda: (nn.Linear(4, 4), Net()))
    second.body.weight = first.weight
    both = nn.Sequential(s.shard(first), s.shard(second, spec=spec))
    return train(both), second.body.weight is first.weight


@program
def sharded_modules_share_a_submodule(s):
    first, second = s.build(lambda: (Tied(), Net()))
    second.body = first.body
    optimizer = AdamW(nn.ModuleList([first, second]).parameters(), 0.1)
    train(s.shard(first), optimizer, 1)
    return train(nn.Sequential(first, s.shard(second, spec=P(None, "a"))), optimizer)


@program
def a_sharded_module_inside_another(s):
    outer = s.build(lambda: nn.Sequential(Net(), nn.Linear(3, 2)))
    s.shard(outer[0])
    return train(s.shard(outer)), outer[0](X)


@program
def a_sharded_function_from_before(s):
    torch.manual_seed(0)
    model = Net()
    penalty = lambda x: (x @ model.body.weight).square().sum()  # noqa: E731
    penalty = funcpar.shard(penalty, s.mesh) if s.mesh else penalty
    before = penalty(X).detach()
    return before, train(s.shard(model)), penalty(X)


@program
def parameters_share_memory(s):
    model = s.build(Tied)
    model.head.weight = nn.Parameter(model.body.weight.data)
    return train(s.shard(model))


@program(
    each={"parameter": lambda w: nn.Parameter(w.data.T), "view": lambda w: w.T, "data": lambda w: w.data}
)
def a_view_of_a_parameter(view, s):
    class Viewing(Net):
        def forward(self, x):
            return super().forward(x @ self.view)

    model = s.build(Viewing)
    model.view = view(model.body.weight)
    s.shard(model)
    return train(model, SGD(model.parameters(), 0.1))


# Conversions and state dicts.


def filled(model):
    torch.manual_seed(0)
    model.load_state_dict(Tied().state_dict())
    return model


def _each_by_itself(model):
    for module in model.modules():
        module.to_empty(device="cpu", recurse=False)


@program(each={"whole": lambda model: model.to_empty(device="cpu"), "each": _each_by_itself})
def the_meta_recipe(to_empty, s):
    """Plain PyTorch unties on leaving the meta device, so its model never goes there."""
    with torch.device("meta" if s.mesh else "cpu"):
        model = Tied()
    model.body.bias.register_hook(lambda gradient: -gradient)
    optimizer = AdamW(model.parameters(), 0.1)
    to_empty(s.shard(model))
    return train(filled(model), optimizer), model.head.weight is model.body.weight is model.decayed[0]


@program
def only_rank_0_has_weights(s):
    with torch.device("meta" if s.rank else "cpu"):
        model = s.build(lambda: nn.Sequential(Tied(), normed()))
    mean, optimizer = model[1][1].running_mean, AdamW(model.parameters(), 0.1)
    return train(s.shard(model), optimizer), mean, model[0].decayed


@program(each={"float32": torch.float32, "bfloat16": torch.bfloat16, "same": torch.float64})
def a_conversion(dtype, s):
    model = s.model(Tied)
    model.body.weight.marked = True
    model.body.weight.register_hook(torch.zeros_like)
    optimizer, reference = SGD(model.parameters(), 0.1), weakref.ref(model.head.bias)
    result = model(X)
    result.sum().backward(retain_graph=True)
    model.to(dtype)
    gradient = model.head.bias.grad.clone()
    model.head.to(dtype)
    kept = model.head.weight is model.body.weight, model.body.weight.marked, reference() is model.head.bias
    return gradient, train(model, optimizer, x=X.to(dtype)), kept


@program
def moving_to_the_same_device_between_forward_and_backward(s):
    model = s.model()
    loss = model(X).sum()
    model.to("cpu")
    loss.backward()
    return [p.grad for p in model.parameters()]


@program
def a_recurrent_layer(s):
    class Recurrent(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0]

    model = s.model(lambda: Recurrent(4, 2).float().double())
    return train(model.float().double(), x=X)


@program(each={"plain": lambda model: Tied().state_dict(), "own": lambda model: model.state_dict()})
def assigning_a_state_dict(state_of, s):
    model = s.model(Tied)
    train(model, steps=1)
    model.load_state_dict(state_of(model), assign=True)
    return train(model)


@program
def assigning_to_a_meta_model(s):
    with torch.device("meta"):
        model = Net()
    s.shard(model).load_state_dict(Net().state_dict(), assign=True)
    return train(model)


@program
def loading_parts(s):
    outer = nn.Sequential(s.model())
    outer[0].head.load_state_dict(Net().head.state_dict())
    first = outer(X)
    missing = outer.load_state_dict({"0.body.bias": torch.ones(4)}, strict=False).missing_keys
    return first, outer(X), len(missing)


@program(
    refused="different values for",
    each={
        "weights": lambda s, model: model.load_state_dict(s.build(normed).state_dict()),
        "submodule": lambda s, model: model[0].load_state_dict(s.build(normed)[0].state_dict()),
        "buffer": lambda s, model: model.load_state_dict(model.state_dict() | {"1.running_mean": X[s.rank]}),
        "names": lambda s, model: model.load_state_dict({"1.weight" if s.rank else "1.bias": X[0]}, False),
    },
)
def loading_different_state_dicts(load, s):
    model = s.model(normed)
    load(s, model)
    return model.state_dict()


@program(refused="loading a state dict")
def one_rank_loads(s):
    model, state = s.model(), Net().state_dict()
    if s.rank == 0:
        model.load_state_dict(state)
    return model(X)


def _resumed(s, plain, **options):
    optimizer = AdamW(plain.parameters(), 0.1, **options)
    train(plain, optimizer)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    model = s.model()
    optimizer = AdamW(model.parameters(), **options)
    optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    result = train(model, optimizer)
    return result, [is_laid_out_alike(p, optimizer.state[p]["exp_avg"]) for p in model.parameters()]


@program(each={"foreach": {"foreach": True}, "fused": {"fused": True}})
def a_plain_optimizer_state(options, s):
    return _resumed(s, Net(), **options)


@program(refused="different values for .* an optimizer's state")
def optimizer_states_that_differ(s):
    return _resumed(s, s.build())


@program
def a_deep_copy(s):
    model = s.model(Tied)
    train(model, steps=1)
    twin = copy.deepcopy(model).float().double()
    tied = twin.head.weight is twin.body.weight is twin.decayed[0]
    return train(twin), tied, model(X), train(filled(twin))
