"""The GRPO recipe's flags, and the trainer's arguments that they describe."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

from transformers import TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain.distributed.launching import tensor_parallel_layer
from hf_pretrain.files.resumable import OnChange, settings_that
from hf_pretrain.files.settings import Setting
from hf_pretrain.runs.arguments import Layer, Names, parse_arguments
from hf_pretrain.runs.rl.options import RLOptions, flag_from
from hf_pretrain.trainers.rl.grpo.config import GRPO_ON_CHANGE, GRPOConfig

_from_config = functools.partial(flag_from, GRPOConfig)

_DEFAULT_CONFIG = "grpo-tiny"
# The default preset is tuned for the digits, so a saved policy gets these instead. None removes the preset's value.
_OWN_POLICY_DEFAULTS = {
    "max_completion_length": None,
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 8,
    "per_device_eval_batch_size": 32,
    "lr_scheduler_type": "constant_with_warmup",
    **dict.fromkeys(["eval_steps", "save_steps"], 100),
    "logging_steps": 5,
}


@dataclass(kw_only=True)
class GRPOOptions(RLOptions):
    """Train a causal language model with GRPO or RLOO, on rewards such as whether its answer is right.

    Without --model_name_or_path it learns to name the largest of three digits, with the defaults shown here. With it,
    a step has 64 completions of up to 512 tokens, the run is one epoch, and the learning rate is chosen for the policy.
    """

    truncation_side: None = field(default=None, init=False)  # Not a flag here: a long prompt is skipped, never cut.
    chat: bool = HfArg(default=False, help="Give each text prompt to the policy as a user's message.")
    system_prompt: str | None = HfArg(default=None, help="Start chats that have none with this. It implies --chat.")
    answer_field: str = HfArg(default="answer", help="The column of right answers to reward, if no reward is named.")

    method: str = _from_config("method")
    num_generations: int | None = _from_config("num_generations")
    max_completion_length: int = _from_config("max_completion_length")
    temperature: float = _from_config("temperature")
    top_p: float = _from_config("top_p")
    top_k: int = _from_config("top_k")
    steps_per_generation: int | None = _from_config("steps_per_generation")
    generation_batch_size: int | None = _from_config("generation_batch_size")
    num_iterations: int = _from_config("num_iterations")
    num_generations_eval: int | None = _from_config("num_generations_eval")
    eval_temperature: float | None = _from_config("eval_temperature")
    scale_rewards: str = _from_config("scale_rewards")
    multi_objective_aggregation: str = _from_config("multi_objective_aggregation")
    normalize_advantages: bool = _from_config("normalize_advantages")
    reward_clip_range: list[float] | None = HfArg(default=None, help="In RLOO, the lowest and the highest reward.")
    loss_type: str = _from_config("loss_type")
    importance_sampling_level: str = _from_config("importance_sampling_level")
    epsilon: float = _from_config("epsilon")
    epsilon_high: float | None = _from_config("epsilon_high")
    delta: float | None = _from_config("delta")
    beta: float | None = _from_config("beta")
    use_bias_correction_kl: bool = _from_config("use_bias_correction_kl")
    mask_truncated_completions: bool = _from_config("mask_truncated_completions")

    num_layers_unfrozen: int = _from_config("num_layers_unfrozen")
    seq_length: int | None = _from_config("seq_length")
    stop_sequences: list[str] | None = HfArg(default=None, help=r"Texts that end a completion. \n is a new line.")
    tensor_parallel_size: int = HfArg(default=1, help="Split each layer over this many processes, with DeepSpeed.")

    help_groups: ClassVar[Mapping[str, Names]] = {
        "Task": ("answer_field", "chat", "system_prompt", "log_completions"),
        "GRPO": ("method", "num_generations", "max_completion_length", "temperature", "loss_type", "beta"),
        "": ("reward_fn", "reward_label"),
    }
    rate_factor = 1 / 15  # This gives a model of 7B the 1e-6 that is usual for GRPO.
    mutually_exclusive = (
        *RLOptions.mutually_exclusive,
        ("max_steps", "num_train_epochs"),
        ("steps_per_generation", "generation_batch_size"),
    )
    incidental = (*RLOptions.incidental, "chat", "system_prompt", "answer_field")  # The prompts' digest covers these.
    adjustable = tuple(settings_that(OnChange.APPLY, GRPO_ON_CHANGE))
    """For `Run`: the options whose new values apply when a run resumes."""

    def check(self) -> None:
        """Refuse invalid or conflicting options, and give a notice for each that has no effect."""
        self.grpo_config()
        super().check()
        if self.names_a_reward and "answer_field" in self.flags:
            self.notify_of_unused("the default reward", "answer_field")

    def grpo_config(self) -> GRPOConfig:
        """Return the trainer's `grpo_config`."""
        return GRPOConfig(**{each.name: getattr(self, each.name) for each in dataclasses.fields(GRPOConfig)})


Options = TypeVar("Options", bound=GRPOOptions)


def parse_grpo_arguments(
    options_class: type[Options], *, recipe: str, argv: Sequence[str] | None = None
) -> tuple[Options, TrainingArguments]:
    """Like `parse_arguments`, but a saved policy gets none of the defaults that were tuned for the digits."""

    def translate(chosen: Layer) -> dict[str, Setting]:
        defaults = dict(_OWN_POLICY_DEFAULTS) if chosen.get("model_name_or_path") else {}
        if defaults and not chosen.keys() & {"max_steps", "num_train_epochs"}:
            defaults["num_train_epochs"] = 1
        unset = {
            name: Setting(value, "the recipe's defaults") for name, value in defaults.items() if name not in chosen
        }
        return unset | tensor_parallel_layer(chosen)

    options, args = parse_arguments(
        options_class, recipe=recipe, default_config=_DEFAULT_CONFIG, argv=argv, translate=translate
    )
    if options.model_name_or_path and "learning_rate" not in options.chosen:
        options.inherited_rate = _DEFAULT_CONFIG  # `Run` then replaces the rate, even if a preset has named the policy.
    options.finish_parsing(args)
    return options, args
