"""Small ordinary loops. Each runs plain and sharded, and must return the same values.

A program takes a `Setting`, and builds its modules with `Setting.build`, which seeds the ranks apart.
"""

import collections
import copy
import dataclasses
import functools
import inspect
import io
import tempfile
import weakref

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim import SGD, AdamW, lr_scheduler, swa_utils

import funcpar
from funcpar import P

SPLIT = P("a")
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

    def shard(self, module, example=None, spec=SPLIT):
        if self.mesh is None:
            return module
        return funcpar.shard_module(module, self.mesh, X if example is None else example, param_specs=spec)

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
def hooks_on_accumulators(s):
    model, sums, seen = s.build(), [], []
    torch.autograd.graph.register_multi_grad_hook(
        list(model.parameters()), lambda all_: sums.append(sum(g.sum() for g in all_))
    )
    model.node = torch.autograd.graph.get_gradient_edge(model.head.bias).node
    model.node.register_prehook(lambda gradients: (-gradients[0],))
    handle = model.node.register_hook(lambda *_: seen.append(model.head.bias.grad.clone()))
    first = train(s.shard(model))
    handle.remove()
    return first, train(model), sums, seen


@program
def a_hook_on_a_frozen_parameter(s):
    model = s.build()
    model.body.weight.register_hook(torch.zeros_like)
    model.body.requires_grad_(False)
    s.shard(model).requires_grad_(True)
    return train(model, SGD(model.parameters(), 0.1))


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
    model, other = s.build(Tied), nn.Linear(4, 4)
    model.head.weight = nn.Parameter(model.body.weight.data)
    other.weight.data = model.body.weight.data
    return train(s.shard(model)), train(nn.Sequential(other, model))


@program(each={"built_outside": False, "built_inside": True})
def sharding_under_inference_mode(is_built_inside, s):
    with torch.inference_mode(is_built_inside):
        model = s.build(normed)
    with torch.inference_mode():
        result = s.shard(model)(X)
    return result, is_built_inside or train(model)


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
    # Two biases have a gradient of zero, whose rounding errors the default eps would turn into steps.
    mean, optimizer = model[1][1].running_mean, AdamW(model.parameters(), 0.1, eps=1e-3)
    return train(s.shard(model), optimizer), mean, model[0].decayed


@program(each={"float32": torch.float32, "bfloat16": torch.bfloat16, "same": torch.float64})
def a_conversion(dtype, s):
    model = s.model(Tied)
    model.body.weight.marked = True
    model.body.weight.register_hook(torch.zeros_like)
    optimizer, reference = SGD(model.parameters(), 0.1), weakref.ref(model.head.bias)
    result = model(X)
    result.sum().backward(retain_graph=True)
    gradient = model.head.bias.grad
    model.to(dtype)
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
def through_the_meta_device(s):
    model = s.model(Tied)
    state = copy.deepcopy(model.state_dict())
    if s.mesh:  # plain PyTorch would untie
        model.to("meta").to_empty(device="cpu").load_state_dict(state)
    model.share_memory()
    model.type(torch.float64).cpu()
    return train(model)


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
    shared = [x.data_ptr() == twin.body.weight.data_ptr() for x in (twin.head.weight, model.head.weight)]
    has_gradient = twin.head.weight.grad is not None
    return train(twin), tied, shared, has_gradient, model(X), train(filled(twin))


@program
def a_tie_to_a_plain_module(s):
    model, other = s.build(), nn.Linear(4, 4)
    other.weight = model.body.weight
    both = nn.Sequential(other, s.shard(model))
    return train(both), other.weight is model.body.weight


# Parameters and submodules that are added or replaced afterwards.


def _new_head(model):
    model.head = nn.Linear(4, 7)


def _new_shapes(model):
    model.head.weight, model.head.bias = nn.Parameter(torch.randn(2, 4)), nn.Parameter(torch.randn(()))


