"""The recipes under FSDP2 on real processes, against one process."""

import importlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.launch import outcomes_of

LINES = [f"Line {number} says that the café is open{' and busy' * (number % 9)}." for number in range(400)]
# With so large an epsilon, Adam's steps show a gradient of the wrong size.
STEPS = (
    "--max_steps 4 --save_steps 2 --eval_steps 4 --logging_steps 1 --adam_epsilon 0.01 --learning_rate 0.02 "
    "--weight_decay 0.1 --warmup_steps 0 --save_total_limit 9"
)
TEXT = "--data {root}/lines.txt --max_length 32 --hidden_size 16 --num_hidden_layers 2"
DECODER = f"{TEXT} --intermediate_size 25 --vocab_size 331"  # Neither two nor three processes divide these.
FLAGS = {
    "pretrain_lm": DECODER,
    "pretrain_rwkv": f"{TEXT} --l2_wrap true --samples_per_epoch 18",
    "pretrain_baichuan": f"{DECODER} --norm_head true --z_loss_weight 0.01",
    "pretrain_open_llama": DECODER,
    "pretrain_geneformer": "--max_length 32 --hidden_size 16 --num_hidden_layers 2 --held_out 0.004 --dropout 0",
}
SHARDS_ONLY = '--fsdp --fsdp_config {"state_dict_type":"SHARDED_STATE_DICT"}'


def run(*commands):
    with (
        mock.patch("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: path.touch()),
        mock.patch("hf_pretrain.runs.run._SAMPLE_TOKENS", 3),
    ):
        for command in commands:
            recipe, *flags = command.split()
            importlib.import_module(f"hf_pretrain.recipes.{recipe}").main(flags)


def run_on(processes, *commands, machines=1):
    outcomes = outcomes_of(run, *commands, processes=processes, machines=machines)
    assert not any(outcome.status for outcome in outcomes), outcomes[0].output[-3000:] + outcomes[-1].output[-1000:]
    return outcomes[0].output


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("fsdp")
    (root / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    return root


@pytest.fixture(autouse=True)
def one_cache(private_cache, root, monkeypatch):
    monkeypatch.setenv("HF_PRETRAIN_CACHE", str(root / "cache"))


def command(recipe, root, more=""):
    return f"{recipe} {FLAGS[recipe].format(root=root)} {STEPS} {more}"


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def rows(each, accumulated=1):
    return f"--per_device_train_batch_size {each} --gradient_accumulation_steps {accumulated}"


@pytest.mark.parametrize("recipe", FLAGS)
def test_a_new_model_ends_on_one_processs_weights(recipe, root, weights, history):
    jobs = {optim: command(recipe, root, f"--optim {optim}") for optim in ("adamw_torch_fused", "muon")}
    run(*(f"{job} {rows(4)} --output_dir one-{name}" for name, job in jobs.items()))
    output = run_on(2, *(f"{job} {rows(1, 2)} --fsdp --output_dir two-{name}" for name, job in jobs.items()))
    for name in jobs:
        for figure in ("loss", "grad_norm", "eval_loss"):
            assert history(f"two-{name}", figure) == pytest.approx(history(f"one-{name}", figure), rel=1e-4)
        torch.testing.assert_close(weights(f"two-{name}"), weights(f"one-{name}"), atol=1e-5, rtol=0)
        assert names_in(f"two-{name}") == names_in(f"one-{name}")
        assert Path(f"two-{name}/config.json").read_text() == Path(f"one-{name}/config.json").read_text()
        assert len(list(Path(f"two-{name}/checkpoint-2/optimizer_0").glob("*.distcp"))) == 2
    for complaint in ("not fused", "own path", "slower", "not a plain", "Warning"):
        assert complaint not in output


def test_a_run_resumes_on_any_number_of_processes_and_with_or_without_fsdp(root, weights):
    jobs = {optim: command("pretrain_lm", root, f"--optim {optim}") for optim in ("adamw_torch_fused", "muon")}

    def each(flags, name, start=None):
        resume = "--resume_from_checkpoint {start}-{optim}/checkpoint-2" if start else ""
        return [
            f"{job} {flags} --output_dir {name}-{optim} {resume.format(start=start, optim=optim)}"
            for optim, job in jobs.items()
        ]

    run(*each(rows(6), "plain"))
    run_on(
        2,
        *each(f"{rows(3)} {SHARDS_ONLY}", "saved"),
        *each(f"{rows(3)} --fsdp", "two", "saved"),
        *each(rows(3), "ddp", "saved"),
        *each(f"{rows(3)} --fsdp", "sharded", "plain"),
    )
    run_on(3, *each(f"{rows(2)} --fsdp", "three", "saved"))
    run(*each(f"{rows(6)} --fsdp", "one", "saved"))
    for optim in jobs:
        assert not Path(f"saved-{optim}/checkpoint-2/model.safetensors").exists()
        unbroken = weights(f"saved-{optim}")
        torch.testing.assert_close(weights(f"two-{optim}"), unbroken, atol=0, rtol=0)
        for name in ("one", "three", "ddp", "sharded", "plain"):
            torch.testing.assert_close(weights(f"{name}-{optim}"), unbroken, atol=1e-5, rtol=0)


def test_lora_on_a_saved_model_resumes_and_is_merged(root, weights):
    run(command("pretrain_lm", root, "--output_dir start"))
    job = command("pretrain_lm", root, "--model_name_or_path start --lora_rank 3 --optim adamw_torch")
    run(f"{job} {rows(4)} --output_dir one")
    job += f" {rows(2)} --fsdp --activation_checkpointing"
    run_on(
        2,
        f"{job} --output_dir two",
        f"{job} --output_dir again --resume_from_checkpoint two/checkpoint-2",
        f"{job} --output_dir sharded --resume_from_checkpoint one/checkpoint-2",
    )
    for name in ("two", "sharded"):
        torch.testing.assert_close(weights(name), weights("one"), atol=1e-5, rtol=0)
    torch.testing.assert_close(weights("again"), weights("two"), atol=0, rtol=0)
    assert any(not torch.allclose(weight, weights("start")[name], atol=1e-4) for name, weight in weights("two").items())
    _, report = AutoModelForCausalLM.from_pretrained("two", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("more", ["--num_layers_unfrozen 1", "--lora_rank 2"])
def test_ppo_ends_on_the_weights_of_ddp_and_resumes(more, root, weights):
    if not (start := root / "policy").exists():
        run(command("pretrain_lm", root, f"--output_dir {start}"))
    Path("reward.py").write_text("def reward(outputs, **_):\n    return [len(text) / 9 for text in outputs]\n")
    job = (
        f"train_ppo --model_name_or_path {start} --prompts {root}/lines.txt --reward_fn reward.py:reward {STEPS} "
        f"{more} --max_new_tokens 3 --num_rollouts 6 --chunk_size 6 --ppo_epochs 1 --eval_strategy no {rows(2)}"
    )
    run_on(
        2,
        f"{job} --output_dir ddp",
        f"{job} --fsdp --output_dir two",
        f"{job} --fsdp --output_dir again --resume_from_checkpoint two/checkpoint-2",
    )
    torch.testing.assert_close(weights("two"), weights("ddp"), atol=1e-5, rtol=0)
    torch.testing.assert_close(weights("again"), weights("two"), atol=0, rtol=0)
    heads = [load_file(f"{name}/ppo_value_head.safetensors") for name in ("two", "ddp")]
    torch.testing.assert_close(*heads, atol=1e-5, rtol=0)
