"""What an ordinary loop does with the DTensors that funcpar hands out, against plain PyTorch."""

import copy
import functools
import io
import pickle
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn, optim
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

import funcpar
from funcpar import Mesh, P
from funcpar.errors import RankError
from funcpar.runtime import link
from funcpar.runtime.world import world_agreement
from tests.ranks import run_on_ranks
from tests.runtime.split_tensors import assert_same, failures_of, split

MESH = Mesh(a=2)
FIXTURES = Path(__file__).parents[1] / "fixtures"


def network(depth=1):
    """The last layer has one row, so rank 1 holds nothing of it."""
    return nn.Sequential(
        nn.Linear(6, 5), *(nn.Linear(5, 5) for _ in range(depth)), nn.Tanh(), nn.Linear(5, 1)
    )


def batch():
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(1))


def models(depth=1):
    torch.manual_seed(0)
    plain = network(depth)
    return funcpar.shard_module(copy.deepcopy(plain), MESH, (batch(),), param_specs=P("a")), plain


def train(model, optimizer, steps=2):
    def closure():
        optimizer.zero_grad()
        loss = model(batch()).square().mean() + 0.1 * sum(p.square().sum() for p in model.parameters())
        loss.backward()
        return loss

    return [float(optimizer.step(closure).detach()) for _ in range(steps)]


def assert_same_state(model, plain):
    assert_same(dict(model.state_dict()), dict(plain.state_dict()), rtol=1e-3, atol=1e-4)


def reloaded(value, *, from_rank=None, **options):
    torch.save(value, file := io.BytesIO())
    saved = [file.getvalue()]
    if from_rank is not None:
        dist.broadcast_object_list(saved, from_rank)
    return torch.load(io.BytesIO(saved[0]), **options)


def every_optimizer_takes_one_devices_steps():
    (model, plain), start = models(), models()[1].state_dict()
    for make in [
        optim.Adafactor,
        optim.Rprop,
        functools.partial(optim.LBFGS, max_iter=3),
        *(
            functools.partial(kind, foreach=True)
            for kind in (optim.Adafactor, optim.Rprop, optim.ASGD, optim.NAdam)
        ),
        *(functools.partial(kind, fused=True) for kind in (optim.AdamW, optim.SGD, optim.Adagrad)),
        lambda parameters: optim.Muon([p for p in parameters if p.ndim == 2]),
    ]:
        losses = []
        for each in model, plain:
            each.load_state_dict(start)
            losses.append(train(each, make(each.parameters())))
        assert_same(*losses, rtol=1e-3, atol=1e-4)
        assert_same_state(model, plain)


def plain_optimizer_state_counts_as_replicated():
    for options in {}, {"foreach": True}, {"fused": True}:
        model, plain = models()
        ours, theirs = (optim.AdamW(each.parameters(), 0.1, **options) for each in (model, plain))
        train(plain, theirs)
        model.load_state_dict(plain.state_dict())
        for p, q in zip(model.parameters(), plain.parameters()):
            ours.state[p] = copy.deepcopy(theirs.state[q])
        assert_same(train(model, ours), train(plain, theirs))
        assert_same_state(model, plain)


def clipping_counts_a_rank_that_holds_nothing():
    model, plain = models()
    for order in 2, 1, torch.inf, -torch.inf:
        for foreach in None, False:
            outcomes = []
            for each in model, plain:
                each.zero_grad()
                each(batch()).sum().backward()
                norm = nn.utils.clip_grad_norm_(each.parameters(), 0.1, order, True, foreach)
                nn.utils.clip_grad_value_(each.parameters(), 0.01, foreach)
                outcomes.append([norm.item(), *(p.grad for p in each.parameters())])
            assert_same(*outcomes)


def a_steps_exchanges_do_not_grow_with_the_model():
    def exchanges(action):
        before = world_agreement().exchanges
        action()
        return world_agreement().exchanges - before

    model, _ = models(depth=6)
    for options in {}, {"foreach": True}, {"fused": True}:
        optimizer = optim.AdamW(model.parameters(), **options)
        model(batch()).sum().backward()
        assert exchanges(lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0)) <= 4
        assert exchanges(optimizer.step) == 0
    w, p = split(batch(), MESH, P("a")), batch()
    assert exchanges(lambda: (w * p).softmax(1).argmax(1).eq(p[:, 0]).view(2 * 4, 1).t().float().zero_()) == 0


