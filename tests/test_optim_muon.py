"""`optim.muon`, against `torch.optim.Muon` beside `torch.optim.AdamW`."""

import dataclasses
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import funcpar
from funcpar import Mesh, P, optim
from tests.captures import counting
from tests.ranks import run_on_ranks

SHAPES = {"tall": (9, 4), "wide": (5, 14), "row": (1, 6), "table": (7, 3), "bias": (5,), "filter": (2, 3, 2)}
MASK = {name: name in ("tall", "wide", "row") for name in SHAPES}
SCHEDULE = optim.warmup_cosine(0.1, 1, 6)


def tensors(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.randn(shape, generator=generator).to(dtype) for name, shape in SHAPES.items()}


def pytorchs_steps(count, dtype=torch.float64, lr=0.1, mask=MASK, adamw=None, **options):
    """Returns the parameters after `count` steps. Step `n` has the gradients `tensors(n + 1)`."""
    params = tensors(0, dtype)
    muon = torch.optim.Muon([p for name, p in params.items() if mask[name]], **options)
    rest = torch.optim.AdamW([p for name, p in params.items() if not mask[name]], **adamw or {})
    for step in range(count):
        for name, grad in tensors(step + 1, dtype).items():
            params[name].grad = grad
        for optimizer in [muon] if "lr" in (adamw or {}) else [muon, rest]:
            optimizer.param_groups[0]["lr"] = float(lr(step)) if callable(lr) else lr
        muon.step()
        rest.step()
    return params


def our_steps(update, params, state, steps, dtype=torch.float64):
    for step in steps:
        params, state = update(params, dict(reversed(tensors(step + 1, dtype).items())), state)
    return params, state


def eager_steps(optimizer, count, dtype=torch.float64):
    params, _ = our_steps(
        optimizer.update, tensors(0, dtype), optimizer.init(tensors(0, dtype)), range(count), dtype
    )
    return params


def assert_moved_alike(found, expected, dtype):
    """Ranks round the iteration's bfloat16 sums differently, which shows in the picked matrices alone."""
    for name, start in tensors(0, dtype).items():
        assert found[name].dtype == dtype
        error = (found[name] - expected[name]).norm() / (expected[name] - start).norm()
        assert error < (0.1 if dtype == torch.bfloat16 else 0.04 if MASK[name] else 1e-5), name


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": SCHEDULE},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 2, "ns_coefficients": (1.5, -0.5, 0.1), "eps": 10.0, "adjust_lr_fn": "original"},
    ],
)
def test_updates_are_pytorchs(options, dtype):
    found = eager_steps(optim.muon(**{"lr": 0.1} | options, mask=MASK), 4, dtype)
    tolerances = {"rtol": 1e-12, "atol": 1e-12} if dtype == torch.float64 else {}
    assert_close(found, pytorchs_steps(4, dtype, **options), **tolerances)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lr", [0.1, SCHEDULE])
def test_16_bit_parameters_move_as_pytorchs(lr, dtype):
    found, expected = eager_steps(optim.muon(lr, mask=MASK), 4, dtype), pytorchs_steps(4, dtype, lr)
    assert_close(found, expected, rtol=4 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)


def test_an_unclamped_rate_shrinks_for_a_wide_matrix():
    start = tensors(0)["wide"]
    found = eager_steps(optim.muon(0.1, 0, adjust_lr_fn="spectral_unclamped"), 2)["wide"]
    assert_close(found - start, (pytorchs_steps(2, weight_decay=0)["wide"] - start) * (5 / 14) ** 0.5)


def test_the_mask_and_the_options_of_the_rest():
    matrices = {name: len(shape) == 2 for name, shape in SHAPES.items()}
    assert_close(eager_steps(optim.muon(0.1), 3), pytorchs_steps(3, mask=matrices))
    shared = optim.muon(0.1, 0.3, mask=lambda params: {name: MASK[name] for name in params})
    assert_close(eager_steps(shared, 3), pytorchs_steps(3, weight_decay=0.3, adamw={"weight_decay": 0.3}))
    options = {"lr": 0.01, "betas": (0.5, 0.6), "weight_decay": 0.2}
    apart = optim.muon(0.1, mask=MASK, rest=optim.adamw(**options))
    assert_close(eager_steps(apart, 3), pytorchs_steps(3, adamw=options))


def test_state_is_held_only_where_it_is_used_and_nothing_is_changed():
    optimizer, params = optim.muon(0.1, nesterov=False, mask=MASK), tensors(0, torch.bfloat16)
    state, grads = optimizer.init(params), tensors(1, torch.bfloat16) | {"tall": None, "bias": None}
    new, new_state = optimizer.update(params, grads, state)
    assert_close((params, state), (tensors(0, torch.bfloat16), optimizer.init(params)), rtol=0, atol=0)
    assert new["tall"] is params["tall"] and new["bias"] is params["bias"]
    assert_close(new_state["momentum"]["wide"], 0.05 * grads["wide"])
    assert {name: x is not None for name, x in new_state["momentum"].items()} == MASK
    assert {name: x is None for name, x in new_state["exp_avg"].items()} == MASK


