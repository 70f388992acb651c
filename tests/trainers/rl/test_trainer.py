"""PPOTrainer as users meet it: prompts, their functions, awkward samples, logs and evaluation."""

import copy
import math

import numpy as np
import pandas as pd
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PromptTuningConfig
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BertConfig, BertForMaskedLM, EarlyStoppingCallback, PreTrainedTokenizerFast

from hf_pretrain import InputError, PPOTrainer
from hf_pretrain.trainers.callbacks.curves import CURVES_NAME
from tests.trainers.decoders import assert_same_weights, logged
from tests.trainers.rl.plain import EOS, PROMPTS, TOKENIZER, Recorded, count_a, policy, ppo_trainer


@pytest.fixture
def args(arguments):
    return lambda **changes: arguments(**{"max_steps": 2, "per_device_train_batch_size": 4} | changes)


def favouring(token, strength, **changes):
    model = policy("phi", **changes)
    model.lm_head.bias.data[token] += strength
    return model


def test_the_reward_rises_and_the_logs_and_curves_show_it(args, tmp_path, capsys):
    settings = {"max_steps": 12, "per_device_train_batch_size": 32, "optim": "adamw_torch", "learning_rate": 0.02}
    evaluating = {"eval_strategy": "steps", "eval_steps": 12, "eval_on_start": True, "disable_tqdm": False}
    keywords = {"eval_dataset": PROMPTS * 4}
    ppo = ppo_trainer(policy(), args(**settings, **evaluating), trainer=keywords, num_rollouts=32, init_kl_coef=0.01)
    ppo.train()

    before, after = logged(ppo, "eval_reward")
    assert after > before + 2
    assert logged(ppo, "eval_kl")[0] < 1e-8 < 1 < logged(ppo, "eval_kl")[1]
    for phase in ("generate", "score", "reference", "update"):
        assert len(logged(ppo, f"{phase}_seconds")) == 12
        assert min(logged(ppo, f"{phase}_samples_per_second")) > max(logged(ppo, "samples_per_second")) / 1e3
    printed = capsys.readouterr()
    assert "Samples at step 12:\nprompt   output" in printed.out
    assert "reward" in printed.err and "KL" in printed.err
    assert (tmp_path / "run" / CURVES_NAME).stat().st_size > 10_000


# What the user's functions get


def test_trlx_keywords_and_metadata(args):
    rows, seen = [{"prompt": "ab", "answer": 1}, {"prompt": "c", "answer": 2, "note": "x"}], {}
    before = copy.deepcopy(rows)

    def reward(samples, prompts, outputs, **others):
        seen.update(others, prompts=prompts)
        assert samples == [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
        return torch.ones(len(samples), 1, requires_grad=True)

    ppo_trainer(policy(), args(), reward, rows).train()
    assert rows == before
    assert seen.keys() == {"prompts", "tokenizer", "answer", "note"}
    assert seen["tokenizer"] is TOKENIZER
    assert set(zip(seen["prompts"], seen["answer"], seen["note"], strict=True)) == {("ab", 1, None), ("c", 2, "x")}


def test_evaluation_scores_each_prompt_once_whatever_the_batch_size(args):
    def metrics(outputs, level):
        return {"length": list(map(len, outputs)), "count": len(outputs), "reward": np.array(level)}

    rows = Dataset.from_dict({"prompt": [*PROMPTS, "dd"], "level": [0, 1, 2, 3, 4]})
    small, large = (
        ppo_trainer(policy(), args(per_device_eval_batch_size=size), trainer={"metric_fn": metrics}).predict(rows)
        for size in (2, 8)
    )
    outputs = [row["output"] for row in small.predictions]
    assert outputs == [row["output"] for row in large.predictions]
    assert [row["prompt"] for row in small.predictions] == list(rows["prompt"])
    assert small.metrics["test_reward"] == pytest.approx(np.mean(count_a(outputs)))
    assert small.metrics["test_length"] == pytest.approx(np.mean(list(map(len, outputs))))
    assert (small.metrics["test_count"], small.metrics["test_metric_reward"]) == (5, 2)


def test_greedy_evaluation_is_the_models_own(args):
    settings = {"gen_kwargs": {"do_sample": False}, "gen_experience_kwargs": {"do_sample": True}}
    model = policy("gpt2", eos_token_id=[EOS, 2]).eval()
    for row in ppo_trainer(model, args(), **settings).predict(PROMPTS).predictions:
        ids = torch.tensor([TOKENIZER.encode(row["prompt"])])
        expected = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] :]
        assert row["output"] == TOKENIZER.decode(expected, skip_special_tokens=True).removesuffix("b")


