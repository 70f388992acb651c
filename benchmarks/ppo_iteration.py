"""One PPO iteration in fp32, against TRL 1.12, the last release with PPO: 16 responses of 32 tokens, and 4 epochs.

python -m benchmarks.ppo_iteration

Both sides get the same prompts and the same reward model, and neither stops at EOS. TRL trains a separate critic as
large as the policy, where hf_pretrain trains a value head. The first run installs TRL into build/, and nowhere else.
"""

import argparse
import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.steps import in_new_process, resident_bytes
from benchmarks.timing import Timing, describe_machine, markdown_table
from hf_pretrain import PPOConfig, PPOTrainer, classifier_reward

TRL_VERSION = "1.12.0"
TRL_FOLDER = Path(__file__).parents[1] / "build" / f"trl-{TRL_VERSION}"
EPOCHS, KL_COEFFICIENT = 4, 0.05
# Six tokens each for GPT-2, so that neither side pads.
PROMPTS = [
    f"{subject} {verb}"
    for subject in ("The first film", "The new script", "The lead actor", "The final scene")
    for verb in ("seemed to me", "was at times", "is far more", "turns out to")
]
Build = Callable[[argparse.Namespace, dict[str, Any]], tuple[Trainer, int]]


def tokenizer_of(name: str) -> PreTrainedTokenizerBase:
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def scorer(name: str) -> PreTrainedModel:
    """TRL needs a reward model with the policy's tokenizer. A new head takes as long as a trained one."""
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=1)


def ours(options: argparse.Namespace, settings: dict[str, Any], unfrozen: int = -1) -> tuple[Trainer, int]:
    tokenizer = tokenizer_of(options.policy)
    config = PPOConfig(
        num_rollouts=len(PROMPTS),
        ppo_epochs=EPOCHS,
        init_kl_coef=KL_COEFFICIENT,
        num_layers_unfrozen=unfrozen,
        gen_kwargs={"min_new_tokens": options.new_tokens, "max_new_tokens": options.new_tokens},
    )
    trainer = PPOTrainer(
        model=AutoModelForCausalLM.from_pretrained(options.policy),
        args=TrainingArguments(**settings, max_steps=(options.iterations + 1) * EPOCHS, logging_steps=EPOCHS),
        train_dataset=PROMPTS,
        processing_class=tokenizer,
        reward_fn=classifier_reward(scorer(options.policy), tokenizer=tokenizer),
        ppo_config=config,
    )
    return trainer, EPOCHS


def trl(options: argparse.Namespace, settings: dict[str, Any], unfrozen: int = -1) -> tuple[Trainer, int]:
    sys.path.insert(0, str(TRL_FOLDER))
    from trl.experimental import ppo

    tokenizer = tokenizer_of(options.policy)
    policy, critic = AutoModelForCausalLM.from_pretrained(options.policy), scorer(options.policy)
    if unfrozen > 0:  # TRL has no such option, but its users can do this.
        for trunk in policy.transformer, critic.transformer:
            torch.nn.ModuleList([trunk.wte, trunk.wpe, *trunk.h[:-unfrozen]]).requires_grad_(False)
    args = ppo.PPOConfig(
        **settings,
        total_episodes=(options.iterations + 1) * len(PROMPTS),
        num_ppo_epochs=EPOCHS,
        kl_coef=KL_COEFFICIENT,
        response_length=options.new_tokens,
        temperature=1.0,
        num_sample_generations=0,
        gradient_checkpointing=False,
    )
    assert not args.activation_checkpointing
    prompts = Dataset.from_dict({"input_ids": tokenizer(PROMPTS)["input_ids"]})
    models = {"model": policy, "ref_model": None, "reward_model": scorer(options.policy), "value_model": critic}
    return ppo.PPOTrainer(args, tokenizer, **models, train_dataset=prompts, eval_dataset=prompts), 1


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.perf_counter())
        self.peak = resident_bytes(peak=True)


def measure(build: Build, options: argparse.Namespace) -> tuple[list[float], int]:
    """From one iteration's end to the next, so the first, which warms up, does not count."""
    with tempfile.TemporaryDirectory() as folder:
        torch.manual_seed(0)
        settings = {"output_dir": folder, "use_cpu": True, "bf16": False, "save_strategy": "no", "disable_tqdm": True}
        settings |= {"per_device_train_batch_size": len(PROMPTS), "learning_rate": 3e-6, "report_to": "none"}
        trainer, steps = build(options, settings)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock := Clock())
        trainer.train()
    return [end - start for start, end in itertools.pairwise(clock.ends[steps - 1 :: steps])], clock.peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--policy", default="distilbert/distilgpt2", help="A GPT-2 of more than two layers.")
    parser.add_argument("--new_tokens", type=int, default=32)
    parser.add_argument("--iterations", type=int, default=3, help="How many are timed, after one that warms up.")
    options = parser.parse_args()
    if not (TRL_FOLDER / "trl").is_dir():
        install = ["install", "--quiet", "--no-deps", "--target", str(TRL_FOLDER), f"trl=={TRL_VERSION}"]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1", TRANSFORMERS_VERBOSITY="error")

    rows, medians = [], {}
    for unfrozen, (name, build) in itertools.product((-1, 2), {"hf_pretrain": ours, "TRL": trl}.items()):
        seconds, peak = in_new_process(measure, functools.partial(build, unfrozen=unfrozen), options)
        medians[name, unfrozen] = statistics.median(seconds)
        timing = Timing(medians[name, unfrozen], min(seconds), max(seconds))
        rows.append((name, "all" if unfrozen < 0 else unfrozen, timing, f"{peak / 2**20:,.0f} MiB"))
    print(f"\n{describe_machine(['torch', 'transformers'])}, trl {TRL_VERSION}\n")
    print(markdown_table(["", "layers trained", "iteration", "peak memory"], rows), end="\n\n")
    print(f"All layers: {medians['TRL', -1] / medians['hf_pretrain', -1]:.2f}x as fast as TRL.")
    print(
        f"Two layers: {medians['TRL', -1] / medians['hf_pretrain', 2]:.2f}x as fast as TRL, which has no such option, "
        f"and {medians['TRL', 2] / medians['hf_pretrain', 2]:.2f}x as fast as TRL with the same layers frozen by hand."
    )
    print("TRL trains a separate critic as large as the policy. Here a value head shares the policy's layers.")


if __name__ == "__main__":
    main()
