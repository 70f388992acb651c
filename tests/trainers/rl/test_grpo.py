"""GRPO's losses against their plain statement, the work that it saves, and its promises on one process."""

import json
import random

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, HfArgumentParser, TrainingArguments

from hf_pretrain import GRPOConfig, InputError, PPOConfig
from hf_pretrain.runs.rl.summary import describe_reward, describe_speed
from hf_pretrain.trainers.callbacks.curves import draw_runs
from hf_pretrain.trainers.rl.grpo import algorithm
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.samplers import BuiltinSampler
from tests.trainers.decoders import assert_same_weights, logged
from tests.trainers.rl.plain import EOS, PROMPTS, TOKENIZER, policy, ppo_trainer
from tests.trainers.rl.plain_grpo import VARIANTS, PlainGRPO, Rounds, batches_of, grpo_trainer, letters, patchy

NAN = float("nan")


def assert_trains_plainly(model, args, functions, steps=1, trainer=None, **settings):
    rounds = Rounds()
    weights = [1, 0.5, 1][: len(functions) + 1]
    grpo = grpo_trainer(model, args, [*functions, rounds], trainer=trainer, reward_weights=weights, **settings)
    plain = PlainGRPO(model, grpo.grpo_config, functions)
    grpo.train()
    for samples in rounds.seen:
        plain.train_round(samples, steps)
    for name in plain.logs[0]:
        assert logged(grpo, name) == pytest.approx([log[name] for log in plain.logs], abs=1e-5), name
    assert_same_weights(model, plain.model, atol=1e-5)
    assert max(logged(grpo, "grad_norm")) > 0.01
    return grpo


@pytest.fixture
def passes(monkeypatch):
    """The number of completions in each pass of the policy over full rollouts."""
    sizes, run = [], Policy.logprobs_and_values

    def counted(self, wrapper, batch, distribution):
        sizes.append(len(batch.lengths))
        return run(self, wrapper, batch, distribution)

    monkeypatch.setattr(Policy, "logprobs_and_values", counted)
    return sizes


@pytest.mark.parametrize(("variant", "batches"), [*((variant, (2, 6)) for variant in VARIANTS), ("dapo", (12, 1))])
def test_each_loss_equals_its_plain_statement_under_any_accumulation(variant, batches, arguments):
    settings = VARIANTS[variant]
    args = arguments(max_steps=2 * settings.get("num_iterations", 1), **batches_of(*batches))
    functions = [patchy, letters] if variant in ("decoupled", "gspo") else [patchy]
    grpo = assert_trains_plainly(policy(), args, functions, **settings)
    assert 0 < min(logged(grpo, "completions/clipped_ratio")) < 1
    assert (max(logged(grpo, "clip_ratio/region_mean")) > 0) == ("epsilon" in settings)


@pytest.mark.parametrize("variant", ["dapo", "rloo"])
def test_a_sampled_batch_may_span_steps_that_split_a_group(variant, arguments):
    args = arguments(max_steps=4, **batches_of(3, 2))
    assert_trains_plainly(policy(), args, [patchy], steps=2, steps_per_generation=4, **VARIANTS[variant])


@pytest.mark.parametrize("name", ["rwkv", "rwkv7", "lora", "top"])
def test_other_policies_train_plainly(name, arguments):
    model = policy(name if "rwkv" in name else "llama")
    if name == "lora":
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=16, target_modules=["v_proj"]))
    args = arguments(max_steps=2, activation_checkpointing=True, **batches_of(4, 2))
    assert_trains_plainly(model, args, [letters], num_layers_unfrozen=1 if name == "top" else -1, beta=0.3)


def test_a_missing_reward_is_left_out_of_its_group():
    rewards = np.array([[1, NAN, 0], [NAN, 5, NAN], [NAN, NAN, NAN]])
    assert algorithm.group_advantages(rewards, "none").tolist() == [[0.5, 0, -0.5], [0, 0, 0], [0, 0, 0]]
    assert algorithm.leave_one_out_advantages(rewards, False).tolist() == [[1, 0, -1], [0, 0, 0], [0, 0, 0]]
    assert not algorithm.decoupled_advantages(rewards[None, 2:], np.ones(1)).any()