def an_overflow_in_one_piece_skips_the_step_everywhere():
    model, plain = models()
    scaler, optimizer = torch.amp.GradScaler("cpu"), optim.SGD(model.parameters(), 1.0)
    scaler.scale(model(batch()).sum()).backward()
    model[0].weight.grad[4, 0] = torch.inf
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2**15
    assert_same_state(model, plain)


def initialising_draws_what_rank_0_would_on_one_device():
    with torch.device("meta"):
        model = network()
    specs = {"0.weight": P("a"), "0.bias": P(), "1.weight": P(None, "a"), "3.weight": P("a")}
    model, plain = funcpar.shard_module(model, MESH, (batch(),), param_specs=specs), network()
    model.to_empty(device="cpu")
    for each, seed in (plain, 0), (model, dist.get_rank()):
        torch.manual_seed(seed)
        each.apply(lambda layer: getattr(layer, "reset_parameters", int)())
    if dist.get_rank() == 1:  # a generator that was apart from rank 0's stays so
        assert torch.equal(torch.get_rng_state(), torch.manual_seed(1).get_state())
    assert torch.equal(model[0].bias.to_local(), plain[0].bias)
    assert_same_state(model, plain)


def one_ranks_file_loads_only_on_that_rank():
    model, plain = models()
    optimizer = optim.Adam(model.parameters())
    train(model, optimizer)
    train(plain, optim.Adam(plain.parameters()))
    for value in model.state_dict(), optimizer.state_dict(), model[0].weight, model[0].weight.grad.cpu() * 2:
        with pytest.warns(UserWarning, match=r"funcpar\.save"):
            assert_same(reloaded(value, weights_only=True), funcpar.gather(value))
        with pytest.warns(UserWarning, match=r"funcpar\.save"):
            pickles = [pickle.dumps(value)]
        dist.broadcast_object_list(pickles, 0)
        if dist.get_rank() == 1:
            with pytest.raises(funcpar.Error, match=r"funcpar\.save"):
                pickle.loads(pickles[0])
    with pytest.warns(UserWarning, match=r"funcpar\.save"):
        assert isinstance(reloaded(model[0].weight), nn.Parameter)
        (again := models()[0]).load_state_dict(reloaded(model.state_dict()))
        if dist.get_rank() == 0:
            reloaded(model.state_dict(), from_rank=0)
        else:
            with pytest.raises(funcpar.Error, match=r"funcpar\.save"):
                reloaded(model.state_dict(), from_rank=0)
    assert_same_state(again, plain)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_same(reloaded(model[0].weight.detach().sum(0), from_rank=0), plain[0].weight.detach().sum(0))


def files_of_plain_dtensors_still_load():
    """Earlier releases handed out DTensors of the base class."""
    model, plain = models()
    train(plain, optim.SGD(plain.parameters(), 0.1))
    mesh = model[0].weight.device_mesh
    old = {name: distribute_tensor(x, mesh, [Shard(0)]) for name, x in plain.state_dict().items()}
    model.load_state_dict(reloaded(old, weights_only=True))
    assert_same_state(model, plain)
    assert_same(model[0].weight.norm().item(), plain[0].weight.norm().item())


def a_lone_read_is_an_error_on_every_rank():
    model, plain = models(depth=2)
    w = model[0].weight.detach()
    for read in lambda: w.norm().item(), w.tolist, w.full_tensor, lambda: w[0], w.clone().normal_, w.sum:
        call = read if dist.get_rank() == 0 else functools.partial(model, batch())
        with pytest.raises(RankError, match="Every rank must make the same calls"):
            call()
    model(batch()).sum().backward()
    with pytest.raises(RankError, match="would not make one tensor"):
        model[1 + dist.get_rank()].weight.grad.norm()
    norm = w.norm()
    if dist.get_rank() == 0:  # none of these needs another rank
        assert f"{norm:.3f}" == f"{plain[0].weight.norm():.3f}"
        assert "local_tensor" in repr(w * 2)
    assert_same(model(batch()), plain(batch()))


