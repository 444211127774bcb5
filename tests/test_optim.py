import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, optim


def tensors(dtype=torch.float64):
    return {"w": torch.randn(5, 3).to(dtype), "b": torch.randn(3).to(dtype)}


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (optim.sgd(0.1), lambda p: torch.optim.SGD(p.values(), 0.1)),
        (optim.sgd(0.1, 0.9), lambda p: torch.optim.SGD(p.values(), 0.1, 0.9)),
        (optim.adamw(), lambda p: torch.optim.AdamW(p.values())),
        (
            optim.adamw(0.1, (0.8, 0.9), 1e-2, 0.3),
            lambda p: torch.optim.AdamW(p.values(), 0.1, (0.8, 0.9), 1e-2, 0.3),
        ),
        (
            optim.adamw(0.1, decay_mask=lambda params: {name: p.ndim > 1 for name, p in params.items()}),
            lambda p: torch.optim.AdamW([{"params": [p["w"]]}, {"params": [p["b"]], "weight_decay": 0}], 0.1),
        ),
    ],
)
def test_updates_are_torch_optims(ours, theirs, sharded):
    params = tensors()
    twins = {name: p.clone() for name, p in params.items()}
    state, reference = ours.init(params), theirs(twins)
    update = funcpar.shard(ours.update, Mesh(a=2), in_specs=(P("a"), None, None)) if sharded else ours.update
    for _ in range(5):
        grads = dict(reversed(tensors().items()))
        params, state = update(params, grads, state)
        for name, grad in grads.items():
            twins[name].grad = grad
        reference.step()
    assert_close(params, twins, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("ours", "theirs"), [(optim.sgd, torch.optim.SGD), (optim.adamw, torch.optim.AdamW)])
def test_a_schedule_is_lambda_lrs_and_never_plans_again(ours, theirs):
    optimizer, w = ours(lambda step: 0.1 / (1 + step.double())), torch.randn(4).double()
    reference = theirs([twin := w.clone()], 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(reference, lambda step: 1 / (1 + step))
    state, update, plans = optimizer.init(w), funcpar.shard(optimizer.update, Mesh(a=2)), set()
    for _ in range(4):
        twin.grad = torch.randn(4).double()
        plans.add(update.plan(w, twin.grad, state))
        w, state = update(w, twin.grad, state)
        reference.step()
        schedule.step()
    assert_close(w, twin, rtol=1e-12, atol=1e-12)
    assert len(plans) == 1


def test_dtypes_are_kept_and_nothing_is_changed():
    params = tensors(torch.bfloat16) | {"scale": torch.tensor(2.0), "frozen": torch.ones(2)}
    grads = {name: torch.ones_like(p) for name, p in params.items()} | {"frozen": None}
    before = {name: p.clone() for name, p in params.items()}
    optimizer = optim.adamw(0.5, weight_decay=0, state_dtype=torch.float32)
    new, state = optimizer.update(params, grads, optimizer.init(params))
    assert_close(params, before)
    assert_close(new, {name: p - 0.5 for name, p in before.items()} | {"frozen": before["frozen"]})
    assert {m.dtype for m in state["exp_avg"].values()} == {torch.float32}


@pytest.mark.parametrize("limit", [0.5, 100.0])
def test_clipping_is_clip_grad_norms(limit):
    grads, twins = tensors(), tensors()
    for name, twin in twins.items():
        twin.grad = grads[name].clone()
    norm = torch.nn.utils.clip_grad_norm_(twins.values(), limit)
    assert_close(optim.clip_by_global_norm(grads, limit), ({name: t.grad for name, t in twins.items()}, norm))


def test_mistakes():
    params, adamw = tensors(), optim.adamw()
    state = adamw.init(params)
    for call, words in [
        (lambda: optim.sgd(-1), "lr must be"),
        (lambda: optim.adamw(betas=(0.9, 1)), "betas must be"),
        (lambda: optim.adamw(state_dtype=torch.int8), "state_dtype must be"),
        (lambda: optim.clip_by_global_norm(params, -1), "max_norm must be"),
        (lambda: adamw.update(params, state, params), r"init\(params\)"),
        (lambda: adamw.update(params, {"w": params["w"]}, state), r"grads lacks \['b'\]"),
        (lambda: adamw.update(params, params | {"b": torch.ones(1)}, state), r"has shape \[1\]"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            call()


@pytest.mark.parametrize("optimizer", [funcpar.optim.sgd(0.1), funcpar.optim.adamw()])
def test_init_refuses_a_generator_of_parameters(optimizer):
    with pytest.raises(funcpar.Error, match="named_parameters"):
        optimizer.init(torch.nn.Linear(2, 2).parameters())