@pytest.mark.parametrize("equal", [[0.35] * 8, [0.7] * 8, [100.1] * 8, [0.1 + 0.2] + [0.3] * 7])
def test_equal_rewards_have_an_advantage_of_exactly_zero(equal):
    rewards = np.array([equal, [0.35] * 7 + [0.35001], np.arange(8) / 7])
    for advantages in (
        *(algorithm.group_advantages(rewards, scale) for scale in ("group", "batch", "none")),
        *(algorithm.leave_one_out_advantages(rewards, normalize) for normalize in (False, True)),
        algorithm.decoupled_advantages(np.stack([rewards, 3 * rewards]), np.array([1, 0.3])),
    ):
        assert not advantages[0].any()
        assert 0 < np.abs(advantages[1]).max() < 8**0.5


@pytest.mark.parametrize("settings", [{}, {"beta": 0.1}, {"method": "rloo"}])
def test_equal_rewards_leave_the_weights_alone_even_under_adam(settings, arguments):
    args = arguments(max_steps=2, optim="adamw_torch", **batches_of(4, 2))
    grpo = grpo_trainer(policy(), args, lambda completions: [0.35] * len(completions), **settings)
    grpo.train()
    assert_same_weights(grpo.model, policy(), atol=0)
    assert logged(grpo, "frac_reward_zero_std") == [1, 1]
    assert logged(grpo, "reward_std") == [0, 0]


def test_a_step_whose_completions_are_all_masked_has_no_gradient_but_is_taken(arguments):
    model = policy()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(EOS), -100.0))
    args = arguments(max_steps=1, optim="adamw_torch", weight_decay=0.5, **batches_of(4, 2))
    grpo = grpo_trainer(model, args, mask_truncated_completions=True, beta=0.1)
    grpo.train()
    assert (logged(grpo, "loss"), logged(grpo, "grad_norm")) == ([0], [0])
    torch.testing.assert_close(model.lm_head.weight, policy().lm_head.weight * 0.95)


@pytest.mark.parametrize(("beta", "expected"), [(0, [8]), (0.1, [8, 8])])
def test_a_group_is_one_pass_in_small_batches_and_is_skipped_where_that_is_exact(beta, expected, passes, arguments):
    def reward(prompts):
        return [index % 2 * prompt.startswith("a") for index, prompt in enumerate(prompts)]

    args = arguments(max_steps=1, **batches_of(2, 8))
    grpo_trainer(policy(), args, reward, ["a" * 60, "b" * 60], num_generations=8, beta=beta).train()
    assert passes == expected


def test_a_group_that_would_not_fit_in_the_memory_of_a_batch_is_split(passes, arguments):
    model = policy(eos_token_id=None)
    model.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor(EOS), -100.0))
    args = arguments(max_steps=1, **batches_of(2, 4))
    grpo_trainer(model, args, lambda prompts: range(8), ["abcdea"], num_generations=8).train()
    assert passes == [3, 3, 2]  # Two rows of 12 tokens hold the prompt and three completions.


@pytest.mark.parametrize("make", [grpo_trainer, lambda *given, **more: ppo_trainer(*given, init_kl_coef=0, **more)])
def test_no_reference_is_built_or_run_without_a_kl_term(make, arguments, monkeypatch, tmp_path):
    monkeypatch.delattr(Policy, "reference_logprobs")
    args = arguments(max_steps=1, save_strategy="steps", **batches_of(4))
    trainer = make(policy(), args, trainer={"eval_dataset": ["a"]})
    trainer.train()
    assert trainer._policy.reference is None
    assert not list(tmp_path.glob("run/checkpoint-1/*reference*"))
    assert logged(trainer, "samples_per_second")
    output = trainer.predict(["a"], metric_key_prefix="eval")
    entries = [*trainer.state.log_history, output.metrics, output.predictions[0]]
    kls = [entry[name] for entry in entries for name in ("kl", "eval_kl") if name in entry]
    assert np.isnan(kls).tolist() == ([] if make is grpo_trainer else [True] * 3)  # PPO keeps its released keys.
    trainer.evaluate()
    history = trainer.state.log_history
    assert not any("KL" in panel.get_title() for panel in draw_runs({"": history}, trainer.figures).axes)
    assert not any("KL" in line or "reference" in line for line in describe_speed(history) + describe_reward(history))
    with pytest.raises(InputError, match="not measured while its weight is 0"):
        make(policy(), arguments(metric_for_best_model="kl"))