def test_stop_sequences_end_the_response(args):
    seen = []

    def reward(outputs, output_ids, finished):
        seen.extend(zip(outputs, TOKENIZER.batch_decode(output_ids, skip_special_tokens=True), finished, strict=True))
        return count_a(outputs)

    sampling = {"max_new_tokens": 12, "min_new_tokens": 12, "temperature": 5.0}
    settings = {"stop_sequences": ["ab", "d"], "num_rollouts": 64, "gen_kwargs": sampling}
    ppo_trainer(favouring(TOKENIZER.encode("a")[0], 5), args(max_steps=1), reward, ["a"], **settings).train()
    for output, text, finished in seen:
        stop = next((stop for stop in ("ab", "d") if text.endswith(stop)), "")
        assert finished == bool(stop)
        assert "d" not in text[:-1] and "ab" not in text[:-1]
        assert output == (text.removesuffix(stop).rstrip() if stop else text)
    assert {text[-2:] for _, text, finished in seen if finished} > {"ab"}
    assert any(text.startswith("b") and len(text) > 1 for _, text, _ in seen)  # The prompt's "a" does not count.


def test_a_special_token_can_be_a_stop_sequence(args):
    ppo = ppo_trainer(favouring(TOKENIZER.unk_token_id, 50), args(), stop_sequences=[TOKENIZER.unk_token])
    assert ppo.evaluate(["a"])["eval_response_length"] == 1


def test_an_output_keeps_the_space_that_sentencepiece_would_drop(args):
    backend = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1}))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    keywords = {"processing_class": PreTrainedTokenizerFast(tokenizer_object=backend)}
    ppo = ppo_trainer(favouring(1, 50, eos_token_id=None), args(), trainer=keywords, gen_kwargs={"max_new_tokens": 2})
    assert ppo.predict(["one"]).predictions[0]["output"] == " two two"


def test_rewards_for_an_output_that_tokenizes_to_more_than_was_sampled(args, caplog):
    backend = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, merges=[]))
    backend.decoder = decoders.Fuse()
    keywords = {"processing_class": PreTrainedTokenizerFast(tokenizer_object=backend)}

    def train(reward):
        model = favouring(2, 50, eos_token_id=None)
        ppo_trainer(model, args(), reward, ["a"], keywords, gen_kwargs={"max_new_tokens": 2}).train()
        return model

    as_in_trlx = train(lambda outputs, tokenizer: [range(1, len(tokenizer.encode(each)) + 1) for each in outputs])
    assert_same_weights(as_in_trlx, train(lambda outputs: [[1, 2 + 3 + 4]] * 4), atol=0)
    assert "the last token gets the rest" in caplog.text
    with pytest.raises(InputError, match="gave 5 rewards for the 2 tokens"):
        train(lambda outputs: [[1] * 5] * 4)


def test_token_ids_need_no_tokenizer(args):
    reward = Recorded(lambda outputs: [output.count(1) for output in outputs])
    ppo_trainer(policy(), args(), reward, [{"input_ids": [3, 4]}], {"processing_class": None}).train()
    assert reward.calls[0][0][0] == [3, 4]


# Awkward samples


def test_an_eos_that_is_also_the_padding_is_read_and_trained(args):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.pad_token = tokenizer.eos_token
    model, ids = favouring(EOS, 5, pad_token_id=EOS), torch.tensor([[1, EOS, 2], [3, EOS, 4]])
    unmasked = model(ids, attention_mask=torch.ones_like(ids)).logits[:, -1].log_softmax(1)[:, EOS]
    rows = [{"input_ids": each} for each in ids.tolist()]
    reward, before = Recorded(lambda outputs: [1.0, 0.0]), model.lm_head.bias[EOS].item()
    settings = args(max_steps=1, per_device_train_batch_size=2)
    ppo = ppo_trainer(model, settings, reward, rows, {"processing_class": tokenizer}, num_rollouts=2)
    ppo.train()
    assert [response for _, response, _ in reward.calls[0]] == [[EOS], [EOS]]
    assert logged(ppo, "entropy") == pytest.approx([-unmasked.mean().item()], abs=1e-6)
    assert logged(ppo, "logprob_gap_max")[0] < 1e-6
    assert model.lm_head.bias[EOS].item() != before
    assert (logged(ppo, "empty_outputs"), logged(ppo, "response_length")) == ([2], [1])


