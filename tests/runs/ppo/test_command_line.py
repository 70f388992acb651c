import dataclasses
import json
import os

import pytest

from hf_pretrain import InputError, PPOConfig
from hf_pretrain.runs.ppo import PPOOptions, parse_ppo_arguments

# What trlX's default_ppo_config() holds, as a user's YAML file has it.
TRLX_FILE = """
train: {seq_length: 1024, epochs: 100, total_steps: 10000, batch_size: 32, minibatch_size: null,
  checkpoint_interval: 10000, eval_interval: 100, pipeline: PromptPipeline, trainer: AcceleratePPOTrainer,
  trainer_kwargs: {}, run_name: null, checkpoint_dir: ckpts, rollout_logging_dir: null, save_best: true,
  save_optimizer: true, resume_from_checkpoint: null, tracker: null, logging_dir: null, tags: [], seed: 1000}
model: {model_path: lvwerra/gpt2-imdb, model_arch_type: causal, num_layers_unfrozen: 2, peft_config: null,
  model_extra_configs: {}}
tokenizer: {tokenizer_path: gpt2, padding_side: left, truncation_side: right, tokenizer_extra_configs: {}}
optimizer: {name: adamw, kwargs: {lr: 3e-5, betas: [0.9, 0.95], eps: 1.0e-8, weight_decay: 1.0e-6}}
scheduler: {name: cosine_annealing, kwargs: {T_max: 1e12, eta_min: 3.0e-5}}
method: {name: ppoconfig, num_rollouts: 128, chunk_size: 128, ppo_epochs: 4, init_kl_coef: 0.001, target: null,
  horizon: 10000, gamma: 1, lam: 0.95, cliprange: 0.2, cliprange_value: 0.2, vf_coef: 1, scale_reward: ignored,
  ref_mean: null, ref_std: null, cliprange_reward: 10, gen_experience_kwargs: null, num_value_layers_unfrozen: 0,
  gen_kwargs: {max_new_tokens: 40, top_k: 0, top_p: 1.0, do_sample: true}}
"""


def parse(*argv):
    argv = [json.dumps(each) if isinstance(each, dict) else str(each) for each in argv]
    return parse_ppo_arguments(PPOOptions, recipe="train_ppo", argv=argv)


def test_every_setting_of_the_trainer_is_an_option():
    options = {field.name for field in dataclasses.fields(PPOOptions)}
    assert {field.name for field in dataclasses.fields(PPOConfig)} - options == {"name"}


def test_a_policy_of_ones_own_gets_nothing_that_was_tuned_for_the_walks():
    options, args = parse("--model_name_or_path", "mine")
    assert options.ppo_config() == PPOConfig()
    assert (args.learning_rate, args.per_device_train_batch_size, options.num_rounds) == (3e-5, 32, None)


def test_a_whole_file_of_trlx(tmp_path):
    (tmp_path / "ppo.yml").write_text(TRLX_FILE)
    options, args = parse(tmp_path / "ppo.yml")
    assert options.ppo_config() == PPOConfig(num_layers_unfrozen=2, seq_length=1024)
    assert (options.model_name_or_path, options.tokenizer_path, options.num_rounds) == (
        "lvwerra/gpt2-imdb",
        "gpt2",
        100,
    )
    assert (args.max_steps, args.eval_steps, args.save_steps, args.seed) == (10000, 100, 10000, 1000)
    assert (args.learning_rate, args.adam_beta2, args.weight_decay) == (3e-5, 0.95, 1e-6)
    assert (args.lr_scheduler_type, args.output_dir) == ("constant_with_warmup", "ckpts")


@pytest.mark.parametrize(
    "argv",
    [
        [{"method.init_kl_coef": 0.1, "method.gen_kwargs.temperature": 0.5}],
        [{"method": {"init_kl_coef": 0.1, "gen_kwargs": {"temperature": 0.5}}}],
        ["--seed", 1, {"method.init_kl_coef": 0.1, "method.gen_kwargs": {"temperature": 0.5}}],
        ["--overwrite_output_dir", {"method.init_kl_coef": 0.1}, "--gen_kwargs", {"temperature": 0.5}],
        [{"method.init_kl_coef": 0.7, "method.gen_kwargs.temperature": 0.5}, "--init_kl_coef", 0.1],
    ],
)
def test_overrides_lie_between_the_preset_and_the_flags(argv):
    config = parse(*argv, "--config", "ppo-throughput-tiny")[0].ppo_config()
    assert (config.init_kl_coef, config.gen_kwargs["temperature"]) == (0.1, 0.5)
    assert (config.ppo_epochs, config.gen_kwargs["max_new_tokens"]) == (1, 16)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            {"train.batch_size": 32, "train.minibatch_size": 8},
            {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 4},
        ),
        ({"train.batch_size": "24"}, {"per_device_train_batch_size": 24, "gradient_accumulation_steps": 1}),
        ({"train.minibatch_size": 25}, {"per_device_train_batch_size": 25, "gradient_accumulation_steps": 4}),
        ({"train.eval_interval": 1e6, "train.total_steps": None}, {"eval_steps": 10**6, "max_steps": -1}),
        ({"scheduler.name": "CosineAnnealing"}, {"lr_scheduler_type": "cosine"}),
        ({"scheduler.kwargs": {"T_max": 100, "eta_min": 1e-6}}, {"lr_scheduler_kwargs": {"min_lr": 1e-6}}),
        ({"optimizer": {"name": "SGD", "kwargs": {"betas": [0.8, 0.9]}}}, {"optim": "sgd", "adam_beta1": 0.8}),
        ({"method.gen_kwargs": {"max_length": 48, "min_length": 60}}, {"max_new_tokens": 48, "min_new_tokens": 48}),
        ({"train.seq_length": 256, "method.gen_kwargs.max_new_tokens": 256}, {"seq_length": None}),
        ({"method.target": "None", "train.rollout_logging_dir": "x"}, {"target": None, "log_completions": True}),
        ({"method.cliprange_reward": None}, {"cliprange_reward": 0}),
        ({"method.gen_experience_kwargs": {"top_k": 5}}, {"gen_experience_kwargs": {"top_k": 5}}),
        ({"model.peft_config": {"r": 4, "bias": "none", "inference_mode": False}}, {"lora_rank": 4}),
        ({"method.gen_kwargs": {"top_k": 0.0, "num_beams": 1, "use_cache": True}}, {"top_k": 0}),
        ({"model.peft_config": {"peft_type": "LORA", "lora_alpha": 32}}, {"lora_rank": 8, "lora_alpha": 32}),
    ],
)
def test_translations(overrides, expected):
    options, args = parse(overrides)
    assert {name: (vars(args) | vars(options))[name] for name in expected} == expected


