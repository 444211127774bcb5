"""The cases of `test_lightning.py`. Each runs on two real ranks, and gets a folder that they share."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import funcpar
from funcpar import Mesh, P
from funcpar.integrations.lightning import Strategy
from tests.integrations.lightning_runs import (
    Adversaries,
    Classifier,
    LanguageModel,
    as_inputs,
    new_trainer,
    outcome,
    samples,
    texts,
)
from tests.test_docs import BLOCK, ROOT

SPLIT = P("devices")


def under_both(make_module, *loaders, then=None, ddp="ddp", **options):
    """The outcomes of a fit under funcpar and under DDP, and the parameters that stayed whole."""
    outcomes = []
    for strategy in ddp, Strategy(param_specs=SPLIT):
        module, trainer = make_module(), new_trainer(strategy, **options)
        trainer.fit(module, *loaders)
        outcomes.insert(0, outcome(trainer) | {"then": then and then(trainer, module)})
    whole = [name for name, parameter in module.named_parameters() if type(parameter) is torch.nn.Parameter]
    return *outcomes, whole


def layers_called_in_the_step(folder):
    def evaluate(trainer, module):
        # Of nine samples, one rank predicts two batches and the other one.
        return trainer.test(module, samples(12), verbose=False), trainer.predict(module, samples(9))

    loaders = samples(24), samples(8)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "max_epochs": 2}
    ours, expected, whole = under_both(Classifier, *loaders, then=evaluate, **options)
    assert_close(ours, expected)
    assert whole == ["temperature"]


def mixed_precision_and_manual_optimization(folder):
    ddp = "ddp_find_unused_parameters_true"
    with pytest.warns(UserWarning, match="'critic' runs without a plan.*Python state"):
        ours, expected, whole = under_both(Adversaries, samples(16), ddp=ddp, precision="bf16-mixed")
    assert_close(ours, expected, atol=2e-3, rtol=1e-2)
    assert ours["losses"][0].dtype == torch.bfloat16
    assert not whole


def a_transformers_model_on_ragged_batches(folder):
    loaders = texts([3, 7, 5, 4]), texts([3, 4, 5, 6])
    ours, expected, whole = under_both(LanguageModel, *loaders, max_epochs=2)
    assert_close(ours, expected, atol=1e-5, rtol=1e-4)
    assert not whole


def a_module_that_takes_packed_sequences(folder):
    class Recurrent(Classifier):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(6, 2)

        def training_step(self, batch):
            rows = batch[0].float()
            _, (last, _) = self.lstm(pack_sequence([rows, rows[:1]]))
            return last.square().sum()

    ddp = "ddp_find_unused_parameters_true"
    with pytest.warns(UserWarning, match="'lstm' stays whole"):
        ours, expected, _ = under_both(Recurrent, samples(8), ddp=ddp, limit_val_batches=0)
    assert_close(ours, expected)


def refusals(folder):
    def fit(step=None, plugins=(), **options):
        module = Classifier()
        module.training_step = lambda batch: step(module, torch.ones(4, 8))
        strategy = Strategy(**options)
        new_trainer(strategy, plugins=plugins, limit_val_batches=0).fit(module, samples(8))

    def uses_a_weight_in_a_checkpoint(module, x):
        return checkpoint(lambda y: y @ module.head.weight, module.head(x), use_reentrant=False).sum()

    def calls_another_part(module, x):
        return (module.head(x) if module.global_rank else module.body(x[:, :6])).sum()

    def uses_a_result_on_one_rank(module, x):
        first, second = module.head(x).sum(), module.body(x[:, :6]).sum()
        return first + second if module.global_rank else first

    for message, options in {
        "cannot honour in_specs": {"in_specs": P()},
        "cannot honour precision='16-mixed'": {"plugins": [MixedPrecision("16-mixed", "cpu")]},
        "has no option static_graph": {"static_graph": True},
        "has 3 ranks, but the trainer has 2": {"mesh": Mesh(data=3)},
        "names 'head.w', which is not among": {"param_specs": {"head.w": SPLIT}},
        "'temperature', which stays whole": {
            "step": lambda module, x: module.temperature * 2,
            "param_specs": {"temperature": P()},
        },
        "'head.weight' within torch.utils.checkpoint": {"step": uses_a_weight_in_a_checkpoint},
        "but another is calling the module": {"step": calls_another_part},
        "multiply it by zero": {"step": uses_a_result_on_one_rank},
    }.items():
        with pytest.raises(funcpar.Error, match=message):
            fit(**options)


def the_recipe_for_accelerate(folder):
    def batches():
        return texts([3, 7, 5, 4, 7, 2, 6, 6], as_inputs)

    recipe = {"model": LanguageModel().model, "loader": batches()}
    *_, block = BLOCK.finditer((ROOT / "docs/lightning.md").read_text())
    exec(block["code"], recipe)

    accelerator, model = Accelerator(gradient_accumulation_steps=2), LanguageModel().model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    wrapped, optimizer, loader = accelerator.prepare(model, optimizer, batches())
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
    losses = []
    for batch in loader:
        with accelerator.accumulate(wrapped):
            labels = batch.pop("labels")[:, 1:]
            summed = F.cross_entropy(wrapped(**batch).logits[:, :-1].mT, labels, reduction="sum")
            loss = summed / accelerator.reduce((labels >= 0).sum().float(), "mean")
            accelerator.backward(loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(accelerator.reduce(loss.detach(), "mean").item())
    assert recipe["losses"] == pytest.approx(losses)
    assert_close(funcpar.gather(dict(recipe["model"].state_dict())), dict(model.state_dict()))


def a_checkpoint_resumes_on_one_rank(folder):
    """This ends the two ranks' group, so it comes last."""

    def fit(name, **options):
        strategy = Strategy(param_specs=SPLIT) if name == "funcpar" else name
        saver = ModelCheckpoint(
            folder, name, enable_version_counter=False, save_top_k=dist.get_world_size() - 1
        )
        trainer = new_trainer(strategy, [saver], max_epochs=1 + len(options), limit_val_batches=0)
        trainer.fit(Classifier(), samples(16), **options)
        return outcome(trainer)

    saved_weights = fit("funcpar")["weights"]
    fit("ddp")
    assert_close(dict(Classifier.load_from_checkpoint(folder / "funcpar.ckpt").state_dict()), saved_weights)

    dist.barrier()
    dist.destroy_process_group()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    os.environ.update(LOCAL_RANK="0", RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    ours, expected = (fit(name, ckpt_path=folder / f"{name}.ckpt") for name in ("funcpar", "ddp"))
    assert len(ours["losses"]) == 4
    assert_close(ours, expected)
