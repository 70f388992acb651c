"""The PPO recipe's options, and the trainer's settings that they stand for."""

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torch import nn
from transformers import PreTrainedModel
from transformers.hf_argparser import HfArg
from transformers.pytorch_utils import Conv1D

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.legacy.trlx import SAMPLING_OPTIONS
from hf_pretrain.trainers.rl.ppo.config import PPOConfig

if TYPE_CHECKING:
    from peft import LoraConfig

_ADAPTABLE = (nn.Linear, nn.Embedding, nn.Conv1d, Conv1D)


@dataclass
class PPOOptions(RecipeOptions):
    """Train a causal language model with PPO. trlX's settings may come first, as JSON or as a file.

    With no policy it learns random walks, with the defaults shown here. With one, it starts from trlX's batch sizes,
    rate and lengths.
    """

    model_name_or_path: str | None = HfArg(default=None, help="The policy: any saved causal language model.")
    tokenizer_path: str | None = HfArg(default=None, help="A tokenizer's file, folder or Hub name, or the policy's.")
    lora_rank: int = HfArg(default=0, help="Train only LoRA adapters of this rank. 0 for none.")
    lora_alpha: float | None = HfArg(default=None, help="Adapters are scaled by this over the rank. By default, 8.")
    lora_target_modules: list[str] | None = HfArg(default=None, help="Layers to adapt. By default, all linear ones.")

    prompts: list[str] | None = HfArg(default=None, help="Files, folders, globs, datasets folders or Hub names.")
    inline_prompts: list[str] | None = HfArg(default=None, help="The prompts themselves, if there is no --prompts.")
    eval_prompts: list[str] | None = HfArg(default=None, help="Held-out prompts. By default, some training ones.")
    prompt_field: str | None = HfArg(default=None, help="The field or column with the prompt, if not `prompt`.")
    encoding: str | None = HfArg(default=None, help="For text that is neither UTF-8 nor UTF-16, such as cp1252.")
    truncation_side: Literal["left", "right"] | None = HfArg(default=None, help="The end that a long prompt loses.")

    reward_fn: str | None = HfArg(default=None, help="The reward, as module:function or file.py:function.")
    metric_fn: str | None = HfArg(default=None, help="More figures for evaluation, named likewise.")
    reward_model: str | None = HfArg(default=None, help="Or the reward, as a sequence classifier's folder or Hub name.")
    reward_label: str | None = HfArg(default=None, help="The name or index of its label to reward.")
    reward_logits: bool = HfArg(default=False, help="Reward that label's logit, not its probability.")
    reward_batch_size: int = HfArg(default=32, help="Samples that the reward model reads at once.")
    park_reward_model: bool = HfArg(default=False, help="Keep it on the CPU between uses.")

    num_rounds: int | None = HfArg(default=None, help="Rounds of sampling and training: trlX's epochs.")
    num_rollouts: int = HfArg(default=PPOConfig.num_rollouts, help="Responses that a process samples in a round.")
    chunk_size: int = HfArg(default=PPOConfig.chunk_size, help="Responses that it samples at once.")
    ppo_epochs: int = HfArg(default=PPOConfig.ppo_epochs, help="Passes over a round's responses.")
    init_kl_coef: float = HfArg(default=PPOConfig.init_kl_coef, help="Weight of the KL penalty.")
    target: float | None = HfArg(default=None, help="Adapt that weight, to reach this KL per response.")
    horizon: float = HfArg(default=PPOConfig.horizon, help="The samples over which it adapts.")
    gamma: float = HfArg(default=PPOConfig.gamma, help="Discount per token.")
    lam: float = HfArg(default=PPOConfig.lam, help="GAE's lambda.")
    cliprange: float = HfArg(default=PPOConfig.cliprange, help="How far the probability ratio may move from 1.")
    cliprange_value: float = HfArg(default=PPOConfig.cliprange_value, help="How far a value may move.")
    cliprange_reward: float | None = HfArg(default=PPOConfig.cliprange_reward, help="The largest reward. 0 for any.")
    vf_coef: float = HfArg(default=PPOConfig.vf_coef, help="Weight of the value loss.")
    scale_reward: str | None = HfArg(default=None, help="Divide rewards by a deviation: ref, running or none.")
    ref_mean: float | None = HfArg(default=None, help="Never subtracted, here as in trlX.")
    ref_std: float | None = HfArg(default=None, help="The deviation for `ref`. By default, the first round's.")
    num_layers_unfrozen: int = HfArg(default=-1, help="Train only this many top layers. -1 for the whole model.")
    num_value_layers_unfrozen: int = HfArg(default=0, help="Must be 0.")
    seq_length: int | None = HfArg(default=None, help="Tokens in a prompt and its response. By default, the context.")
    stop_sequences: list[str] | None = HfArg(default=None, help=r"Texts that end a response. \n is a new line.")

    max_new_tokens: int | None = HfArg(default=None, help="The longest response.")
    min_new_tokens: int | None = HfArg(default=None, help="The shortest.")
    do_sample: bool = HfArg(default=True, help="False evaluates greedily. Training always samples.")
    temperature: float | None = HfArg(default=None, help="Of sampling. By default, 1.")
    top_k: int | None = HfArg(default=None, help="Sample from this many likeliest tokens. By default, from all.")
    top_p: float | None = HfArg(default=None, help="Sample from the likeliest tokens, up to this probability.")
    gen_kwargs: dict | str | None = HfArg(default=None, help="Any of the six options above, as JSON.")
    gen_experience_kwargs: dict | str | None = HfArg(default=None, help="Those that differ in training, as JSON.")

    tensor_parallel_size: int = HfArg(default=1, help="Processes that share each layer, through DeepSpeed.")
    throughput: bool = HfArg(default=False, help="Only measure speed, with a random policy and a constant reward.")
    num_hidden_layers: int = HfArg(default=2, help="Layers of that policy.")
    hidden_size: int = HfArg(default=64, help="Its width.")
    num_attention_heads: int = HfArg(default=4, help="Its heads.")
    vocab_size: int = HfArg(default=256, help="Its tokens, if there is no --tokenizer_path.")
    num_prompts: int = HfArg(default=4096, help="Random prompts, if there is no --prompts.")
    reward_layers: int = HfArg(default=1, help="Layers of the causal LM that is timed, if there is no --reward_model.")
    reward_width: int = HfArg(default=64, help="Its width.")

    architecture = ("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size")
    positive = (
        *architecture,
        *("lora_alpha", "reward_batch_size", "num_rounds", "tensor_parallel_size"),
        *("num_prompts", "reward_layers", "reward_width"),
    )
    not_negative = ("lora_rank",)
    inputs = (
        *RecipeOptions.inputs,
        *("tokenizer_path", "prompts", "eval_prompts", "reward_fn", "metric_fn", "reward_model"),
    )
    incidental = (
        *("inline_prompts", "encoding", "gen_kwargs", "num_rounds"),
        *("chunk_size", "park_reward_model", "reward_batch_size"),
    )
    adjustable = (
        *(field.name for field in dataclasses.fields(PPOConfig) if field.name != "num_layers_unfrozen"),
        *SAMPLING_OPTIONS,
    )

    def check(self) -> None:
        """Refuses options that contradict each other, and names those without effect, before anything is loaded."""
        self.ppo_config()
        if self.reward_fn and self.reward_model:
            raise InputError("--reward_fn and --reward_model both name the reward. Give one of them.")
        if not self.lora_rank:
            self.notify_of_unused("--lora_rank", "lora_alpha", "lora_target_modules")
        if not self.throughput:
            self.notify_of_unused("--throughput", "num_prompts", "reward_layers", "reward_width")
        if not (self.throughput or self.reward_model):
            names = ("reward_label", "reward_logits", "reward_batch_size", "park_reward_model")
            self.notify_of_unused("--reward_model", *names)

    def ppo_config(self) -> PPOConfig:
        settings = {
            field.name: getattr(self, field.name) for field in dataclasses.fields(PPOConfig) if field.name != "name"
        }
        settings["gen_kwargs"] = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        if not self.do_sample:
            settings["gen_experience_kwargs"] = {"do_sample": True, **(settings["gen_experience_kwargs"] or {})}
        return PPOConfig(**settings)

    def peft_config(self, policy: PreTrainedModel) -> "LoraConfig | None":
        if not self.lora_rank:
            return None
        from peft import LoraConfig

        layers = {name: layer for name, layer in policy.named_modules() if isinstance(layer, _ADAPTABLE)}
        targets = [target for target in self.lora_target_modules or () if target != "all-linear"]
        for target in targets:  # peft passes over a wrong name if another is right.
            if not any(f".{name}".endswith(f".{target}") for name in layers):
                names = ", ".join(sorted({name.rpartition(".")[2] for name in layers}))
                raise InputError(f"--lora_target_modules: the policy has no layer {target}. It has {names}.")
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_rank,
            lora_alpha=self.lora_alpha or 8,
            target_modules=targets or "all-linear",
            fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        )

    def notify_of_unused(self, needed: str, *names: str) -> None:
        for name in sorted(self.chosen.intersection(names)):
            notify_once(f"{name} has no effect without {needed}.")