@pytest.mark.parametrize("scale_reward", ["ref", "running", None])
@pytest.mark.parametrize(("batch", "tokens"), [(4, 6), (1, 1)])
def test_a_constant_reward_keeps_everything_finite(scale_reward, batch, tokens, args):
    settings = {"scale_reward": scale_reward, "num_rollouts": batch, "gen_kwargs": {"max_new_tokens": tokens}}
    model = policy()
    ppo = ppo_trainer(
        model, args(max_steps=4, per_device_train_batch_size=batch), lambda samples: [0.1] * batch, **settings
    )
    ppo.train()
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert all(math.isfinite(value) for entry in ppo.state.log_history for value in entry.values())
    assert set(logged(ppo, "reward_scale")) == {1}


def test_rewards_are_clipped_and_then_scaled(args):
    def train(rewards, **settings):
        model = policy()
        ppo_trainer(model, args(), lambda samples: rewards, **settings).train()
        return model

    std = np.std([2, -2, 1, 0], ddof=1)
    scaled = train([50, -7, 1, 0], cliprange_reward=2, scale_reward="running")
    assert_same_weights(scaled, train([2 / std, -2 / std, 1 / std, 0]))


@pytest.mark.parametrize(("side", "kept"), [("right", "abc"), ("left", "dea")])
def test_long_and_empty_prompts_are_handled_and_counted(side, kept, args, caplog):
    tokenizer, reward = copy.deepcopy(TOKENIZER), Recorded()
    tokenizer.truncation_side = side
    ppo = ppo_trainer(policy("gpt2", n_positions=9), args(), reward, ["abc dea", ""], {"processing_class": tokenizer})
    ppo.train()
    assert {prompt for prompt, _, _ in reward.calls[0]} == {kept, ""}
    assert logged(ppo, "truncated_prompts") == [2, 2]
    assert "1 of the 2 prompts in train_dataset are cut to 3 tokens" in caplog.text
    assert "1 of the 2 prompts in train_dataset are empty" in caplog.text


@pytest.mark.parametrize("name", ["gpt2", "rwkv", "baichuan2-7b"])
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16, torch.float16])
def test_in_low_precision_the_ratio_is_1_and_the_gap_is_logged(name, weights, args, caplog):
    settings = args(max_steps=1, bf16=weights == torch.float32, gradient_accumulation_steps=2)
    ppo = ppo_trainer(policy(name).to(weights), settings, num_rollouts=16, num_layers_unfrozen=1)
    assert ("Load the policy with dtype=torch.float32" in caplog.text) == (weights != torch.float32)
    # Models this small may round alike in both passes. Sampling's logits are those with three dimensions.
    head = ppo.model.get_output_embeddings()
    head.register_forward_hook(lambda _, __, logits: logits * 1.02 if logits.ndim == 3 else logits)
    ppo.train()
    assert (logged(ppo, "ratio"), logged(ppo, "kl"), logged(ppo, "approx_kl")) == ([1], [0], [0])
    assert 1e-3 < logged(ppo, "logprob_gap")[0] < logged(ppo, "logprob_gap_max")[0] < 0.2


def test_an_update_under_fp16_autocast_is_near_that_in_fp32(args):
    exact, mixed = (ppo_trainer(policy(), args(max_steps=1)) for _ in range(2))
    mixed.accelerator.autocast = lambda: torch.autocast("cpu", torch.float16)  # accelerate allows it only on a GPU.
    for ppo in (exact, mixed):
        ppo.train()
    assert (logged(mixed, "ratio"), logged(mixed, "kl")) == ([1], [0])
    assert logged(mixed, "grad_norm") != logged(exact, "grad_norm")
    assert_same_weights(mixed.model, exact.model, atol=1e-3)


# Trainer's own ways


def test_evaluating_does_not_disturb_training(args):
    alone = ppo_trainer(policy(), args(max_steps=3))
    alone.train()
    settings = args(max_steps=3, eval_strategy="steps", eval_steps=1)
    watched = ppo_trainer(policy(), settings, trainer={"eval_dataset": PROMPTS})
    watched.evaluate()
    watched.train()
    assert_same_weights(watched.model, alone.model, atol=0)


