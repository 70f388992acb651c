"""GRPO and RLOO on the base in ../trainer.py. A step goes through these:

1. `GRPOBuffer` (buffer.py) samples and scores a round if it is empty, computes advantages, and yields batches.
2. `compute_loss` runs the policy (../policy.py) and applies the clipped loss (algorithm.py).
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import InputError
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords
from hf_pretrain.trainers.callbacks.figures import Figures
from hf_pretrain.trainers.rl.checks import checked_config
from hf_pretrain.trainers.rl.grpo.algorithm import TokenLosses, token_losses
from hf_pretrain.trainers.rl.grpo.buffer import Groups, GRPOBuffer
from hf_pretrain.trainers.rl.grpo.config import GRPOConfig
from hf_pretrain.trainers.rl.rollouts import RolloutBatch
from hf_pretrain.trainers.rl.samplers import Sampler
from hf_pretrain.trainers.rl.trainer import RLTrainer


class GRPOTrainer(RLTrainer):
    """Trains a causal LM to prefer the completions of a prompt that score above the others. It needs no critic.

    A dataset holds prompts: strings, or rows with `prompt` (a string or messages, or `input_ids`) and other columns.

    Args:
        reward_funcs: A function, a classifier or its name, or a list of them. A function is called by keyword, as TRL
            calls it, and returns a number or None for each completion.
        metric_fn: Called in the same way in evaluation. It returns a dictionary, whose values are each one number or
            one for each completion.
        peft_config: Train this adapter. The reference is then the model without it.
        reward_processing_classes: The tokenizer of each reward that is a classifier.
        sampler: What generates the completions. By default, a `BuiltinSampler`.
    """

    _buffer_class = GRPOBuffer
    _reward_keyword = "reward_funcs"
    figures = Figures(
        objective="reward",
        minimized=("kl",),
        progress_bar={
            "reward": "reward {:.3f}",
            "kl": "KL {:.3f}",
            "completions/mean_length": "length {:,.0f}",
            "samples_per_second": "{:,.1f} samples/s",
        },
        large_plots={"reward": "Reward", "completions/mean_length": "Tokens in a completion"},
        small_plots={
            "frac_reward_zero_std": "Groups with equal rewards",
            "entropy": "Entropy (nats a token)",
            "samples_per_second": "Samples per second",
        },
        optional_plots={"kl": "KL (nats a token)"},
        evaluation_label="evaluation",
    )

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *trainer_args: Any,
        reward_funcs: Any,
        grpo_config: GRPOConfig | None = None,
        metric_fn: Callable[..., Any] | None = None,
        peft_config: Any = None,
        reward_processing_classes: Any = None,
        sampler: Sampler | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        check_keywords(trainer_kwargs, Trainer, BaseTrainer, GRPOTrainer)
        _check_arguments(args)
        self.grpo_config = checked_config(grpo_config, GRPOConfig, "grpo_config")
        super().__init__(
            model,
            args,
            data_collator,
            *trainer_args,
            reward_functions=reward_funcs,
            reward_processing_classes=reward_processing_classes,
            metric_fn=metric_fn,
            peft_config=peft_config,
            sampler=sampler,
            **trainer_kwargs,
        )

    @property
    def _config(self) -> GRPOConfig:
        return self.grpo_config

    def _prompt_options(self) -> dict[str, Any]:
        return {"cut": False}

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> Groups:
        return Groups(super().build_rows(dataset, seed, training), self.grpo_config.group_size(training))

    def card_settings(self) -> dict[str, Any]:
        return {name: value for name, value in super().card_settings().items() if name not in self.grpo_config.unused}

    def _kl_of_response(self, token_kls: Tensor) -> Tensor:
        return token_kls.mean()

    # Updates

    def count_labels(self, batch: Batch) -> int:
        return len(batch["rollouts"].targets) if batch["weight"] else 0

    def training_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        if inputs["rollouts"] is None:
            return torch.zeros((), device=self.args.device)
        return super().training_step(model, inputs, *args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Return the batch's share of the step's loss."""
        config = self.grpo_config
        batch: RolloutBatch = inputs["rollouts"]
        logprobs, _ = self._forward(model, batch)
        if not inputs["weight"]:
            return logprobs.sum() * 0
        old_logprobs = logprobs.detach() if self._buffer.is_on_policy else batch.logprobs
        terms = token_losses(config, batch, logprobs, old_logprobs)
        self._record(batch, terms)

        losses = terms.policy * self._engine_weights(batch, old_logprobs)
        if terms.kl is not None:
            losses = losses + terms.kl * (config.beta or 0.0)
        if config.averages_each_completion:
            losses = losses / batch.lengths[batch.rows]
        return losses.sum() * inputs["weight"]

    @torch.no_grad()
    def _record(self, batch: RolloutBatch, terms: TokenLosses) -> None:
        """Add the KL and the clipped ratios to the meters. The buffer has counted the ratios."""
        meters = self._meters
        if terms.kl is not None:
            meters.add(len(terms.kl), kl=terms.kl.sum())
        low, high = (batch.per_rollout(each.float()) for each in (terms.clipped_low, terms.clipped_high))
        meters.add_peak("clip_ratio/high_max", (high / batch.lengths).max())
        meters.add_peak("clip_ratio/low_min", -(low / batch.lengths).min())  # The peak of the negative.
        low, high = ((each / batch.lengths if self.grpo_config.has_one_ratio else each).sum() for each in (low, high))
        meters.add(
            0, **{"clip_ratio/low_mean": low, "clip_ratio/high_mean": high, "clip_ratio/region_mean": low + high}
        )

    def _training_figures(self) -> dict[str, float]:
        figures = super()._training_figures()
        return figures | {"clip_ratio/low_min": abs(figures.get("clip_ratio/low_min", 0.0))}


def _check_arguments(args: Any) -> None:
    """Refuse a method's config as `args`. TRL's are `TrainingArguments`, and their own settings would go unread."""
    is_trls = any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)
    if is_trls or not isinstance(args, TrainingArguments | None):
        given = "TRL's" if is_trls else "a"
        raise InputError(
            f"args must be TrainingArguments, not {given} {type(args).__name__}. The method's settings go in "
            "grpo_config=hf_pretrain.GRPOConfig(...)."
        )
