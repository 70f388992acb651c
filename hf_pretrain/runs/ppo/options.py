"""The PPO recipe's flags, and the trainer's arguments that they describe."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from transformers import PreTrainedModel
from transformers.hf_argparser import HfArg

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.resumable import OnChange, settings_that
from hf_pretrain.runs.arguments import Names, RecipeOptions
from hf_pretrain.runs.lora import lora_config
from hf_pretrain.trainers.rl.ppo.config import PPO_ON_CHANGE, SAMPLING_OPTIONS, PPOConfig

if TYPE_CHECKING:
    from peft import LoraConfig

_CONFIG_FIELDS = {field.name: field for field in dataclasses.fields(PPOConfig) if field.name != "name"}


def _from_config(name: str) -> Any:
    """Declare a flag with the default and the help of `PPOConfig`'s field, which also checks its range."""
    return HfArg(default=_CONFIG_FIELDS[name].default, help=_CONFIG_FIELDS[name].metadata["help"])


@dataclass
class PPOOptions(RecipeOptions):
    """Train a causal language model with PPO. trlX's settings may come first, as JSON or as a file.

    Without --model_name_or_path it learns a random-walk task, with the defaults shown here. With it, the batch sizes
    and the response length default to trlX's, and the learning rate is chosen for the policy's size.
    """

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

    num_rounds: int | None = HfArg(default=None, help="Rounds of sampling and training: trlX's epochs.")
    num_rollouts: int = _from_config("num_rollouts")
    chunk_size: int = _from_config("chunk_size")
    ppo_epochs: int = _from_config("ppo_epochs")
    init_kl_coef: float = _from_config("init_kl_coef")
    target: float | None = _from_config("target")
    horizon: float = _from_config("horizon")
    gamma: float = _from_config("gamma")
    lam: float = _from_config("lam")
    cliprange: float = _from_config("cliprange")
    cliprange_value: float = _from_config("cliprange_value")
    cliprange_reward: float | None = _from_config("cliprange_reward")
    vf_coef: float = _from_config("vf_coef")
    scale_reward: str | None = _from_config("scale_reward")
    ref_mean: float | None = _from_config("ref_mean")
    ref_std: float | None = _from_config("ref_std")
    num_layers_unfrozen: int = _from_config("num_layers_unfrozen")
    num_value_layers_unfrozen: int = _from_config("num_value_layers_unfrozen")
    seq_length: int | None = _from_config("seq_length")
    stop_sequences: list[str] | None = HfArg(default=None, help=r"Texts that end a response. \n is a new line.")

    max_new_tokens: int | None = HfArg(default=None, help="Maximum number of tokens in a response.")
    min_new_tokens: int | None = HfArg(default=None, help="Minimum number of tokens in a response.")
    do_sample: bool = HfArg(default=True, help="Sample in evaluation. False decodes greedily. Training always samples.")
    temperature: float | None = HfArg(default=None, help="Sampling temperature. By default, 1.")
    top_k: int | None = HfArg(default=None, help="Sample from this many likeliest tokens. By default, from all.")
    top_p: float | None = HfArg(default=None, help="Sample from the likeliest tokens, up to this probability.")
    gen_kwargs: dict | str | None = HfArg(default=None, help="Sampling flags, such as top_p, as one JSON object.")
    gen_experience_kwargs: dict | str | None = HfArg(default=None, help="Sampling flags for training only, as JSON.")

    tensor_parallel_size: int = HfArg(default=1, help="Split each layer over this many processes, with DeepSpeed.")
    throughput: bool = HfArg(default=False, help="Only measure speed, with a random policy and a constant reward.")
    num_hidden_layers: int = HfArg(default=2, help="Layers in the random policy of --throughput.")
    hidden_size: int = HfArg(default=64, help="Hidden size of the random policy of --throughput.")
    num_attention_heads: int = HfArg(default=4, help="Attention heads in the random policy of --throughput.")
    vocab_size: int = HfArg(default=256, help="Vocabulary size for --throughput, if there is no --tokenizer_path.")
    num_prompts: int = HfArg(default=4096, help="Number of random prompts for --throughput, if there is no --prompts.")
    reward_layers: int = HfArg(default=1, help="Layers in the random reward model of --throughput.")
    reward_width: int = HfArg(default=64, help="Hidden size of the random reward model of --throughput.")

    architecture = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    positive = (
        *architecture,
        *("lora_alpha", "reward_batch_size", "num_rounds", "tensor_parallel_size"),
        *("num_prompts", "reward_layers", "reward_width"),
    )
    not_negative = ("lora_rank",)
    needs: ClassVar[Mapping[str, Names]] = {"target": ("horizon",)}
    evaluation = ("eval_prompts", "metric_fn")
    help_groups: ClassVar[Mapping[str, Names]] = {
        "Task": ("prompts", "eval_prompts", "reward_fn", "reward_model", "reward_label"),
        "PPO": ("num_rounds", "num_rollouts", "ppo_epochs", "init_kl_coef", "max_new_tokens", "temperature"),
        "Model": ("lora_rank", "num_layers_unfrozen"),
        "": ("cooldown_from",),
    }
    rate_factor = 1 / 3
    mutually_exclusive = ("num_rounds", "max_steps"), ("num_rounds", "num_train_epochs"), ("reward_fn", "reward_model")
    inputs = ("config", "tokenizer_path", "prompts", "eval_prompts", "reward_fn", "metric_fn", "reward_model")
    incidental = (
        *("inline_prompts", "encoding", "gen_kwargs", "num_rounds"),
        *("chunk_size", "park_reward_model", "reward_batch_size"),
    )
    adjustable = tuple(settings_that(OnChange.APPLY, PPO_ON_CHANGE))
    """For `Run`: the options whose new values apply when a run resumes."""

    def check(self) -> None:
        """Refuse invalid or conflicting options, and give a notice for each that has no effect."""
        self.ppo_config()
        if self.cooldown_from:
            raise InputError("PPO has no cooldown. Start from the checkpoint's policy with --model_name_or_path.")
        if self.reward_fn and self.reward_model:
            raise InputError("--reward_fn and --reward_model both name the reward. Give one of them.")
        if not self.lora_rank:
            self.notify_of_unused("--lora_rank", "lora_alpha", "lora_target_modules")
        if not (self.prompts or self.eval_prompts):
            self.notify_of_unused("--prompts", "prompt_field", "encoding")
        if self.prompts and "inline_prompts" in self.flags:
            notify_once("inline_prompts has no effect beside --prompts.")
        if not self.throughput:
            self.notify_of_unused("--throughput", "num_prompts", "reward_layers", "reward_width")
        if not (self.throughput or self.reward_model):
            names = ("reward_label", "reward_logits", "reward_batch_size", "park_reward_model")
            self.notify_of_unused("--reward_model", *names)

    def ppo_config(self) -> PPOConfig:
        """Return the trainer's `ppo_config`."""
        settings = {name: getattr(self, name) for name in _CONFIG_FIELDS if hasattr(self, name)}
        settings["gen_kwargs"] = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        if not self.do_sample:  # The flag is for evaluation. Training must sample.
            settings["gen_experience_kwargs"] = {"do_sample": True, **(settings["gen_experience_kwargs"] or {})}
        return PPOConfig(**settings)

    def peft_config(self, policy: PreTrainedModel) -> "LoraConfig | None":
        """Return the trainer's `peft_config`, or None without `--lora_rank`. Target names are checked on `policy`."""
        if not self.lora_rank:
            return None
        return lora_config(policy, self.lora_rank, self.lora_alpha, self.lora_target_modules)

    def notify_of_unused(self, needed: str, *names: str) -> None:
        """Give a notice for each of `names` that the user set, saying that it has no effect without `needed`."""
        for name in sorted(self.chosen.intersection(names)):
            notify_once(f"{name} has no effect without {needed}.")