@pytest.mark.parametrize("metric", ["eval_reward", "reward/mean"])
def test_early_stopping(metric, args):
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    settings = args(max_steps=9, load_best_model_at_end=True, metric_for_best_model=metric, **each_step)
    keywords = {"eval_dataset": PROMPTS, "callbacks": [EarlyStoppingCallback(2)]}
    ppo = ppo_trainer(policy(), settings, lambda samples: [1] * len(samples), trainer=keywords)
    ppo.train()
    assert (ppo.state.global_step, ppo.state.best_global_step) == (3, 1)


def test_the_plateau_schedule_waits_for_the_reward_to_stop_rising(args):
    settings = args(max_steps=1, lr_scheduler_type="reduce_lr_on_plateau", eval_strategy="steps", eval_steps=1)
    ppo = ppo_trainer(policy(), settings, trainer={"eval_dataset": PROMPTS})
    ppo.train()
    assert (ppo.lr_scheduler.mode, ppo.lr_scheduler.best) == ("max", *logged(ppo, "eval_reward"))


def test_a_compiled_model_is_trained_as_it_was(args, caplog):
    model, compiled = policy(), torch.compile(policy(), backend="eager")
    for each in (model, compiled):
        ppo_trainer(each, args()).train()
    assert_same_weights(compiled._orig_mod, model, atol=0)
    assert "torch.compile is ignored" in caplog.text


def test_a_second_trainer_is_not_bound_by_the_first(args):
    def trained(model, **settings):
        weights = ppo_trainer(model, args(), **settings).model.named_parameters()
        return {name for name, weight in weights if weight.requires_grad}

    model, everything = policy(), trained(policy())
    model.model.embed_tokens.requires_grad_(False)
    assert trained(model, num_layers_unfrozen=1) < trained(model) == everything - {"model.embed_tokens.weight"}
    adapted = trained(model, trainer={"peft_config": LoraConfig(r=2, target_modules="all-linear")})
    assert not [name for name in adapted if "ppo_value_head" in name and "lora" in name]


def test_an_epoch_is_a_pass_over_the_prompts(args, tmp_path):
    prompts, reward = ["a" * length for length in range(1, 9)], Recorded()
    settings = args(max_steps=-1, num_train_epochs=2, save_strategy="epoch", eval_strategy="epoch")
    ppo = ppo_trainer(policy(), settings, reward, prompts, {"eval_dataset": ["b"]})
    ppo.train()
    seen = [prompt for call in reward.calls for prompt, _, _ in call if prompt != "b"]
    assert sorted(seen[:8]) == sorted(seen[8:]) == prompts and seen[:8] != seen[8:]
    assert [(entry["step"], entry["epoch"]) for entry in ppo.state.log_history if "eval_kl" in entry] == [
        (4, 1),
        (8, 2),
    ]
    assert {path.name for path in (tmp_path / "run").glob("checkpoint-*")} == {"checkpoint-4", "checkpoint-8"}


def test_model_init_and_a_users_optimizer(args):
    expected, model = ppo_trainer(policy(), args()), policy()
    optimizers = torch.optim.SGD(model.parameters(), 0.1), None
    built = ppo_trainer(None, args(), trainer={"model_init": lambda: policy()})
    for ppo in (expected, built, ppo_trainer(model, args(), trainer={"optimizers": optimizers})):
        ppo.train()
        assert_same_weights(ppo.model, expected.model, atol=0)


# Mistakes


