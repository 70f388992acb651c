"""`hf-pretrain evaluate`, `inspect` and `plot`, and the names that `convert` refuses."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, TokenizersBackend, TrainingArguments

from hf_pretrain import CausalLMTrainer, CharTokenizer, Rwkv4Config, Rwkv4ForCausalLM
from hf_pretrain.cli import main
from hf_pretrain.data.text import Corpus
from hf_pretrain.formats import load_pretrained
from hf_pretrain.recipes import pretrain_baichuan
from hf_pretrain.trainers.callbacks.curves import draw_runs

TEXTS = {"a.txt": ["one", "naïve café", "x" * 30, "y" * 31, "a longer line " * 6 + "ends"], "b.txt": ["bee", "z"]}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    vocabulary = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    raw = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    TokenizersBackend(tokenizer_object=raw, eos_token="<|endoftext|>").save_pretrained("model")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=257, **sizes, initializer_range=0.5, bos_token_id=None, eos_token_id=0)
    AutoModelForCausalLM.from_config(config).save_pretrained("model")
    for name, lines in TEXTS.items():
        Path(name).write_text("\n".join(lines), encoding="utf-8")


@pytest.fixture
def run(capsys):
    def output_of(command):
        capsys.readouterr()
        main(command.split())
        return capsys.readouterr().out

    return output_of


def test_evaluate_scores_every_token_once_as_a_plain_loop_does(run):
    before = sorted(Path().iterdir())
    results = json.loads(run("evaluate model --data a.txt b.txt --max_length 32 --batch_size 2 --json"))
    assert sorted(Path().iterdir()) == before
    model, tokenizer = load_pretrained("model")
    all_nats = 0
    for name, lines in TEXTS.items():
        nats, size = 0, sum(len(line.encode()) for line in lines)
        for line in lines:
            ids = torch.tensor([0, *tokenizer.encode(line, add_special_tokens=False), 0])
            for window in (ids[start : start + 32][None] for start in range(0, len(ids) - 1, 31)):
                nats += model(window, labels=window).loss.item() * (window.shape[1] - 1)
        tokens, all_nats = size + len(lines), all_nats + nats
        expected = {"documents": len(lines), "tokens": tokens, "bytes": size, "loss": nats / tokens}
        expected |= {"perplexity": math.exp(nats / tokens), "bits_per_byte": nats / math.log(2) / size}
        assert results["sources"][name] == pytest.approx(expected, rel=1e-5)
    assert results["total"]["loss"] == pytest.approx(all_nats / results["total"]["tokens"], rel=1e-5)
    table = run("evaluate model --data a.txt b.txt --max_length 32").splitlines()
    assert [line.split()[0] for line in table] == ["source", "a.txt", "b.txt", "total"]
    assert f"{results['total']['loss']:.4f}" in table[-1]
    assert [line.split()[0] for line in run("evaluate model --data b.txt").splitlines()] == ["source", "b.txt"]


def test_evaluate_agrees_with_the_trainer_which_logs_each_source_in_one_entry(run):
    results = json.loads(run("evaluate model --data a.txt b.txt --max_length 128 --json"))
    model, tokenizer = load_pretrained("model")
    args = TrainingArguments("out", use_cpu=True, per_device_eval_batch_size=3)
    trainer = CausalLMTrainer(model, args, processing_class=tokenizer, max_length=128)
    trainer.evaluate(Corpus(list(TEXTS)).tokenize(tokenizer, start_token=True))
    (entry,) = trainer.state.log_history
    for name in "loss", "perplexity", "bits_per_byte":
        assert entry[f"eval_{name}"] == pytest.approx(results["total"][name], rel=1e-5)
    for name in TEXTS:
        assert entry[f"eval_{name}_loss"] == pytest.approx(results["sources"][name]["loss"], rel=1e-5)


def test_evaluate_scores_a_pth_that_has_no_eos(run):
    tokenizer = CharTokenizer.from_text("bez")
    model = Rwkv4ForCausalLM(Rwkv4Config(vocab_size=len(tokenizer), hidden_size=8, num_hidden_layers=2))
    for part in model, tokenizer:
        part.save_pretrained("rwkv")
    run("convert rwkv trained.pth")
    model, tokenizer = load_pretrained("trained.pth")
    ids = tokenizer.encode("bee", return_tensors="pt")
    total = json.loads(run("evaluate trained.pth --data b.txt --max_length 8 --json"))["total"]
    assert (total["tokens"], total["loss"]) == (2, pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-5))


def test_inspect_shows_the_batches_that_a_recipe_trains_on(run, monkeypatch):
    Path("many.txt").write_text("\n".join(f"line {number} {'so ' * (number % 5)}end" for number in range(300)))
    seen, step = [], CausalLMTrainer.training_step
    monkeypatch.setattr(
        CausalLMTrainer, "training_step", lambda *args: seen.append(args[2]["input_ids"]) or step(*args)
    )
    monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda *args: None)
    monkeypatch.setattr("hf_pretrain.runs.Run.show_sample", lambda *args: None)
    shared = "--data many.txt --max_length 48 --seed 3"
    flags = "--model_name_or_path model --output_dir out --max_steps 2 --per_device_train_batch_size 3 --use_cpu"
    pretrain_baichuan.main(f"{shared} {flags}".split())
    trained = "".join(load_pretrained("model")[1].decode(seen[1], skip_special_tokens=True))
    shown = run(f"inspect out {shared} --batch_size 3 --step 2")
    assert "".join(re.findall(r'(?m)^    [+-] "(.*)"$', shown)).replace("<|endoftext|>", "") == trained


def test_inspect_marks_what_counts_and_escapes_control_characters(run):
    Path("odd.jsonl").write_text(json.dumps({"text": "a\x1b[2J\x9b\u202e\n\\né"}))
    assert run("inspect model --data odd.jsonl --max_length 20").splitlines()[1:] == [
        "1 row of 20 tokens: 16 count, 1 is only read, and 3 are padding.",
        "Text after + counts in the loss. Text after - is only read.",
        "",
        "row 1",
        "  document 1: 17 tokens, of which 16 count",
        '    - "<|endoftext|>"',
        r'    + "a\x1b[2J\x9b\u202e\n\\né<|endoftext|>"',
        "  padding: 3 tokens",
    ]


def test_both_commands_take_the_chat_options(run):
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    Path("chat.jsonl").write_text(json.dumps({"messages": turns}))
    Path("chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content + eos_token }}"
        "{% endgeneration %}{% else %}{{ m.content }};{% endif %}{% endfor %}"
    )
    flags = "model --data chat.jsonl --chat_template chat.jinja --assistant_only --max_length 40"
    assert re.findall(r"(?m)^    \+ (.*)", run(f"inspect {flags}")) == ['"Hi<|endoftext|>"']
    assert json.loads(run(f"evaluate {flags} --json"))["total"]["tokens"] == 3


def history(steps, tokens):
    return [{"step": step, "loss": 1 / step, "num_input_tokens_seen": step * tokens} for step in range(1, steps + 1)]


def test_curves_keep_names_as_text_and_have_a_token_axis():
    evaluation = {"step": 2, "num_input_tokens_seen": 20, "eval_loss": 1, "eval_$a$_loss": 2, "idle_experts": 0.5}
    loss, *small = draw_runs({"_one": [*history(2, 10), evaluation], r"$\two$": history(3, 7)}, x="tokens").axes
    texts = loss.get_legend().get_texts()
    names = ["_one: training", "_one: held-out", "_one: held-out $a$", r"$\two$: training"]
    assert [text.get_text() for text in texts] == names and not any(text.get_parse_math() for text in texts)
    assert [list(line.get_xdata()) for line in loss.get_lines()] == [[10, 20], [20], [20], [7, 14, 21]]
    assert small[-1].get_title() == "Share of idle experts"


def test_plot_reads_an_unfinished_run_from_its_newest_checkpoint(run, monkeypatch):
    for folder, steps in {"done": 3, "going/checkpoint-2": 2, "going/checkpoint-10": 10}.items():
        Path(folder).mkdir(parents=True)
        Path(folder, "trainer_state.json").write_text(json.dumps({"log_history": history(steps, 5)}))
        Path(folder, "model.safetensors").write_bytes(Path("model/model.safetensors").read_bytes())
    drawn = {}
    monkeypatch.setattr(
        "hf_pretrain.trainers.callbacks.curves.draw_runs",
        lambda runs, *args: drawn.update(runs) or draw_runs(runs, *args),
    )
    run("plot done going --x tokens --output new/both.png")
    assert drawn == {"done": history(3, 5), "going": history(10, 5)}
    assert Path("new/both.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("convert model x.GGUF", "convert_hf_to_gguf.py"),
        ("convert model x.onnx --to pth", "optimum-cli"),
        ("convert model x.safetensors", "Give a folder's name"),
        ("convert model x.pth --to native", "use --to pth"),
        ("evaluate model --data a.txt --max_length 1", "needs two tokens"),
        ("evaluate model --data a.txt --batch_size 0", "at least 1"),
        ("inspect --data a.txt", "--tokenizer_path"),
        ("inspect model --data a.txt --step 0", "at least 1"),
        ("plot model", "has no log"),
        ("plot absent", "no such folder"),
        ("plot model --output x.txt", ".png"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, capsys, command, message):
    before = sorted(Path().iterdir())
    with pytest.raises(SystemExit, match="2"):
        run(command)
    assert message in capsys.readouterr().err.splitlines()[-1]
    assert sorted(Path().iterdir()) == before
