"""Checks a trainer's arguments and prepares its model, before any training."""

import copy
import re
from typing import Any, TypeVar

import torch
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments, set_seed

from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.shards import has_sharded_layers
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.trainers.rl.config import RLConfig
from hf_pretrain.trainers.rl.reference import thaw
from hf_pretrain.trainers.rl.samplers import BuiltinSampler, ContinuousBatchingSampler, Sampler

Config = TypeVar("Config", bound=RLConfig)

# After a method's name, as in ppo_value_head, these are attributes of the model and names of files.
VALUE_HEAD, REFERENCE = "value_head", "reference"
_SIDE_MODULE = re.compile(f"(ppo|grpo)_({VALUE_HEAD}|{REFERENCE})")


def checked_config(config: Config | None, kind: type[Config], name: str) -> Config:
    """Return a copy of the user's settings, or the defaults."""
    if config is None:
        return kind()
    if not isinstance(config, kind):
        given = type(config).__name__
        whose = f"{type(config).__module__.partition('.')[0]}'s" if given == kind.__name__ else f"a {given}"
        raise InputError(f"{name} must be a {kind.__name__}, not {whose}.")
    config = copy.copy(config)
    config.__post_init__()  # Check it again, in case a field was set after it was made.
    return config


def chosen_sampler(sampler: Sampler | None, config: RLConfig) -> Sampler:
    """Return the user's sampler, or else the one that the settings describe."""
    is_tuned, is_batching = config.compile_sampling or config.cuda_graphs, config.use_transformers_continuous_batching
    if is_tuned and (is_batching or sampler is not None):
        raise InputError(
            "compile_sampling and cuda_graphs are for the default sampler. Unset them, or choose no other."
        )
    if sampler is None and is_batching:
        return ContinuousBatchingSampler()
    if sampler is None:
        return BuiltinSampler(compile=config.compile_sampling, cuda_graphs=config.cuda_graphs)
    if is_batching:
        raise InputError("sampler and use_transformers_continuous_batching both choose the sampler. Give only one.")
    if isinstance(sampler, type) or not isinstance(sampler, Sampler):
        raise InputError(f"sampler must be an object with the methods load_weights and sample, not {sampler!r:.60}.")
    return sampler


def prepared_model(model: Any, peft_config: Any, seed: int, method: str) -> Any:
    """Return the model to train: uncompiled, with an earlier trainer's changes undone, and with the adapter."""
    if not hasattr(model, "get_output_embeddings"):
        raise InputError(f"model is a {type(model).__name__}. Load the policy with AutoModelForCausalLM.")
    if hasattr(model, "_orig_mod"):
        notify_once(f"torch.compile is ignored: {method} makes its own passes.")
        model = model._orig_mod
    if any(map(has_sharded_layers, model.modules())):
        raise InputError("FSDP has sharded this model already, so it cannot be copied. Save it, and load it anew.")
    for name in filter(_SIDE_MODULE.fullmatch, dict(model.named_children())):
        delattr(model, name)
    if not hasattr(model, "peft_config"):
        thaw(model)
    if peft_config is not None:
        from peft import get_peft_config, get_peft_model

        if hasattr(model, "peft_config"):
            raise InputError("The model has an adapter already. Leave out peft_config, or merge the adapter first.")
        set_seed(seed)
        model = get_peft_model(model, get_peft_config(peft_config) if isinstance(peft_config, dict) else peft_config)
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise InputError(
            f"{method} cannot train virtual tokens, which shift every position. Use an adapter such as LoRA."
        )
    return model


def check_trainer(trainer: Trainer, engine: Engine, config: RLConfig, method: str, has_collator: bool) -> None:
    """Refuse settings that the method cannot work with, and give a notice for each that it ignores."""
    args = trainer.args
    if config.stop_sequences and not isinstance(trainer.processing_class, PreTrainedTokenizerBase):
        raise InputError("stop_sequences needs a tokenizer. Pass one as processing_class.")
    if args.metric_for_best_model in ("kl", "eval_kl") and not config.needs_reference:
        raise InputError("metric_for_best_model is the KL, which is not measured while its weight is 0. Choose reward.")

    ignored = {
        "data_collator": has_collator,
        "compute_loss_func": trainer.compute_loss_func,
        "label_smoothing_factor": args.label_smoothing_factor,
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "torch_compile": args.torch_compile,
    }
    for name, is_set in ignored.items():
        if is_set:
            notify_once(f"{name} is ignored: {method} makes its own batches, passes and loss.")
    if args.torch_compile and not config.compile_sampling:
        notify_once("compile_sampling compiles the sampling, which takes most of the time.")
    if trainer.compute_metrics:
        notify_once(f"compute_metrics is ignored: {method} takes its metrics from metric_fn.")
    sampling = config.sampling(training=True)
    if sampling["top_k"] or sampling["top_p"] < 1:
        notify_once(
            "With top_k or top_p, rollouts are off the trained distribution, which biases the KL and the gradient."
        )
    if not engine.owns_model:  # An engine that does keeps fp32 master weights.
        _check_precision(trainer.model)


def best_metric_settings(args: TrainingArguments, method: str) -> dict[str, Any]:
    """Return the arguments to change so that the best model, and a plateau schedule, follow the reward."""
    settings: dict[str, Any] = {}
    name = (args.metric_for_best_model or "").removeprefix("eval_")
    if name == "loss":  # Trainer's default.
        notify_once(f"{method}'s evaluation has no loss, so the best model is the one with the highest reward.")
        settings = {"metric_for_best_model": "reward", "greater_is_better": True}
    elif name == "reward/mean":
        notify_once("What trlX calls reward/mean is called reward here, and picks the best model.")
        settings = {"metric_for_best_model": "reward"}
    if args.lr_scheduler_type == "reduce_lr_on_plateau" and settings.get("greater_is_better", args.greater_is_better):
        settings["lr_scheduler_kwargs"] = {"mode": "max", **(args.lr_scheduler_kwargs or {})}  # Its default is "min".
    return settings


def _check_precision(model: Any) -> None:
    """Warn of 16-bit trainable weights. `from_pretrained` keeps a checkpoint's dtype, so users may not know."""
    dtype = next((w.dtype for w in model.parameters() if w.requires_grad and w.dtype.itemsize < 4), None)
    if dtype is not None:
        harm = "Adam's moments underflow" if dtype == torch.float16 else "small updates are rounded away"
        notify_once(
            f"The weights that train are {dtype}, in which {harm}. Load the policy with dtype=torch.float32, and "
            "set bf16=True for mixed precision."
        )