def fails_on_cc(prompts):
    return [1 / (prompt != "cc") for prompt in prompts]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda prompts: [math.nan if each == "cc" else 0 for each in prompts], r"gave nan for .* prompt 2 \('cc' \+"),
        (lambda prompts: [[0, -math.inf] if each == "cc" else [0] for each in prompts], "gave -inf for .* prompt 2"),
        (lambda prompts: [None if each == "cc" else 0 for each in prompts], "gave None for .* prompt 2"),
        (lambda prompts: [[0] * 9 if each == "cc" else [] for each in prompts], "gave 9 rewards for the .* prompt 2"),
        (lambda samples: [1, 2, 3], "gave 3 rewards for 4 samples. None is left for the sample of prompt"),
        (lambda samples: 1.0, "must give a list of rewards"),
        (fails_on_cc, r"raised ZeroDivisionError .*test_trainer.py, line \d+, on the sample of prompt 2 \('cc'"),
        (lambda sample: [], "needs sample, .* Did you mean samples"),
        ("sentiment", "must be a function"),
    ],
)
def test_a_bad_reward_function_is_named_with_its_sample(reward, message, args):
    with pytest.raises(InputError, match=message):
        ppo_trainer(policy(), args(), reward).train()


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([], "holds no prompts"),
        ("abc", "is a str"),
        ({"a", "b"}, "is a set"),
        (pd.DataFrame({"prompt": ["a"]}), "is a DataFrame"),
        ([{"input_ids": [0.5]}], "whole numbers"),
        ([{"promt": "a"}], r"train_dataset\[0\] has no column named prompt"),
        (["a", None], r"train_dataset\[1\]: the prompt must be a string"),
        ([{"input_ids": [99]}], "has token 99"),
        ([{"prompt": "a", "outputs": 1}], "has a column outputs"),
    ],
)
def test_bad_prompts(prompts, message, args):
    with pytest.raises(InputError, match=message):
        ppo_trainer(policy(), args(), prompts=prompts).train()


def test_what_cannot_work_is_refused(args):
    with pytest.raises(InputError, match="not a causal LM"):
        ppo_trainer(policy("rwkv").rwkv, args())
    with pytest.raises(InputError, match="not a causal LM"):
        ppo_trainer(BertForMaskedLM(BertConfig(vocab_size=9, hidden_size=12, num_hidden_layers=0)), args())
    with pytest.raises(InputError, match="virtual tokens"):
        tuning = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ppo_trainer(policy(), args(), trainer={"peft_config": tuning})
    with pytest.raises(InputError, match="no room for a prompt"):
        ppo_trainer(policy("gpt2"), args(), gen_kwargs={"max_new_tokens": 32}).train()
    with pytest.raises(InputError, match="logits are not finite"):
        ppo_trainer(favouring(1, math.nan), args()).train()


@pytest.mark.parametrize(
    ("metric_fn", "message"),
    [
        (lambda samples: [1] * 4, "must return a dictionary"),
        (lambda samples: {"size": [1]}, "gave 1 values of size for 4 samples"),
        (lambda samples: {"words": samples}, "values of words must be numbers"),
    ],
)
def test_a_bad_metric_function(metric_fn, message, args):
    with pytest.raises(InputError, match=message):
        ppo_trainer(policy(), args(), trainer={"metric_fn": metric_fn}).evaluate(PROMPTS)


def test_arguments_that_do_not_go_together_are_refused(args):
    lora, no_tokenizer, model = {"peft_config": LoraConfig(r=2)}, {"processing_class": None}, policy()
    optimizers = {"optimizers": (torch.optim.SGD(model.parameters(), 0.1), None)}
    mistakes = {
        "must be a PPOConfig": lambda: PPOTrainer(policy(), args(), reward_fn=count_a, ppo_config={}),
        "model is a str": lambda: ppo_trainer("gpt2", args()),
        "Did you mean ppo_config": lambda: PPOTrainer(policy(), args(), reward_fn=count_a, ppo_confg=None),
        "made before the adapter": lambda: ppo_trainer(model, args(), trainer=lora | optimizers),
        "has an adapter already": lambda: ppo_trainer(model, args(), trainer=lora),
        "None of the policy's weights": lambda: ppo_trainer(policy().requires_grad_(False), args()),
        "stop_sequences needs a": lambda: ppo_trainer(policy(), args(), trainer=no_tokenizer, stop_sequences=["a"]),
        "is text, which needs a": lambda: ppo_trainer(policy(), args(), trainer=no_tokenizer).train(),
        "needs a train_dataset": lambda: ppo_trainer(policy(), args(), prompts=None).train(),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(InputError, match=message):
            mistake()


def test_what_is_ignored_or_adjusted_is_said(args, caplog):
    keywords = {"peft_config": LoraConfig(r=2), "compute_metrics": dict}
    settings = {"num_layers_unfrozen": 1, "num_rollouts": 5, "gen_kwargs": {"top_k": 3}, "init_kl_coef": 0, "target": 6}
    ppo_trainer(policy(), args(max_steps=1, torch_compile=True), trainer=keywords, **settings).train()
    assert "torch_compile is ignored" in caplog.text and "target has no effect" in caplog.text
    for notice in ("num_layers_unfrozen is ignored", "compute_metrics is ignored", "raised to 8", "biases the KL"):
        assert notice in caplog.text