def test_false_turns_reward_scaling_off(tmp_path):
    (tmp_path / "ppo.yml").write_text("method:\n  scale_reward: False")
    (tmp_path / "own.yaml").write_text("scale_reward: no")
    for argv in [tmp_path / "ppo.yml"], ["--config", tmp_path / "own.yaml"], ["--scale_reward", "false"]:
        assert parse(*argv)[0].ppo_config().scale_reward is None


def test_what_has_no_effect_says_so(caplog, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    parse({"train.trainer": "NeMoPPOTrainer", "train.tags": ["a", "b"]}, "--lora_alpha", 4, "--reward_label", 1)
    for name in ("train.trainer", "train.tags", "lora_alpha", "reward_label"):
        assert f"{name} has no effect" in caplog.text
    assert os.environ["WANDB_TAGS"] == "a,b"


@pytest.mark.parametrize(("native", "flags", "bf16"), [(True, [], True), (False, [], False), (False, ["--bf16"], True)])
def test_a_preset_does_not_emulate_bf16(native, flags, bf16, monkeypatch, caplog):
    monkeypatch.setattr("torch.cpu.get_capabilities", lambda: {"avx512_bf16": native})
    assert parse("--config", "ppo-sentiment", "--use_cpu", *flags)[1].bf16 == bf16
    assert ("runs in fp32" in caplog.text) != bf16


@pytest.mark.parametrize("config", ["ppo-tiny", "ppo-sentiment"])
@pytest.mark.parametrize("length", [["--max_steps", 999], ["--num_train_epochs", 999], [{"train.total_steps": 999}]])
def test_a_length_replaces_a_presets_rounds(config, length):
    assert parse(*length, "--config", config)[0].num_rounds is None
    assert parse("--config", config)[0].num_rounds


def test_a_shells_backslashes_in_stop_sequences():
    options, _ = parse("--stop_sequences", r"\n\nQ:", r"\\n", r"\end", "\n")
    assert options.ppo_config().stop_sequences == ("\n\nQ:", r"\n", r"\end", "\n")


def test_greedy_evaluation_leaves_training_to_sample():
    config = parse("--do_sample", "false")[0].ppo_config()
    assert (config.gen_kwargs["do_sample"], config.gen_experience_kwargs) == (False, {"do_sample": True})


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([{"method.gama": 0.5}], "method.gama is not a known setting.* Did you mean method.gamma"),
        ([{"methd.gamma": 0.5}], "Did you mean method.gamma"),
        ([{"gamma": 0.5}], "Did you mean method.gamma"),
        ([{"method": {"gen_kwargs": {"temprature": 1}}}], "Did you mean method.gen_kwargs.temperature"),
        ([{"method.gen_kwargs.repetition_penalty": 2}], r"Sampling takes max_new_tokens, .* top_p\.$"),
        ([{"method.gamma": "high"}], "gamma is 'high', but must be a number"),
        ([{"method.gamma": 2}], "gamma must be a number from 0 to 1"),
        ([{"method": 1}], "must be a mapping"),
        ([{"method.gamma": 1, "method": {"gamma": 0.5}}], "set method.gamma twice"),
        (["{'method.gamma': 1}"], "column 2: not JSON"),
        (["missing.yml"], "neither an option, a file, nor JSON"),
        ([{"model.model_arch_type": "seq2seq"}], "must be causal"),
        ([{"train.batch_size": 10, "train.minibatch_size": 4}], "must divide"),
        (["--gen_kwargs", {"topk": 1}], "Did you mean top_k"),
        (["--reward_fn", "a:b", "--reward_model", "c"], "Give one of them"),
        (["--config", "ppo-13b"], "tensor_parallel_size is 2, which does not divide the number of processes, 1"),
    ],
)
def test_mistakes(argv, message):
    with pytest.raises(InputError, match=message):
        parse(*argv)
