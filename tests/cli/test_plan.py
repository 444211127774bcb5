"""`funcpar plan`, on small models whose configs are written here."""

import json
from pathlib import Path

import pytest
import torch
import transformers

import funcpar
from funcpar.cli import main
from tests.captures import counting

LLAMA = transformers.LlamaConfig(
    num_hidden_layers=1,
    hidden_size=2048,
    intermediate_size=4096,
    num_attention_heads=16,
    vocab_size=4096,
)
VERSION_1 = Path(__file__).parents[1] / "fixtures/budget_v1.json"
STEP = ["--hardware", "h100", "--batch", "64", "--sequence", "1024"]


@pytest.fixture
def llama(tmp_path):
    folder = tmp_path / "<b>llama"
    LLAMA.save_pretrained(folder)
    return str(folder)


def plan_in_python(devices):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(LLAMA, dtype=torch.bfloat16)
        params, tokens = dict(model.named_parameters()), torch.zeros(64, 1024, dtype=torch.long)
    params, optimizer = {name: p.detach() for name, p in params.items()}, funcpar.optim.adamw()

    def step(params, state, tokens):
        def loss(params):
            return torch.func.functional_call(
                model, params, tokens, {"labels": tokens, "use_cache": False}
            ).loss

        grads, value = torch.func.grad_and_value(loss)(params)
        return *optimizer.update(params, grads, state), value

    mesh = funcpar.Mesh.auto(devices, hardware="h100")
    return funcpar.shard(step, mesh, donate_argnums=(0, 1)).plan(params, optimizer.init(params), tokens)


def test_one_capture_gives_the_table_the_page_and_the_plans(llama, tmp_path, capsys):
    files = [
        "--html",
        f"{tmp_path}/page.html",
        "--json",
        f"{tmp_path}/table.json",
        "--save",
        f"{tmp_path}/p.json",
    ]
    with counting() as counts:
        assert main(["plan", llama, *STEP, "--devices", "12,1,4", *files]) == 0
    assert counts.captures.call_count == 1
    table = json.loads((tmp_path / "table.json").read_text())
    released, rows = json.loads(VERSION_1.read_text()), table["rows"]
    assert (table["format"], table["version"]) == (released["format"], released["version"])
    assert table["assumptions"].keys() >= released["assumptions"].keys()
    assert rows[0].keys() >= released["rows"][0].keys()
    assert [row["devices"] for row in rows] == [1, 4, 12]

    expected, saved = plan_in_python(4), funcpar.load_plan(tmp_path / "p-4.json")
    assert (rows[1]["step_seconds"], rows[1]["peak_memory"]) == (expected.time, expected.peak_memory)
    assert saved.time == expected.time and rows[1]["tokens_per_second"] == 64 * 1024 / expected.time
    assert rows[0]["layout"] == "one device" and "batch over all 4" in rows[1]["layout"]

    printed, page = capsys.readouterr().out, (tmp_path / "page.html").read_text()
    for text in (printed, page):
        assert f"{64 * 1024 / expected.time:,.0f}" in text and "(fitted)" in text and "predictions" in text
        assert "On 12: The axis" in text
    assert "&lt;b&gt;llama" in page and "<b>llama" not in page and page.count("<svg") == 3


def test_the_dtype_and_lora_decide_the_bytes_for_each_parameter(llama, tmp_path):
    def bytes_for_each_parameter(*options):
        step = ["--hardware", "h100", "--devices", "1", "--batch", "1", "--sequence", "8"]
        assert main(["plan", llama, *step, "--json", f"{tmp_path}/t.json", *options]) == 0
        table = json.loads((tmp_path / "t.json").read_text())
        return table["rows"][0]["peak_memory"] / table["assumptions"]["parameters"]

    assert bytes_for_each_parameter("--dtype", "mixed") == pytest.approx(16, rel=0.1)
    assert bytes_for_each_parameter("--lora", "4") == pytest.approx(2, rel=0.1)


def test_a_batch_of_more_sequences_than_tokens_in_each_runs_in_microbatches(llama, capsys):
    assert main(["plan", llama, *STEP, "--devices", "1", "--batch", "65536", "--sequence", "512"]) == 0
    assert "microbatches" in capsys.readouterr().out


def test_lora_leaves_the_experts_of_a_mixture_alone(tmp_path, capsys):
    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    transformers.MixtralConfig(num_hidden_layers=1, **sizes).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), *STEP, "--devices", "1", "--lora", "4"]) == 0
    assert "LoRA of rank 4 trains 8.19k" in capsys.readouterr().out  # four projections of 2 x 4 x 256


def test_a_step_that_cannot_fit_gets_one_sentence(llama, capsys):
    assert main(["plan", llama, *STEP, "--devices", "1,2", "--memory-limit", "100Mi"]) == 1
    printed = capsys.readouterr()
    assert printed.out.count(" no ") == 2
    (sentence,) = printed.err.splitlines()
    assert "fits on none of these counts" in sentence and "more --devices" in sentence


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (None, [], "has no config.json"),
        ("{", [], "is not JSON"),
        ("{}", [], 'has no "model_type"'),
        ('{"model_type": "mine"}', [], "runs no remote code"),
        ('{"model_type": "resnet"}', [], "no causal, masked or sequence-to-sequence language model"),
        ('{"model_type": "gpt2", "n_layer": 1}', ["--sequence", "2000"], "pass at most 1024"),
        ("{}", ["--hardware", "h1000"], "'h1000' is unknown"),
        ("{}", ["--hardware", "missing.json"], "missing.json"),
        ("{}", ["--memory-limit", "lots"], "--memory-limit"),
        ("{}", ["--memory-limit", "60"], "as in 60GiB"),
        ("{}", ["--html", "no/such/folder/page.html"], "--html cannot write"),
        ("{}", ["--html", "same", "--json", "same"], "another option writes that file"),
    ],
)
def test_bad_input_gets_one_sentence(tmp_path, monkeypatch, capsys, config, options, words):
    monkeypatch.chdir(tmp_path)
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    assert main(["plan", ".", *STEP, "--devices", "2", *options]) == 2
    (sentence,) = capsys.readouterr().err.splitlines()
    assert words in sentence


@pytest.mark.parametrize(("model", "words"), [("./missing", "no file or folder"), ("a b", "nor a hub name")])
def test_a_wrong_name_gets_one_sentence(capsys, model, words):
    assert main(["plan", model, *STEP, "--devices", "2"]) == 2
    (sentence,) = capsys.readouterr().err.splitlines()
    assert words in sentence


def test_a_wrong_count_gets_one_sentence(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", ".", *STEP, "--devices", "8,none"])
    (sentence,) = capsys.readouterr().err.splitlines()
    assert "with commas between" in sentence
