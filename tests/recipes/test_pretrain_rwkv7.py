import json
import math
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_pretrain import Rwkv4Config, Rwkv4ForCausalLM, Rwkv7ForCausalLM, WorldTokenizer, cli
from hf_pretrain.formats.rwkv7_pth import original_key
from hf_pretrain.formats.rwkv7_states import save_states
from hf_pretrain.models.tokenization_world import write_vocabulary
from hf_pretrain.recipes import pretrain_rwkv7
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.rwkv7 import Rwkv7Options, load_rows, new_rwkv7

LINES = [f"Line {number}: the café is open." for number in range(300)]
SMALL = (
    "--hidden_size 16 --head_dim 8 --max_length 16 --per_device_train_batch_size 4 --logging_steps 1 --eval_steps 99"
)
WORLD = "--tokenizer_path world.txt"


@pytest.fixture(autouse=True)
def files(in_a_new_folder):
    Path("text.txt").write_text("\n".join(LINES), encoding="utf-8")
    Path("lines.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    write_vocabulary([*(bytes([byte]) for byte in range(256)), b"Line", b" the", " café".encode()], Path("world.txt"))


@pytest.fixture
def run(monkeypatch):
    """Run the recipe, and return its trainer."""
    trainers, train = [], pretrain_rwkv7.Run.train
    monkeypatch.setattr(
        pretrain_rwkv7.Run, "train", lambda run, trainer: trainers.append(trainer) or train(run, trainer)
    )

    def run(flags=""):
        pretrain_rwkv7.main(f"--data text.txt --output_dir run --max_steps 4 {SMALL} {flags}".split())
        return trainers[-1]

    return run


def settings(folder="run"):
    return json.loads(Path(folder, "run.json").read_text())["settings"]


def test_the_default_learns_without_any_file(history):
    pretrain_rwkv7.main(f"{SMALL} --max_steps 40 --learning_rate 0.02 --eval_on_start".split())
    first, last = history("runs/pretrain_rwkv7", "eval_loss")
    assert last < first - 1
    assert type(AutoModelForCausalLM.from_pretrained("runs/pretrain_rwkv7")) is Rwkv7ForCausalLM


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "muon"])
def test_the_groups_and_the_schedule_are_the_originals_and_survive_resuming(run, optim, history, weights):
    flags = f"--optim {optim} --max_steps 6 --warmup_steps 2 --learning_rate 0.01 --save_steps 3"
    trainer = run(flags)
    names = {weight: original_key(name) for name, weight in trainer.model.named_parameters()}
    groups = {names[weight]: group for group in trainer.optimizer.param_groups for weight in group["params"]}
    matrices = ["att.receptance", "att.key", "att.value", "att.output", "ffn.key", "ffn.value"]
    decayed = {"emb.weight", "head.weight", *(f"blocks.{n}.{name}.weight" for n in (0, 1) for name in matrices)}
    assert {name: (group["initial_lr"], group["weight_decay"], group["eps"]) for name, group in groups.items()} == {
        name: (0.02 if name.endswith("att.w0") else 0.01, 0.1 if name in decayed else 0, 1e-18)
        for name in names.values()
    }
    cosine = [0.001 + 0.009 * (1 + math.cos(math.pi * step / 4)) / 2 for step in range(4)]
    assert history("run", "learning_rate") == pytest.approx([0.0001, 0.00505, *cosine])
    assert groups["blocks.1.att.w0"]["lr"] == pytest.approx(0.002)
    assert trainer.publisher.training_settings["learning_rate"] == 0.01

    run(f"{flags} --output_dir resumed --resume_from_checkpoint run/checkpoint-3")
    torch.testing.assert_close(weights("resumed"), weights("run"), atol=0, rtol=0)
    slower = run(f"{flags} --output_dir slower --resume_from_checkpoint run/checkpoint-3 --learning_rate 0.005")
    assert sorted({group["lr"] for group in slower.optimizer.param_groups}) == pytest.approx([0.0005, 0.001])

    cooled = run(f"--optim {optim} --output_dir cooled --cooldown_from run/checkpoint-3 --max_steps 2")
    assert history("cooled", "learning_rate")[-2:] == pytest.approx([cosine[1], cosine[1] / 2])
    assert sorted(set(cooled.lr_scheduler.base_lrs)) == pytest.approx([0.01, 0.02])


def test_plain_text_is_one_text_and_records_are_documents(run):
    windows = run(f"{WORLD} --eval_strategy no").train_dataset
    tokenizer = AutoTokenizer.from_pretrained("run")
    assert type(tokenizer) is WorldTokenizer and settings()["windows"] and settings()["vocab_size"] == 320
    assert tokenizer.decode(windows.tokens.read(0, 10**6)) == "\n".join(LINES)

    trainer = run(f"{WORLD} --data lines.jsonl --output_dir documents")
    assert trainer.isolate_documents and not settings("documents")["windows"]
    assert trainer.train_dataset.read([0], [0], [99])[0].input_ids.tolist() == [0, *tokenizer.encode(LINES[0]), 0]


