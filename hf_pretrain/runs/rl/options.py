"""The flags that name a policy, its prompts and its rewards."""

import itertools
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from transformers import PreTrainedModel, TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain.distributed.launching import settle_tensor_parallel_size
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.limits import parse_json
from hf_pretrain.runs.arguments import Names, RecipeOptions
from hf_pretrain.runs.lora import lora_config
from hf_pretrain.runs.presets import OptionPairs
from hf_pretrain.trainers.rl.config import INCIDENTAL, RLConfig

if TYPE_CHECKING:
    from peft import LoraConfig

_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\": "\\"}
_REWARDS = ("reward_fn", "reward_funcs", "reward_model")


def flag_from(config_class: type[RLConfig], name: str, **options: Any) -> Any:
    """Declare a flag with the default and the help of the config's field, which also checks its range."""
    declared = config_class.__dataclass_fields__[name]
    return HfArg(default=declared.default, help=declared.metadata["help"], **options)


@dataclass
class RLOptions(RecipeOptions):
    """The options that PPO and GRPO share."""

    model_name_or_path: str | None = HfArg(default=None, help="The policy: any saved causal language model.")
    tokenizer_path: str | None = HfArg(default=None, help="A tokenizer file, folder or Hub name, if not the policy's.")
    lora_rank: int = HfArg(default=0, help="Train only LoRA adapters of this rank. 0 turns LoRA off.")
    lora_alpha: float | None = HfArg(default=None, help="Scale LoRA adapters by this over the rank. By default, 8.")
    lora_target_modules: list[str] | None = HfArg(default=None, help="Layers for LoRA. By default, all linear ones.")

    prompts: list[str] | None = HfArg(default=None, help="Training prompts: files, folders, globs or Hub datasets.")
    inline_prompts: list[str] | None = HfArg(default=None, help="Training prompts as text, if there is no --prompts.")
    eval_prompts: list[str] | None = HfArg(default=None, help="Held-out prompts. By default, some training ones.")
    prompt_field: str | None = HfArg(default=None, help="The field or column with the prompt, if not `prompt`.")
    encoding: str | None = HfArg(default=None, help="Encoding of prompt files not in UTF-8 or UTF-16, such as cp1252.")
    truncation_side: Literal["left", "right"] | None = HfArg(default=None, help="The end to cut from a long prompt.")

    reward_fn: str | None = HfArg(default=None, help="The reward function, as module:function or file.py:function.")
    metric_fn: str | None = HfArg(default=None, help="A function for more evaluation metrics, as file.py:function.")
    reward_model: str | None = HfArg(default=None, help="Folder or Hub name of a classifier to use as the reward.")
    reward_label: str | None = HfArg(default=None, help="Name or index of the --reward_model label to reward.")
    reward_logits: bool = HfArg(default=False, help="Reward the --reward_model label's logit, not its probability.")
    reward_batch_size: int = HfArg(default=32, help="Samples that the reward model reads at once.")
    park_reward_model: bool = HfArg(default=False, help="Keep the reward model on the CPU between uses.")

    reward_funcs: list[str] | None = HfArg(
        default=None, kw_only=True, help="Rewards to add up, each as file.py:function, module:function or a classifier."
    )
    reward_weights: list[float] | None = HfArg(default=None, kw_only=True, help="A weight for each of the rewards.")
    chat_template_kwargs: dict | str | None = HfArg(
        default=None, kw_only=True, help="Keywords for the chat template, as a JSON object."
    )
    keep_stop_sequences: bool = flag_from(RLConfig, "keep_stop_sequences", kw_only=True)
    log_completions: bool = flag_from(RLConfig, "log_completions", kw_only=True)
    compile_sampling: bool = flag_from(RLConfig, "compile_sampling", kw_only=True)
    cuda_graphs: bool = flag_from(RLConfig, "cuda_graphs", kw_only=True)
    use_transformers_continuous_batching: bool = flag_from(
        RLConfig, "use_transformers_continuous_batching", kw_only=True
    )

    if TYPE_CHECKING:  # Each subclass declares these flags, since PPO's have fixed positions among its own.
        stop_sequences: list[str] | None = None
        tensor_parallel_size: int = 1

    positive: ClassVar[Names] = ("lora_alpha", "reward_batch_size", "tensor_parallel_size")
    not_negative = ("lora_rank",)
    evaluation = ("eval_prompts", "metric_fn")
    help_groups: ClassVar[Mapping[str, Names]] = {
        "Task": ("prompts", "eval_prompts", "reward_fn", "reward_funcs", "reward_model", "reward_label"),
        "Model": ("lora_rank", "num_layers_unfrozen"),
        "": ("cooldown_from",),
    }
    mutually_exclusive: ClassVar[OptionPairs] = tuple(itertools.combinations(_REWARDS, 2))
    inputs = ("config", "tokenizer_path", "prompts", "eval_prompts", "metric_fn", *_REWARDS)
    incidental: ClassVar[Names] = ("inline_prompts", "encoding", "park_reward_model", "reward_batch_size", *INCIDENTAL)

    @property
    def names_a_reward(self) -> bool:
        return any(getattr(self, name) for name in _REWARDS)

    def finish_parsing(self, args: TrainingArguments) -> None:
        """Convert the values that argparse leaves as text, check the options, and settle the tensor-parallel size."""
        self.chat_template_kwargs = as_mapping("chat_template_kwargs", self.chat_template_kwargs) or None
        self.stop_sequences = self.stop_sequences and list(map(_unescaped, self.stop_sequences))
        self.check()
        requested = self.tensor_parallel_size if "tensor_parallel_size" in self.chosen else None
        self.tensor_parallel_size = settle_tensor_parallel_size(args, requested)

    def check(self) -> None:
        """Refuse conflicting options, and give a notice for each that has no effect."""
        if self.cooldown_from:
            raise InputError(
                "This recipe has no cooldown. Start from the checkpoint's policy with --model_name_or_path."
            )
        if len(named := [f"--{name}" for name in _REWARDS if getattr(self, name)]) > 1:
            raise InputError(
                f"{named[0]} and {named[1]} both name the reward. Give one of them, or list all in --reward_funcs."
            )
        if not self.lora_rank:
            self.notify_of_unused("--lora_rank", "lora_alpha", "lora_target_modules")
        if not (self.prompts or self.eval_prompts):
            self.notify_of_unused("--prompts", "prompt_field", "encoding")
        if self.prompts and "inline_prompts" in self.flags:
            notify_once("inline_prompts has no effect beside --prompts.")
        if not self._runs_a_reward_model:
            names = ("reward_label", "reward_logits", "reward_batch_size", "park_reward_model")
            self.notify_of_unused("--reward_model", *names)

    @property
    def _runs_a_reward_model(self) -> bool:
        return bool(self.reward_model)

    def peft_config(self, policy: PreTrainedModel) -> "LoraConfig | None":
        """Return the trainer's `peft_config`, or None without `--lora_rank`. Target names are checked on `policy`."""
        if not self.lora_rank:
            return None
        return lora_config(policy, self.lora_rank, self.lora_alpha, self.lora_target_modules)

    def notify_of_unused(self, needed: str, *names: str) -> None:
        """Give a notice for each of `names` that the user set, saying that it has no effect without `needed`."""
        for name in sorted(self.chosen.intersection(names)):
            notify_once(f"{name} has no effect without {needed}.")


def as_mapping(name: str, value: Any) -> dict[str, Any]:
    """Return an option's value as a dictionary. It may be JSON text, a dictionary already, or None."""
    try:
        mapping = parse_json(value, name) if isinstance(value, str) else value or {}
    except json.JSONDecodeError:
        mapping = None
    if not isinstance(mapping, dict):
        raise InputError(f"""{name} is {value!r}, but must be a JSON object, such as '{{"temperature": 0.7}}'.""")
    return mapping


def _unescaped(text: str) -> str:
    """Expand the backslash escapes that a shell leaves as typed. As stop sequences they would never match."""
    return re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), text)
