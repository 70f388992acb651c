"""`RLTrainer`: reinforcement learning inside Trainer's own loop, without the method.

The rollout buffer is the data loader, and a step is one optimizer update. This class sets up the policy, the rewards
and the prompts, evaluates, and keeps the reference in checkpoints. A method adds its buffer and its loss.
"""

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput

from hf_pretrain.data.prompt_encoding import end_tokens
from hf_pretrain.data.rows import Batch
from hf_pretrain.errors import InputError, notify_once, reporting
from hf_pretrain.fastpaths.kernels import liger_layers
from hf_pretrain.fastpaths.probe import Probe, as_input_errors, cannot_run_on_ids, require_causal
from hf_pretrain.formats.adapters import has_adapter
from hf_pretrain.ops.varlen_attention import without_cudnn_attention
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.flops import FlopCounter
from hf_pretrain.trainers.rl import checks
from hf_pretrain.trainers.rl.buffer import Epochs, RolloutBuffer
from hf_pretrain.trainers.rl.config import INCIDENTAL, RLConfig
from hf_pretrain.trainers.rl.distribution import Distribution
from hf_pretrain.trainers.rl.metrics import Meters, Result, summarize, table
from hf_pretrain.trainers.rl.policy import Policy
from hf_pretrain.trainers.rl.prompts import PromptSet, longest_prompt, start_token
from hf_pretrain.trainers.rl.rollouts import ResponseDecoder, RolloutBatch
from hf_pretrain.trainers.rl.sample_log import SampleLog
from hf_pretrain.trainers.rl.samplers import Sampler, engine_weights
from hf_pretrain.trainers.rl.sampling import Experience, kl_estimate, log_ratio_of
from hf_pretrain.trainers.rl.scoring import Rewards, Score
from hf_pretrain.trainers.rl.user_functions import Sample, UserFunction

_LARGEST_GAP = 0.05  # Nats per token between sampling and training. A larger mean gap gets a notice.


