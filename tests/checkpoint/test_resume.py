"""A run that is saved and resumed, against one that is not."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import funcpar
from funcpar import Mesh, P, Strided
from tests.checkpoint.samples import error_of
from tests.ranks import run_on_ranks

OPTIMIZERS = [torch.optim.AdamW, torch.optim.NAdam, lambda groups: torch.optim.SGD(groups, 0.01, 0.9)]


def functional_run(path, resume):
    """The losses of steps 2 and 3."""
    optimizer = funcpar.optim.adamw(lambda step: 0.1 / (1 + step))

    def train_step(params, state, x):
        loss_fn = lambda p: (F.dropout((x @ p["up"]).tanh(), 0.3) @ p["down"] - x).square().mean()  # noqa: E731
        grads, loss = torch.func.grad_and_value(loss_fn)(params)
        return *optimizer.update(params, grads, state), loss

    torch.manual_seed(1 if resume else 0)
    mesh, specs = Mesh(a=dist.get_world_size() if dist.is_initialized() else 1), {"down": P("a")}
    specs["up"] = P(None, Strided("a", 3))
    step = funcpar.shard(train_step, mesh, in_specs=(specs, None, None))
    make = lambda: {"down": torch.randn(15, 4).double(), "up": torch.randn(4, 15).double()}  # noqa: E731
    params = funcpar.shard(make, mesh, out_specs=specs)()
    state, start, losses = optimizer.init(params), 0, []
    if resume:
        saved = funcpar.load(path, like={"params": params, "state": state, "step": None, "rng": None})
        params, state, start = saved["params"], saved["state"], saved["step"]
        torch.set_rng_state(saved["rng"])
    for at in range(start, 4):
        if at == 2 and not resume:
            funcpar.save({"params": params, "state": state, "step": at, "rng": torch.get_rng_state()}, path)
        params, state, loss = step(params, state, torch.randn(6, 4, dtype=torch.float64))
        losses.append(loss.item())
    return losses[-2:]


def torch_optim_run(path, resume, make_optimizer):
    torch.manual_seed(1 if resume else 0)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),)) if dist.is_initialized() else None

    def made(shape, placement):
        x = torch.randn(shape)
        return distribute_tensor(x, mesh, [placement]) if mesh else x

    # Equal shapes in different layouts, one that never has a gradient, and groups in another order.
    layouts = {
        "a": ((5, 5), Shard(0)),
        "b": ((5, 5), Shard(1)),
        "idle": ((2,), Shard(0)),
        "s": ((), Replicate()),
    }
    model = nn.ParameterDict({name: nn.Parameter(made(*each)) for name, each in layouts.items()})
    optimizer = make_optimizer(
        [{"params": [model.b, model.idle]}, {"params": [model.s, model.a], "lr": 0.02}]
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run, losses = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, []
    if resume:
        if mesh:
            empty = run | {"optimizer": optimizer.state_dict()}
            assert "Put the optimizer itself there" in error_of(funcpar.load, path, empty)
        for name, state in funcpar.load(path, like=run).items():
            run[name].load_state_dict(state)
        if mesh:
            for parameter, state in optimizer.state.items():
                assert state.get("exp_avg", state.get("momentum_buffer")).placements == parameter.placements
    for at in range(scheduler.last_epoch, 5):
        if at == 2 and not resume:
            funcpar.save(run, path)
        loss = sum(funcpar.gather(model[name]).pow(4).sum() for name in "abs")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(loss.item())
    return losses[-3:]


def module_run(path, resume):
    torch.manual_seed(1 if resume else 0)
    model = nn.Sequential(nn.Linear(4, 9, bias=False), nn.BatchNorm1d(9), nn.Dropout(0.3), nn.Linear(9, 4))
    mesh, x = Mesh(a=dist.get_world_size() if dist.is_initialized() else 1), torch.ones(6, 4).double()
    model = funcpar.shard_module(model.double(), mesh, (x,), param_specs={"0.weight": P(Strided("a", 3))})
    run, losses = {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}, []
    if resume:
        saved = funcpar.load(path, like=run | {"rng": None})
        for name, part in run.items():
            part.load_state_dict(saved[name])
        torch.set_rng_state(saved["rng"])
    for at in range(2 if resume else 0, 4):
        if at == 2 and not resume:
            funcpar.save(run | {"rng": torch.get_rng_state()}, path)
        loss = funcpar.gather(model(torch.randn_like(x))).square().mean()
        loss.backward()
        run["optimizer"].step()
        run["optimizer"].zero_grad()
        losses.append(loss.item())
    return [*losses[-2:], funcpar.gather(model[1].running_var).sum().item()]


def runs(folder, resume):
    losses = functional_run(folder / "functional", resume) + module_run(folder / "module", resume)
    for at, make in enumerate(OPTIMIZERS):
        losses += torch_optim_run(folder / str(at), resume, make)
    return losses


def _unbroken_and_resumed(folder):
    return runs(folder, False), runs(folder, True)


def test_a_resumed_run_has_the_unbroken_losses_on_any_number_of_ranks(tmp_path):
    unbroken, resumed = run_on_ranks(2, _unbroken_and_resumed, tmp_path)[0]
    assert resumed == unbroken
    for elsewhere in run_on_ranks(3, runs, tmp_path, True)[0], runs(tmp_path, True):
        torch.testing.assert_close(elsewhere, unbroken, rtol=1e-5, atol=0)