def a_gathered_view_and_a_sharded_call_see_each_others_writes():
    w, plain = split(batch(), MESH, P("a")), batch()
    outcomes = []
    for x, wrap in (w, lambda f: funcpar.shard(f, MESH)), (plain, lambda f: f):
        row, double, read = x[5], wrap(lambda y: y.mul_(2).sum()), wrap(lambda y: y + 1)
        double(x)
        seen = read(row)
        double(row)
        outcomes.append((seen, x))
    assert_same(*outcomes)


def split_logits_stay_split_in_a_loss_outside():
    logits, labels = split(batch().requires_grad_(), MESH, P("a")), torch.arange(8) % 6
    with mock.patch.object(link, "start_collective", wraps=link.start_collective) as start:
        F.cross_entropy(logits, labels).backward()
    assert {call.args[1].numel() for call in start.call_args_list} == {1}
    assert logits.argmax(-1).placements == (Shard(0),)


def dtensors_methods_keep_working():
    w, plain = split(batch().requires_grad_(), MESH, P("a")), batch().requires_grad_()
    moved = w.redistribute(placements=[Shard(1)])
    assert_same(moved.to_local(), plain.chunk(2, 1)[dist.get_rank()])
    (w.full_tensor().square().sum() + moved.exp().sum().full_tensor() + w.to_local().sum()).backward()
    (plain.square().sum() + plain.exp().sum() + plain.sum()).backward()
    assert_same((w.grad, w.grad.norm().item()), (plain.grad, plain.grad.norm().item()))


def a_users_own_dtensors_are_as_they_were():
    ours = split(batch(), MESH, P("a"))
    theirs = distribute_tensor(batch(), ours.device_mesh, [Shard(0)]).requires_grad_()
    assert type(theirs * 2) is DTensor
    assert theirs.sum().placements == (Partial(),)
    with pytest.raises(RuntimeError, match="got mixed"):
        torch.add(theirs, batch())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert type(reloaded(theirs, from_rank=0)) is DTensor
    assert_same((theirs + ours, (theirs.sum() + ours.sum()).full_tensor()), (batch() * 2, batch().sum() * 2))
    (theirs * ours).sum().backward()
    assert type(theirs.grad) is DTensor
    assert_same(theirs.grad, batch())


def a_module_converts_and_copies():
    model, plain = models()
    for change in copy.deepcopy, nn.Module.double, nn.Module.float, nn.Module.share_memory:
        model, plain = change(model), change(plain)
        assert_same_state(model, plain)
        assert_same(model[0].weight.sum().item(), plain[0].weight.sum().item())
    averages = [optim.swa_utils.AveragedModel(network()) for _ in range(2)]
    for average, each in zip(averages, (model, plain)):
        for _ in range(2):
            train(each, optim.SGD(each.parameters(), 0.1), steps=1)
            average.update_parameters(each)
    assert_same_state(*averages)


def pytorchs_distributed_checkpoints_serve(folder):
    (model, plain), (other, _) = models(), models()
    train(model, optim.SGD(model.parameters(), 0.1))
    train(plain, optim.SGD(plain.parameters(), 0.1))
    dcp.save(model.state_dict(), checkpoint_id=folder)
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert_same_state(other, plain)


def compiled_code_takes_them():
    w, plain = split(batch().requires_grad_(), MESH, P("a")), batch().requires_grad_()
    loss = torch.compile(lambda x, y: (x * y).square().sum(), backend="aot_eager")
    for x in w, plain:
        (value := loss(x, batch())).backward()
        assert_same(value.item(), batch().pow(4).sum().item())
    assert_same(w.grad, plain.grad)
    model, plain = models()
    for each in model, plain:
        each(batch()).sum().backward()
    torch.compile(optim.Adam(model.parameters()).step, backend="aot_eager")()
    optim.Adam(plain.parameters()).step()
    assert_same_state(model, plain)


