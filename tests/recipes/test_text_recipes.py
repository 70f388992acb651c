import json
import os
from pathlib import Path

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_pretrain import BaichuanConfig, BaichuanForCausalLM, CausalLMTrainer, OpenLlamaConfig, OpenLlamaForCausalLM
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.recipes import pretrain_baichuan, pretrain_open_llama
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.legacy.baichuan import deepspeed_settings
from hf_pretrain.runs.legacy.open_llama import original_settings

LINES = [f"Line {number} says that the café is open{' and busy' * (number % 9)}." for number in range(400)]
SMALL = "--hidden_size 16 --intermediate_size 24 --max_length 64 --logging_steps 1"
RECIPES = {"baichuan": pretrain_baichuan, "open_llama": pretrain_open_llama}
MODEL_JSON = {
    "architectures": ["OpenLlamaForCausalLM"],
    "model_type": "open-llama",
    "torch_dtype": "float32",
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "hidden_act": "gelu",
    "max_position_embeddings": 64,
    "rms_norm_eps": 1e-05,
    "vocab_size": 68762,
    "pad_token_id": 32000,
    "use_memorry_efficient_attention": True,
    "shared_input_output_embedding": False,
}


@pytest.fixture(scope="module")
def tokenizer_file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_sentencepiece(LINES, 330).save_pretrained(folder)
    return folder / "tokenizer.model"


