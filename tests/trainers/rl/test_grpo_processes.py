"""GRPO on two real CPU processes under each engine, against its plain statement on one.

With ALL_CASES=1 in the environment, each engine also runs its further cases, which take a few minutes.
"""

import os

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_pretrain.trainers.callbacks.curves import TrainingCurves
from tests.launch import launch, launched_arguments
from tests.trainers.decoders import logged
from tests.trainers.rl.plain import policy
from tests.trainers.rl.plain_grpo import VARIANTS, PlainGRPO, Rounds, batches_of, grpo_trainer, patchy

pytest.importorskip("deepspeed")

SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
ENGINES = {"ddp": {}, "fsdp": {"fsdp": True}}
ENGINES |= {name: {"deepspeed": name} for name in ("zero1", "zero2", "zero3", "tensor_parallel")}
# The groups of "cc" have equal rewards. So in the first round, one process has nothing to train on.
PROMPTS = ["cc", "cc", "a", "abc dea", "e d b", "cc", "bd", "d"]
# (variant, policy, groups in a round). Two processes must split one of three groups.
CASES = {
    "ddp": (
        [("rloo", "llama", 3), ("dapo", "llama", 4)],
        [*((each, "rwkv7", 4) for each in VARIANTS), ("gspo", "lora", 4)],
    ),
    "fsdp": ([("dapo", "lora", 4)], [("grpo", "llama", 4), ("rloo", "rwkv7", 4), ("dapo", "rwkv", 4)]),
    "tensor_parallel": ([], [("grpo", "llama", 4), ("rloo", "qwen2", 3), ("dapo", "llama", 4)]),
    "zero1": ([], [("grpo", "llama", 4), ("dapo", "lora", 4)]),
    "zero2": ([("grpo", "llama", 4)], [("dapo", "rwkv", 4)]),
    "zero3": (
        [("dapo", "llama", 4)],
        [("rloo", "llama", 4), ("gspo", "lora", 4), ("dapo", "rwkv", 4), ("grpo", "rwkv7", 4)],
    ),
}
FIGURES = ("loss", "grad_norm", "reward", "frac_reward_zero_std", "kl", "clip_ratio/region_mean", "eval_reward")


def new_trainer(folder, run, engine, case, rounds, **changes):
    variant, name, groups = case
    replicas = 1 if engine in (None, "tensor_parallel") else 2
    settings = {"max_steps": 3, "save_steps": 1, "logging_steps": 1, "train_sampling_strategy": "sequential"}
    settings |= SGD | batches_of(2, 2 * groups // replicas) | ENGINES.get(engine, {})
    args = launched_arguments(
        folder / run, eval_strategy="steps", eval_steps=3, per_device_eval_batch_size=4, **settings
    )
    model = AutoModelForCausalLM.from_pretrained(folder / name)
    keywords = {"eval_dataset": ["a", "dd"], "peft_config": adapter() if name == "lora" else None}
    changes = (
        {"reward_weights": [1, 1], "num_generations_eval": 3, "max_completion_length": 4} | VARIANTS[variant] | changes
    )
    trainer = grpo_trainer(model, args, [patchy, rounds], PROMPTS, keywords, **changes)
    trainer.remove_callback(TrainingCurves)
    return trainer


def adapter():
    return LoraConfig(r=2, lora_alpha=16, target_modules=["q_proj", "v_proj"])


def finish(trainer, checkpoint=None):
    trainer.train(checkpoint and str(checkpoint))
    if hasattr(trainer.model, "peft_config"):
        trainer.merge_adapter()
    trainer.save_model()
    return {name: logged(trainer, name) for name in FIGURES}


def train_and_resume(folder, engine, cases):
    results = []
    for index, case in enumerate(cases):
        rounds, checkpoint = Rounds(), folder / f"two-{index}/checkpoint-1"
        results.append((finish(new_trainer(folder, f"two-{index}", engine, case, rounds)), rounds.seen))
        finish(new_trainer(folder, f"resumed-{index}", engine, case, Rounds()), checkpoint)
        if case[:2] == ("grpo", "llama") and engine != "ddp":  # The shards hold a reference that is no longer wanted.
            without_kl = finish(new_trainer(folder, "changed", engine, case, Rounds(), beta=0.0), checkpoint)
            assert len(without_kl["loss"]) == 3
    return results


def cases_of(engine):
    usual, further = CASES[engine]
    return usual + further if os.environ.get("ALL_CASES") else usual


@pytest.mark.parametrize("engine", list(filter(cases_of, CASES)))
def test_equals_one_process_and_resumes_inside_a_sampled_batch(engine, tmp_path):
    cases = cases_of(engine)
    for _, name, _ in cases:
        policy("llama" if name == "lora" else name).save_pretrained(tmp_path / name)
    first, second = launch(train_and_resume, tmp_path, engine, cases)
    for index, (case, (figures, seen), (_, seen_by_second)) in enumerate(zip(cases, first, second, strict=True)):
        weights = load_file(tmp_path / f"two-{index}/model.safetensors")
        torch.testing.assert_close(load_file(tmp_path / f"resumed-{index}/model.safetensors"), weights, atol=0, rtol=0)

        rounds = Rounds()
        expected = finish(new_trainer(tmp_path, f"one-{index}", None, case, rounds))
        # The same completions, in two halves. Of two tensor-parallel processes, only the first scores.
        assert seen[0] + ([] if engine == "tensor_parallel" else seen_by_second[0]) == rounds.seen[0]
        torch.testing.assert_close(
            figures, expected, atol=1e-5, rtol=1e-4, msg=lambda text, case=case: f"{case}: {text}"
        )
        torch.testing.assert_close(weights, load_file(tmp_path / f"one-{index}/model.safetensors"), atol=1e-5, rtol=0)
        if engine == "ddp" and case[1] != "lora":  # The other engines equal the same single process.
            trainer = new_trainer(tmp_path, "plain", None, case, rounds)
            plain = PlainGRPO(trainer.model, trainer.grpo_config, [patchy])
            for samples in rounds.seen[:-2]:  # The last two are the evaluation's.
                plain.train_round(samples)
            assert figures["loss"] == pytest.approx([log["loss"] for log in plain.logs[:3]], abs=1e-5)
