"""The recipes under FSDP2 on real processes, against one process."""

import importlib
import shutil
from unittest import mock

import pytest
import torch
from accelerate.utils import merge_fsdp_weights
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_pretrain import InputError
from hf_pretrain.formats.loading import load_pretrained
from hf_pretrain.formats.model_folder import require_model
from tests.launch import outcomes_of
from tests.sweeps import covering

LINES = [f"Line {number} says that the café is open{' and busy' * (number % 9)}." for number in range(200)]
# With so large an epsilon, Adam's steps show a gradient of the wrong size.
STEPS = (
    "--max_steps 3 --save_steps 2 --eval_steps 3 --logging_steps 1 --adam_epsilon 0.01 --learning_rate 0.02 "
    "--weight_decay 0.1 --warmup_steps 0 --save_total_limit 9"
)
TEXT = "--data lines.txt --max_length 32 --hidden_size 16 --num_hidden_layers 2"
DECODER = f"{TEXT} --intermediate_size 25 --vocab_size 331"  # Neither two nor three processes divide these.
FLAGS = {
    "pretrain_lm": DECODER,
    "pretrain_rwkv": f"{TEXT} --l2_wrap true --samples_per_epoch 18",
    "pretrain_rwkv7": f"{TEXT} --head_dim 8",
    "pretrain_baichuan": f"{DECODER} --norm_head true --z_loss_weight 0.01",
    "pretrain_open_llama": DECODER,
    "pretrain_geneformer": "--max_length 32 --hidden_size 16 --num_hidden_layers 2 --held_out 0.004 --dropout 0",
}
OPTIMS = "adamw_torch_fused", "muon"
# The later runs go on from `pretrain_lm` under both optimizers.
NEW_MODELS = [("pretrain_lm", optim) for optim in OPTIMS] + covering(list(FLAGS)[1:], OPTIMS[::-1])
SAVED = "one-pretrain_lm-muon"
LORA = f"--model_name_or_path {SAVED} --lora_rank 3 --optim adamw_torch"
PPO = (
    f"--model_name_or_path {SAVED} --prompts lines.txt --reward_fn reward.py:reward --max_new_tokens 2 "
    "--num_rollouts 6 --chunk_size 6 --ppo_epochs 1 --eval_strategy no --eval_on_start false"
)
POLICIES = {"ppo": "--num_layers_unfrozen 1", "ppo-lora": "--lora_rank 2"}
SHARDS_ONLY = '--fsdp --fsdp_config {"state_dict_type":"SHARDED_STATE_DICT"}'