@pytest.fixture(autouse=True)
def data(in_a_new_folder, tokenizer_file, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    Path("pieces.model").write_bytes(tokenizer_file.read_bytes())
    Path("data").mkdir()
    Path("data/lines.txt").write_text("\n".join(LINES), encoding="utf-8")


def run(recipe, flags):
    RECIPES[recipe].main(f"{SMALL} {flags}".split())


def train_config(**changes):
    """The original's keys, all of them. A change is named `section__key`."""
    config = {
        "data": {
            "mode": "pretrain",
            "data": {"wudao": "part-wudao*.jsonl", "the_pile": "part-pile*.jsonl"},
            "pad_to_max": False,
            "sequence_sample_mode": "none",
            "concat_multiple_sequence": True,
            "num_sequences": 10,
            "seq_length": 32,
            "tokenizer_model_path": "pieces.model",
            "split_by_shard": False,
        },
        "train": {
            "train_batch_size": 2,
            "num_training_steps": 12,
            "num_warmup_steps": 3,
            "initializer_range": 1.0e-2,
            "lr": 2.0e-3,
            "weight_decay": 1.0e-1,
            "ckpt": None,
            "train_num_workers": 0,
            "gradient_accumulation_steps": 3,
            "prefetch_factor": 100,
            "train_and_eval": False,
            "gradient_checkpointing_enable": False,
            "use_lora": False,
        },
        "log_interval": 1,
        "eval_interval": 2,
        "save_interval": 2,
        "work_dir": "work",
        "project_name": "Llama Pretrain",
    }
    for name, value in changes.items():
        section, _, key = name.rpartition("__")
        (config[section] if section else config)[key] = value
    Path("train.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    Path("model.json").write_text(json.dumps(MODEL_JSON, indent="\t"))
    layouts = {"wudao": lambda line: {"title": "T", "content": line}, "pile": lambda line: {"text": line, "meta": {}}}
    for name, layout in (layouts | {"chat": lambda line: {"prompt": "Open?", "completion": line}}).items():
        Path(f"part-{name}-1.jsonl").write_text("".join(json.dumps(layout(line)) + "\n" for line in LINES))
    return ["--train_config", "train.yaml", "--model_config", "model.json"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_data_and_no_tokenizer_trains_offline(recipe, history, capsys):
    run(recipe, "--hidden_size 64 --max_steps 60 --eval_on_start --eval_steps 60")
    before, after = history(f"runs/pretrain_{recipe}", "eval_loss")
    assert after < before - 0.4
    assert "Sample:" in capsys.readouterr().out
    model, report = AutoModelForCausalLM.from_pretrained(f"runs/pretrain_{recipe}", output_loading_info=True)
    assert not any(report.values())
    assert model.config.vocab_size == len(AutoTokenizer.from_pretrained(f"runs/pretrain_{recipe}")) == 1024


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("baichuan", "--position_embedding alibi --norm_head --z_loss_weight 0.01"),
        ("open_llama", "--streaming --hidden_dropout_prob 0.1 --attention_dropout_prob 0.1"),
        ("open_llama", "--use_lora --activation_checkpointing --generate_samples --sample_prompts Line"),
    ],
)
def test_the_same_command_resumes_exactly(recipe, flags, weights, monkeypatch, caplog):
    flags += " --data data --tokenizer_path pieces.model --max_steps 4 --save_steps 2 --eval_steps 3 --output_dir"
    run(recipe, f"{flags} unbroken")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(CausalLMTrainer, "evaluate", lambda *_, **__: 1 / 0)
        run(recipe, f"{flags} run")
    run(recipe, f"{flags} run")
    assert "Resuming from run/checkpoint-3" in caplog.text  # The failed evaluation saved its step.
    torch.testing.assert_close(weights("run"), weights("unbroken"), atol=0, rtol=0)
    assert "missing keys" not in caplog.text
    if "--generate_samples" in flags:
        assert Path("run/samples.jsonl").read_bytes() == Path("unbroken/samples.jsonl").read_bytes()


@pytest.mark.parametrize("mend", [False, True])
def test_a_stream_stopped_by_a_broken_line_can_go_on(mend, refusal, history, capsys, monkeypatch):
    monkeypatch.setattr("hf_pretrain.data.text.blocks._ROWS_IN_A_BLOCK", 8)
    monkeypatch.setattr("hf_pretrain.data.text.blocks._FEWEST_TOKENS_IN_A_BLOCK", 0)
    lines = [line.encode() for line in LINES]
    Path("data/lines.txt").write_bytes(b"\n".join([*lines[:90], b"\xff", *lines[90:]]))
    flags = "--data data --tokenizer_path pieces.model --streaming --eval_strategy no --max_steps 12 --save_steps 2"
    assert "lines.txt, line 91" in refusal(run, "baichuan", flags)
    if mend:
        Path("data/lines.txt").write_bytes(b"\n".join(lines))
        assert "--allow_changes" in refusal(run, "baichuan", flags)
        flags += " --allow_changes"
    else:
        flags += " --skip_broken_lines"
    run("baichuan", flags)
    assert len(history("runs/pretrain_baichuan", "loss")) == 12
    run("baichuan", flags)
    assert "is finished" in capsys.readouterr().out


def test_baichuans_original_command_line(history, caplog):
    optimizer = {"type": "AdamW", "params": {"lr": 1e-8, "eps": 1e-8, "betas": [0.9, 0.97], "weight_decay": 0.1}}
    deepspeed = {"train_micro_batch_size_per_gpu": 40, "optimizer": optimizer, "zero_optimization": {"stage": 2}}
    Path("deepspeed.json").write_text(json.dumps(deepspeed))
    run(
        "baichuan",
        "--local_rank=0 --deepspeed --deepspeed_config deepspeed.json --data_dir data --tokenizer_path pieces.model "
        "--steps_per_epoch 3 --checkpoint_saving_path saved --min_tokens 20 --eval_strategy no",
    )
    lengths = [len(ids) + 1 for ids in AutoTokenizer.from_pretrained("saved")(LINES).input_ids]
    short = [length for length in lengths if length < 20]
    assert f"left out {len(short)} documents under min_tokens, {sum(short):,} tokens" in caplog.text
    start_tokens = len(lengths) - len(short)
    assert history("saved", "num_input_tokens_seen")[-1] == sum(lengths) - sum(short) + start_tokens
    assert set(history("saved", "learning_rate")) == {1e-8}
    assert "too low to pretrain with" in caplog.text
    assert Path("saved/checkpoint-3").is_dir()
    assert json.loads(Path("saved/run.json").read_text())["settings"]["adam_beta2"] == 0.97


def test_under_a_launcher_deepspeed_gets_the_file_with_room_for_flags(monkeypatch):
    monkeypatch.setitem(os.environ, "LOCAL_RANK", "0")
    Path("deepspeed.json").write_text('{"optimizer": {"params": {"lr": 1e-8}}, "zero_optimization": {"stage": 2}}')
    settings = deepspeed_settings({"deepspeed_config": "deepspeed.json"})
    assert settings["learning_rate"].value == 1e-8
    assert settings["deepspeed"].value == {"optimizer": {"params": {"lr": "auto"}}, "zero_optimization": {"stage": 2}}


def test_open_llamas_original_files(history, caplog):
    pretrain_open_llama.main(train_config())
    assert history("work", "learning_rate") == pytest.approx([0, 2e-3, 1.5e-3, 0.5e-3])
    assert len(history("work", "eval_loss")) == 2
    config = AutoModelForCausalLM.from_pretrained("work").config
    assert (config.hidden_act, config.rms_norm_eps, config.vocab_size, config.pad_token_id) == ("gelu", 1e-5, 330, 3)
    assert config.use_stable_embedding and config.hidden_dropout_prob == 0.1  # The original class's defaults.
    for key in ("num_sequences", "split_by_shard", "initializer_range", "prefetch_factor", "project_name"):
        assert caplog.text.count(key + " ") == 1


def test_open_llamas_instruction_tuning_from_bare_weights_with_lora(weights):
    pretrain_open_llama.main(train_config())
    torch.save({"module": weights("work")}, "ckpt.pth")
    flags = train_config(
        data__mode="instruct",
        data__data={"mixed": "part-chat*"},
        train__ckpt="ckpt.pth",
        train__use_lora=True,
        train__gradient_checkpointing_enable=True,
        train__train_and_eval=True,
        work_dir="tuned",
    )
    pretrain_open_llama.main([*flags, "--sample_prompts", "user:Open?"])
    before, after = weights("work"), weights("tuned")
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "v_proj"}
    assert Path("tuned/adapter/adapter_config.json").is_file()
    samples = [json.loads(line) for line in Path("tuned/samples.jsonl").read_text(encoding="utf-8").splitlines()]
    assert [sample["step"] for sample in samples] == [0, 2, 4]