def resetting_data_to_a_tensor_that_would_have_changed_too_warns():
    w, first = nn.Parameter(split(batch(), MESH, P("a"))), batch()
    w.grad = split(batch(), MESH, P("a"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for source in first, first, batch(), first:
            w.data = source
    optim.SGD([w], 0.1).step()
    with pytest.warns(UserWarning, match="set to the same plain tensor again"):
        w.data = first.data


def logits_may_be_changed_before_backward():
    def model(x):
        logits = x * 2
        return sum(nn.functional.cross_entropy(each, target) for each in (x, logits)), logits

    target, found = torch.arange(len(batch())) % 2, []
    sharded = funcpar.shard(model, MESH, in_specs=P("a"))
    for function, x in (sharded, split(batch(), MESH, P("a"))), (model, batch()):
        loss, logits = function(x.requires_grad_())
        for each in x, logits:
            each.data.mul_(5)
        found.append((*torch.autograd.grad(loss, x), x.detach(), logits.detach()))
    assert_same(*found)


def what_cannot_work_is_refused():
    w, plain = split(batch(), MESH, P("a")), batch()
    with pytest.raises(funcpar.Error, match="copy_"):
        plain.data = w
    for action in lambda: w.resize_(3), lambda: w.set_(plain), lambda: w[:, 1:].as_strided([2], [1]):
        with pytest.raises(funcpar.Error, match="only a piece"):
            action()
    for action in lambda: w.apply_(abs), lambda: torch.from_dlpack(w):
        with pytest.raises(funcpar.Error, match="only a piece"):
            action()
    array = w.numpy()
    with pytest.raises(funcpar.Error, match="copy"):
        array[0][1] = 1
    with pytest.raises(funcpar.Error, match="copy"):
        array -= 1
    array = array.copy()
    array -= array.max()
    assert_same(torch.from_numpy(array), plain - plain.max())
    assert_same((w, plain), (batch(), batch()))


CASES = [
    every_optimizer_takes_one_devices_steps,
    plain_optimizer_state_counts_as_replicated,
    clipping_counts_a_rank_that_holds_nothing,
    a_steps_exchanges_do_not_grow_with_the_model,
    an_overflow_in_one_piece_skips_the_step_everywhere,
    initialising_draws_what_rank_0_would_on_one_device,
    one_ranks_file_loads_only_on_that_rank,
    files_of_plain_dtensors_still_load,
    a_lone_read_is_an_error_on_every_rank,
    a_gathered_view_and_a_sharded_call_see_each_others_writes,
    split_logits_stay_split_in_a_loss_outside,
    dtensors_methods_keep_working,
    a_users_own_dtensors_are_as_they_were,
    a_module_converts_and_copies,
    pytorchs_distributed_checkpoints_serve,
    compiled_code_takes_them,
    resetting_data_to_a_tensor_that_would_have_changed_too_warns,
    logits_may_be_changed_before_backward,
    what_cannot_work_is_refused,
]


def every_case(folder):
    return failures_of(
        (case.__name__, functools.partial(case, *[folder] * case.__code__.co_argcount)) for case in CASES
    )


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """One launch of ranks serves all the cases."""
    return run_on_ranks(2, every_case, tmp_path_factory.mktemp("split"), patience=60)


@pytest.mark.parametrize("name", [case.__name__ for case in CASES])
def test_on_two_ranks(name, failures):
    for each_ranks in failures:
        assert name not in each_ranks, each_ranks[name]


def pickled():
    with pytest.warns(UserWarning, match=r"funcpar\.save"):
        return [pickle.dumps(split(batch(), MESH, spec)) for spec in (P("a"), P())]


def test_without_its_ranks_only_a_replicated_tensor_loads():
    piece, whole = run_on_ranks(2, pickled)[0]
    assert torch.equal(pickle.loads(whole), batch())
    with pytest.raises(funcpar.Error, match=r"funcpar\.save"):
        pickle.loads(piece)


def released_pieces():
    state = torch.load(FIXTURES / f"piece_v1_rank_{dist.get_rank()}.pt", weights_only=True)
    return funcpar.gather(state)


def test_version_1_of_pickled_pieces_opens():
    whole = torch.arange(15.0).view(5, 3)
    for state in run_on_ranks(2, released_pieces):
        assert state.keys() == {"rows", "replicated"} and all(x.equal(whole) for x in state.values())
