"""Tiny models and data for the tests of the trainer, and its comparison with transformers' own."""

import os

import pytest
import tokenizers
import torch
import torch.distributed as dist
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}
_TIMINGS = ("runtime", "per_second", "_time", "total_flos")


def pose_as_torchrun():
    """accelerate reads the launch from the environment, even if the process group is up."""
    launch = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size(), "MASTER_ADDR": "127.0.0.1"}
    os.environ.update({name: str(value) for name, value in launch.items()})
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], OMP_NUM_THREADS="1")


def llama(**config):
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, **config)
    )


def tokenizer():
    """Has one token for each of the numbers from 3 to 63."""
    words = ["<pad>", "<unk>", "<end>", *map(str, range(3, VOCABULARY))]
    model = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, "<unk>"))
    model.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=model, pad_token="<pad>", eos_token="<end>")


def rows(lengths, classes=VOCABULARY):
    """Samples of these lengths, which have unequal numbers of labels."""
    generator = torch.Generator().manual_seed(1)
    samples = []
    for number, length in enumerate(lengths):
        ids = torch.randint(3, VOCABULARY, (length,), generator=generator)
        labels = ids % classes
        labels[: number % (length - 1)] = -100
        samples.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return samples


def collate(samples):
    def padded(name):
        return pad_sequence([sample[name] for sample in samples], True, -100 if name == "labels" else 0)

    return {name: padded(name) for name in samples[0]}


def arguments(folder, kind=transformers.TrainingArguments, **changes):
    settings = {
        "use_cpu": True,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "num_train_epochs": 1,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-4,  # or Adam would magnify the rounding in gradients that should be zero
        "train_sampling_strategy": "sequential",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    return kind(str(folder), **settings | changes)


def logs(trainer):
    history = trainer.state.log_history
    return [{name: x for name, x in log.items() if not name.endswith(_TIMINGS)} for log in history]


def assert_same_logs(found, expected, tolerance=1e-4):
    assert len(found) == len(expected) > 0
    for found_log, expected_log in zip(found, expected):
        is_same = found_log == pytest.approx(expected_log, rel=tolerance, abs=tolerance / 10)
        assert is_same, f"{found_log} is not {expected_log}"
