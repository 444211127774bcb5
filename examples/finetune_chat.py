"""Fine-tunes SmolLM2-135M-Instruct on conversations, on every GPU or else on two CPU ranks.

    python examples/finetune_chat.py [--data FILE] [--lora] [--resume]

FILE is JSON Lines, with one conversation on each line:

    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}

ShareGPT's "conversations", "prompt" with "completion", and Alpaca's "instruction" with "output" are read too.
The model learns the assistant's turns. A tenth of the conversations is held out, to evaluate on.

The script launches itself with torchrun. Its only use of funcpar is the import of `Trainer`.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from funcpar.integrations.hf import Trainer

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
ROLES |= {"assistant": "assistant", "gpt": "assistant", "model": "assistant"}
PLAIN_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
"""For a model that has no chat template, such as distilgpt2."""
MOST_HELD_OUT = 200
SAMPLES, SAMPLE_TOKENS = 2, 32

Message = dict[str, str]


class DataError(Exception):
    """The user's file cannot be used. The message says where, and why."""


class Conversation(NamedTuple):
    place: str
    """Such as "chats.jsonl, line 3"."""
    messages: list[Message]


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    def count(text: str) -> int:
        if int(text) < 1:
            raise ValueError(text)
        return int(text)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, help="the conversations (default: makes a small file in OUT)")
    parser.add_argument("--model", default=PRETRAINED, help="a name on the Hub, or a folder")
    parser.add_argument("--out", type=Path, default=Path("finetuned"), help="for checkpoints and the model")
    parser.add_argument("--lora", action="store_true", help="train LoRA's adapters, not all the weights")
    parser.add_argument("--resume", action="store_true", help="go on from the last checkpoint in OUT")
    parser.add_argument("--epochs", type=count, default=1)
    parser.add_argument("--batch", type=count, default=4, help="conversations in a step, over all ranks")
    parser.add_argument("--lr", type=float, help="the learning rate (default: 1e-4, or 1e-3 with --lora)")
    parser.add_argument("--length", type=count, default=512, help="longer conversations are cut to this")
    parser.add_argument("--save-steps", type=count, default=100, help="the steps between checkpoints")
    parser.add_argument("--ranks", type=count, default=torch.cuda.device_count() or 2)
    return parser.parse_args(arguments)


def make_small_file(path: Path) -> None:
    """Writes conversations whose answers have a form that the pretrained model does not use."""
    questions = ["What is {} plus {}?", "Add {} and {}.", "Could you work out the sum of {} and {} for me?"]
    generator = random.Random(0)
    lines = []
    for _ in range(40):
        a, b = generator.randrange(10), generator.randrange(10)
        messages = [
            {"role": "user", "content": generator.choice(questions).format(a, b)},
            {"role": "assistant", "content": f"Ahoy! By my count, {a} and {b} make {a + b}."},
        ]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines), encoding="utf-8")


def read_conversations(path: Path) -> list[Conversation]:
    conversations = []
    for place, record in read_records(path):
        try:
            conversations.append(Conversation(place, messages_of(record)))
        except DataError as error:
            raise DataError(f"{place}: {error}") from None
    return conversations