def _new_weight(model):
    model.body.weight = nn.Parameter(torch.randn(4, 4))


def _grown(model):
    old = model.head
    model.head = nn.Linear(4, 5)
    model.head.weight.data[:3] = old.weight.data
    model.head.bias.data[:3] = old.bias.data


def _cut(model):
    model.head.weight, model.head.bias = (nn.Parameter(x.detach()[:2]) for x in model.head.parameters())


def _tied(model):
    model.head = nn.Linear(4, 4, bias=False)
    model.head.weight = model.body.weight


def _untied(model):
    model.body.weight = nn.Parameter(model.body.weight.detach().clone())


def _new_data(model):
    model.body.weight.data = torch.randn(4, 4)


def _new_data_of_another_shape(model):
    model.head.weight.data, model.head.bias.data = torch.randn(6, 4), torch.randn(6)


def _pruned_for_good(model):
    prune.l1_unstructured(model.body, "weight", 0.5)
    prune.remove(model.body, "weight")


def _merged(model):
    parametrizations.weight_norm(model.body)
    nn.utils.parametrize.remove_parametrizations(model.body, "weight")


_NEW = _new_head, _new_shapes, _new_weight, _grown, _cut, _new_data, _new_data_of_another_shape
CHANGES = {change.__name__[1:]: change for change in (*_NEW, _tied, _untied, _pruned_for_good, _merged)} | {
    "wrapped": lambda model: setattr(model, "body", nn.Sequential(model.body, nn.Linear(4, 4))),
    "no_bias": lambda model: setattr(model.body, "bias", None),
    "pruned": lambda model: prune.l1_unstructured(model.body, "weight", 0.5),
    "pruned_rows": lambda model: prune.ln_structured(model.body, "weight", 0.5, 2, 0),
    "weight_norm": lambda model: parametrizations.weight_norm(model.body),
    "old_weight_norm": lambda model: nn.utils.weight_norm(model.body),
    "spectral_norm": lambda model: parametrizations.spectral_norm(model.body, n_power_iterations=300),
    "orthogonal": lambda model: parametrizations.orthogonal(model.body, orthogonal_map="cayley"),
}


def clipped(model, optimizer, clip=nn.utils.clip_grad_norm_, **options):
    norms = []
    optimizer.register_step_pre_hook(lambda *_: norms.append(clip(model.parameters(), 0.05, **options)))
    return train(model, optimizer), norms


@program(each=CHANGES)
def a_change(change, s):
    model = s.model()
    train(model, steps=1)
    model.zero_grad()
    change(model)
    return clipped(model, AdamW(model.parameters(), 0.1))


@program(each={"foreach": {"foreach": True}, "fused": {"fused": True}})
def a_new_head_under_ops_on_lists(options, s):
    model = s.model()
    _new_head(model)
    optimizers = AdamW(model.parameters(), 0.1, **options), SGD(model.parameters(), 0.1, 0.9, **options)
    by_value = clipped(model, SGD(model.parameters(), 0.1), nn.utils.clip_grad_value_, foreach=True)
    return [clipped(model, each, foreach=True) for each in optimizers], by_value


@program(refused="head.*differs between ranks")
def a_new_head_that_differs(s):
    model = s.model()
    train(model)
    model.head = s.build(lambda: nn.Linear(4, 3))
    return train(model)


@program(refused="head.*differs between ranks")
def a_large_new_head_that_differs(s):
    model = s.model()
    for make in (lambda make: make(), s.build):
        model.head = make(lambda: nn.Linear(4, 1 << 16, bias=False))
        loss = model(X).mean()
    return loss


@program(refused="differ")
def a_plain_head_outside_that_differs(s):
    return train(nn.Sequential(s.model(), s.build(lambda: nn.Linear(3, 2))))


def _by_rank(s, model):
    if s.rank == 0:
        model[1].bias.data.add_(1)


