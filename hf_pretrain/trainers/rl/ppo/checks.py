"""Checks `PPOTrainer`'s arguments and prepares its model, before any training."""

from typing import Any

import torch
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments, set_seed

from hf_pretrain.distributed.engine import Engine
from hf_pretrain.distributed.shards import has_sharded_layers
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.trainers.rl.ppo.config import PPOConfig
from hf_pretrain.trainers.rl.reference import thaw

VALUE_HEAD, REFERENCE = "ppo_value_head", "ppo_reference"  # Attributes of the model, and names of files.


def prepared_model(model: Any, peft_config: Any, seed: int) -> Any:
    """Return the model to train: uncompiled, with an earlier `PPOTrainer`'s changes undone, and with the adapter."""
    if not hasattr(model, "get_output_embeddings"):
        raise InputError(f"model is a {type(model).__name__}. Load the policy with AutoModelForCausalLM.")
    if hasattr(model, "_orig_mod"):
        notify_once("torch.compile is ignored: PPO makes its own passes.")
        model = model._orig_mod
    if any(map(has_sharded_layers, model.modules())):
        raise InputError("FSDP has sharded this model already, so it cannot be copied. Save it, and load it anew.")
    for name in {VALUE_HEAD, REFERENCE} & dict(model.named_children()).keys():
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
        raise InputError("PPO cannot train virtual tokens, which shift every position. Use an adapter such as LoRA.")
    return model


def check_trainer(trainer: Trainer, engine: Engine, config: PPOConfig, has_collator: bool) -> None:
    """Refuse settings that PPO cannot work with, and give a notice for each that it ignores."""
    args = trainer.args
    if not engine.supports_side_modules:
        raise InputError("PPO cannot add a value head to a model that is sharded on loading. Use --fsdp or DeepSpeed.")
    if config.stop_sequences and not isinstance(trainer.processing_class, PreTrainedTokenizerBase):
        raise InputError("stop_sequences needs a tokenizer. Pass one as processing_class.")

    ignored = {
        "data_collator": has_collator,
        "compute_loss_func": trainer.compute_loss_func,
        "label_smoothing_factor": args.label_smoothing_factor,
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "torch_compile": args.torch_compile,
    }
    for name, is_set in ignored.items():
        if is_set:
            notify_once(f"{name} is ignored: PPO makes its own batches, passes and loss.")
    if trainer.compute_metrics:
        notify_once("compute_metrics is ignored: PPO takes its metrics from metric_fn.")
    sampling = config.training_gen_kwargs
    if sampling["top_k"] or sampling["top_p"] < 1:
        notify_once("With top_k or top_p, rollouts do not follow the trained distribution, which biases the KL.")
    if config.target and not config.init_kl_coef:
        notify_once("target has no effect: the KL coefficient adapts by factors, and init_kl_coef is 0.")
    if not engine.owns_model:  # An engine that does keeps fp32 master weights.
        _check_precision(trainer.model)


def best_metric_settings(args: TrainingArguments) -> dict[str, Any]:
    """Return the arguments to change so that the best model, and a plateau schedule, follow PPO's reward."""
    settings: dict[str, Any] = {}
    name = (args.metric_for_best_model or "").removeprefix("eval_")
    if name == "loss":  # Trainer's default.
        notify_once("PPO's evaluation has no loss, so the best model is the one with the highest reward.")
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
