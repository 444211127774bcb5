"""The trainer on two real ranks, against transformers' own under DDP, and resumed on another number of ranks.

All checks on ranks share one launch, since each process takes seconds to import the libraries.
"""

import copy
import json
import warnings
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import trl
from torch import nn

import funcpar
from examples import finetune_chat
from funcpar import Mesh, P
from funcpar.api.running.backward_programs import BackwardPrograms, Stage
from funcpar.api.running.programs import load_programs
from funcpar.integrations.hf import Trainer, TrainerMixin
from funcpar.integrations.hf.per_rank import PerRankModel
from funcpar.integrations.hf.position import Position
from tests.captures import counting
from tests.integrations.hf import runs
from tests.integrations.hf.runs import arguments, assert_same_logs, collate, llama, logs, rows
from tests.ranks import run_on_ranks

# In each step the ranks' longest rows differ, and either rank may have the longer one.
RAGGED = [5, 4, 7, 3, 3, 7, 4, 5] * 2
SPLIT = {"param_specs": P("devices")}


def both_trainers(make_model, args, train, **options):
    return (
        transformers.Trainer(make_model(), args, collate, train),
        Trainer(make_model(), args, collate, train, **options),
    )


def only_joined():
    return mock.patch.object(PerRankModel, "_in_turns", side_effect=AssertionError("the ranks took turns"))


def check_accumulation_and_prediction(folder):
    """Llama divides by the count of labels that the trainer gives it. Seven samples leave a rank short."""
    data = rows(RAGGED)
    stock, ours = both_trainers(llama, arguments(folder, gradient_accumulation_steps=3), data, **SPLIT)
    with only_joined(), counting() as counts:
        for trainer in (stock, ours):
            trainer.train()
        assert counts.captures.call_count == 1  # The ranks' lengths differ, so it is symbolic at once.
        expected, found = stock.predict(data[:7]), ours.predict(data[:7])
    assert_same_logs(logs(ours), logs(stock))
    assert logs(ours)[0]["grad_norm"] > ours.args.max_grad_norm
    assert found.label_ids.tolist() == collate(data[:7])["labels"].tolist()
    torch.testing.assert_close(found.predictions, expected.predictions, atol=1e-4, rtol=1e-4)
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)

    twin = copy.deepcopy(ours.model)
    nn.init.zeros_(twin.lm_head.weight)
    assert not twin(data[0]["input_ids"][None]).logits.any()


def check_means_over_unequal_counts(folder):
    """BERT takes its mean over each rank's labels. In one step a rank has none."""

    def bert():
        torch.manual_seed(0)
        dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(**runs.SIZES, **dropout, num_labels=7)
        return transformers.BertForTokenClassification(config)

    data = rows(RAGGED, classes=7)
    for sample in data[2:4]:
        sample["labels"][:] = -100
    stock, ours = both_trainers(bert, arguments(folder, gradient_accumulation_steps=2), data)
    with only_joined():
        for trainer in (stock, ours):
            trainer.train()
    assert_same_logs(logs(ours), logs(stock))