@pytest.mark.parametrize(
    ("mode", "padded", "kept"),
    [
        ("truncation", True, "truncate"),
        ("truncation", False, "keep"),
        ("sample", False, "sample"),
        ("split", False, "keep"),
    ],
)
def test_sample_modes(mode, padded, kept):
    train_config(data__sequence_sample_mode=mode, data__pad_to_max=padded)
    assert original_settings({"train_config": "train.yaml"})["long_documents"].value == kept


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train__learning_rate": 1}, "train.yaml, line 27: train.learning_rate is not a key"),
        ({"data__seq_lenght": 1}, "Did you mean data.seq_length?"),
        ({"data__mode": "chat"}, "line 2: mode is 'chat', but must be one of"),
        ({"data__mode": "instruct"}, "part-wudao-1.jsonl, line 1: no known layout"),
        ({"data__data": {"a": "nothing*"}}, "nothing*: no such file"),
        ({"train__ckpt": "gone.pth"}, "gone.pth: no such file"),
    ],
)
def test_mistakes_in_the_training_file(changes, message, refusal):
    assert message in refusal(pretrain_open_llama.main, train_config(**changes))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--streaming --num_train_epochs 1", "Give --max_tokens or --max_steps"),
        ("--data_weights 1 2", "for 1 source. Give one"),
        ("--num_attention_heads 3", "A model cannot be built"),
        ("--min_tokens 999", "holds no documents of min_tokens"),
    ],
)
def test_mistakes_in_the_flags(flags, message, refusal):
    assert message in refusal(run, "baichuan", f"--data data --tokenizer_path pieces.model {flags}")


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("baichuan-7b", 7_000_559_616),
        ("baichuan-13b", 13_264_901_120),
        ("baichuan2-7b", 7_505_973_248),
        ("baichuan2-13b", 13_896_668_160),
        ("open-llama-7b", 7_039_569_920),
        ("open-llama-13b", 13_392_307_200),
        ("open-llama-33b", 33_018_319_360),
        ("open-llama-65b", 65_887_969_280),
    ],
)
def test_presets_have_the_published_sizes(preset, parameters):
    family = "baichuan" if "baichuan" in preset else "open_llama"
    default = f"{family.replace('_', '-')}-tiny"
    options, _ = parse_arguments(RECIPES[family].Options, recipe="x", default_config=default, argv=["--config", preset])
    sizes = {name: getattr(options, name) for name in ("vocab_size", *options.architecture)}
    with torch.device("meta"):
        model = (
            BaichuanForCausalLM(BaichuanConfig(**sizes))
            if family == "baichuan"
            else OpenLlamaForCausalLM(OpenLlamaConfig(**sizes))
        )
    assert model.num_parameters() == parameters
