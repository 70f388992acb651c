"""PPO on the base in ../trainer.py. A step goes through these:

1. `PPOBuffer` (buffer.py) samples and scores a round if it is empty, computes advantages, and yields batches.
2. `get_batch_samples` whitens the advantages over the step's batches.
3. `compute_loss` runs the policy (../policy.py) and applies the clipped losses (algorithm.py).
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import notify_once
from hf_pretrain.ops.devices import host_copy
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords
from hf_pretrain.trainers.callbacks.figures import Figures
from hf_pretrain.trainers.rl.checks import checked_config
from hf_pretrain.trainers.rl.ppo.algorithm import ValueHead, policy_losses, value_losses, whitened
from hf_pretrain.trainers.rl.ppo.buffer import PPOBuffer
from hf_pretrain.trainers.rl.ppo.config import PPOConfig
from hf_pretrain.trainers.rl.rollouts import RolloutBatch
from hf_pretrain.trainers.rl.samplers import Sampler
from hf_pretrain.trainers.rl.sampling import kl_estimate
from hf_pretrain.trainers.rl.trainer import RLTrainer

_KL_PLOT = {"kl": "KL from the reference (nats a response)"}


class PPOTrainer(RLTrainer):
    """Trains a causal LM to maximize a reward, with a KL penalty for moving away from the initial model.

    A dataset holds prompts: strings, or rows with `prompt` (a string or messages, or `input_ids`) and any metadata.

    Args:
        reward_fn: A function or a list of them. Each is called by keyword with whichever it accepts of `samples`,
            `prompts`, `outputs`, `tokenizer`, TRL's keywords and the metadata columns. For each sample it returns a
            number, or a list with one for each token.
        metric_fn: Called in the same way in evaluation. It returns a dictionary, whose values are each one number or
            one for each sample.
        peft_config: Train this adapter. The reference is then the model without it.
        reward_processing_classes: The tokenizer of each reward that is a classifier.
        sampler: What generates the responses. By default, a `BuiltinSampler`.
    """

    _buffer_class = PPOBuffer
    _reward_keyword = "reward_fn"
    _follows_trlx = True
    _always_reports_kl = True  # Programs written for release 0.1.0 read it from every log.
    _prompts_as_released = False
    figures = Figures(
        objective="reward",
        minimized=("kl",),
        progress_bar={
            "reward": "reward {:.3f}",
            "kl": "KL {:.2f}",
            "clip_fraction": "clipped {:.0%}",
            "samples_per_second": "{:,.1f} samples/s",
        },
        large_plots={"reward": "Reward", **_KL_PLOT},
        small_plots={
            "clip_fraction": "Clip fraction",
            "value_loss": "Value loss",
            "response_length": "Tokens in a response",
            "samples_per_second": "Samples per second",
        },
        optional_plots=_KL_PLOT,
        evaluation_label="evaluation",
    )

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *trainer_args: Any,
        reward_fn: Any,
        ppo_config: PPOConfig | None = None,
        metric_fn: Callable[..., Any] | None = None,
        peft_config: Any = None,
        reward_processing_classes: Any = None,
        sampler: Sampler | None = None,
        **trainer_kwargs: Any,
    ) -> None:
        check_keywords(trainer_kwargs, Trainer, BaseTrainer, PPOTrainer)
        self.ppo_config = checked_config(ppo_config, PPOConfig, "ppo_config")
        if self.ppo_config.target and not self.ppo_config.init_kl_coef:
            notify_once("target has no effect: the KL coefficient adapts by factors, and init_kl_coef is 0.")
        if not self.ppo_config.needs_reference:
            notify_once("init_kl_coef is 0, so there is no reference to measure the KL from, and kl is logged as NaN.")
        super().__init__(
            model,
            args,
            data_collator,
            *trainer_args,
            reward_functions=reward_fn,
            reward_processing_classes=reward_processing_classes,
            metric_fn=metric_fn,
            peft_config=peft_config,
            sampler=sampler,
            **trainer_kwargs,
        )

    @property
    def _config(self) -> PPOConfig:
        return self.ppo_config

    def _value_head_maker(self) -> Callable[[int], ValueHead]:
        return functools.partial(ValueHead, seed=self.args.seed)

    def _prompt_options(self) -> dict[str, Any]:
        return {"as_released": self._prompts_as_released}

    def _ends_at_end_of_turn(self, prompts: Any) -> bool:
        return prompts is not None and prompts.has_chats

    def _settings_to_record(self) -> dict[str, Any]:
        return super()._settings_to_record() | {"prompts_as_released": self._prompts_as_released}

    def _prepare_to_resume(self) -> None:
        """A run that release 0.1.0 began goes on with its prompts tokenized and cut as they were."""
        super()._prepare_to_resume()
        as_released = self._resumption.earlier.get("prompts_as_released", self._resumption.checkpoint is not None)
        if as_released != self._prompts_as_released:
            self._prompts_as_released = as_released
            self._loaders.forget_rows()

    # Updates

    def count_labels(self, batch: Batch) -> int:
        return len(batch["rollouts"].targets)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Batch], float]:
        """Fetch a step's batches, and whiten their advantages over all of its scored tokens in all replicas."""
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches:
            parts = [batch["rollouts"] for batch in batches]
            advantages = torch.cat([host_copy(part.advantages) for part in parts]).double()
            scored = advantages[~advantages.isnan()]
            sums = self._engine.processes.sum_over_replicas(
                count=len(scored), total=scored.sum().item(), squares=scored.square().sum().item()
            )
            for part in parts:
                part.advantages = whitened(part.advantages, max(sums["count"], 1), sums["total"], sums["squares"])
                if len(scored) < len(advantages):
                    part.returns = part.values.where(part.advantages.isnan(), part.returns)
                    part.advantages = part.advantages.nan_to_num()
        return batches, count

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Return the batch's share of the step's mean of policy loss + `vf_coef` x value loss."""
        config = self.ppo_config
        batch: RolloutBatch = inputs["rollouts"]
        assert batch.values is not None and batch.returns is not None
        logprobs, values = self._forward(model, batch)
        policy_loss, clipped = policy_losses(logprobs, batch.logprobs, batch.advantages, config.cliprange)
        policy_loss = policy_loss * self._engine_weights(batch, batch.logprobs)
        value_loss, value_clipped = value_losses(values, batch.values, batch.returns, config.cliprange_value)

        with torch.no_grad():
            figures = {
                "policy_loss": policy_loss,
                "value_loss": value_loss,
                "clip_fraction": clipped,
                "value_clip_fraction": value_clipped,
                "ratio": (logprobs - batch.logprobs).exp(),
                "approx_kl": kl_estimate(batch.logprobs - logprobs),
            }
            self._meters.add(len(logprobs), **{name: each.sum() for name, each in figures.items()})
        loss = (policy_loss + config.vf_coef * value_loss).mean()
        return loss * self.share_of_step(len(logprobs), num_items_in_batch)

    def _training_figures(self) -> dict[str, float]:
        return super()._training_figures() | self._buffer.progress.counts