@dataclasses.dataclass
class Box:
    value: torch.Tensor


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("make", [optim.muon, optim.adamw])
def test_parameters_may_be_in_dataclasses(make, sharded):
    def boxed(seed):
        return {name: Box(x) for name, x in tensors(seed).items() if name in ("row", "bias")}

    optimizer, params = make(0.1), boxed(0)
    state = optimizer.init(params)
    update = funcpar.shard(optimizer.update, Mesh(a=1)) if sharded else optimizer.update
    for seed in 1, 2:
        params, state = update(params, boxed(seed), state)
    expected = eager_steps(optimizer, 2)
    assert_close({name: box.value for name, box in params.items()}, {name: expected[name] for name in params})


def train_and_resume(mesh, spec, dtype, folder):
    """Takes two donated steps, saves, and takes two more from the loaded copy."""
    optimizer = optim.muon(SCHEDULE, mask=MASK)
    specs = {name: P(*spec[: len(shape)]) for name, shape in SHAPES.items()}
    update = funcpar.shard(optimizer.update, mesh, in_specs=(specs, None, None), donate_argnums=(0, 2))
    params = tensors(0, dtype)
    assert not update.plan(params, tensors(1, dtype), optimizer.init(params)).fallbacks
    run = our_steps(update, params, optimizer.init(params), range(2), dtype)
    funcpar.save(run, folder)
    with counting() as counts:
        params, state = our_steps(update, *funcpar.load(folder, like=run), range(2, 4), dtype)
    assert counts.captures.call_count == 0 and state["step"] == 4
    assert_moved_alike(funcpar.gather(params), pytorchs_steps(4, dtype, SCHEDULE), dtype)


@pytest.mark.parametrize(
    ("mesh", "spec", "dtype"),
    [
        (Mesh(a=3), ("a",), torch.float64),
        (Mesh(a=2, b=2), ("a", "b"), torch.float32),
        (Mesh(a=2), (None, "a"), torch.bfloat16),
    ],
)
def test_sharded_with_donation_a_schedule_and_a_checkpoint(mesh, spec, dtype, tmp_path):
    train_and_resume(mesh, spec, dtype, tmp_path / "run")


def test_on_real_ranks(tmp_path):
    run_on_ranks(2, train_and_resume, Mesh(a=2), ("a",), torch.float32, tmp_path / "run")
    params, state = funcpar.load(tmp_path / "run")
    params, _ = our_steps(optim.muon(SCHEDULE, mask=MASK).update, params, state, range(2, 4), torch.float32)
    assert_moved_alike(params, pytorchs_steps(4, torch.float32, SCHEDULE), torch.float32)


def test_released_pickles_load_and_muon_pickles():
    released = pickle.loads((Path(__file__).parent / "fixtures" / "optimizers_v1.pickle").read_bytes())
    assert released == [optim.sgd(0.1, 0.9), optim.adamw(0.2, state_dtype=torch.float32)]
    optimizer = optim.muon(SCHEDULE, mask=MASK)
    assert pickle.loads(pickle.dumps(optimizer)) == optimizer


def test_mistakes():
    params, muon = tensors(0), optim.muon(mask=MASK)
    for call, words in [
        (lambda: optim.muon(-1), "lr must be"),
        (lambda: optim.muon(momentum=-1), "momentum must be"),
        (lambda: optim.muon(ns_steps=2.5), "ns_steps must be"),
        (lambda: optim.muon(ns_coefficients=(1, 2)), "three numbers"),
        (lambda: optim.muon(adjust_lr_fn="rms"), "match_rms_adamw"),
        (lambda: optim.muon(rest=optim.sgd()), "rest must come from"),
        (lambda: optim.muon(mask=MASK | {"bias": True}).init(params), r"params\['bias'\] has shape \[5\]"),
        (lambda: optim.muon(mask={"tall": True}).init(params), "mask lacks"),
        (lambda: optim.muon().init(torch.ones(2, 2, dtype=torch.complex64)), "only real matrices"),
        (lambda: muon.init(iter(params.values())), "named_parameters"),
        (lambda: muon.update(params, params, optim.adamw().init(params)), "not this optimizer's"),
        (lambda: muon.update(params, params, optim.muon().init(params)), r"differs .* params\['table'\]"),
        (lambda: muon.update(params, {"tall": params["tall"]}, muon.init(params)), "grads lacks"),
    ]:
        with pytest.raises(funcpar.Error, match=words):
            call()
