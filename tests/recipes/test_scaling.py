"""The recipes on two real processes, under DDP and DeepSpeed."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from hf_pretrain import ds_configs
from hf_pretrain.files import cache
from tests.launch import free_port, launch, outcomes_of
from tests.sweeps import covering

pytest.importorskip("deepspeed")

LINES = [f"Line {number} says that the café is open{' and busy' * (number % 9)}." for number in range(400)]
# With so large an epsilon, Adam's steps show a gradient of the wrong size.
STEPS = "--max_steps 4 --save_steps 2 --eval_steps 2 --logging_steps 1 --adam_epsilon 0.01 --learning_rate 0.02"
TEXT = "--data {root}/lines.txt --max_length 32 --hidden_size 16 --num_hidden_layers 1"
DECODER = f"{TEXT} --intermediate_size 24 --vocab_size 330"
FLAGS = {
    "pretrain_rwkv": f"{TEXT} --l2_wrap true --samples_per_epoch 12",
    "pretrain_baichuan": f"{DECODER} --norm_head true --z_loss_weight 0.01",
    "pretrain_open_llama": DECODER,
    "pretrain_geneformer": "--max_length 32 --hidden_size 16 --num_hidden_layers 1 --held_out 0.004",
    "train_ppo": "--prompts {root}/lines.txt --reward_fn {root}/reward.py:reward --max_new_tokens 4 --num_rollouts 6 "
    "--chunk_size 6 --ppo_epochs 1 --per_device_eval_batch_size 2",
}
PRETRAINING = [name for name in FLAGS if name.startswith("pretrain")]
ENGINES = {"ddp": "", "zero2": "--deepspeed zero2", "zero3": "--deepspeed zero3"}
# Each recipe runs under ZeRO-3, which asks the most of a model, and under one other engine.
PAIRS = [(recipe, "zero3") for recipe in PRETRAINING] + covering(PRETRAINING, ["zero2", "ddp"])


def run(recipe, *commands):
    with (
        mock.patch("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: path.touch()),
        mock.patch("hf_pretrain.runs.run._SAMPLE_TOKENS", 5),
    ):
        for command in commands:
            importlib.import_module(f"hf_pretrain.recipes.{recipe}").main(command.split())


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("scaling")
    (root / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    (root / "reward.py").write_text("def reward(outputs, **_):\n    return [len(text) / 9 for text in outputs]\n")
    return root


@pytest.fixture(autouse=True)
def one_cache(private_cache, root, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(root / "cache"))


def from_saved_model(recipe, root):
    """The flags for four steps from a model that has trained a little, since a new RWKV block is the identity."""
    maker = "pretrain_baichuan" if recipe == "train_ppo" else recipe
    start = root / maker / "start"
    if not start.exists():
        run(maker, f"{FLAGS[maker]} --max_steps 3 --eval_strategy no --output_dir {start}".format(root=root))
    return f"{FLAGS[recipe]} {STEPS} --model_name_or_path {start} --warmup_steps 1".format(root=root)


def one_process(recipe, root):
    if not (folder := root / recipe / "one").exists():
        run(recipe, f"{from_saved_model(recipe, root)} --per_device_train_batch_size 4 --output_dir {folder}")
    return folder


def train_and_resume(recipe, flags, **layout):
    outcomes = outcomes_of(
        run,
        recipe,
        f"{flags} --output_dir two",
        f"{flags} --output_dir resumed --resume_from_checkpoint two/checkpoint-2",
        **layout,
    )
    assert [outcome.status for outcome in outcomes] == [0, 0], outcomes[0].output + outcomes[1].output
    return outcomes[0].output


@pytest.mark.parametrize(
    ("recipe", "engine", "machines"),
    [(recipe, engine, 2 if "llama" in recipe else 1) for recipe, engine in PAIRS],
)
def test_pretraining_ends_on_one_processs_weights_and_resumes(recipe, engine, machines, root, weights, history):
    one = one_process(recipe, root)
    halves = "--per_device_train_batch_size 1 --gradient_accumulation_steps 2"
    output = train_and_resume(recipe, f"{from_saved_model(recipe, root)} {halves} {ENGINES[engine]}", machines=machines)
    for name in ("loss", "grad_norm", "eval_loss"):
        assert history("two", name) == pytest.approx(history(one, name), rel=1e-4)
    torch.testing.assert_close(weights("two"), weights(one), atol=1e-5, rtol=0)
    torch.testing.assert_close(weights("resumed"), weights("two"), atol=0, rtol=0)
    for complaint in ("not fused", "own path", "built the whole model", "FutureWarning"):
        assert complaint not in output
    assert "find_unused_parameters" not in output or recipe == "pretrain_geneformer"


@pytest.mark.parametrize("engine", ENGINES)
def test_ppo_trains_evaluates_and_resumes(engine, root, weights, history):
    flags = f"{from_saved_model('train_ppo', root)} --per_device_train_batch_size 2 {ENGINES[engine]}"
    train_and_resume("train_ppo", flags)
    assert len(history("two", "eval_runtime")) == 3
    start = weights(root / "pretrain_baichuan/start")
    assert weights("two").keys() == start.keys()
    assert not any(torch.equal(weight, start[name]) for name, weight in weights("two").items())
    torch.testing.assert_close(weights("resumed"), weights("two"), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("pretrain_rwkv", "--head_qk_dim 8 --bf16 true"),
        ("pretrain_open_llama", "--use_lora true"),
    ],
)
def test_a_new_model_is_built_in_shards_and_resumes(recipe, flags, root, weights):
    flags = f"{FLAGS[recipe].format(root=root)} {STEPS} {flags} --per_device_train_batch_size 2 --deepspeed zero3"
    assert "built the whole model" not in train_and_resume(recipe, flags)
    assert all(weight.numel() and weight.isfinite().all() for weight in weights("two").values())
    torch.testing.assert_close(weights("resumed"), weights("two"), atol=0, rtol=0)
    if "lora" in flags:
        adapter = load_file("two/adapter/adapter_model.safetensors")
        assert len(adapter) == 4
        assert all(weight.count_nonzero() for weight in adapter.values())


RWKV_FILE = {
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {
        "stage": 2,
        **dict.fromkeys(["contiguous_gradients", "overlap_comm", "allgather_partitions", "reduce_scatter"], True),
        "allgather_bucket_size": 2e8,
        "reduce_bucket_size": 2e8,
        "sub_group_size": 1e12,
    },
    "activation_checkpointing": dict.fromkeys(
        [
            "partition_activations",
            "cpu_checkpointing",
            "contiguous_memory_optimization",
            "synchronize_checkpoint_boundary",
        ],
        False,
    ),
    "aio": {"block_size": 1048576, "queue_depth": 8, "single_submit": False, "overlap_events": True, "thread_count": 1},
    "gradient_clipping": 1.0,
    "gradient_accumulation_steps": 1,
    "fp16": {
        "fp16": True,
        "enabled": True,
        "loss_scale": 0,
        "initial_scale_power": 12,
        "loss_scale_window": 1000,
        "hysteresis": 2,
        "min_loss_scale": 1,
    },
}
BAICHUAN_FILE = {
    "gradient_accumulation_steps": 1,
    "train_micro_batch_size_per_gpu": 1,
    "prescale_gradients": False,
    "zero_allow_untested_optimizer": True,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-8, "eps": 1e-8, "betas": [0.9, 0.95], "weight_decay": 0.1}},
    "tensorboard": {"enabled": True, "output_path": "logs/", "job_name": "baichuan-7b-pt"},
    "zero_optimization": {
        "stage": 2,
        "contiguous_gradients": False,
        "allgather_bucket_size": 1e8,
        "reduce_bucket_size": 1e8,
        "overlap_comm": True,
        "reduce_scatter": True,
    },
    "steps_per_print": 16,
    "gradient_clipping": 1.0,
    "wall_clock_breakdown": True,
    "bf16": {"enabled": True},
}


def test_rwkvs_own_deepspeed_file(root, history):
    Path("deepspeed.json").write_text(json.dumps(RWKV_FILE))
    flags = f"{TEXT.format(root=root)} --max_steps 8 --logging_steps 1 --eval_strategy no --learning_rate 0.02"
    launch(run, "pretrain_rwkv", f"{flags} --deepspeed deepspeed.json --output_dir run")
    assert history("run", "loss")[-1] < history("run", "loss")[0] - 0.3


def test_baichuans_own_deepspeed_file(root, weights, history):
    Path("deepspeed.json").write_text(json.dumps(BAICHUAN_FILE))
    flags = f"{DECODER.format(root=root)} --max_steps 4 --save_steps 2 --logging_steps 1 --eval_strategy no"
    output = train_and_resume("pretrain_baichuan", f"{flags} --deepspeed --deepspeed_config deepspeed.json")
    assert output.count("a learning rate of 1e-08 is too low") == 1
    assert history("two", "learning_rate") == [1e-8] * 4
    assert {weight.dtype for weight in weights("two").values()} == {torch.bfloat16}


def note_the_builders(recipe, command):
    def cached(key, build):
        return original(key, lambda entry: (built.append(key), time.sleep(0.3), build(entry))[-1])

    original, built = cache.cached, []
    with mock.patch.object(cache, "cached", cached):
        run(recipe, command)
    return len(built)


@pytest.mark.parametrize("recipe", ["pretrain_rwkv", "pretrain_baichuan"])
def test_only_the_first_process_builds_the_cache(recipe, root, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(tmp_path / "cache"))
    first, second = launch(note_the_builders, recipe, f"{FLAGS[recipe].format(root=root)} --max_steps 1")
    assert first > 0 == second


def test_a_mistake_in_the_data_ends_every_process_with_its_line():
    Path("broken.jsonl").write_text('{"text": "fine"}\n{"text": \n')
    outcomes = outcomes_of(run, "pretrain_baichuan", "--data broken.jsonl")
    assert [outcome.status for outcome in outcomes] == [2, 2]
    assert "error: broken.jsonl, line 2" in outcomes[0].output
    assert not any("Traceback" in outcome.output for outcome in outcomes)


FAILING_SCRIPT = """
import os
from hf_pretrain.recipes import pretrain_baichuan
from hf_pretrain.trainers.causal_lm import CausalLMTrainer

def step(self, *args):
    if os.environ["RANK"] == "1" and self.state.global_step == 2:
        raise OSError("a fault on one process")
    return super(CausalLMTrainer, self).training_step(*args)

CausalLMTrainer.training_step = step
pretrain_baichuan.main()
"""


def test_accelerate_starts_cpu_processes_from_the_shipped_file_and_one_error_ends_all(root):
    Path("failing.py").write_text(FAILING_SCRIPT)
    launcher = f"--config_file {Path(ds_configs.__file__).with_name('one_machine.yaml')} --num_processes 2"
    launcher += f" --main_process_ip 127.0.0.1 --main_process_port {free_port()}"
    flags = f"{DECODER.format(root=root)} {STEPS} --deepspeed zero2 --output_dir run"
    ended = subprocess.run(
        [sys.executable, "-m", "accelerate.commands.launch", *f"{launcher} failing.py {flags}".split()],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert ended.returncode != 0
    assert "a fault on one process" in ended.stderr
    assert len(list(Path("run/checkpoint-2").glob("global_step2/*optim_states.pt"))) == 2