def read_records(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields each JSON value with its place. A value may span lines, and one array may hold them all."""
    try:
        data = path.read_bytes()
        encoding = json.detect_encoding(data)
        text = re.sub("\r\n?", "\n", data.decode(encoding))
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise DataError(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None

    decoder = json.JSONDecoder()
    visible = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
    line, start, end = 1, 0, 0
    while found := visible.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        place = f"{path}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            fault = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
            shown = text[start : start + 60].partition("\n")[0]
            raise DataError(f"{place}: this is not JSON. {fault}. The line starts: {shown}") from None
        if isinstance(value, list) and not any(map(is_message, value)):
            yield from ((f"{place}, item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield place, value


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def messages_of(record: Any) -> list[Message]:
    messages = [message_of(turn) for turn in turns_of(record)]
    if not any(message["role"] == "assistant" and message["content"].strip() for message in messages[1:]):
        raise DataError("the assistant never answers, so there is nothing to learn.")
    return messages


def turns_of(record: Any) -> list[Any]:
    """The record's messages, in whichever of the usual forms it has them."""
    if isinstance(record, list):
        return record
    # Tables that were exported as JSON have null in the columns that a row does not use.
    fields = {name: x for name, x in record.items() if x is not None} if isinstance(record, dict) else {}
    turns = [{"role": "system", "content": fields["system"]}] if fields.get("system") else []
    for name in ("messages", "conversations", "conversation"):
        if name in fields:
            if not isinstance(fields[name], list):
                raise DataError(f'"{name}" must be a list of messages.')
            return turns + fields[name]
    for question, answer in (("prompt", "completion"), ("prompt", "response"), ("instruction", "output")):
        if question in fields and answer in fields:
            if isinstance(fields[question], list) and isinstance(fields[answer], list):
                return turns + fields[question] + fields[answer]
            parts = [text_of(fields[question]), text_of(fields.get("input", ""))]
            turns.append({"role": "user", "content": "\n\n".join(filter(None, parts))})
            return [*turns, {"role": "assistant", "content": fields[answer]}]
    raise DataError('expected {"messages": [{"role": ..., "content": ...}, ...]}.')


def message_of(turn: Any) -> Message:
    if not is_message(turn):
        raise DataError(f'a message needs a "role" and a "content", but one is {json.dumps(turn):.60}.')
    role = turn.get("role", turn.get("from"))
    if str(role).strip().lower() not in ROLES:
        raise DataError(f"the role {json.dumps(role)} is none of system, user and assistant.")
    if turn.get("tool_calls"):
        raise DataError("a message calls tools, which this script does not train on.")
    return {"role": ROLES[role.strip().lower()], "content": text_of(turn.get("content", turn.get("value")))}


def text_of(content: Any) -> str:
    """A message's text, which may be given as a list of parts."""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "".join(text_of(part["text"]) for part in content)
    if isinstance(content, int | float) and not isinstance(content, bool):
        return str(content)
    if content is None:
        raise DataError('a message\'s "content" is missing or null.')
    if not isinstance(content, str):
        raise DataError(f"a message's content must be text, but one is {json.dumps(content):.60}.")
    if re.search("[\ud800-\udfff]", content):
        raise DataError("a message has half of a character, as a lone \\ud800 to \\udfff. Remove it.")
    return content


def tokenize(conversation: Conversation, tokenizer: Any, length: int) -> dict[str, list[int]]:
    """The conversation's first `length` tokens, with labels for those that the assistant says."""
    messages = conversation.messages
    answers = []
    try:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        for number, message in enumerate(messages):
            if number and message["role"] == "assistant":
                before = tokenizer.apply_chat_template(
                    messages[:number], tokenize=False, add_generation_prompt=True
                )
                after = tokenizer.apply_chat_template(messages[: number + 1], tokenize=False)
                if not (text.startswith(after) and after.startswith(before)):
                    raise ValueError("it rewrites earlier turns, so the answers cannot be found")
                answers.append(range(len(before), len(after)))
    except Exception as error:  # a template may raise anything
        raise DataError(f"{conversation.place}: the model's chat template fails: {error}") from None
    options = {"add_special_tokens": False, "truncation": True, "return_offsets_mapping": True}
    encoded = tokenizer(text, max_length=length, **options)
    labels = []
    for token, (_, end) in zip(encoded["input_ids"], encoded["offset_mapping"]):
        labels.append(token if any(end - 1 in answer for answer in answers) else -100)
    return {"input_ids": encoded["input_ids"], "labels": labels}


class Data(NamedTuple):
    train: list[dict[str, list[int]]]
    held_out: list[dict[str, list[int]]]
    notes: list[str]


def load_data(path: Path, tokenizer: Any, length: int) -> Data:
    samples, notes = [], []
    for conversation in read_conversations(path):
        sample = tokenize(conversation, tokenizer, length)
        if set(sample["labels"]) == {-100}:
            notes.append(f"{conversation.place}: left out, since no answer starts within --length {length}.")
        else:
            samples.append(sample)
    if len(samples) < 2:
        problem = f"{path} needs at least 2 conversations, to train and to evaluate, but has {len(samples)}."
        raise DataError("\n".join([*notes, problem]))
    random.Random(0).shuffle(samples)
    held_out = min(max(len(samples) // 10, 1), MOST_HELD_OUT)
    return Data(samples[held_out:], samples[:held_out], notes)


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {name}. Pass another --model, such as distilbert/distilgpt2.\n{error}")
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return tokenizer


def load_model(name: str) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def last_checkpoint(options: argparse.Namespace) -> str | None:
    """The checkpoint to resume from. transformers writes `trainer_state.json` last."""
    complete = [path.parent for path in options.out.glob("checkpoint-*/trainer_state.json")]
    if not options.resume:
        if complete:
            sys.exit(f"{options.out} holds an earlier run. Pass --resume, or choose another --out.")
        return None
    if not complete:
        sys.exit(f"{options.out} has no checkpoint to resume from. Leave out --resume.")
    last = max(complete, key=lambda path: int(path.name.removeprefix("checkpoint-")))
    if (last / "adapter_config.json").exists() != options.lora:
        sys.exit(
            f"{last} was trained {'without' if options.lora else 'with'} --lora. Resume it the same way."
        )
    return str(last)


def make_trainer(options: argparse.Namespace, tokenizer: Any, data: Data) -> Trainer:
    transformers.set_seed(0)
    model = load_model(options.model)
    if options.lora:
        import peft

        adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16)
        model = peft.get_peft_model(model, adapters)
    rows_per_rank = max(options.batch // int(os.environ.get("WORLD_SIZE", 1)), 1)
    arguments = transformers.TrainingArguments(
        str(options.out),
        num_train_epochs=options.epochs,
        per_device_train_batch_size=rows_per_rank,
        per_device_eval_batch_size=rows_per_rank,
        learning_rate=options.lr or (1e-3 if options.lora else 1e-4),
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        logging_steps=1,
        save_steps=options.save_steps,
        save_total_limit=2,
        disable_tqdm=True,
    )
    collator = transformers.DataCollatorForSeq2Seq(tokenizer)
    return Trainer(model, arguments, collator, data.train, data.held_out, processing_class=tokenizer)


def sample_answers(trainer: Trainer, tokenizer: Any, data: Data) -> list[tuple[str, str]]:
    """Has the sharded model answer a few held-out prompts. Every rank must call this."""
    prompts = []
    for sample in data.held_out[:SAMPLES]:
        first_label = next(place for place, label in enumerate(sample["labels"]) if label != -100)
        prompts.append(sample["input_ids"][:first_label])
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    tokens = trainer.model.eval().generate(
        **batch.to(trainer.args.device), max_new_tokens=SAMPLE_TOKENS, do_sample=False, use_cache=True
    )
    answers = tokens[:, batch["input_ids"].shape[1] :]
    return list(zip(*(tokenizer.batch_decode(x, skip_special_tokens=True) for x in (prompts, answers))))


def save(trainer: Trainer, tokenizer: Any, options: argparse.Namespace) -> None:
    """Writes a whole model to OUT/model. LoRA's adapters are merged into it, and kept in OUT/adapter."""
    if not options.lora:
        trainer.model.config.use_cache = True  # the trainer has turned it off
        trainer.save_model(str(options.out / "model"))
        return
    trainer.save_model(str(options.out / "adapter"))
    if trainer.is_world_process_zero():
        import peft

        adapted = peft.PeftModel.from_pretrained(load_model(options.model), options.out / "adapter")
        adapted.merge_and_unload().save_pretrained(options.out / "model")
        tokenizer.save_pretrained(options.out / "model")


def finetune(options: argparse.Namespace) -> Trainer:
    """One rank's part of the run."""

    def say(text: str) -> None:
        if os.environ.get("RANK", "0") == "0":
            print(text, flush=True)

    checkpoint = last_checkpoint(options)
    tokenizer = load_tokenizer(options.model)
    data = load_data(options.data, tokenizer, options.length)
    say("\n".join([*data.notes, f"Training on {len(data.train)} conversations. Planning comes first."]))
    trainer = make_trainer(options, tokenizer, data)
    if checkpoint is None:
        say(f"Held-out loss before training: {trainer.evaluate()['eval_loss']:.3f}")
    trainer.train(resume_from_checkpoint=checkpoint)
    say(f"Held-out loss after training: {trainer.evaluate()['eval_loss']:.3f}")
    save(trainer, tokenizer, options)
    for prompt, answer in sample_answers(trainer, tokenizer, data):
        say(f"\n{prompt.strip()}\n>>> {answer.strip()}")
    say(f'\nLoad the result with AutoModelForCausalLM.from_pretrained("{options.out / "model"}").')
    return trainer


def launch(options: argparse.Namespace) -> int:
    """Checks the input once, so that a fault gives one message, and then runs this script on the ranks."""
    last_checkpoint(options)
    if options.data is None:
        options.data = options.out / "conversations.jsonl"
        make_small_file(options.data)
    read_conversations(options.data)  # before any download
    load_data(options.data, load_tokenizer(options.model), options.length)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    threads = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // options.ranks, 1))}
    script = [__file__, *sys.argv[1:], f"--data={options.data}"]
    return subprocess.call(
        [*torchrun, f"--nproc-per-node={options.ranks}", *script], env=threads | os.environ
    )


def main() -> None:
    options = parse_options()
    sys.stdout.reconfigure(errors="replace")  # a sample may have characters that the terminal lacks
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        if "RANK" not in os.environ:
            sys.exit(launch(options))
        if options.data is None:  # under the user's own torchrun
            options.data = options.out / f"conversations-{os.environ['RANK']}.jsonl"
            make_small_file(options.data)
        finetune(options).end()
    except DataError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
