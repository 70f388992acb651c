"""PPO in Trainer's own loop: the rollout buffer is the data loader, and one step is one optimizer update."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.kernels import liger_layers
from hf_pretrain.fastpaths.probe import Probe, cannot_run_on_ids, objections_as_input_errors, require_causal
from hf_pretrain.formats.saved_adapters import has_adapter
from hf_pretrain.ops.transfers import host_copy
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.callbacks.figures import Figures
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.meters import Epochs, Meters
from hf_pretrain.trainers.rl.ppo import setting_up
from hf_pretrain.trainers.rl.ppo.buffer import RolloutBuffer
from hf_pretrain.trainers.rl.ppo.config import PPOConfig
from hf_pretrain.trainers.rl.ppo.evaluation import Result, evaluate_prompts, summarize, table
from hf_pretrain.trainers.rl.ppo.losses import kl_estimate, policy_losses, value_losses, whitened
from hf_pretrain.trainers.rl.ppo.policy import Policy
from hf_pretrain.trainers.rl.ppo.sampling import Experience
from hf_pretrain.trainers.rl.prompts import PromptSet
from hf_pretrain.trainers.rl.rollouts import RolloutBatch, Texts
from hf_pretrain.trainers.rl.scoring import UserFunction

_WORRYING_GAP = 0.05


class PPOTrainer(BaseTrainer):
    """Trains a causal LM to earn a reward, with a penalty for straying from where it started.

    A dataset holds prompts: strings, or rows with `prompt` (or `input_ids`) and any metadata.

    Args:
        reward_fn: Called with those that it takes of `samples`, `prompts`, `outputs`, `tokenizer` and the metadata
            columns. It returns a number for each sample, or a list with one for each token.
        metric_fn: Called in the same way in evaluation. It returns names, each with a number or one for each sample.
        peft_config: Train this adapter. The reference is then the model without it.
    """

    _compiles_itself = True  # It compiles nothing, and says so.
    _samples_its_batches = True
    figures = Figures(
        objective="reward",
        minimized=("kl",),
        progress_bar={
            "reward": "reward {:.3f}",
            "kl": "KL {:.2f}",
            "clip_fraction": "clipped {:.0%}",
            "samples_per_second": "{:,.1f} samples/s",
        },
        large_plots={"reward": "Reward", "kl": "KL from the reference (nats a response)"},
        small_plots={
            "clip_fraction": "Clip fraction",
            "value_loss": "Value loss",
            "response_length": "Tokens in a response",
            "samples_per_second": "Samples per second",
        },
        evaluation_label="evaluation",
    )

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *trainer_args: Any,
        reward_fn: Callable[..., Any],
        ppo_config: PPOConfig | None = None,
        metric_fn: Callable[..., Any] | None = None,
        peft_config: Any = None,
        **trainer_kwargs: Any,
    ) -> None:
        check_keywords(trainer_kwargs, Trainer, BaseTrainer, PPOTrainer)
        if not isinstance(ppo_config, PPOConfig | None):
            raise InputError(f"ppo_config must be a PPOConfig, not a {type(ppo_config).__name__}.")
        self.ppo_config, self._peft_config = copy.copy(ppo_config) or PPOConfig(), peft_config
        self.ppo_config.__post_init__()  # Its fields may have been set since it was made.
        if model is not None:
            model = setting_up.prepared_model(model, peft_config, args.seed if args else TrainingArguments.seed)
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        setting_up.check_trainer(self, self._engine, self.ppo_config, has_collator=data_collator is not None)
        if peft_config is not None and self.optimizer is not None:
            raise InputError(
                "The optimizer was made before the adapter. Call get_peft_model first, without peft_config."
            )

        is_tokenizer = isinstance(self.processing_class, PreTrainedTokenizerBase)
        self._tokenizer = self.processing_class if is_tokenizer else None
        self._reward_fn = UserFunction(reward_fn, "reward_fn", self._tokenizer)
        self._metric_fn = None if metric_fn is None else UserFunction(metric_fn, "metric_fn", self._tokenizer)
        self._meters = Meters()
        self.add_callback(self._meters)
        self.callback_handler.callbacks.insert(0, Epochs())  # Ahead of all that read the epoch.
        self._adopt(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = setting_up.prepared_model(super().call_model_init(trial), self._peft_config, self.args.seed)
        if getattr(self, "is_in_train", False):
            self.optimizer = None
            self._adopt(model)
        return model

    def _adopt(self, model: nn.Module) -> None:
        self._policy = policy = Policy(model, self.ppo_config.num_layers_unfrozen, self.args.seed)
        self._is_probed = False
        self._flop_counter = FlopCounter(model, causal=True)
        if self._engine.owns_model:  # It wants one dtype throughout.
            policy.value_head.to(policy.bare.dtype)
        frozen = {} if policy.reference is None else {setting_up.REFERENCE: policy.reference}
        self._checkpointer.add_side_modules(model, {setting_up.VALUE_HEAD: policy.value_head}, frozen)

    def card_settings(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self.ppo_config).items() if name != "name"}

    # Rollouts

    @contextlib.contextmanager
    def _inference(self) -> Iterator[nn.Module]:
        """It passes by DDP, whose forward pass would wait for the other processes."""
        self._require_causal_policy()
        with torch.no_grad(), self.accelerator.autocast(), self._kernels():
            yield self._policy.model if self._engine.wrapper is None else self._engine.wrapper

    def _require_causal_policy(self) -> None:
        """Once, before the first sample, when the model is on its device and ready to run."""
        if self._is_probed:
            return
        policy = self._policy
        with torch.inference_mode(False), self._engine.from_shards(), self.accelerator.autocast():
            probe = Probe(policy.model, policy.bare, self.args.device, policy.dtype)
            with probe.conditions(), without_cudnn_attention():
                failure = require_causal(probe)
        if failure is not None:
            raise InputError(f"{cannot_run_on_ids(policy.bare, failure)}.")
        self._is_probed = True

    @contextlib.contextmanager
    def _kernels(self) -> Iterator[None]:
        """The choice of kernels for every pass. SDPA meets a new shape in nearly each, which rules out cuDNN."""
        with without_cudnn_attention(), liger_layers(self._policy.bare, self.args):
            yield

    def _experience(self, training: bool) -> Experience:
        config, policy, tokenizer = self.ppo_config, self._policy, self._tokenizer
        if policy.reference is None and not has_adapter(self._checkpointer.model):
            raise InputError(
                "The reference was the model without its adapter, which is now merged. Evaluate before "
                "merge_adapter(), or make a new PPOTrainer with trainer.model.requires_grad_()."
            )
        ends = setting_up.end_tokens(policy.bare, tokenizer, policy.vocab_size)
        distribution = Distribution(
            **config.training_gen_kwargs if training else config.gen_kwargs,
            end_tokens=ends,
            vocab_size=None if tokenizer is None else max(tokenizer.get_vocab().values()) + 1,
        )
        texts, seed = Texts(tokenizer, config.stop_sequences, ends), (self.args.seed, int(training))
        return Experience(policy, self._inference, distribution, texts, self._reward_fn, self._engine.processes, seed)

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> PromptSet:
        config, policy = self.ppo_config, self._policy
        max_new_tokens = (config.training_gen_kwargs if training else config.gen_kwargs)["max_new_tokens"]
        prompts = PromptSet(
            dataset,
            "train_dataset" if training else "eval_dataset",
            self._tokenizer,
            seed=seed,
            longest=setting_up.longest_prompt(policy.bare, config, max_new_tokens),
            start_token=setting_up.start_token(policy.bare, self._tokenizer, policy.vocab_size),
            vocab_size=policy.vocab_size,
        )
        self._reward_fn.check_keywords(prompts.columns)
        if self._metric_fn and not training:
            self._metric_fn.check_keywords(prompts.columns)
        return prompts

    def get_train_dataloader(self) -> RolloutBuffer:
        if self.train_dataset is None:
            raise InputError("Training needs a train_dataset of prompts.")
        prompts, experience = self._loaders.rows(self.train_dataset, training=True), self._experience(training=True)
        for held_out in self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]:
            if held_out is not None:
                self._loaders.rows(held_out, training=False)  # So that a fault in them shows now.

        self._distribution = experience.distribution
        self._meters.restore({})
        self._buffer = RolloutBuffer(prompts, experience, self.ppo_config, self._meters)
        self._loaders.start_stream(self._buffer, self._train_batch_size)
        if self._resumption.checkpoint and self.args.ignore_data_skip:
            self._buffer.load(self._resumption.checkpoint, restart_prompts=True)
        return self._buffer

    def set_initial_training_values(self, args: TrainingArguments, dataloader: RolloutBuffer) -> Any:
        """Without `max_steps`, there are as many rounds as it takes to use each prompt `num_train_epochs` times."""
        if args.max_steps <= 0:
            args = copy.copy(args)
            args.max_steps = dataloader.steps_for(args.num_train_epochs)
        return super().set_initial_training_values(args, dataloader)

    # Updates

    def count_labels(self, batch: Batch) -> int:
        return len(batch["rollouts"].targets)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Batch], float]:
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches:
            parts = [batch["rollouts"] for batch in batches]
            advantages = torch.cat([host_copy(part.advantages) for part in parts]).double()
            sums = self._engine.processes.sum_over_replicas(
                total=advantages.sum().item(), squares=advantages.square().sum().item()
            )
            for part in parts:
                part.advantages = whitened(part.advantages, count, sums["total"], sums["squares"])
            self._meters.start_update(sum(len(part.input_ids) for part in parts) / self.ppo_config.ppo_epochs)
        return batches, count

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        cure = "PPO differentiates the policy in evaluation mode, so choose another model."
        # Around the backward pass too, in which checkpointed layers run again.
        with objections_as_input_errors(self._policy.bare, cure), self._kernels():
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        config, wrapper = self.ppo_config, getattr(model, "_orig_mod", model)
        batch: RolloutBatch = inputs["rollouts"]
        with self.accelerator.autocast():
            logprobs, values = self._policy.logprobs_and_values(wrapper, batch, self._distribution)
        policy_loss, clipped = policy_losses(logprobs, batch.logprobs, batch.advantages, config.cliprange)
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
            if self._buffer.progress.steps_in_round == 1:  # The weights are still those that sampled.
                figures["logprob_gap"] = (logprobs - batch.sampled_logprobs).abs()
                self._meters.add_peak("logprob_gap_max", figures["logprob_gap"].max())
            self._meters.add(len(logprobs), **{name: each.sum() for name, each in figures.items()})
        loss = (policy_loss + config.vf_coef * value_loss).mean()
        return loss * self.share_of_step(len(logprobs), num_items_in_batch)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._meters.report(self._engine.processes) | self._buffer.progress.counts)
            if logs.get("logprob_gap", 0) > _WORRYING_GAP:
                notify_once(f"Sampling and training disagree by over {_WORRYING_GAP} nats a token. See logprob_gap.")
        super().log(logs, start_time)

    # Evaluation

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Its predictions are a dictionary for each prompt, with the output, the reward, the KL and any metrics."""
        self._results: list[Result] = []
        self._evaluating = self._experience(training=False)
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self.is_world_process_zero():
            tqdm.write(f"Samples at step {self.state.global_step}:\n{table(self._samples)}")
        return output._replace(predictions=self._samples)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        self._results += evaluate_prompts(self._evaluating, inputs["prompts"], inputs["count"], self._train_batch_size)
        return None, None, None

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        results = sorted(
            self._engine.processes.from_all_replicas(self._results), key=lambda result: result.sample.source.position
        )
        metrics, self._samples = self._engine.processes.once(lambda: summarize(results, self._metric_fn))
        return metrics
