"""One PPO iteration, against TRL 1.12, the last release with PPO.

Both sides get the same prompts and the same reward model, and neither stops at EOS.
"""

import os
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainingArguments,
)

from benchmarks.harness.matmuls import LIMIT, Matmul, attention, multiply_alone, trained
from benchmarks.harness.race import race
from benchmarks.harness.report import Headline, Report
from benchmarks.harness.settings import Settings, install_peer, real_data
from benchmarks.harness.training import OURS, Training, plain_and_compiled
from benchmarks.harness.turns import Side

TRL_VERSION = "1.12.0"
TRL, POLICY, PROMPTS = "TRL 1.12", "distilbert/distilgpt2", "prompts/prompts_train.txt"
EPOCHS, KL_COEFFICIENT, LEARNING_RATE = 4, 0.05, 3e-6
PROMPT_TOKENS, UNFROZEN = 6, 2
STAND_INS = [
    f"{subject} {verb}"
    for subject in ("The first film", "The new script", "The lead actor", "The final scene")
    for verb in ("seemed to me", "was at times", "is far more", "turns out to")
]


@dataclass(frozen=True)
class Task:
    folder: str
    prompts: list[str]
    """Of one length, so that neither side pads."""
    new_tokens: int

    @classmethod
    def of(cls, settings: Settings) -> "Task":
        """Saves the policy, so that no side waits for the Hub."""
        tokenizer = AutoTokenizer.from_pretrained(POLICY)
        if settings.quick:
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(POLICY, n_embd=24, n_layer=3))
        else:
            model = AutoModelForCausalLM.from_pretrained(POLICY)
        for part in model, tokenizer:
            part.save_pretrained(settings.scratch / "policy")
        lines = path.read_text(encoding="utf-8").splitlines() if (path := real_data(PROMPTS)) else STAND_INS
        prompts = [line for line in lines if len(tokenizer.encode(line)) == PROMPT_TOKENS]
        count, new_tokens = (2, 3) if settings.quick else (16, 32)
        return cls(str(settings.scratch / "policy"), prompts[:count], new_tokens)

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer = AutoTokenizer.from_pretrained(self.folder, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        return tokenizer

    def policy(self) -> PreTrainedModel:
        return AutoModelForCausalLM.from_pretrained(self.folder)

    def scorer(self) -> PreTrainedModel:
        """TRL needs a reward model with the policy's tokenizer. A new head takes as long as a trained one."""
        return AutoModelForSequenceClassification.from_pretrained(self.folder, num_labels=1)


def ours(task: Task, unfrozen: int | None, keywords: dict[str, Any]) -> Trainer:
    from hf_pretrain import PPOConfig, PPOTrainer, classifier_reward

    config = PPOConfig(
        num_rollouts=len(task.prompts),
        ppo_epochs=EPOCHS,
        init_kl_coef=KL_COEFFICIENT,
        num_layers_unfrozen=unfrozen or -1,
        gen_kwargs={"min_new_tokens": task.new_tokens, "max_new_tokens": task.new_tokens},
    )
    return PPOTrainer(
        model=task.policy(),
        args=TrainingArguments(per_device_train_batch_size=len(task.prompts), learning_rate=LEARNING_RATE, **keywords),
        train_dataset=task.prompts,
        processing_class=task.tokenizer(),
        reward_fn=classifier_reward(task.scorer(), tokenizer=task.tokenizer()),
        ppo_config=config,
    )


def trl(task: Task, unfrozen: int | None, keywords: dict[str, Any]) -> Trainer:
    sys.path.insert(0, str(install_peer("trl", TRL_VERSION)))
    from trl.experimental import ppo

    # It makes an Accelerator of its own, which these arguments do not reach.
    os.environ["ACCELERATE_MIXED_PRECISION"] = "bf16" if keywords["bf16"] else "no"
    os.environ["ACCELERATE_DYNAMO_BACKEND"] = keywords.get("torch_compile_backend", "no")
    tokenizer, policy, critic = task.tokenizer(), task.policy(), task.scorer()
    if unfrozen:  # TRL has no such option, but its users can do this.
        for trunk in policy.transformer, critic.transformer:
            torch.nn.ModuleList([trunk.wte, trunk.wpe, *trunk.h[:-unfrozen]]).requires_grad_(False)
    args = ppo.PPOConfig(
        total_episodes=keywords.pop("max_steps") * len(task.prompts),
        per_device_train_batch_size=len(task.prompts),
        learning_rate=LEARNING_RATE,
        num_ppo_epochs=EPOCHS,
        kl_coef=KL_COEFFICIENT,
        response_length=task.new_tokens,
        temperature=1.0,
        num_sample_generations=0,
        gradient_checkpointing=False,
        **keywords,
    )
    assert not args.activation_checkpointing
    prompts = Dataset.from_dict({"input_ids": tokenizer(task.prompts)["input_ids"]})
    models = {"model": policy, "ref_model": None, "reward_model": task.scorer(), "value_model": critic}
    return ppo.PPOTrainer(args, tokenizer, **models, train_dataset=prompts, eval_dataset=prompts)


def matmuls(task: Task, unfrozen: int | None) -> list[Matmul]:
    """Sampling, one pass of the reward model, one of the reference's own layers, and the epochs."""
    config = AutoConfig.from_pretrained(task.folder)
    width, heads, layers, batch, new = config.n_embd, config.n_head, config.n_layer, len(task.prompts), task.new_tokens
    length, top = PROMPT_TOKENS + new - 1, unfrozen or layers

    def linear(rows: int, count: int) -> list[Matmul]:
        widening = [Matmul(rows, width, factor * width, count) for factor in (3, 1, 4)]
        return [*widening, Matmul(rows, 4 * width, width, count)]

    def attending(count: int) -> list[Matmul]:
        return attention(length, length, width // heads, batch * heads, count, causal=True)

    def blocks(count: int) -> list[Matmul]:
        return linear(batch * length, count) + attending(count)

    sampling = linear(batch * PROMPT_TOKENS, layers) + linear(batch, (new - 1) * layers) + attending(layers)
    sampling += [Matmul(batch, width, config.vocab_size, new), Matmul(batch, width, 2 * width, new)]
    scoring = [*blocks(layers + top), Matmul(batch * new, width, config.vocab_size)]
    epochs = trained([*blocks(EPOCHS * top), Matmul(batch * new, width, 2 * width, EPOCHS)])
    # The output layer is tied to the embeddings, and frozen with them.
    output = Matmul(batch * new, width, config.vocab_size, EPOCHS).with_gradients(of_weight=not unfrozen)
    return sampling + scoring + epochs + output


def sides(settings: Settings, task: Task | None = None, unfrozen: int | None = None) -> dict[str, Side]:
    task = task or Task.of(settings)
    return {
        OURS: Training(partial(ours, task, unfrozen), settings, steps_per_lap=EPOCHS),
        **plain_and_compiled({TRL: Training(partial(trl, task, unfrozen), settings)}),
        LIMIT: partial(multiply_alone, matmuls(task, unfrozen), settings),
    }


def compare(settings: Settings) -> Report:
    task = Task.of(settings)
    full = race(sides(settings, task), settings, seconds=120, lap="iteration")
    winners = {name: side for name, side in sides(settings, task, UNFROZEN).items() if name in full.results}
    frozen = race(winners, settings, seconds=120, lap="iteration")
    results = full.results | {f"{name}, {UNFROZEN} layers": side for name, side in frozen.results.items()}

    policy = "a tiny random GPT-2" if settings.quick else "distilgpt2"
    work = f"{len(task.prompts)} responses of {task.new_tokens} tokens, {EPOCHS} epochs, {settings.precision}"
    data = "the first words of film reviews (Pang and Lee 2004)" if real_data(PROMPTS) else "made-up stand-ins"
    against_default = full.results[full.peer].median / frozen.results[OURS].median
    paragraphs = [
        f"The policy is {policy}: {work}. The prompts are {data}. With all layers training:",
        *full.paragraphs,
        f"With the top {UNFROZEN} training, hf_pretrain has **{against_default:.1f}x** the speed of TRL above, which "
        "has no such option. With the same layers frozen by hand in TRL's policy and critic:",
        *frozen.paragraphs,
    ]
    headline = Headline("PPO", f"{policy}, {work}", [OURS, full.peer], "TRL also trains a separate critic.")
    return Report(paragraphs, results, headline)