def run(*commands):
    with (
        mock.patch("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: path.touch()),
        mock.patch("hf_pretrain.runs.run._SAMPLE_TOKENS", 2),
    ):
        for command in commands:
            recipe, *flags = command.split()
            importlib.import_module(f"hf_pretrain.recipes.{recipe}").main(flags)


def run_on(processes, *commands):
    outcomes = outcomes_of(run, *commands, processes=processes)
    assert not any(outcome.status for outcome in outcomes), outcomes[0].output[-3000:] + outcomes[-1].output[-1000:]
    return outcomes[0].output


def job(recipe, folder, flags="", start=None):
    resume = f"--resume_from_checkpoint {start}/checkpoint-2" if start else ""
    return f"{recipe} {FLAGS.get(recipe, PPO)} {STEPS} {flags} --output_dir {folder} {resume}"


def rows(each):
    return f"--per_device_train_batch_size {each} --gradient_accumulation_steps 1"


def new_models(name, flags):
    return [job(recipe, f"{name}-{recipe}-{optim}", f"{flags} --optim {optim}") for recipe, optim in NEW_MODELS]


def resumed(name, flags, start="two", optims=OPTIMS):
    return [
        job("pretrain_lm", f"{name}-{optim}", f"{flags} --optim {optim}", f"{start}-pretrain_lm-{optim}")
        for optim in optims
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """A folder with every run, from one launch for each number of processes. Also what two processes printed."""
    root = tmp_path_factory.mktemp("fsdp")
    (root / "lines.txt").write_text("\n".join(LINES), encoding="utf-8")
    (root / "reward.py").write_text("def reward(outputs, **_):\n    return [len(text) / 9 for text in outputs]\n")
    halves = f"{rows(3)} --fsdp"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        patch.setenv("HF_PRETRAIN_CACHE", str(root / "cache"))
        run(*new_models("one", rows(6)), job("pretrain_lm", "one-lora", f"{LORA} {rows(6)}"))
        output = run_on(
            2,
            *new_models("two", f"{rows(3)} {SHARDS_ONLY}"),
            *resumed("again", halves),
            *resumed("ddp", rows(3), optims=["muon"]),
            *resumed("sharded", halves, start="one"),
            job("pretrain_lm", "two-lora", f"{LORA} {halves} --activation_checkpointing"),
            job("pretrain_lm", "again-lora", f"{LORA} {halves}", "two-lora"),
            job("pretrain_lm", "sharded-lora", f"{LORA} {halves}", "one-lora"),
            *(job("train_ppo", f"ddp-{name}", f"{flags} {rows(3)}") for name, flags in POLICIES.items()),
            *(job("train_ppo", f"two-{name}", f"{flags} {halves}") for name, flags in POLICIES.items()),
            job("train_ppo", "again-ppo", f"{POLICIES['ppo']} {halves}", "two-ppo"),
        )
        run_on(3, *resumed("three", f"{rows(2)} --fsdp"))
        run(*resumed("alone", f"{rows(6)} --fsdp"))
    return root, output


@pytest.fixture
def root(runs):
    return runs[0]


def assert_same(actual, expected, atol=1e-5, name="model.safetensors"):
    torch.testing.assert_close(load_file(actual / name), load_file(expected / name), atol=atol, rtol=0)


@pytest.mark.parametrize(("recipe", "optim"), NEW_MODELS)
def test_a_new_model_ends_on_one_processs_weights(recipe, optim, root, history):
    one, two = (root / f"{name}-{recipe}-{optim}" for name in ("one", "two"))
    for figure in ("loss", "grad_norm", "eval_loss"):
        assert history(two, figure) == pytest.approx(history(one, figure), rel=1e-4)
    assert_same(two, one)
    assert {path.name for path in two.iterdir()} == {path.name for path in one.iterdir()}
    assert (two / "config.json").read_text() == (one / "config.json").read_text()
    assert len(list(two.glob("checkpoint-2/*/*.distcp"))) == 4
    assert not (two / "checkpoint-2/model.safetensors").exists()


def test_a_checkpoint_of_shards_says_how_to_make_a_model_of_it(root, tmp_path):
    checkpoint = shutil.copytree(root / "two-pretrain_lm-muon/checkpoint-3", tmp_path / "checkpoint")
    for read in require_model, load_pretrained:
        with pytest.raises(InputError, match="accelerate merge-weights") as refusal:
            read(checkpoint)
    merge_fsdp_weights(*str(refusal.value).split()[-2:])
    merged, final = (load_pretrained(folder)[0].state_dict() for folder in (checkpoint, root / "two-pretrain_lm-muon"))
    torch.testing.assert_close(merged, final, atol=0, rtol=0)


def test_the_fast_paths_stay_on(runs):
    for complaint in ("not fused", "own path", "slower", "not a plain", "UserWarning"):
        assert complaint not in runs[1]


@pytest.mark.parametrize("optim", OPTIMS)
def test_a_run_resumes_on_any_number_of_processes_and_with_or_without_fsdp(optim, root):
    unbroken = root / f"two-pretrain_lm-{optim}"
    assert_same(root / f"again-{optim}", unbroken, atol=0)
    for name in ("alone", "three", "sharded", *["ddp"] * (optim == "muon")):
        assert_same(root / f"{name}-{optim}", unbroken)


def test_lora_on_a_saved_model_resumes_and_is_merged(root):
    assert_same(root / "two-lora", root / "one-lora")
    assert_same(root / "sharded-lora", root / "one-lora")
    assert_same(root / "again-lora", root / "two-lora", atol=0)
    with pytest.raises(AssertionError):
        assert_same(root / "two-lora", root / SAVED, atol=1e-4)
    _, report = AutoModelForCausalLM.from_pretrained(root / "two-lora", output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("file", ["model.safetensors", "ppo_value_head.safetensors"])
def test_ppo_ends_on_the_weights_of_ddp_and_resumes(file, root):
    for name in POLICIES:
        assert_same(root / f"two-{name}", root / f"ddp-{name}", name=file)
    assert_same(root / "again-ppo", root / "two-ppo", atol=0, name=file)