@program(
    refused="differ",
    each={
        "write": _by_rank,
        "nan": lambda s, model: model[1].bias.data.fill_(torch.nan if s.rank else 0),
        "buffer": lambda s, model: model[1].running_var.add_(s.rank),
        "rate": lambda s, model: train(model, SGD(model.parameters(), 0.1 + s.rank), 1),
        "noise": lambda s, model: model[1].weight.data.add_(s.build(lambda: torch.randn(4))),
    },
)
def replicas_drift_apart(change, s):
    model = s.shard(s.build(normed), spec=P())
    train(model)
    change(s, model)
    return train(model, steps=1)


@program(
    refused="pieces of split parameters differ, from 'body",
    each={
        "write": lambda s, model: s.rank or nn.init.zeros_(model.body.weight),
        "rate": lambda s, model: train(model, SGD(model.parameters(), 0.1 + s.rank, foreach=True), 1),
        "copy": lambda s, model: model.body.bias.data.copy_(s.build(lambda: torch.randn(4))),
    },
)
def pieces_are_changed_apart(change, s):
    model = s.model()
    train(model)
    change(s, model)
    return train(model, steps=1)


@program(refused="pieces of split parameters differ")
def saving_pieces_that_were_changed_apart(s):
    model = s.model()
    if s.rank == 0:
        nn.init.zeros_(model.body.weight)
    with tempfile.TemporaryDirectory() as folder:
        paths = [folder]
        if dist.is_initialized():
            dist.broadcast_object_list(paths)
        funcpar.save(model, f"{paths[0]}/saved")
        return funcpar.load(f"{paths[0]}/saved")["body.weight"]


@program
def replicas_round_apart(s):
    model = s.shard(s.build(), spec=P())
    model.head.weight.data.mul_(1 + 1e-13 * s.rank)
    return [model(X) for _ in range(2)]


@program
def resized_embeddings(s):
    import transformers

    config = transformers.GPT2Config(
        vocab_size=5, n_layer=1, n_embd=4, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model = s.shard(s.build(lambda: transformers.GPT2LMHeadModel(config).eval()), TOKENS)
    embedded = model.get_input_embeddings()(TOKENS).detach()
    model.resize_token_embeddings(7, mean_resizing=False)
    optimizer = SGD(model.parameters(), 0.1)
    model(TOKENS + 2).logits.square().sum().backward()
    optimizer.step()
    return embedded, model(TOKENS).logits, model.lm_head.weight is model.transformer.wte.weight


# Calls that do not go through the module's forward.


@program(each={"rows": P("a"), "columns": P(None, "a")})
def calling_submodules(spec, s):
    def make():
        layers = nn.Embedding(5, 4, padding_idx=0), nn.LayerNorm(4), nn.Conv1d(2, 4, 2), nn.BatchNorm1d(4)
        return nn.Sequential(*layers, nn.Linear(3, 4), nn.TransformerEncoderLayer(4, 2, 6, 0.0))

    tokens = TOKENS.T
    model = s.shard(s.build(make), tokens, spec)
    optimizer, seen = SGD(model.parameters(), 0.1), []
    for _ in range(2):
        h = tokens
        for layer in model:
            seen.append(h := layer(h))
        h.sin().sum().backward()
        model(tokens).cos().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return seen, model.state_dict(), model.eval()[5](seen[4]), model(tokens)


@program
def an_average(s):
    model = s.model(normed)
    averages = [
        swa_utils.AveragedModel(model),
        swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True),
        swa_utils.AveragedModel(model, avg_fn=swa_utils.get_ema_avg_fn(0.9)),
    ]
    for _ in range(3):
        train(model, steps=1)
        for each in averages:
            each.update_parameters(model)
    swa_utils.update_bn([X, X * 2], averages[0])
    return [(each.eval()(X), each.state_dict()) for each in averages]


