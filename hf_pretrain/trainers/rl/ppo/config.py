"""PPO's settings, under trlX's names and with its defaults."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from hf_pretrain.errors import InputError, did_you_mean, notify_once

_SAMPLING = {"max_new_tokens": 40, "min_new_tokens": 0, "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0}
_WITHOUT_EFFECT = {
    "eos_token_id": "responses end at the EOS of the tokenizer and of the model's generation_config",
    "pad_token_id": "masks come from lengths",
    "use_cache": "sampling always uses the model's cache",
}
_NO_SCALING = (None, False, "none", "ignored")


@dataclass(kw_only=True)
class PPOConfig:
    """A round samples `num_rollouts` responses in each process, and then trains on them `ppo_epochs` times.

    Args:
        chunk_size: The most responses that a process samples and scores at once.
        init_kl_coef: The weight of the per-token KL penalty.
        target: The KL per response that the weight adapts to reach, over about `horizon` samples. None fixes it.
        scale_reward: Divide rewards by a standard deviation: that of all so far ("running"), or `ref_std` ("ref").
        ref_mean: Never subtracted, here as in trlX.
        ref_std: By default that of the first round.
        cliprange_reward: Rewards are clipped to plus or minus this before scaling. None or 0 turns it off.
        gen_kwargs: Any of `max_new_tokens`, `min_new_tokens`, `do_sample`, `temperature`, `top_k` and `top_p`.
        gen_experience_kwargs: What differs from `gen_kwargs` in training. Evaluation does not use it.
        num_layers_unfrozen: Train only this many of the top layers. -1 trains the whole model.
        seq_length: Prompts are cut to this, less `max_new_tokens`. By default it is the model's context.
        stop_sequences: A response ends with the token that completes one of these.
    """

    name: str = "PPOConfig"
    num_rollouts: int = 128
    chunk_size: int = 128
    ppo_epochs: int = 4
    init_kl_coef: float = 0.001
    target: float | None = None
    horizon: float = 10000
    gamma: float = 1.0
    lam: float = 0.95
    cliprange: float = 0.2
    cliprange_value: float = 0.2
    vf_coef: float = 1.0
    scale_reward: str | None = None
    ref_mean: float | None = None
    ref_std: float | None = None
    cliprange_reward: float | None = 10.0
    gen_kwargs: dict[str, Any] = field(default_factory=dict)
    gen_experience_kwargs: dict[str, Any] | None = None
    num_value_layers_unfrozen: int = 0
    num_layers_unfrozen: int = -1
    seq_length: int | None = None
    stop_sequences: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("num_rollouts", "chunk_size", "ppo_epochs"):
            _require(name, getattr(self, name), Integral, 1)
        for name in ("init_kl_coef", "cliprange", "cliprange_value", "vf_coef"):
            _require(name, getattr(self, name), Real, 0)
        for name in ("gamma", "lam"):
            _require(name, getattr(self, name), Real, 0, 1)
        _require("horizon", self.horizon, Real, 1)
        _require("num_layers_unfrozen", self.num_layers_unfrozen, Integral, -1)
        for name, lowest in {"target": 0, "ref_std": 0, "cliprange_reward": 0, "ref_mean": -math.inf}.items():
            if getattr(self, name) is not None:
                _require(name, getattr(self, name), Real, lowest)
        if self.target == 0:
            raise InputError("target must be above 0. Use None for a fixed KL coefficient.")
        if self.num_value_layers_unfrozen != 0:
            raise InputError("num_value_layers_unfrozen must be 0: the value head reads the policy's own last layer.")

        if self.scale_reward in _NO_SCALING:
            self.scale_reward = None
        elif self.scale_reward not in ("ref", "running"):
            raise InputError(f'scale_reward must be "ref", "running" or None, not {self.scale_reward!r}.')

        stops: Any = self.stop_sequences or ()
        self.stop_sequences = tuple(stops) if isinstance(stops, list | tuple) else (stops,)
        if not all(isinstance(stop, str) and stop for stop in self.stop_sequences):
            raise InputError(f"stop_sequences must be strings that are not empty, not {stops!r}.")

        self.gen_kwargs = _merged("gen_kwargs", _SAMPLING, self.gen_kwargs)
        training = self.training_gen_kwargs
        if not (training["do_sample"] and training["temperature"] > 0):
            raise InputError(
                "PPO learns from sampled responses. To evaluate greedily, keep do_sample=False in gen_kwargs and set "
                "do_sample=True, with a temperature above 0, in gen_experience_kwargs."
            )
        if self.seq_length is not None:
            longest = max(training["max_new_tokens"], self.gen_kwargs["max_new_tokens"])
            _require(f"seq_length, to hold a prompt and {longest} new tokens,", self.seq_length, Integral, longest + 1)

    @property
    def training_gen_kwargs(self) -> dict[str, Any]:
        return _merged("gen_experience_kwargs", self.gen_kwargs, self.gen_experience_kwargs or {})

    def steps_per_round(self, batch_size: int) -> int:
        """`batch_size` is one process's: `per_device_train_batch_size` times `gradient_accumulation_steps`."""
        return self.ppo_epochs * math.ceil(self.num_rollouts / batch_size)


def _merged(name: str, defaults: Mapping[str, Any], changes: Any) -> dict[str, Any]:
    if not isinstance(changes, Mapping):
        raise InputError(f"{name} must be a dictionary, not {changes!r}.")
    for key in changes:
        if key in _WITHOUT_EFFECT:
            notify_once(f"{name}.{key} has no effect: {_WITHOUT_EFFECT[key]}.")
        elif key not in defaults:
            hint = did_you_mean(str(key), defaults) or f" It takes {', '.join(defaults)}."
            raise InputError(f"{name} has no setting {key!r}.{hint}")
    merged = {key: default if changes.get(key) is None else changes[key] for key, default in defaults.items()}
    _require(f"{name}.max_new_tokens", merged["max_new_tokens"], Integral, 1)
    _require(f"{name}.min_new_tokens", merged["min_new_tokens"], Integral, 0, merged["max_new_tokens"])
    _require(f"{name}.temperature", merged["temperature"], Real, 0)
    _require(f"{name}.top_k", merged["top_k"], Real, 0)  # trlX's examples write it as 0.0.
    _require(f"{name}.top_p", merged["top_p"], Real, 0, 1)
    if not isinstance(merged["do_sample"], bool):
        raise InputError(f"{name}.do_sample must be true or false, not {merged['do_sample']!r}.")
    return merged | {"top_k": int(merged["top_k"])}


def _require(name: str, value: Any, kind: type, lowest: float, highest: float = math.inf) -> None:
    number: Any = value
    if isinstance(value, bool) or not (
        isinstance(value, kind) and math.isfinite(number) and lowest <= number <= highest
    ):
        bounds = f" from {lowest} to {highest}" if highest < math.inf else f" of at least {lowest}"
        what = "a whole number" if kind is Integral else "a number"
        raise InputError(f"{name} must be {what}{bounds if lowest > -math.inf else ''}, not {value!r}.")
