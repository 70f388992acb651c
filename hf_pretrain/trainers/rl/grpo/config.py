"""The settings of GRPO and RLOO, with TRL's names and defaults."""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

from transformers import TrainingArguments

from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.files.resumable import OnChange
from hf_pretrain.trainers.rl.config import INCIDENTAL, RLConfig, setting

_DEFAULTS = {"grpo": {"num_generations": 8, "beta": 0.0}, "rloo": {"num_generations": 2, "beta": 0.05}}
_ONLY_IN = {
    "grpo": (
        *("loss_type", "scale_rewards", "multi_objective_aggregation"),
        *("importance_sampling_level", "use_bias_correction_kl", "delta"),
    ),
    "rloo": ("normalize_advantages", "reward_clip_range"),
}
_ELSEWHERE = {
    "max_prompt_length": "Set seq_length, which covers the prompt and the completion.",
    "shuffle_dataset": "Set train_sampling_strategy in TrainingArguments.",
    "disable_dropout": "Dropout is always off.",
    "use_vllm": "For another engine, pass a sampler to GRPOTrainer.",
    "model_init_kwargs": "Give them to from_pretrained.",
    "generation_kwargs": "Sampling takes temperature, top_p, top_k and stop_sequences.",
    "num_completions_to_print": "log_completions writes them all to a file.",
}


