"""How examples/finetune_chat.py reads a file. tests/integrations/hf/ runs the rest of it on ranks."""

import json

import pytest

from examples import finetune_chat
from examples.finetune_chat import Conversation, DataError, read_conversations
from tests.integrations.hf import runs

QUESTION, ANSWER = "Caf\u00e9?\u2028", "Yes"
MESSAGES = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
LINE = json.dumps({"messages": MESSAGES}, ensure_ascii=False)
OTHER_FORMS = [
    MESSAGES,
    {"conversations": [{"from": "human", "value": QUESTION}, {"from": "GPT", "value": ANSWER}]},
    {"messages": [MESSAGES[0], {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}]},
    {"prompt": MESSAGES[:1], "completion": MESSAGES[1:], "messages": None},
    {"instruction": QUESTION, "input": "", "output": ANSWER},
]


def test_files_as_people_save_them_give_the_same_conversations(tmp_path):
    files = [
        f"{LINE}\r\n\r\n{LINE}".encode("utf-8-sig"),
        f"{LINE}\n{LINE}\n".encode("utf-16"),
        f"{LINE}\n".encode("utf-8-sig") * 2,
        json.dumps([json.loads(LINE)] * 2, indent=2).encode(),
        *(f"{LINE}\n{json.dumps(form)}\n".encode() for form in OTHER_FORMS),
    ]
    for data in files:
        (tmp_path / "chats").write_bytes(data)
        assert [each.messages for each in read_conversations(tmp_path / "chats")] == [MESSAGES] * 2


def test_a_bad_line_is_named(tmp_path):
    faults = {
        LINE[:-2].encode(): "not JSON",
        LINE.encode("cp1252", "ignore"): "not UTF-8",
        b'{"text": "Hi"}': "expected",
        LINE.replace("assistant", "tool").encode(): 'role "tool"',
        LINE.replace('"Yes"', "null").encode(): "missing or null",
        LINE.replace("Yes", " ").encode(): "never answers",
    }
    for line, cause in faults.items():
        (tmp_path / "chats").write_bytes(b"\n".join([LINE.encode(), b"", line, LINE.encode()]))
        with pytest.raises(DataError, match=f"chats, line 3: .*{cause}"):
            read_conversations(tmp_path / "chats")


def test_only_the_assistants_tokens_have_labels():
    tokenizer = runs.tokenizer()
    tokenizer.chat_template = finetune_chat.PLAIN_TEMPLATE
    turns = zip(["user", "assistant"] * 2, ["10 11", "20 21", "12", "22"])
    conversation = Conversation("", [{"role": role, "content": text} for role, text in turns])
    labels = finetune_chat.tokenize(conversation, tokenizer, length=100)["labels"]
    assert [label for label in labels if label != -100] == [20, 21, 2, 22, 2]