def test_an_epoch_gives_each_prompt_one_group_and_the_logs_describe_it(arguments, tmp_path):
    rounds, args = Rounds(), arguments(num_train_epochs=1, **batches_of(8))
    settings = {"trainer": {"eval_dataset": PROMPTS[:3]}, "log_completions": True, "num_generations_eval": 2}
    grpo = grpo_trainer(policy(), args, [letters, rounds], **settings)
    grpo.train()
    samples = [sample for seen in rounds.seen for sample in seen]
    groups = [samples[start : start + 4] for start in range(0, 16, 4)]
    assert sorted(tuple({prompt for prompt, _, _ in group}) for group in groups) == sorted(zip(PROMPTS))
    assert all(len({text for _, text, _ in group}) > 1 for group in groups)
    assert logged(grpo, "epoch")[:2] == [0.5, 1]

    _, texts, ids = zip(*rounds.seen[0], strict=True)
    expected = {
        "reward": np.mean(letters(texts)),
        "reward_std": np.std(letters(texts), ddof=1),
        "rewards/letters/mean": np.mean(letters(texts)),
        "completions/mean_length": np.mean([len(each) for each in ids]),
        "completions/clipped_ratio": np.mean([each[-1] != EOS for each in ids]),
        "clip_ratio/high_max": 0,
    }
    assert {name: logged(grpo, name)[0] for name in expected} == pytest.approx(expected)
    lines = [json.loads(line) for line in (tmp_path / "run/completions.jsonl").read_text().splitlines()]
    assert [line["completion"] for line in lines] == [text for _, text, _ in samples]
    assert sum(line["advantage"] for line in lines[:4]) == pytest.approx(0) != lines[0]["advantage"]
    assert [row["prompt"] for row in grpo.predict(PROMPTS[:3]).predictions] == np.repeat(PROMPTS[:3], 2).tolist()


def noisy(completions):
    return [reward + random.random() for reward in letters(completions)]


@pytest.fixture
def make(arguments):
    """Rounds of four steps."""

    def make(settings, model=None, adapter=None, **changes):
        saving = {"max_steps": 5, "save_strategy": "steps", "save_steps": 1, "optim": "adamw_torch"}
        args = arguments(**saving | batches_of(2, 2) | {"learning_rate": 0.01} | changes)
        settings = {"num_iterations": 2, "steps_per_generation": 4} | settings
        return grpo_trainer(
            model or policy(pad_token_id=TOKENIZER.pad_token_id),
            args,
            noisy,
            trainer={"peft_config": adapter},
            **settings,
        )

    return make


@pytest.mark.parametrize(
    ("variant", "changes"),
    [("dapo", {"bf16": True}), ("grpo", {}), ("rloo", {"adapter": {"peft_type": "LORA", "r": 2}})],
)
def test_resumed_equals_unbroken_inside_a_sampled_batch(variant, changes, make, tmp_path):
    unbroken = make(VARIANTS[variant], **changes)
    unbroken.train()
    for step in (2, 3) if variant == "dapo" else (2,):  # Between two iterations, and inside one.
        checkpoint = tmp_path / f"run/checkpoint-{step}"
        model = AutoModelForCausalLM.from_pretrained(checkpoint) if variant == "grpo" else None
        resumed = make(VARIANTS[variant], model, save_strategy="no", **changes)
        resumed.train(checkpoint)
        assert_same_weights(resumed.model, unbroken.model, atol=0)
        for name in ("loss", "reward", "kl", "entropy", "clip_ratio/region_mean", "epoch"):
            assert logged(resumed, name) == logged(unbroken, name), name


def test_changed_settings_apply_but_a_reference_that_was_never_saved_is_refused(make, caplog):
    make({"beta": 0.1}, max_steps=1).train()
    resumed = make({"num_generations": 2}, max_steps=2)
    resumed.train(True)
    assert "num_generations was 4, now 2; beta was 0.1, now 0.0" in caplog.text
    assert resumed._buffer.progress.prompts_used == 2 * (2 + 4)
    assert (len(logged(resumed, "reward")), len(logged(resumed, "kl"))) == (2, 1)
    with pytest.raises(InputError, match="holds no reference"):
        make({"beta": 0.1}).train(True)
    make({"num_generations": 2}, max_steps=3, **batches_of(4)).train(True)  # The same step, in a larger round.
    assert "sampled batch was 8, now 16" in caplog.text


