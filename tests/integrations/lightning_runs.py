"""LightningModules as people write them, and a way to run one under two strategies."""

import copy

import lightning as L
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchmetrics
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import funcpar


class RunningRanks(LightningEnvironment):
    """Tells Lightning that the test has started the ranks and their process group."""

    creates_processes_externally = True

    def teardown(self):
        pass


class History(L.Callback):
    """Keeps this rank's losses, and all that was logged."""

    def __init__(self):
        self.losses, self.logged = [], []

    def on_train_batch_end(self, trainer, module, outputs, *_):
        self.losses.append(outputs.get("loss"))
        self.logged.append(copy.deepcopy(dict(trainer.callback_metrics)))


def new_trainer(strategy, callbacks=(), plugins=(), **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(
        strategy=strategy,
        accelerator="cpu",
        devices=dist.get_world_size(),
        plugins=[RunningRanks(), *plugins],
        callbacks=[History(), *callbacks],
        enable_checkpointing=bool(callbacks),
        **quiet | {"max_epochs": 1, "num_sanity_val_steps": 1} | options,
    )


def outcome(trainer):
    """All that must be the same under both strategies, once `fit` has returned."""
    history, module = trainer.callbacks[0], trainer.lightning_module
    return {
        "losses": history.losses,
        "logged": [*history.logged, dict(trainer.callback_metrics)],
        "weights": funcpar.gather(dict(module.state_dict())),
    }


class Classifier(L.LightningModule):
    """Calls its layers in `training_step`, and also uses their weights and one of its own there."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(dist.get_rank() if dist.is_initialized() else 0)  # rank 0's weights must win
        self.body = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh())
        self.head = nn.Linear(8, 3)
        self.temperature = nn.Parameter(torch.ones(()))
        self.accuracy = torchmetrics.Accuracy(task="multiclass", num_classes=3)

    def training_step(self, batch, batch_idx):
        x, y = batch
        hidden = self.body(x)
        logits = self.head(hidden) / self.temperature
        loss = F.cross_entropy(logits, y) + 0.1 * F.mse_loss(hidden @ self.body[0].weight, x)
        self.log("loss", loss, sync_dist=True, on_epoch=True)
        self.log("own", loss.item() + batch_idx)
        self.accuracy(logits, y)
        self.log("accuracy", self.accuracy)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("held_out", F.cross_entropy(self.predict_step(batch), batch[1]), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self.head(self.body(batch[0]))

    def on_before_optimizer_step(self, optimizer):
        self.log("norm", L.pytorch.utilities.grad_norm(self, 2)["grad_2.0_norm_total"])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-3, fused=True)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Critic(nn.Linear):
    def forward(self, x):
        self.scores = super().forward(x)
        return self.scores


class Adversaries(L.LightningModule):
    """Steps two optimizers itself. Its critic stores a tensor, which is each rank's own."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.maker, self.critic = nn.Linear(6, 6), Critic(6, 2)

    def training_step(self, batch):
        for optimizer, sign in zip(self.optimizers(), (1, -1)):
            self.toggle_optimizer(optimizer)
            self.critic(self.maker(batch[0]))
            loss = sign * self.critic.scores.square().mean()
            self.manual_backward(loss)
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)
        return {"loss": loss.detach()}

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.2) for part in (self.maker, self.critic)]


def samples(count, batch_size=4):
    generator = torch.Generator().manual_seed(count)
    x, y = torch.randn(count, 6, generator=generator), torch.randint(3, (count,), generator=generator)
    return DataLoader(list(zip(x, y)), batch_size)


class LanguageModel(L.LightningModule):
    """Wraps a transformers model, and samples from it in validation."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=32, tie_word_embeddings=True, pad_token_id=0, **sizes)
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, ids):
        return self.model(ids, attention_mask=ids > 0, labels=as_inputs(ids)["labels"])

    def training_step(self, ids):
        output = self(ids)
        self.log("largest_logit", output.logits.max())
        return output.loss

    def validation_step(self, ids):
        self.log("held_out", self(ids).loss, sync_dist=True)
        tokens = self.model.generate(ids[:1, :2], max_new_tokens=2 + self.global_rank, do_sample=False)
        self.log("sampled", tokens.float().sum())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.9)


def as_inputs(ids):
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def texts(lengths, convert=lambda ids: ids):
    """Batches of two rows, each padded to its own longest."""
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 32, (length,), generator=generator) for length in lengths]
    return DataLoader(rows, 2, collate_fn=lambda batch: convert(pad_sequence(batch, batch_first=True)))