@pytest.mark.parametrize(
    ("flags", "ignored"),
    [
        ("--data text.txt --chat_template a.jinja --start_token true", ["start_token", "chat_template"]),
        ("--data text.txt --windows false --start_token true --isolate_documents true", []),
        ("--data lines.jsonl --windows --isolate_documents true", ["isolate_documents"]),
    ],
)
def test_options_that_windows_ignore_say_so(flags, ignored, caplog):
    argv = f"{SMALL} {WORLD} {flags}".split()
    options, args = parse_arguments(Rwkv7Options, recipe="pretrain_rwkv7", default_config="rwkv7-tiny", argv=argv)
    load_rows(options, args, WorldTokenizer("world.txt"))
    assert [message.split()[0] for message in caplog.messages if "no effect" in message] == ignored


def test_windows_of_jsonl_and_of_its_binidx_train_the_same_model(run, weights):
    documents = [[*WorldTokenizer("world.txt").encode(line), 0] for line in LINES]
    lengths = np.array([len(ids) for ids in documents])
    np.concatenate(documents).astype("<u2").tofile("lines.bin")
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    columns = lengths.astype("<i4"), 2 * (lengths.cumsum() - lengths), np.arange(len(lengths) + 1)
    Path("lines.idx").write_bytes(header + b"".join(column.tobytes() for column in columns))
    for data in ("lines.jsonl", "lines"):
        run(f"{WORLD} --windows --data {data} --eval_strategy no --output_dir from-{data}")
    torch.testing.assert_close(weights("from-lines"), weights("from-lines.jsonl"), atol=0, rtol=0)
    assert run(f"{WORLD} --windows --data lines").eval_dataset is not None


def test_a_pth_goes_on_in_full_with_lora_or_in_its_states_alone(run, weights, history):
    run(f"{WORLD} --output_dir base --learning_rate 0.05 --warmup_steps 0")
    Path("pth").mkdir()
    cli.main(["convert", "base", "pth/base.pth"])
    start, base = f"{WORLD} --model_name_or_path pth/base.pth", weights("base")

    def changed(folder):
        return {key for key, value in weights(folder).items() if key not in base or not value.equal(base[key])}

    run(f"{start} --output_dir full")
    assert changed("full") == set(base)
    run(f"{start} --output_dir lora --lora_rank 2 --lora_target_modules r_proj")
    assert changed("lora") == {f"model.layers.{n}.attn.r_proj.weight" for n in (0, 1)}
    model = run(f"{start} --output_dir tuned --tune_states --warmup_steps 0").model
    assert changed("tuned") == {f"model.layers.{n}.attn.time_state" for n in (0, 1)}
    assert history("tuned", "learning_rate")[0] == 1 and settings("tuned")["final_learning_rate"] == 0.01

    save_states(model, "states.pth")
    shutil.rmtree("pth")
    run("--model_name_or_path base --states states.pth --output_dir merged --lora_rank 2")
    state = "model.layers.1.attn.time_state"
    assert weights("merged")[state].any() and weights("merged")[state].equal(weights("tuned")[state])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tune_states", "Give --model_name_or_path"),
        ("--tune_states --lora_rank 2 --model_name_or_path x", "Give one of them"),
        ("--windows --streaming", "--windows false"),
        ("--head_dim 5", "not a multiple of head_dim 5"),
        ("--max_length 100000", "too short"),
        ("--data absent.txt", "absent.txt"),
        (f"{WORLD} --model_name_or_path fourth", "is a rwkv4 model"),
    ],
)
def test_mistakes_are_named(run, refusal, flags, cause):
    if "fourth" in flags:
        Rwkv4ForCausalLM(Rwkv4Config(vocab_size=320, hidden_size=8, num_hidden_layers=2)).save_pretrained("fourth")
    assert cause in refusal(run, flags)


@pytest.mark.parametrize(
    ("size", "published", "rounding"),
    [
        ("0.1b", 191_084_544, 0),
        ("0.4b", 450_834_432, 0),
        ("1.5b", 1_527_668_736, 0),
        ("2.9b", 2.95e9, 5e6),
        ("7.2b", 7.2e9, 5e6),
    ],
)
def test_the_presets_have_the_published_sizes(size, published, rounding):
    class World(list):
        pad_token_id = bos_token_id = eos_token_id = 0

    flags = ["--config", f"rwkv7-{size}"]
    options, _ = parse_arguments(Rwkv7Options, recipe="pretrain_rwkv7", default_config="rwkv7-tiny", argv=flags)
    with torch.device("meta"):
        model = new_rwkv7(options, World(range(65530)))
    unused = options.hidden_size * (
        1 + 2 * options.v_low_rank_dim
    )  # The original also holds a v0, v1 and v2 in layer 0.
    assert abs(model.num_parameters() + unused - published) <= rounding