@pytest.mark.filterwarnings("ignore:PiSSA changes the base weights")
def test_a_kl_term_taken_up_on_resuming_is_from_the_model_that_the_adapter_began_with(make):
    adapter = {"peft_type": "LORA", "r": 2, "init_lora_weights": "pissa"}  # Switched off, it leaves another model.
    make({}, adapter=adapter, max_steps=1, learning_rate=0).train()
    resumed = make({"beta": 0.1}, adapter=adapter, max_steps=2, learning_rate=0, save_strategy="no")
    resumed.train(True)
    assert logged(resumed, "kl") == pytest.approx([0], abs=1e-9)


def test_in_ppo_an_unscored_response_has_no_advantage(arguments):
    def reward(completions):
        return [None, *letters(completions[1:])]

    ppo, seen = ppo_trainer(policy(), arguments(max_steps=1, **batches_of(4)), reward), []
    compute_loss = ppo.compute_loss
    ppo.compute_loss = lambda model, inputs, **more: (
        seen.append(inputs["rollouts"]) or compute_loss(model, inputs, **more)
    )
    ppo.train()
    (batch,) = seen
    is_scored = batch.per_rollout(batch.advantages.abs())[batch.rows] > 0
    assert len(batch.rows[~is_scored].unique()) == 1
    assert torch.equal(batch.returns[~is_scored], batch.values[~is_scored])
    assert batch.advantages[is_scored].square().mean().item() == pytest.approx(1, abs=1e-4)
    assert np.isfinite(logged(ppo, "loss") + logged(ppo, "reward")).all()


@pytest.mark.parametrize(
    ("sampler", "settings", "message"),
    [
        ("vllm", {}, "load_weights and sample"),
        (BuiltinSampler(), {"use_transformers_continuous_batching": True}, "Give only one"),
        (None, {"use_transformers_continuous_batching": True, "compile_sampling": True}, "default sampler"),
    ],
)
def test_a_sampler_is_chosen_in_one_way(sampler, settings, message, arguments):
    with pytest.raises(InputError, match=message):
        grpo_trainer(policy(), arguments(), trainer={"sampler": sampler}, **settings)


def test_trls_way_of_passing_settings_is_refused(tmp_path):
    trls = type("RLOOConfig", (TrainingArguments,), {"__module__": "trl.trainer.rloo_config"})
    for args, name in (trls(str(tmp_path)), "TRL's RLOOConfig"), (GRPOConfig(), "a GRPOConfig"):
        with pytest.raises(InputError, match=f"not {name}. The method's settings go in grpo_config"):
            grpo_trainer(policy(), args)
    with pytest.raises(InputError, match="output folder to TrainingArguments"):
        GRPOConfig("run")


def test_transformers_parser_reads_either_config():
    flags = "--beta 0.1 --loss_type grpo --reward_weights 1 0.5 --log_completions"
    (parsed,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(flags.split())
    assert parsed == GRPOConfig(beta=0.1, loss_type="grpo", reward_weights=[1, 0.5], log_completions=True)
    (parsed,) = HfArgumentParser(PPOConfig).parse_dict({"ppo_epochs": 2, "cliprange_reward": None})
    assert parsed == PPOConfig(ppo_epochs=2, cliprange_reward=None)


def test_defaults_follow_the_method_and_a_batch_is_raised_to_whole_groups(caplog):
    grpo, rloo = GRPOConfig(), GRPOConfig(method="rloo", loss_type="grpo")
    assert (grpo.num_generations, grpo.beta, rloo.num_generations, rloo.beta) == (8, 0, 2, 0.05)
    assert 'loss_type is ignored with method="rloo"' in caplog.text
    assert GRPOConfig(generation_batch_size=64, num_iterations=3).steps_per_round(4, 2, replicas=2) == 12
    assert "raised" not in caplog.text
    assert grpo.round_size(2, 1) == 8
    assert "raised from 2 completions to 8" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_generation": 4}, "Did you mean num_generations"),
        ({"seed": 1, "use_vllm": True, "bf16": True}, "Move seed, bf16 from .* to TrainingArguments.* pass a sampler"),
        ({"loss_type": "drgrpo"}, "Did you mean dr_grpo"),
        ({"num_generations": 1}, "at least 2"),
        ({"temperature": 0}, "above 0"),
        ({"beta": NAN}, "beta must be"),
        ({"mask_truncated_completions": "no"}, "true or false"),
        ({"steps_per_generation": 2, "generation_batch_size": 16}, "only one"),
        ({"method": "rloo", "reward_clip_range": (1, 0)}, "above 1"),
        ({"seq_length": 512}, "to hold a prompt"),
    ],
)
def test_a_bad_setting_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        GRPOConfig(**settings)