def check_logits_that_fit_only_in_slices(folder):
    def wide_llama():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(**runs.SIZES | {"vocab_size": 1024}))

    def note_plan(planned, ranks):
        plans.append(planned.plan)
        return load_programs(planned, ranks)

    plans, data = [], rows([200, 256, 256, 190] * 2)
    args = arguments(folder, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    stock, ours = both_trainers(wide_llama, args, data, memory_limit="1800KiB")
    with only_joined(), mock.patch("funcpar.api.cache.cache.load_programs", note_plan):
        for trainer in (stock, ours):
            trainer.train()
    assert_same_logs(logs(ours), logs(stock))
    assert plans and all(plan.events.loops for plan in plans)
    assert not [op for plan in plans for op in plan.events.ops if (op.name, op.phase) == ("mm", "recompute")]


def check_accumulation_puts_off_the_sums(folder):
    args = arguments(folder, gradient_accumulation_steps=2)
    stock, ours = both_trainers(llama, args, rows([500, 512] * 8), param_specs=P())
    with mock.patch.object(BackwardPrograms, "run", autospec=True, side_effect=BackwardPrograms.run) as run:
        for trainer in (stock, ours):
            trainer.train()
    assert_same_logs(logs(ours), logs(stock))
    assert [call.args[3].stage for call in run.call_args_list[-2:]] == [Stage.FIRST, Stage.LAST]


def check_padding_on_the_left(folder):
    """Eager attention spreads a query that sees no key over all keys, so joining would change the loss."""

    def eager_llama():
        model = llama()
        model.set_attn_implementation("eager")
        return model

    def on_the_left(samples):
        return {name: x.flip(1) for name, x in collate(samples).items()}

    args, data = arguments(folder, max_steps=1), rows(RAGGED)
    stock, ours = (kind(eager_llama(), args, on_the_left, data) for kind in (transformers.Trainer, Trainer))
    for trainer in (stock, ours):
        trainer.train()
    assert_same_logs(logs(ours), logs(stock))


class Tagger(nn.Module):
    """Takes no count of labels, and its batch norm sees padding and other rows."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(runs.VOCABULARY, 8)
        self.norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, runs.VOCABULARY)

    def forward(self, input_ids, labels):
        logits = self.head(self.norm(self.embedding(input_ids).mT).mT)
        return F.cross_entropy(logits.mT, labels), logits


def check_a_model_whose_batches_cannot_be_joined(folder):
    stock, ours = both_trainers(
        Tagger, arguments(folder, gradient_accumulation_steps=2), rows(RAGGED), **SPLIT
    )
    for trainer in (stock, ours):
        trainer.train()
    assert_same_logs(logs(ours), logs(stock))
    ours.save_model()
    if dist.get_rank() == 0:
        torch.testing.assert_close(funcpar.load(folder), stock.model.state_dict(), atol=1e-4, rtol=1e-4)


def check_parameters_used_outside_the_model(folder):
    def train(kind, extra_loss):
        class WithExtraLoss(kind):
            def compute_loss(self, model, inputs, **_):
                loss, logits = model(**inputs)
                return loss + extra_loss(self.model, logits).square().mean()

        trainer = WithExtraLoss(Tagger(), arguments(folder, max_steps=2), collate, rows([5] * 8))
        trainer.train()
        return logs(trainer)

    def penalty(model, logits):
        return model.head.weight

    assert_same_logs(train(Trainer, penalty), train(transformers.Trainer, penalty))
    with pytest.raises(funcpar.Error, match="calls the submodule 'head'"):
        train(Trainer, lambda model, logits: model.head(logits[..., :8]))
    with pytest.raises(funcpar.Error, match="combines the model's results with its parameters"):
        train(Trainer, lambda model, logits: logits @ model.head.weight)


def words(count, first):
    return "".join(f"{3 + (7 * first + 5 * place) % 60} " for place in range(count))


def compare_with_trl(kind, args, samples, tolerance):
    class OnMesh(TrainerMixin, kind):
        pass

    found = []
    for each in (kind, OnMesh):
        trainer = each(
            llama(),
            args=args,
            train_dataset=datasets.Dataset.from_list(samples),
            processing_class=runs.tokenizer(),
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM"),
        )
        with only_joined():
            trainer.train()
        found.append(logs(trainer))
    assert_same_logs(found[1], found[0], tolerance)


def check_sft_with_its_defaults_and_packed(folder):
    args = arguments(folder, trl.SFTConfig)
    assert args.bf16 and args.activation_checkpointing
    samples = [{"prompt": words(1, i), "completion": words(n, i + 1)} for i, n in enumerate(RAGGED[:8])]
    compare_with_trl(trl.SFTTrainer, args, samples, tolerance=2e-2)
    packed = arguments(folder, trl.SFTConfig, packing=True, max_length=16, bf16=False, max_steps=1)
    compare_with_trl(trl.SFTTrainer, packed, samples, tolerance=1e-4)


def check_dpo(folder):
    """The reference is the same model with its adapters off."""
    samples = []
    for i, n in enumerate(RAGGED[:12]):
        samples.append({"prompt": words(2, i), "chosen": words(n, i + 1), "rejected": words(2, i + 2)})
    compare_with_trl(trl.DPOTrainer, arguments(folder, trl.DPOConfig, bf16=False), samples, tolerance=1e-4)


def on_meta(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


def long_run(folder, name, ranks, **options):
    """Two shuffled epochs of four steps, with dropout. The best model is the worst, so it is not the last."""
    args = arguments(
        folder / name,
        per_device_train_batch_size=4 // ranks,
        per_device_eval_batch_size=4 // ranks,
        num_train_epochs=2,
        train_sampling_strategy="random",
        save_strategy="steps",
        eval_strategy="steps",
        save_steps=3,
        eval_steps=3,
        load_best_model_at_end=True,
        greater_is_better=True,
        **options.pop("changes", {}),
    )
    return Trainer(on_meta(folder / "pretrained"), args, collate, rows([5] * 16), rows([5] * 4), **options)


def step_logs(trainer):
    return [log for log in logs(trainer) if "train_loss" not in log]


def check_resuming_what_one_process_saved(folder):
    trainer = long_run(folder, "two", ranks=2, changes={"save_total_limit": 2}, **SPLIT)
    trainer.train(str(folder / "one/checkpoint-3"))
    assert trainer.model.lm_head.weight.to_local().shape == (runs.VOCABULARY // 2, 16)
    assert_same_logs(step_logs(trainer), json.loads((folder / "logs.json").read_text()))
    trainer.save_model(str(folder / "best"))


def check_the_example(folder):
    settings = [f"--model={folder}/pretrained", f"--data={folder}/chats.jsonl", f"--out={folder}/example"]
    settings += ["--lora", "--save-steps=1", "--lr=0.01"]
    whole = finetune_chat.finetune(finetune_chat.parse_options(settings))
    merged = funcpar.gather(copy.deepcopy(whole.model).merge_and_unload().state_dict())
    dist.barrier()
    saved = transformers.AutoModelForCausalLM.from_pretrained(folder / "example/model")
    torch.testing.assert_close(saved.state_dict(), merged)
    assert not torch.equal(
        saved.model.layers[0].mlp.up_proj.weight, llama().model.layers[0].mlp.up_proj.weight
    )

    dist.barrier()
    if dist.get_rank() == 0:
        (folder / "example/checkpoint-2/trainer_state.json").unlink()  # as if that save had been killed
    dist.barrier()
    with mock.patch.object(finetune_chat, "sample_answers", return_value=[]):
        resumed = finetune_chat.finetune(finetune_chat.parse_options([*settings, "--resume"]))
    assert_same_logs(step_logs(resumed), step_logs(whole))


def all_checks(folder):
    runs.pose_as_torchrun()
    check_accumulation_and_prediction(folder / "llama")
    check_logits_that_fit_only_in_slices(folder / "slices")
    check_accumulation_puts_off_the_sums(folder / "no_sync")
    check_means_over_unequal_counts(folder / "bert")
    check_padding_on_the_left(folder / "left")
    check_a_model_whose_batches_cannot_be_joined(folder / "tagger")
    check_parameters_used_outside_the_model(folder / "outside")
    check_sft_with_its_defaults_and_packed(folder / "sft")
    check_dpo(folder / "dpo")
    check_resuming_what_one_process_saved(folder)
    check_the_example(folder)


def test_two_ranks_give_the_numbers_of_ddp_and_share_checkpoints_with_one_process(tmp_path):
    llama(attention_dropout=0.3).save_pretrained(tmp_path / "pretrained")
    runs.tokenizer().save_pretrained(tmp_path / "pretrained")
    chats = [json.dumps({"prompt": words(2, i), "completion": words(3, i + 1)}) for i in range(9)]
    (tmp_path / "chats.jsonl").write_text("\n".join(chats))
    pretrained_loss = llama()(**collate(rows([5] * 4))).loss.item()
    uninterrupted = long_run(tmp_path, "one", ranks=1)
    assert uninterrupted.evaluate()["eval_loss"] == pytest.approx(pretrained_loss, rel=1e-5)
    uninterrupted.train()
    (tmp_path / "logs.json").write_text(json.dumps(step_logs(uninterrupted)))

    run_on_ranks(2, all_checks, tmp_path)

    load = transformers.AutoModelForCausalLM.from_pretrained
    torch.testing.assert_close(
        load(tmp_path / "best").state_dict(), load(tmp_path / "one/checkpoint-3").state_dict()
    )
    resumed = long_run(tmp_path, "again", ranks=1)
    resumed.train(str(tmp_path / "two/checkpoint-6"))
    assert_same_logs(step_logs(resumed), step_logs(uninterrupted))


def test_steps_of_another_size_go_on_from_the_same_sample(tmp_path):
    seen = []

    class Recording(Trainer):
        def training_step(self, model, inputs, *args):
            seen.extend(inputs["input_ids"].tolist())
            return super().training_step(model, inputs, *args)

    def train(batch, checkpoint=None):
        seen.clear()
        settings = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 3, "save_total_limit": 3}
        args = arguments(tmp_path / str(batch), per_device_train_batch_size=batch, **settings)
        args.train_sampling_strategy = "random"
        trainer = Recording(Tagger(), args, collate, rows([5] * 8))
        trainer.train(checkpoint)
        assert trainer.lr_scheduler.get_last_lr()[0] == 0
        return list(seen)

    whole = train(2)
    with pytest.warns(UserWarning, match="repeats 0 samples, and ends at step 13"):
        assert train(1, f"{tmp_path}/2/checkpoint-3") == whole[6:]
    assert sorted(path.name for path in tmp_path.glob("1/checkpoint-*")) == [
        f"checkpoint-{n}" for n in (12, 13, 9)
    ]
    with pytest.warns(UserWarning, match="repeats 2 samples"):
        assert train(4, f"{tmp_path}/2/checkpoint-3") == whole[4:]
    with pytest.raises(funcpar.Error, match="not saved to the end"):
        train(2, str(tmp_path))


def test_a_memory_limit_covers_the_optimizer(tmp_path):
    def room_left(**changes):
        options = {"mesh": Mesh(a=2), "memory_limit": 10**6, "param_specs": P("a")}
        trainer = Trainer(Tagger(), arguments(tmp_path, **changes), collate, rows([5] * 2), **options)
        trainer.train()
        return 10**6 - trainer.model.forward.plan().memory_limit

    pieces = sum(x.nbytes for x in Tagger().parameters()) // 2
    assert room_left() == 2 * pieces
    assert room_left(optim="sgd", gradient_accumulation_steps=2) == pieces


def test_what_cannot_be_honoured_is_named(tmp_path):
    refused = {"auto_find_batch_size": True, "optim": "lomo", "fp16": True, "save_on_each_node": True}
    for name, value in refused.items():
        with warnings.catch_warnings(action="ignore"), pytest.raises(funcpar.Error, match=name):
            Trainer(Tagger(), arguments(tmp_path, **{name: value}))
    with pytest.raises(funcpar.Error, match="name the mixin first"):
        type("Backwards", (trl.SFTTrainer, TrainerMixin), {})
    with pytest.raises(funcpar.Error, match="does not say where its weights are"):
        Trainer(Tagger().to("meta"), arguments(tmp_path), collate, rows([5] * 2)).train()


def test_a_released_position_file_loads():
    fixture = Path(__file__).parents[2] / "fixtures/trainer_position_v1"
    assert Position.load(fixture) == Position(epoch=1, samples=12, samples_per_step=4, ranks=2)