@program
def a_plain_average_from_before(s):
    torch.manual_seed(0)
    model = Net()
    average, teacher = swa_utils.AveragedModel(model), copy.deepcopy(model)
    s.shard(model)
    for _ in range(2):
        train(model, steps=1)
        average.update_parameters(model)
        for old, new in zip(teacher.parameters(), model.parameters()):
            old.data.lerp_(new.data, 0.5)
    first = teacher(X)
    teacher.load_state_dict(model.state_dict())
    return average(X), first, teacher(X)


@program
def parameters_as_a_vector(s):
    model = s.model()
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 2, model.parameters())
    first = train(model)
    nn.utils.vector_to_parameters(torch.linspace(0, 1, len(vector)), model.parameters())
    return vector, first, train(model)


@program
def other_values_for_the_parameters(s):
    model, plain = s.model(), dict(Net().named_parameters())
    for values in (plain, {name: p * 2 for name, p in model.named_parameters()}):
        torch.func.functional_call(model, values, X).square().sum().backward()
    return [p.grad for p in (*model.parameters(), *plain.values())]


@program(refused="funcpar.gather")
def safetensors_of_a_state_dict(s):
    from safetensors.torch import save

    return len(save(s.model().state_dict()))


@program
def gradients_by_hand(s):
    model = s.model()
    optimizer = AdamW(model.parameters(), 0.1, fused=True)
    gradients = torch.autograd.grad(model(X).square().sum(), list(model.parameters()))
    for p, gradient in zip(model.parameters(), gradients):
        p.grad = funcpar.gather(gradient)
    model(X).sum().backward()
    optimizer.step()
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad / p.grad.norm()
    optimizer.zero_grad(set_to_none=False)
    return model.state_dict(), [p.grad for p in model.parameters()]


@program
def a_hook_returns_a_plain_gradient(s):
    model = s.build()
    model.body.weight.register_hook(lambda gradient: torch.ones(4, 4))
    model.head.weight.register_hook(lambda gradient: gradient * torch.ones(3, 4).tril())
    return train(s.shard(model), AdamW(model.parameters(), 0.1, fused=True))


@program(each={"foreach": {"foreach": True}, "fused": {"fused": True}})
def a_gradient_scaler(options, s):
    model = s.model().float()
    optimizer, scaler, scales = AdamW(model.parameters(), 0.1, **options), torch.amp.GradScaler("cpu"), []
    for factor in (1, torch.inf, 1):
        weights = torch.tensor([factor, 1, 1], dtype=torch.float32)  # only one rank's piece overflows
        scaler.scale(model(X.float()).square().mean() + (model.head.bias * weights).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales, model.state_dict()


OPTIMIZERS = {
    name: kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam")
}


@program(each=OPTIMIZERS)
def an_optimizer(kind, s):
    model, losses = s.model(), []
    parameters = [p for p in model.parameters() if p.ndim == 2 or kind.__name__ != "Muon"]

    def closure():
        model.zero_grad()
        losses.append(model(X).square().mean())
        losses[-1].backward()
        return losses[-1]

    takes = inspect.signature(kind).parameters
    variants = [{"foreach": False}, {"foreach": True}] if "foreach" in takes else [{}]
    variants += [{"fused": True}] * ("fused" in takes)
    for options in [{"max_iter": 3, "line_search_fn": "strong_wolfe"}] if "max_iter" in takes else variants:
        optimizer = kind(parameters, lr=0.05, **options)
        for _ in range(2):
            optimizer.step(closure)
            optimizer.load_state_dict(copy.deepcopy(funcpar.gather(optimizer.state_dict())))
    return losses, model.state_dict()


@program
def schedules(s):
    model = s.model()
    optimizer = AdamW(model.parameters(), torch.tensor(0.1))
    cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, 5)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(3):
        train(model, optimizer, 1)
        cycle.step()
        plateau.step(model.head.weight.detach().norm())
    return model.state_dict(), plateau.best
