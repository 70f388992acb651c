"""What PPOTrainer makes of its arguments before any training."""

from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainingArguments, set_seed

from hf_pretrain.distributed.engine import Engine
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.trainers.base.checks import context_length
from hf_pretrain.trainers.rl.layers import thaw
from hf_pretrain.trainers.rl.ppo.config import PPOConfig

VALUE_HEAD, REFERENCE = "ppo_value_head", "ppo_reference"


def prepared_model(model: Any, peft_config: Any, seed: int) -> Any:
    """Without what an earlier PPOTrainer did to it, and with the adapter."""
    if not hasattr(model, "get_output_embeddings"):
        raise InputError(f"model is a {type(model).__name__}. Load the policy with AutoModelForCausalLM.")
    if hasattr(model, "_orig_mod"):
        notify_once("torch.compile is ignored: PPO makes its own passes.")
        model = model._orig_mod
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
    args = trainer.args
    if not engine.supports_side_modules:
        raise InputError("PPO shards a model only with DeepSpeed. Use its ZeRO stage 3, as in --deepspeed zero3.")
    if config.stop_sequences and not isinstance(trainer.processing_class, PreTrainedTokenizerBase):
        raise InputError("stop_sequences needs a tokenizer. Pass one as processing_class.")

    ignored = {
        "data_collator": has_collator,
        "compute_loss_func": trainer.compute_loss_func,
        "label_smoothing_factor": args.label_smoothing_factor,
        "neftune_noise_alpha": args.neftune_noise_alpha,
        "torch_compile": args.torch_compile,
    }
    for name in filter(ignored.get, ignored):
        notify_once(f"{name} is ignored: PPO makes its own batches, passes and loss.")
    if trainer.compute_metrics:
        notify_once("compute_metrics is ignored: PPO takes its metrics from metric_fn.")
    sampling = config.training_gen_kwargs
    if sampling["top_k"] or sampling["top_p"] < 1:
        notify_once(
            "With top_k or top_p, rollouts do not follow the distribution that is trained, which biases the KL."
        )
    if config.target and not config.init_kl_coef:
        notify_once("target has no effect: the KL coefficient adapts by factors, and init_kl_coef is 0.")
    if not engine.owns_model:  # It keeps a copy in fp32.
        _check_precision(trainer.model)
    _translate_best_metric(args)


def _check_precision(model: Any) -> None:
    """`from_pretrained` keeps a checkpoint's own dtype, so users train in it without having chosen to."""
    if coarse := next((w.dtype for w in model.parameters() if w.requires_grad and w.dtype.itemsize < 4), None):
        harm = "Adam's moments underflow" if coarse == torch.float16 else "small updates are rounded away"
        notify_once(
            f"The weights that train are {coarse}, in which {harm}. Load the policy with dtype=torch.float32, and "
            "set bf16=True for mixed precision."
        )


def _translate_best_metric(args: TrainingArguments) -> None:
    name = (args.metric_for_best_model or "").removeprefix("eval_")
    if name == "loss":  # Trainer's default.
        notify_once("PPO's evaluation has no loss, so the best model is the one with the highest reward.")
        args.metric_for_best_model, args.greater_is_better = "reward", True
    elif name == "reward/mean":
        notify_once("What trlX calls reward/mean is called reward here, and picks the best model.")
        args.metric_for_best_model = "reward"
    if args.lr_scheduler_type == "reduce_lr_on_plateau" and args.greater_is_better:  # It would wait for a fall.
        args.lr_scheduler_kwargs = {"mode": "max", **(args.lr_scheduler_kwargs or {})}


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int) -> tuple[int, ...]:
    """The tokenizer's, and those at which the model's own `generate` would stop."""
    listed = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    tokens = {getattr(tokenizer, "eos_token_id", None), *(listed if isinstance(listed, list | tuple) else [listed])}
    return tuple(sorted(token for token in tokens if token is not None and 0 <= token < vocab_size))


def start_token(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, vocab_size: int) -> int | None:
    tokens = (
        getattr(owner, f"{name}_token_id", None) for owner in (tokenizer, model.config) for name in ("bos", "eos")
    )
    return next((token for token in tokens if isinstance(token, int) and 0 <= token < vocab_size), None)


def longest_prompt(model: PreTrainedModel, config: PPOConfig, max_new_tokens: int) -> int | None:
    context = context_length(model)
    if context and config.seq_length and config.seq_length > context:
        notify_once(f"seq_length is lowered to the model's context of {context:,} tokens.")
    length = min(filter(None, (config.seq_length, context)), default=None)
    if length is not None and length <= max_new_tokens:
        raise InputError(
            f"max_new_tokens is {max_new_tokens}, which leaves no room for a prompt in {length}. Lower it."
        )
    return length and length - max_new_tokens
