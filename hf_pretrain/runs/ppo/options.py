"""The PPO recipe's flags, and the trainer's arguments that they describe."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from transformers.hf_argparser import HfArg

from hf_pretrain.files.resumable import OnChange, settings_that
from hf_pretrain.runs.arguments import Names
from hf_pretrain.runs.rl.options import RLOptions, flag_from
from hf_pretrain.trainers.rl.ppo.config import PPO_ON_CHANGE, SAMPLING_OPTIONS, PPOConfig

_from_config = functools.partial(flag_from, PPOConfig)
_NO_SCALING = ("false", "no", "off", "none", "null")  # A flag or a file gives False and None as text.


@dataclass
class PPOOptions(RLOptions):
    """Train a causal language model with PPO. trlX's settings may come first, as JSON or as a file.

    Without --model_name_or_path it learns a random-walk task, with the defaults shown here. With it, the batch sizes
    and the response length default to trlX's, and the learning rate is chosen for the policy's size.
    """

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
    positive = (*RLOptions.positive, *architecture, "num_rounds", "num_prompts", "reward_layers", "reward_width")
    needs: ClassVar[Mapping[str, Names]] = {"target": ("horizon",)}
    help_groups: ClassVar[Mapping[str, Names]] = {
        "PPO": ("num_rounds", "num_rollouts", "ppo_epochs", "init_kl_coef", "max_new_tokens", "temperature"),
    }
    rate_factor = 1 / 3
    mutually_exclusive = (
        *RLOptions.mutually_exclusive,
        ("num_rounds", "max_steps"),
        ("num_rounds", "num_train_epochs"),
    )
    incidental = (*RLOptions.incidental, "gen_kwargs", "num_rounds", "chunk_size")
    adjustable = tuple(settings_that(OnChange.APPLY, PPO_ON_CHANGE))
    """For `Run`: the options whose new values apply when a run resumes."""

    def check(self) -> None:
        """Refuse invalid or conflicting options, and give a notice for each that has no effect."""
        self.ppo_config()
        super().check()
        if not self.throughput:
            self.notify_of_unused("--throughput", "num_prompts", "reward_layers", "reward_width")

    @property
    def _runs_a_reward_model(self) -> bool:
        return bool(self.throughput or self.reward_model)

    def ppo_config(self) -> PPOConfig:
        """Return the trainer's `ppo_config`."""
        settings = {
            each.name: getattr(self, each.name) for each in dataclasses.fields(PPOConfig) if each.name != "name"
        }
        if str(self.scale_reward).lower() in _NO_SCALING:
            settings["scale_reward"] = None
        settings["gen_kwargs"] = {name: getattr(self, name) for name in SAMPLING_OPTIONS}
        if not self.do_sample:  # The flag is for evaluation. Training must sample.
            settings["gen_experience_kwargs"] = {"do_sample": True, **(settings["gen_experience_kwargs"] or {})}
        return PPOConfig(**settings)
