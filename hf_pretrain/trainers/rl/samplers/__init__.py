"""What generates the completions in PPO and GRPO: the built-in sampler, or another engine behind `Sampler`."""

from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.samplers.builtin import BuiltinSampler
from hf_pretrain.trainers.rl.samplers.continuous_batching import ContinuousBatchingSampler
from hf_pretrain.trainers.rl.samplers.interface import Completion, Request, Sampler
from hf_pretrain.trainers.rl.samplers.interface import engine_weights as engine_weights

__all__ = ["BuiltinSampler", "Completion", "ContinuousBatchingSampler", "Distribution", "Request", "Sampler"]