@dataclass(kw_only=True)
class GRPOConfig(RLConfig):
    """The settings of `GRPOTrainer`. A round samples groups of completions, and trains on them `num_iterations` times.

    Batch sizes, here and in `TrainingArguments`, count completions. Most fields are described by their help below, or
    in `RLConfig`. The other:

    Args:
        reward_clip_range: In RLOO, clip each reward to this (lowest, highest).
    """

    method: str = setting("grpo", "The baseline: the group's mean (grpo) or the others' (rloo).", tuple(_DEFAULTS))

    num_generations: int | None = setting(None, "Completions of each prompt. By default 8, or 2 in RLOO.", at_least=2)
    max_completion_length: int = setting(512, "Most tokens in a completion.", at_least=1)
    temperature: float = setting(1.0, "Sampling temperature.", above=0)
    top_p: float = setting(1.0, "Sample among the likeliest tokens that hold this probability.", above=0, at_most=1)
    top_k: int = setting(0, "Sample among this many likeliest tokens. 0 for all.", at_least=0)
    steps_per_generation: int | None = setting(
        None, "Micro-batches that are sampled at once. By default, gradient_accumulation_steps.", at_least=1
    )
    generation_batch_size: int | None = setting(
        None, "Completions that all processes sample at once, in place of steps_per_generation.", at_least=1
    )
    num_iterations: int = setting(1, "Training passes over each sampled batch.", at_least=1)
    num_generations_eval: int | None = setting(
        None, "Completions of each prompt in evaluation. By default num_generations, or 1 if greedy.", at_least=1
    )
    eval_temperature: float | None = setting(None, "Temperature in evaluation. 0 is greedy.", at_least=0)

    scale_rewards: str = setting(
        "group", "Divide advantages by the deviation of the group or the batch, or by none.", ("group", "batch", "none")
    )
    multi_objective_aggregation: str = setting(
        "sum_then_normalize",
        "Add the functions' rewards up first (sum_then_normalize), or standardize each first (normalize_then_sum).",
        ("sum_then_normalize", "normalize_then_sum"),
    )
    normalize_advantages: bool = setting(False, "In RLOO, standardize the advantages over the sampled batch.")
    reward_clip_range: tuple[float, float] | None = None

    loss_type: str = setting(
        "dapo",
        "Average over all tokens (dapo), over each completion first (grpo), or over max_completion_length (dr_grpo).",
        ("dapo", "grpo", "dr_grpo"),
    )
    importance_sampling_level: str = setting(
        "token", "Take a probability ratio for each token, or for each sequence.", ("token", "sequence")
    )
    epsilon: float = setting(0.2, "Clip the probability ratio at 1 minus this.", at_least=0)
    epsilon_high: float | None = setting(None, "Clip the ratio at 1 plus this. By default, epsilon.", at_least=0)
    delta: float | None = setting(None, "Also cap the ratio at this where the advantage is negative.", above=1)
    beta: float | None = setting(None, "Weight of the KL penalty. By default 0, or 0.05 in RLOO.", at_least=0)
    use_bias_correction_kl: bool = setting(True, "Weight each token's KL by its probability ratio.")
    mask_truncated_completions: bool = setting(False, "Leave completions that never ended out of the loss.")

    def __new__(cls, *positional: Any, **settings: Any) -> Self:
        """Refuse unknown keywords with their cures. TRL's class of this name also takes all of `TrainingArguments`'."""
        known = [each.name for each in fields(cls)]
        unknown = [name for name in settings if name not in known]
        arguments = [name for name in unknown if name in TrainingArguments.__dataclass_fields__]
        faults = ["GRPOConfig takes only keywords. Give the output folder to TrainingArguments."] if positional else []
        if arguments:
            faults.append(f"Move {', '.join(arguments)} from GRPOConfig to TrainingArguments.")
        for name in unknown:
            if name not in arguments:
                cure = f" {_ELSEWHERE[name]}" if name in _ELSEWHERE else did_you_mean(name, known)
                faults.append(f"GRPOConfig has no setting {name}.{cure}")
        if faults:
            raise InputError(" ".join(faults))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):  # As older versions of TRL have it.
            self.scale_rewards = "group" if self.scale_rewards else "none"
        self.top_k = self.top_k or 0
        super().__post_init__()

    def _check_method(self) -> None:
        for name, default in _DEFAULTS[self.method].items():
            if getattr(self, name) is None:
                setattr(self, name, default)
        if self.steps_per_generation and self.generation_batch_size:
            raise InputError("steps_per_generation and generation_batch_size set the same size. Give only one.")
        if (limits := self.reward_clip_range) is not None:
            if not (isinstance(limits, list | tuple) and len(limits) == 2):
                raise InputError(f"reward_clip_range must be a pair (lowest, highest), not {limits!r}.")
            check_range("reward_clip_range's lowest", limits[0], float)
            check_range("reward_clip_range's highest", limits[1], float, above=limits[0])
        for name in self.unused:
            if getattr(self, name) != getattr(GRPOConfig, name):
                notify_once(f'{name} is ignored with method="{self.method}".')
        if self.multi_objective_aggregation == "normalize_then_sum" and self.scale_rewards != "group":
            notify_once("scale_rewards is ignored: normalize_then_sum scales by the group, and then by the batch.")

    @property
    def unused(self) -> tuple[str, ...]:
        """The settings that only the other method has."""
        return _ONLY_IN["rloo" if self.method == "grpo" else "grpo"]

    @property
    def needs_reference(self) -> bool:
        return bool(self.beta)

    @property
    def has_kl_in_loss(self) -> bool:
        """RLOO subtracts the KL from the reward instead."""
        return self.needs_reference and self.method == "grpo"

    @property
    def has_one_ratio(self) -> bool:
        """Whether a completion has one probability ratio, in place of one for each token."""
        return self.method == "rloo" or self.importance_sampling_level == "sequence"

    @property
    def averages_each_completion(self) -> bool:
        """Whether every completion weighs the same in the loss, however long it is."""
        return self.method == "rloo" or self.loss_type == "grpo"

    def sampling(self, training: bool) -> dict[str, Any]:
        temperature = self.temperature if training or self.eval_temperature is None else self.eval_temperature
        cuts = {"top_k": self.top_k, "top_p": self.top_p}
        return {"max_new_tokens": self.max_completion_length, "temperature": temperature, **cuts}

    def group_size(self, training: bool = True) -> int:
        """Return the completions of each prompt, in training or in evaluation."""
        assert self.num_generations is not None
        if training:
            return self.num_generations
        return self.num_generations_eval or (1 if self.eval_temperature == 0 else self.num_generations)

    def round_size(self, batch_size: int, accumulation_steps: int, replicas: int = 1) -> int:
        """Return the completions that each replica samples in a round. They fill whole steps and whole groups."""
        step_size = batch_size * accumulation_steps
        asked = batch_size * (self.steps_per_generation or accumulation_steps)
        total = self.generation_batch_size or asked * replicas
        unit = math.lcm(step_size * replicas, self.group_size())
        size = math.ceil(total / unit) * unit
        if size != total:
            notify_once(
                f"A sampled batch is raised from {total} completions to {size}, to fill groups of {self.group_size()} "
                f"and optimizer steps of {step_size * replicas}."
            )
        return size // replicas

    def steps_per_round(self, batch_size: int, accumulation_steps: int, replicas: int = 1) -> int:
        """Return the optimizer steps in a round."""
        size = self.round_size(batch_size, accumulation_steps, replicas)
        return self.num_iterations * size // (batch_size * accumulation_steps)


# GRPO's rows of the table in `files/resumable.py`.
GRPO_ON_CHANGE = {
    **{each.name: OnChange.APPLY for each in fields(GRPOConfig) if each.name not in INCIDENTAL},
    "num_layers_unfrozen": OnChange.REFUSE,
}