class RLTrainer(BaseTrainer):
    """Trains a causal LM on its own responses to a dataset of prompts.

    Args:
        reward_functions: What the method's own keyword, `_reward_keyword`, was given.
    """

    _buffer_class: ClassVar[type[RolloutBuffer]]
    _reward_keyword: ClassVar[str]
    _follows_trlx = False  # Whether a keyword that both pass to a user's function has trlX's meaning, and not TRL's.
    _always_reports_kl = False  # Whether a run without a reference reports a KL of NaN, or none.
    _compiles_itself = True  # Stops Trainer from compiling the model. These trainers ignore `torch_compile`.
    _samples_its_batches = True
    _keeps_unused_reference = False

    # What a method defines, besides `count_labels` and `compute_loss`

    @property
    def _config(self) -> RLConfig:
        """The method's settings, which must be there before `__init__` is called."""
        raise NotImplementedError

    def _prompt_options(self) -> dict[str, Any]:
        """Return the method's keywords for `PromptSet`."""
        raise NotImplementedError

    def _ends_at_end_of_turn(self, prompts: Any) -> bool:
        """Whether the chat template's end of turn ends a response to these prompts."""
        return True

    def _value_head_maker(self) -> Callable[[int], nn.Module] | None:
        """Return what builds the critic from the hidden size, if the method has one."""
        return None

    def _kl_of_response(self, token_kls: Tensor) -> Tensor:
        """Reduce a response's KLs to the figure that evaluation reports, in the unit of the training logs."""
        return token_kls.sum()

    # Construction

    def __init__(
        self,
        model: nn.Module | None,
        args: TrainingArguments | None,
        data_collator: Any,
        *trainer_args: Any,
        reward_functions: Any,
        reward_processing_classes: Any,
        metric_fn: Callable[..., Any] | None,
        peft_config: Any,
        sampler: Sampler | None,
        **trainer_kwargs: Any,
    ) -> None:
        config, self._method, self._peft_config = self._config, self._buffer_class.method, peft_config
        if model is not None:
            model = checks.prepared_model(
                model, peft_config, args.seed if args else TrainingArguments.seed, self._method
            )
        super().__init__(model, args, data_collator, *trainer_args, **trainer_kwargs)
        checks.check_trainer(self, self._engine, config, self._method, has_collator=data_collator is not None)
        for name, value in checks.best_metric_settings(self.args, self._method).items():
            setattr(self.args, name, value)
        if peft_config is not None and self.optimizer is not None:
            raise InputError("The optimizer was made before the adapter. Use get_peft_model in place of peft_config.")

        is_tokenizer = isinstance(self.processing_class, PreTrainedTokenizerBase)
        self._tokenizer = self.processing_class if is_tokenizer else None
        calling: dict[str, Any] = {"state": lambda: self.state, "trlx": self._follows_trlx}
        self._rewards = Rewards(
            reward_functions,
            self._reward_keyword,
            self._tokenizer,
            weights=config.reward_weights,
            processing_classes=reward_processing_classes,
            chat_template_kwargs=config.chat_template_kwargs,
            device=self.args.device,
            **calling,
        )
        self._metric_fn = (
            None if metric_fn is None else UserFunction(metric_fn, "metric_fn", self._tokenizer, **calling)
        )
        self._sampler = checks.chosen_sampler(sampler, config)
        self._meters = Meters(self.args.device)
        self.add_callback(self._meters)
        self.callback_handler.callbacks.insert(0, Epochs())  # First, since other callbacks read the epoch.
        self._set_up_policy(self.model)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        """Prepare a model from `model_init`. If `train` asked for it, also rebuild the critic and the reference."""
        model = checks.prepared_model(super().call_model_init(trial), self._peft_config, self.args.seed, self._method)
        if getattr(self, "is_in_train", False):
            self.optimizer = None
            self._set_up_policy(model)
        return model

    def _set_up_policy(self, model: nn.Module) -> None:
        """Give the model the critic and the reference that it needs, and have the checkpointer save them beside it."""
        config, engine = self._config, self._engine
        self._policy = policy = Policy(
            model,
            config.num_layers_unfrozen,
            self._value_head_maker(),
            needs_reference=config.needs_reference or self._keeps_unused_reference,
            adapter_is_new=self._peft_config is not None,
        )
        policy.has_reference = config.needs_reference
        self._is_probed = False
        self._flop_counter = FlopCounter(model, causal=True)
        if policy.value_head is not None and (engine.owns_model or engine.gathers_layers):
            policy.value_head.to(policy.base.dtype)  # Such an engine needs one dtype for the full model.
        trained, frozen = (
            {} if module is None else {self._side_name(role): module}
            for role, module in ((checks.VALUE_HEAD, policy.value_head), (checks.REFERENCE, policy.reference))
        )
        if (trained or frozen) and not engine.supports_side_modules:
            part = "value head" if trained else "reference"
            raise InputError(
                f"{self._method} cannot add a {part} to a model that is sharded on loading. Use --fsdp or DeepSpeed."
            )
        self._checkpointer.add_side_modules(model, trained, frozen)
        if not engine.owns_model:  # FSDP keeps the reference among the shards, and DDP in a file of its own.
            engine.resumes_from = ()

    def card_settings(self) -> dict[str, Any]:
        settings = dataclasses.asdict(self._config)
        return {name: value for name, value in settings.items() if name not in ("name", *INCIDENTAL)}

    # Resuming

    def _settings_to_record(self) -> dict[str, Any]:
        has_reference = self._policy.reference is not None or self._policy.adapter_reference is not None
        return super()._settings_to_record() | {"has_reference": has_reference}

    def _save_own_state(self, checkpoint: Path) -> None:
        if self._policy.adapter_reference is not None and self.args.should_save:
            self._policy.adapter_reference.save(self._reference_file(checkpoint))

    def _reference_file(self, checkpoint: Path) -> Path:
        return checkpoint / f"{self._side_name(checks.REFERENCE)}.safetensors"

    def _side_name(self, role: str) -> str:
        return f"{self._method.lower()}_{role}"

    @property
    def _reference_was_saved(self) -> bool:
        """Whether the run being resumed had a reference. In release 0.1.0, which did not record this, all had one."""
        return self._resumption.earlier.get("has_reference", True)

    def _prepare_to_resume(self) -> None:
        """Allow for a KL term that has been turned on or off since the checkpoint."""
        checkpoint, policy = self._resumption.checkpoint, self._policy
        if checkpoint is None:
            return
        was_saved = self._reference_was_saved
        if policy.has_reference and not was_saved and self._peft_config is None:  # A new adapter needs no copy.
            raise InputError(
                f"{checkpoint}: was trained without a KL term, so it holds no reference. Set the KL's weight back to "
                "0, or start a new run from its weights."
            )
        is_missing = was_saved and policy.reference is None and not has_adapter(policy.model)
        if is_missing and self._engine.checkpoints_weights:
            self._keeps_unused_reference = True  # The shards load only into the modules that they were saved from.
            self._set_up_policy(checks.prepared_model(policy.model, None, self.args.seed, self._method))

    # Rollouts

    @contextlib.contextmanager
    def _inference(self) -> Iterator[nn.Module]:
        """Yield the module to call for passes without gradients, with autocast on."""
        self._probe_policy()
        with torch.no_grad(), self.accelerator.autocast(), self._kernels():
            yield self._policy.model if self._engine.wrapper is None else self._engine.wrapper

    def _probe_policy(self) -> None:
        """Check that the model is causal, and find its fast passes. This runs once, when it is on its device."""
        if self._is_probed:
            return
        policy = self._policy
        with torch.inference_mode(False), self._engine.from_shards(), self.accelerator.autocast():
            probe = Probe(policy.model, policy.base, self.args.device, policy.dtype)
            with probe.conditions(), without_cudnn_attention():
                if (failure := require_causal(probe)) is None:
                    policy.probe_passes(probe, prompts_repeat=policy.value_head is None)
        if failure is not None:
            raise InputError(f"{cannot_run_on_ids(policy.base, failure)}.")
        self._is_probed = True

    @contextlib.contextmanager
    def _kernels(self) -> Iterator[None]:
        """Select the kernels for a pass. cuDNN's attention is off, because it builds a plan for each new shape."""
        with without_cudnn_attention(), liger_layers(self._policy.base, self.args):
            yield

    def _experience(self, training: bool, prompts: Any = None) -> Experience:
        """Return what samples and scores responses to `prompts`, with the settings for training or for evaluation."""
        config, policy, tokenizer = self._config, self._policy, self._tokenizer
        if policy.adapter_reference is not None and not has_adapter(self._checkpointer.model):
            raise InputError(
                "The reference was the model without its adapter, which is now merged. Evaluate before "
                f"merge_adapter(), or make a new {self._method}Trainer with trainer.model.requires_grad_()."
            )
        ends = end_tokens(policy.base, tokenizer, policy.vocab_size, self._ends_at_end_of_turn(prompts))
        distribution = Distribution(
            **config.sampling(training),
            end_tokens=ends,
            vocab_size=None if tokenizer is None else max(tokenizer.get_vocab().values()) + 1,
        )
        decoder = ResponseDecoder(tokenizer, config.stop_sequences, ends, config.keep_stop_sequences)
        processes, seed = self._engine.processes, (self.args.seed, int(training))
        return Experience(policy, self._inference, distribution, decoder, self._rewards, processes, seed, self._sampler)

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> Any:
        """Tokenize a dataset's prompts, and check that the user's functions can be called with its columns."""
        config, policy = self._config, self._policy
        prompts = PromptSet(
            dataset,
            "train_dataset" if training else "eval_dataset",
            self._tokenizer,
            seed=seed,
            longest=longest_prompt(policy.base, config.seq_length, config.sampling(training)["max_new_tokens"]),
            start_token=start_token(policy.base, self._tokenizer, policy.vocab_size),
            vocab_size=policy.vocab_size,
            chat_template_kwargs=config.chat_template_kwargs,
            **self._prompt_options(),
        )
        self._rewards.check_keywords(prompts.columns)
        if self._metric_fn and not training:
            self._metric_fn.check_keywords(prompts.columns)
        return prompts

    def get_train_dataloader(self) -> RolloutBuffer:
        """Return a new rollout buffer."""
        if self.train_dataset is None:
            raise InputError("Training needs a train_dataset of prompts.")
        prompts = self._loaders.rows(self.train_dataset, training=True)
        experience = self._experience(training=True, prompts=prompts)
        eval_datasets = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        for held_out in eval_datasets:
            if held_out is not None:
                self._loaders.rows(held_out, training=False)  # Report a mistake in them before training starts.

        self._train_experience = experience
        self._sample_log = SampleLog(Path(self.args.output_dir), self._engine.processes)
        self._meters.restore({})
        self._buffer: Any = self._buffer_class(prompts, experience, self._config, self._meters, self._log_samples)
        self._loaders.start_stream(self._buffer, self._train_batch_size)
        if checkpoint := self._resumption.checkpoint:
            if self._policy.adapter_reference is not None and self._reference_was_saved:
                self._policy.adapter_reference.load(self._reference_file(checkpoint))
            if self.args.ignore_data_skip:
                self._buffer.load(checkpoint, restart_prompts=True)
        return self._buffer

    def _log_samples(self, samples: Sequence[Sample], scores: Sequence[Score], **columns: Any) -> None:
        if self._config.log_completions:
            self._sample_log.write(self.state.global_step, samples, scores, **columns)

    def set_initial_training_values(self, args: TrainingArguments, dataloader: RolloutBuffer) -> Any:
        """Without `max_steps`, train for enough rounds to use each prompt `num_train_epochs` times."""
        if args.max_steps <= 0:
            args = copy.copy(args)
            args.max_steps = dataloader.steps_for(args.num_train_epochs)
        return super().set_initial_training_values(args, dataloader)

    # Updates

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Batch], float]:
        self._probe_policy()  # A run that resumes inside a round has sampled nothing yet.
        return super().get_batch_samples(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        cure = f"{self._method} differentiates the policy in evaluation mode, so choose another model."
        # This covers the backward pass too, in which checkpointed layers run again.
        with as_input_errors(self._policy.base, cure), self._kernels():
            return super().training_step(*args, **kwargs)

    def _forward(self, model: nn.Module, batch: RolloutBatch) -> tuple[Tensor, Any]:
        """Return each response token's log-probability and value, and record how far sampling was from the first."""
        wrapper, distribution = getattr(model, "_orig_mod", model), self._train_experience.distribution
        with self.accelerator.autocast():
            logprobs, values = self._policy.logprobs_and_values(wrapper, batch, distribution)
        if self._buffer.is_on_policy:
            gaps = (logprobs.detach() - batch.sampled_logprobs).abs()
            self._meters.add(len(gaps), logprob_gap=gaps.sum())
            self._meters.add_peak("logprob_gap_max", gaps.max())
        return logprobs, values

    def _engine_weights(self, batch: RolloutBatch, old_logprobs: Tensor) -> Tensor | float:
        """Return each token's factor on the policy loss, which corrects for another engine having sampled it."""
        if not self._train_experience.sampler_is_external:
            return 1.0
        return engine_weights(old_logprobs, batch.sampled_logprobs, batch.lengths)[batch.rows]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Add the method's metrics to each training log."""
        if "loss" in logs:
            logs.update(self._training_figures())
            if logs.get("logprob_gap", 0) > _LARGEST_GAP:
                notify_once(f"Sampling and training disagree by over {_LARGEST_GAP} nats a token. See logprob_gap.")
        super().log(logs, start_time)

    def _training_figures(self) -> dict[str, float]:
        figures = self._meters.report(self._engine.processes)
        if self._always_reports_kl:
            figures.setdefault("kl", math.nan)
        return figures

    # Evaluation

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Evaluate, and print some samples. Each prediction is a dictionary: prompt, output, reward, KL, metrics."""
        self._results: list[Result] = []
        self._eval_experience = self._experience(training=False, prompts=dataloader.dataset)
        output = super().evaluation_loop(dataloader, *args, **kwargs)
        if self.is_world_process_zero():
            with reporting("The table of samples"):
                tqdm.write(f"Samples at step {self.state.global_step}:\n{table(self._samples)}")
        return output._replace(predictions=self._samples)

    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Sample and score a batch of prompts, and keep the results for `summarize_evaluation`."""
        experience, size = self._eval_experience, self._train_batch_size  # That size is known to fit in memory.
        rollouts, samples = experience.generate(inputs["prompts"])
        scores = experience.score(samples[: inputs["count"]])  # The rest only pad the last batch.
        kls: list[float | None] = [math.nan if self._always_reports_kl else None] * len(rollouts)
        if experience.policy.has_reference:
            batches = [rollouts[start : start + size] for start in range(0, len(rollouts), size)]
            experience.complete(batches, recompute=experience.rounds_differently)
            kls = [self._kl_of_response(kl_estimate(log_ratio_of(each))).item() for each in rollouts]
        for sample, score, kl in zip(samples, scores, kls, strict=False):
            self._results.append(Result(sample, float(score.total), kl, score))
        return None, None, None

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        """Gather all replicas' results in the prompts' order, and compute the metrics on the first process."""
        processes = self._engine.processes
        results = sorted(processes.from_all_replicas(self._results), key=lambda result: result.sample.source.position)
        metrics, self._samples = processes.once(lambda: summarize(results, self._metric_fn))
        return metrics
