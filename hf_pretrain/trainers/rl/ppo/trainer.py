"""PPO inside Trainer's own loop. The rollout buffer is the data loader, and a step is one optimizer update.

A step goes through these:

1. `RolloutBuffer` (buffer.py) samples and scores a round if it is empty, computes advantages, and yields batches.
2. `get_batch_samples` whitens the advantages over the step's batches.
3. `compute_loss` runs the policy (../policy.py) and applies the clipped losses (algorithm.py).
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import InputError, notify_once, reporting
from hf_pretrain.fastpaths.kernels import liger_layers
from hf_pretrain.fastpaths.probe import Probe, as_input_errors, cannot_run_on_ids, require_causal
from hf_pretrain.formats.adapters import has_adapter
from hf_pretrain.ops.devices import host_copy
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.callbacks.figures import Figures
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.metrics import Meters, Result, evaluate_prompts, summarize, table
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.ppo import checks
from hf_pretrain.trainers.rl.ppo.algorithm import ValueHead, policy_losses, value_losses, whitened
from hf_pretrain.trainers.rl.ppo.buffer import Epochs, RolloutBuffer
from hf_pretrain.trainers.rl.ppo.config import PPOConfig
from hf_pretrain.trainers.rl.prompts import PromptSet, end_tokens, longest_prompt, start_token
from hf_pretrain.trainers.rl.rollouts import ResponseDecoder, RolloutBatch
from hf_pretrain.trainers.rl.sampling import Experience, kl_estimate
from hf_pretrain.trainers.rl.scoring import UserFunction

_LARGEST_GAP = 0.05  # Nats per token between sampling and training. A larger mean gap gets a notice.


class PPOTrainer(BaseTrainer):
    """Trains a causal LM to maximize a reward, with a KL penalty for moving away from the initial model.

    A dataset holds prompts: strings, or rows with `prompt` (or `input_ids`) and any metadata.

    Args:
        reward_fn: Called by keyword with whichever it accepts of `samples`, `prompts`, `outputs`, `tokenizer` and the
            metadata columns. For each sample it returns a number, or a list with one for each token.
        metric_fn: Called in the same way in evaluation. It returns a dictionary, whose values are each one number or
            one for each sample.
        peft_config: Train this adapter. The reference is then the model without it.
    """

    _compiles_itself = True  # Stops Trainer from compiling the model. PPO ignores `torch_compile`.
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
        self.ppo_config.__post_init__()  # Check it again, in case a field was set after it was made.
        if model is not None:
            model = checks.prepared_model(model, peft_config, args.seed if args else TrainingArguments.seed)
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        checks.check_trainer(self, self._engine, self.ppo_config, has_collator=data_collator is not None)
        if not self._engine.owns_model:  # FSDP keeps the reference among the shards, and DDP in a file of its own.
            self._engine.resumes_from = ()
        for name, value in checks.best_metric_settings(self.args).items():
            setattr(self.args, name, value)
        if peft_config is not None and self.optimizer is not None:
            raise InputError("The optimizer was made before the adapter. Use get_peft_model in place of peft_config.")

        is_tokenizer = isinstance(self.processing_class, PreTrainedTokenizerBase)
        self._tokenizer = self.processing_class if is_tokenizer else None
        self._reward_fn = UserFunction(reward_fn, "reward_fn", self._tokenizer)
        self._metric_fn = None if metric_fn is None else UserFunction(metric_fn, "metric_fn", self._tokenizer)
        self._meters = Meters(self.args.device)
        self.add_callback(self._meters)
        self.callback_handler.callbacks.insert(0, Epochs())  # First, since other callbacks read the epoch.
        self._set_up_policy(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Prepare a model from `model_init`. If `train` asked for it, also rebuild the value head and the reference."""
        model = checks.prepared_model(super().call_model_init(trial), self._peft_config, self.args.seed)
        if getattr(self, "is_in_train", False):
            self.optimizer = None
            self._set_up_policy(model)
        return model

    def _set_up_policy(self, model: nn.Module) -> None:
        """Give the model a value head and a reference, and have the checkpointer save them beside it."""
        make_value_head = functools.partial(ValueHead, seed=self.args.seed)
        self._policy = policy = Policy(model, self.ppo_config.num_layers_unfrozen, make_value_head)
        self._is_probed = False
        self._flop_counter = FlopCounter(model, causal=True)
        if self._engine.owns_model or self._engine.gathers_layers:  # Such an engine needs one dtype for the full model.
            policy.value_head.to(policy.base.dtype)
        frozen = {} if policy.reference is None else {checks.REFERENCE: policy.reference}
        self._checkpointer.add_side_modules(model, {checks.VALUE_HEAD: policy.value_head}, frozen)

    def card_settings(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self.ppo_config).items() if name != "name"}

    # Rollouts

    @contextlib.contextmanager
    def _inference(self) -> Iterator[nn.Module]:
        """Yield the module to call for passes without gradients, with autocast on."""
        self._require_causal_policy()
        with torch.no_grad(), self.accelerator.autocast(), self._kernels():
            yield self._policy.model if self._engine.wrapper is None else self._engine.wrapper

    def _require_causal_policy(self) -> None:
        """Check that the model is causal. This runs once, before the first sample, when it is on its device."""
        if self._is_probed:
            return
        policy = self._policy
        with torch.inference_mode(False), self._engine.from_shards(), self.accelerator.autocast():
            probe = Probe(policy.model, policy.base, self.args.device, policy.dtype)
            with probe.conditions(), without_cudnn_attention():
                failure = require_causal(probe)
        if failure is not None:
            raise InputError(f"{cannot_run_on_ids(policy.base, failure)}.")
        self._is_probed = True

    @contextlib.contextmanager
    def _kernels(self) -> Iterator[None]:
        """Select the kernels for a pass. cuDNN's attention is off, because it builds a plan for each new shape."""
        with without_cudnn_attention(), liger_layers(self._policy.base, self.args):
            yield

    def _experience(self, training: bool) -> Experience:
        """Return what samples and scores responses, with the settings for training or for evaluation."""
        config, policy, tokenizer = self.ppo_config, self._policy, self._tokenizer
        if policy.reference is None and not has_adapter(self._checkpointer.model):
            raise InputError(
                "The reference was the model without its adapter, which is now merged. Evaluate before "
                "merge_adapter(), or make a new PPOTrainer with trainer.model.requires_grad_()."
            )
        ends = end_tokens(policy.base, tokenizer, policy.vocab_size)
        distribution = Distribution(
            **config.training_gen_kwargs if training else config.gen_kwargs,
            end_tokens=ends,
            vocab_size=None if tokenizer is None else max(tokenizer.get_vocab().values()) + 1,
        )
        decoder, seed = ResponseDecoder(tokenizer, config.stop_sequences, ends), (self.args.seed, int(training))
        return Experience(policy, self._inference, distribution, decoder, self._reward_fn, self._engine.processes, seed)

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> PromptSet:
        """Tokenize a dataset's prompts, and check that the user's functions can be called with its columns."""
        config, policy = self.ppo_config, self._policy
        max_new_tokens = (config.training_gen_kwargs if training else config.gen_kwargs)["max_new_tokens"]
        prompts = PromptSet(
            dataset,
            "train_dataset" if training else "eval_dataset",
            self._tokenizer,
            seed=seed,
            longest=longest_prompt(policy.base, config.seq_length, max_new_tokens),
            start_token=start_token(policy.base, self._tokenizer, policy.vocab_size),
            vocab_size=policy.vocab_size,
        )
        self._reward_fn.check_keywords(prompts.columns)
        if self._metric_fn and not training:
            self._metric_fn.check_keywords(prompts.columns)
        return prompts

    def get_train_dataloader(self) -> RolloutBuffer:
        """Return a new rollout buffer."""
        if self.train_dataset is None:
            raise InputError("Training needs a train_dataset of prompts.")
        prompts, experience = self._loaders.rows(self.train_dataset, training=True), self._experience(training=True)
        eval_datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for held_out in eval_datasets:
            if held_out is not None:
                self._loaders.rows(held_out, training=False)  # Report a mistake in them before training starts.

        self._distribution = experience.distribution
        self._meters.restore({})
        self._buffer = RolloutBuffer(prompts, experience, self.ppo_config, self._meters)
        self._loaders.start_stream(self._buffer, self._train_batch_size)
        if self._resumption.checkpoint and self.args.ignore_data_skip:
            self._buffer.load(self._resumption.checkpoint, restart_prompts=True)
        return self._buffer

    def set_initial_training_values(self, args: TrainingArguments, dataloader: RolloutBuffer) -> Any:
        """Without `max_steps`, train for enough rounds to use each prompt `num_train_epochs` times."""
        if args.max_steps <= 0:
            args = copy.copy(args)
            args.max_steps = dataloader.steps_for(args.num_train_epochs)
        return super().set_initial_training_values(args, dataloader)

    # Updates

    def count_labels(self, batch: Batch) -> int:
        return len(batch["rollouts"].targets)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Batch], float]:
        """Fetch a step's batches, and whiten their advantages over all of its tokens in all replicas."""
        batches, count = super().get_batch_samples(*args, **kwargs)
        if batches:
            parts = [batch["rollouts"] for batch in batches]
            advantages = torch.cat([host_copy(part.advantages) for part in parts]).double()
            total, squares = advantages.sum().item(), advantages.square().sum().item()
            sums = self._engine.processes.sum_over_replicas(total=total, squares=squares)
            for part in parts:
                part.advantages = whitened(part.advantages, count, sums["total"], sums["squares"])
            self._meters.start_update(sum(len(part.input_ids) for part in parts) / self.ppo_config.ppo_epochs)
        return batches, count

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        cure = "PPO differentiates the policy in evaluation mode, so choose another model."
        # This covers the backward pass too, in which checkpointed layers run again.
        with as_input_errors(self._policy.base, cure), self._kernels():
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """Return the batch's share of the step's mean of policy loss + `vf_coef` x value loss."""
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
        """Add PPO's metrics to each training log."""
        if "loss" in logs:
            logs.update(self._meters.report(self._engine.processes) | self._buffer.progress.counts)
            if logs.get("logprob_gap", 0) > _LARGEST_GAP:
                notify_once(f"Sampling and training disagree by over {_LARGEST_GAP} nats a token. See logprob_gap.")
        super().log(logs, start_time)

    # Evaluation

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Evaluate, and print some samples. Each prediction is a dictionary: prompt, output, reward, KL, metrics."""
        self._results: list[Result] = []
        self._eval_experience = self._experience(training=False)
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self.is_world_process_zero():
            with reporting("The table of samples"):
                tqdm.write(f"Samples at step {self.state.global_step}:\n{table(self._samples)}")
        return output._replace(predictions=self._samples)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Sample and score a batch of prompts, and keep the results for `summarize_evaluation`."""
        prompts, count = inputs["prompts"], inputs["count"]
        self._results += evaluate_prompts(self._eval_experience, prompts, count, self._train_batch_size)
        return None, None, None

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        """Gather all replicas' results in the prompts' order, and compute the metrics on the first process."""
        processes = self._engine.processes
        results = sorted(processes.from_all_replicas(self._results), key=lambda result: result.sample.source.position)
        metrics, self._samples = processes.once(lambda: summarize(results, self._metric_fn))
        return metrics
