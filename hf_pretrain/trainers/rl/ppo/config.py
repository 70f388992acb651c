"""PPO's settings, with trlX's names and defaults. The recipe's flags take their defaults and help from here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.files.resumable import OnChange
from hf_pretrain.trainers.rl.config import INCIDENTAL, RLConfig, setting

_SAMPLING = {"max_new_tokens": 40, "min_new_tokens": 0, "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
SAMPLING_OPTIONS = tuple(_SAMPLING)
_WITHOUT_EFFECT = {
    "eos_token_id": "responses end at the EOS of the tokenizer and of the model's generation_config",
    "pad_token_id": "masks come from lengths",
    "use_cache": "sampling always uses the model's cache",
}
_NO_SCALING = (None, False, "none", "ignored")


@dataclass(kw_only=True)
class PPOConfig(RLConfig):
    """The settings of `PPOTrainer`. A round samples `num_rollouts` responses, and trains on them `ppo_epochs` times.

    Most fields are described by their help below, or in `RLConfig`. The others:

    Args:
        gen_kwargs: Any of `max_new_tokens`, `min_new_tokens`, `do_sample`, `temperature`, `top_k` and `top_p`.
        gen_experience_kwargs: Overrides `gen_kwargs` in training. Evaluation does not use it.
    """

    name: str = "PPOConfig"
    num_rollouts: int = setting(128, "Responses that each process samples in a round.", at_least=1)
    chunk_size: int = setting(128, "Most responses that a process samples and scores at once.", at_least=1)
    ppo_epochs: int = setting(4, "Training passes over each round's responses.", at_least=1)
    init_kl_coef: float = setting(0.001, "Initial weight of the per-token KL penalty.", at_least=0)
    target: float | None = setting(None, "Adapt the KL penalty's weight to reach this KL per response.", at_least=0)
    horizon: float = setting(10000, "Samples over which the KL penalty's weight adapts to `target`.", at_least=1)
    gamma: float = setting(1.0, "Discount factor per token.", at_least=0, at_most=1)
    lam: float = setting(0.95, "Lambda of generalized advantage estimation.", at_least=0, at_most=1)
    cliprange: float = setting(0.2, "Clip the policy's probability ratio to within this of 1.", at_least=0)
    cliprange_value: float = setting(0.2, "Clip each value to within this of its value at sampling.", at_least=0)
    vf_coef: float = setting(1.0, "Weight of the value loss.", at_least=0)
    scale_reward: str | None = setting(None, "Divide rewards by a standard deviation: running, ref or none.")
    ref_mean: float | None = setting(None, "A reward mean, accepted for trlX's files. As in trlX, it is never used.")
    ref_std: float | None = setting(None, "Divisor for scale_reward=ref. By default, the first round's.", at_least=0)
    cliprange_reward: float | None = setting(10.0, "Clip rewards to plus or minus this. 0 for none.", at_least=0)
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    gen_experience_kwargs: dict[str, Any] | None = None
    num_value_layers_unfrozen: int = setting(0, "Transformer layers of the critic's own. Only 0 is supported.")

    def _check_method(self) -> None:
        if self.target == 0:
            raise InputError("target must be above 0. Use None for a fixed KL coefficient.")
        if self.num_value_layers_unfrozen != 0:
            raise InputError("num_value_layers_unfrozen must be 0: the value head reads the policy's own last layer.")

        if self.scale_reward in _NO_SCALING:
            self.scale_reward = None
        elif self.scale_reward not in ("ref", "running"):
            raise InputError(f'scale_reward must be "ref", "running" or None, not {self.scale_reward!r}.')

        self.gen_kwargs = _merged("gen_kwargs", _SAMPLING, self.gen_kwargs)
        training = self.training_gen_kwargs
        if not (training["do_sample"] and training["temperature"] > 0):
            raise InputError(
                "PPO learns from sampled responses. To evaluate greedily, keep do_sample=False in gen_kwargs and set "
                "do_sample=True, with a temperature above 0, in gen_experience_kwargs."
            )

    def sampling(self, training: bool) -> dict[str, Any]:
        return self.training_gen_kwargs if training else self.gen_kwargs

    @property
    def needs_reference(self) -> bool:
        return bool(self.init_kl_coef)

    @property
    def training_gen_kwargs(self) -> dict[str, Any]:
        """The sampling settings for training: `gen_kwargs`, overridden by `gen_experience_kwargs`."""
        return _merged("gen_experience_kwargs", self.gen_kwargs, self.gen_experience_kwargs or {})

    def steps_per_round(self, batch_size: int) -> int:
        """Return the optimizer steps in a round.

        Args:
            batch_size: Rollouts in one process's step: `per_device_train_batch_size` x `gradient_accumulation_steps`.
        """
        return self.ppo_epochs * math.ceil(self.num_rollouts / batch_size)


# PPO's rows of the table in `files/resumable.py`. `chunk_size` has none, because it only affects speed.
PPO_ON_CHANGE = {
    **{each.name: OnChange.APPLY for each in fields(PPOConfig) if each.name not in ("chunk_size", *INCIDENTAL)},
    **dict.fromkeys(SAMPLING_OPTIONS, OnChange.APPLY),
    "num_layers_unfrozen": OnChange.REFUSE,
}


def _merged(name: str, defaults: Mapping[str, Any], changes: Any) -> dict[str, Any]:
    """Return the sampling settings `defaults` with `changes` applied, after checking their names and ranges."""
    if not isinstance(changes, Mapping):
        raise InputError(f"{name} must be a dictionary, not {changes!r}.")
    for key in changes:
        if key in _WITHOUT_EFFECT:
            notify_once(f"{name}.{key} has no effect: {_WITHOUT_EFFECT[key]}.")
        elif key not in defaults:
            hint = did_you_mean(str(key), defaults) or f" It takes {', '.join(defaults)}."
            raise InputError(f"{name} has no setting {key!r}.{hint}")
    merged = {key: default if changes.get(key) is None else changes[key] for key, default in defaults.items()}
    check_range(f"{name}.max_new_tokens", merged["max_new_tokens"], int, at_least=1)
    check_range(f"{name}.min_new_tokens", merged["min_new_tokens"], int, at_least=0, at_most=merged["max_new_tokens"])
    check_range(f"{name}.temperature", merged["temperature"], float, at_least=0)
    check_range(f"{name}.top_k", merged["top_k"], float, at_least=0)  # trlX's examples write it as 0.0.
    check_range(f"{name}.top_p", merged["top_p"], float, at_least=0, at_most=1)
    if not isinstance(merged["do_sample"], bool):
        raise InputError(f"{name}.do_sample must be true or false, not {merged['do_sample']!r}.")
    return merged | {"top_k": int(merged["top_k"])}
