"""Translates trlX's settings into the PPO recipe's options. Each key either takes effect or gets a notice."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.limits import parse_json
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.trainers.rl.ppo.config import SAMPLING_OPTIONS

Keys = dict[str, Setting]  # By dotted name, such as "method.gamma".

_METHOD = (
    *("num_rollouts", "chunk_size", "ppo_epochs", "init_kl_coef", "target", "horizon", "gamma", "lam", "cliprange"),
    *("cliprange_value", "vf_coef", "scale_reward", "ref_mean", "ref_std", "cliprange_reward"),
    "num_value_layers_unfrozen",
)
# Keys whose last part is the name of the recipe's option.
_SAME_NAME = (
    *(f"method.{name}" for name in _METHOD),
    *(f"method.gen_kwargs.{name}" for name in SAMPLING_OPTIONS),
    *("train.seq_length", "train.resume_from_checkpoint", "train.run_name", "train.seed", "model.num_layers_unfrozen"),
    *("model.peft_config.lora_alpha", "tokenizer.tokenizer_path", "tokenizer.truncation_side"),
    *("optimizer.kwargs.weight_decay", "scheduler.kwargs.warmup_steps"),
)
# Keys whose value goes unchanged to one of the recipe's options.
_RENAMED = {
    **{key: key.rpartition(".")[2] for key in _SAME_NAME},
    "train.epochs": "num_rounds",
    "train.total_steps": "max_steps",
    "train.checkpoint_interval": "save_steps",
    "train.eval_interval": "eval_steps",
    "train.checkpoint_dir": "output_dir",
    "train.project_name": "project",
    "train.tracker": "report_to",
    "model.model_path": "model_name_or_path",
    "model.peft_config.r": "lora_rank",
    "model.peft_config.target_modules": "lora_target_modules",
    "optimizer.kwargs.lr": "learning_rate",
    "optimizer.kwargs.eps": "adam_epsilon",
}
# Keys that a logger reads from an environment variable.
_ENVIRONMENT = {
    "train.project_name": "WANDB_PROJECT",
    "train.entity_name": "WANDB_ENTITY",
    "train.group_name": "WANDB_RUN_GROUP",
    "train.tags": "WANDB_TAGS",
    "train.logging_dir": "TENSORBOARD_LOGGING_DIR",
}
_OPTIMIZERS = {
    **dict.fromkeys(["adamw", "adam", "distributed_fused_adam"], "adamw_torch_fused"),
    **dict.fromkeys(["adamw_8bit_bnb", "adam_8bit_bnb"], "adamw_bnb_8bit"),
    "sgd": "sgd",
}
# Keys that allow only these values.
_CHOICES = {
    "train.trainer": ("AcceleratePPOTrainer", "NeMoPPOTrainer"),
    "train.pipeline": ("PromptPipeline",),
    "train.save_best": (True, False),
    "train.save_optimizer": (True, False),
    "model.model_arch_type": ("causal",),
    "model.peft_config.peft_type": ("LORA",),
    "model.peft_config.task_type": ("CAUSAL_LM",),
    "model.peft_config.bias": ("none",),
    "model.peft_config.inference_mode": (False,),
    "method.gen_kwargs.num_beams": (1,),
    "optimizer.name": tuple(_OPTIMIZERS),
    "scheduler.name": ("cosine_annealing", "CosineAnnealing", "linear"),
    "method.name": ("PPOConfig",),
}
_LINEAR_DECAY = [f"scheduler.kwargs.{name}" for name in ("start_factor", "end_factor", "total_iters")]
# Keys that are accepted and ignored, with the reason for the notice.
_WITHOUT_EFFECT = {
    "train.trainer": "there is one trainer, and --deepspeed or --tensor_parallel_size distributes it",
    "train.trainer_kwargs": "the model comes from --model_name_or_path or a preset",
    "train.orchestrator": "the trainer samples its own rollouts",
    "model.model_extra_configs": "the model loads with its saved configuration",
    "model.peft_config.lora_dropout": "dropout is off in PPO",
    "model.peft_config.fan_in_fan_out": "the model's layers decide it",
    "method.gen_kwargs.use_cache": "the sampler keeps its own cache",
    "tokenizer.padding_side": "the trainer does its own padding",
    "tokenizer.tokenizer_extra_configs": "the tokenizer loads with its saved configuration",
    **{f"method.gen_kwargs.{name}_token_id": "the tokenizer decides it" for name in ("eos", "pad")},
    **dict.fromkeys(_LINEAR_DECAY, "linear decay goes from the full rate to 0, over the whole run"),
}
# Keys that the functions below convert.
_TRANSLATED = (
    *("train.batch_size", "train.minibatch_size", "train.rollout_logging_dir", "optimizer.kwargs.betas"),
    *("method.gen_kwargs.max_length", "method.gen_kwargs.min_length"),
    *(f"scheduler.kwargs.{name}" for name in ("T_max", "eta_min", "constant_steps", "min_lr")),
    *(f"method.gen_experience_kwargs.{name}" for name in SAMPLING_OPTIONS),
)
_KNOWN = sorted({*_RENAMED, *_ENVIRONMENT, *_CHOICES, *_WITHOUT_EFFECT, *_TRANSLATED})
_ENDLESS = 1e9  # A decay over at least this many steps counts as a constant learning rate.


def read_trlx_keys(argument: str) -> Keys:
    """Read `argument`, which is JSON text or a YAML or JSON file, and flatten it to dotted keys."""
    if argument.lstrip().startswith("{"):
        try:
            pairs = parse_json(argument, "The overrides", object_pairs_hook=_without_repeats)
        except json.JSONDecodeError as error:
            example = """'{"method.init_kl_coef": 0.1}'"""
            problem = f"column {error.colno}: not JSON ({error.msg})"
            raise InputError(f"The overrides, {problem}. Write them as in {example}.") from None
        top = {key: Setting(value, "The overrides") for key, value in pairs.items()}
    elif Path(argument).expanduser().is_file():
        top = read_settings(Path(argument).expanduser())
    else:
        raise InputError(f"""{argument}: neither an option, a file, nor JSON such as '{{"train.seed": 1}}'.""")
    leaves = [leaf for key, setting in top.items() for leaf in _leaves(key, setting.value, setting.place)]
    return _without_repeats(leaves)


def trlx_settings(keys: Keys, current: Mapping[str, Any]) -> Keys:
    """Return the options that `keys` translate to, and set the environment variables that loggers read.

    Args:
        current: The options as they would be without `keys`, which gives the batch size and the logger.
    """
    keys = {key: _among_choices(key, setting) for key, setting in keys.items()}
    values = {key: setting.value for key, setting in keys.items()}
    for key, value in values.items():
        if value and key in _WITHOUT_EFFECT and value != "AcceleratePPOTrainer":
            notify_once(f"{key} has no effect: {_WITHOUT_EFFECT[key]}.")
        if value and key in _ENVIRONMENT:
            os.environ[_ENVIRONMENT[key]] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
            tracker = _ENVIRONMENT[key].partition("_")[0].lower()
            if tracker not in str(current.get("report_to") or values.get("train.tracker")):
                notify_once(f"{key} has no effect without --report_to {tracker}.")

    found = _batch(keys, current) | _optimizer(keys) | _schedule(values) | _adapter(values) | _saving(values)
    found |= _lengths(keys)
    if values.get("method.cliprange_reward", 0) is None:
        found["cliprange_reward"] = 0  # None would mean the default.
    training_only = _under("method.gen_experience_kwargs", values)
    if training_only or "method.gen_experience_kwargs" in values:
        found["gen_experience_kwargs"] = training_only or None
    settings = {_RENAMED[key]: setting for key, setting in keys.items() if key in _RENAMED}
    return settings | {name: Setting(value, "trlX's settings") for name, value in found.items()}


def _among_choices(key: str, setting: Setting) -> Setting:
    """Check a value against its key's choices, ignoring case as trlX does, and return it in the usual spelling."""
    if setting.value is None or key not in _CHOICES:
        return setting
    for choice in _CHOICES[key]:
        if setting.value == choice or str(setting.value).lower() == str(choice).lower():
            return setting._replace(value=choice)
    choices = " or ".join(map(str, _CHOICES[key]))
    raise InputError(f"{setting.place}: {key} is {setting.value!r}, but must be {choices}.")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return the pairs as a dictionary, and refuse a key that occurs twice."""
    found = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f"The overrides set {key} twice. Keep one of them.")
        found[key] = value
    return found


def _leaves(key: str, value: Any, place: str) -> Iterator[tuple[str, Setting]]:
    """Yield the dotted keys and values under `key`, and refuse an unknown key."""
    value = None if value == "None" else value  # YAML reads Python's None as text.
    is_section = any(known.startswith(f"{key}.") for known in _KNOWN)
    ignored_sections = [known for known in _WITHOUT_EFFECT if key.startswith(f"{known}.")]
    if is_section and isinstance(value, dict):
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner, place)
    elif key in _KNOWN or (is_section and value is None):
        yield key, Setting(value, place)
    elif is_section:
        raise InputError(f"{place}: {key} is {value!r}, but must be a mapping.")
    elif ignored_sections:
        notify_once(f"{key} has no effect: {_WITHOUT_EFFECT[ignored_sections[0]]}.")
    elif key.startswith(("method.gen_kwargs.", "method.gen_experience_kwargs.")):
        section, _, name = key.rpartition(".")
        hint = did_you_mean(name, SAMPLING_OPTIONS).replace("mean ", f"mean {section}.")
        raise InputError(f"{place}: {key} is not a known setting. Sampling takes {', '.join(SAMPLING_OPTIONS)}.{hint}")
    else:
        elsewhere = [known for known in _KNOWN if known.endswith(f".{key.rpartition('.')[2]}")]
        sections = {known.rpartition(".")[0] for known in _KNOWN}
        hint = f" Did you mean {elsewhere[-1]}?" if len(elsewhere) == 1 else did_you_mean(key, [*_KNOWN, *sections])
        raise InputError(f"{place}: {key} is not a known setting of trlX's PPO.{hint}")


def _under(section: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values inside `section`, without its prefix."""
    return {key.removeprefix(f"{section}."): value for key, value in values.items() if key.startswith(f"{section}.")}


def _batch(keys: Keys, current: Mapping[str, Any]) -> dict[str, Any]:
    """Translate trlX's batch and minibatch sizes into a per-device batch size and accumulation steps."""
    batch, minibatch = _count(keys, "train.batch_size"), _count(keys, "train.minibatch_size")
    if batch is None and "train.minibatch_size" not in keys:
        return {}
    size, accumulation = current["per_device_train_batch_size"], current.get("gradient_accumulation_steps", 1)
    batch = batch or size * accumulation
    if minibatch is None:  # A preset that accumulates has chosen the size that fits in memory.
        minibatch = math.gcd(size, batch) if accumulation > 1 and "train.minibatch_size" not in keys else batch
    if batch % minibatch:
        raise InputError(f"train.minibatch_size is {minibatch}, but must divide train.batch_size, which is {batch}.")
    return {"per_device_train_batch_size": minibatch, "gradient_accumulation_steps": batch // minibatch}


def _lengths(keys: Keys) -> dict[str, Any]:
    """Translate the lengths in which trlX counts the prompt, and drop a `seq_length` that leaves no room for one."""
    found: dict[str, Any] = {}
    total, longest = _count(keys, "train.seq_length"), _count(keys, "method.gen_kwargs.max_new_tokens")
    if max_length := _count(keys, "method.gen_kwargs.max_length"):
        if longest:
            notify_once("method.gen_kwargs.max_length has no effect beside max_new_tokens.")
        else:
            longest = found["max_new_tokens"] = max_length
            notify_once(f"method.gen_kwargs.max_length allows {longest} new tokens here, however long the prompt is.")
    if keys.get("method.gen_kwargs.min_length", Setting(0, "")).value:
        shortest = _count(keys, "method.gen_kwargs.min_length") or 0
        if "method.gen_kwargs.min_new_tokens" in keys:
            notify_once("method.gen_kwargs.min_length has no effect beside min_new_tokens.")
        else:
            shortest = found["min_new_tokens"] = min(shortest, longest or shortest)
            notify_once(
                f"method.gen_kwargs.min_length asks for {shortest} new tokens here, however long the prompt is."
            )
    if total and longest and total <= longest:
        notify_once(f"train.seq_length leaves no room for a prompt before {longest} tokens, so the model's is used.")
        found["seq_length"] = None
    return found


def _count(keys: Keys, key: str) -> int | None:
    """Return a key's value as a positive integer, or None if it is not set."""
    value, place, _ = keys.get(key, Setting(None, ""))
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if value is not None and not (type(value) in (int, float) and 1 <= value < math.inf and value == int(value)):
        raise InputError(f"{place}: {key} is {value!r}, but must be a whole number above 0.")
    return None if value is None else int(value)


def _optimizer(keys: Keys) -> dict[str, Any]:
    """Translate the optimizer's name and betas."""
    found: dict[str, Any] = {}
    name, betas = keys.get("optimizer.name"), keys.get("optimizer.kwargs.betas")
    if name and name.value:
        found["optim"] = _OPTIMIZERS[name.value]
        if "adam" in name.value and "adamw" not in name.value:
            notify_once(f"optimizer.name {name.value} runs as AdamW, whose weight decay is decoupled.")
    if betas:
        if not (isinstance(betas.value, list) and len(betas.value) == 2):
            raise InputError(f"{betas.place}: optimizer.kwargs.betas is {betas.value!r}, but must be two numbers.")
        found["adam_beta1"], found["adam_beta2"] = betas.value
    return found


def _schedule(values: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the `scheduler` section into the closest of Trainer's schedules."""
    name = values.get("scheduler.name")
    given = {key: value for key, value in _under("scheduler.kwargs", values).items() if value is not None}
    for key, value in given.items():
        if type(value) not in (int, float):
            raise InputError(f"scheduler.kwargs.{key} is {value!r}, but must be a number.")
    if name is None and not given:
        return {}
    # trlX gets a constant learning rate, its default, from a cosine over 1e12 steps.
    length = given.get("T_max", given.get("constant_steps", 0 if name == "CosineAnnealing" else _ENDLESS))
    floor = given.get("eta_min", given.get("min_lr"))
    if name == "linear":
        return {"lr_scheduler_type": "linear"}
    if length >= _ENDLESS:
        notify_once("With these scheduler settings trlX's rate never falls, so the rate is constant here too.")
        return {"lr_scheduler_type": "constant_with_warmup"}
    for key in sorted(given.keys() & {"T_max", "constant_steps"}):
        notify_once(f"scheduler.kwargs.{key} has no effect: the cosine spans the whole run.")
    if floor:
        return {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": floor}}
    return {"lr_scheduler_type": "cosine"}


def _adapter(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `lora_rank` where `model.peft_config` implies one without giving it."""
    if "model.peft_config" in values:  # The section itself is a key only if it is null.
        return {"lora_rank": 0}
    given = _under("model.peft_config", values)
    return {"lora_rank": 8} if given and given.get("r") is None else {}  # peft's default


def _saving(values: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the settings for checkpoints, evaluation, logged samples and the best model."""
    found: dict[str, Any] = {}
    for key, strategy in [("train.checkpoint_interval", "save_strategy"), ("train.eval_interval", "eval_strategy")]:
        if values.get(key):
            found[strategy] = "steps"
    if values.get("train.save_optimizer") is not None:
        found["save_only_model"] = not values["train.save_optimizer"]
    if values.get("train.rollout_logging_dir"):
        notify_once("train.rollout_logging_dir turns on log_completions, which writes into the output folder.")
        found["log_completions"] = True
    if values.get("train.save_best"):
        notify_once("train.save_best keeps the best of the checkpoints that are saved, and names it in their state.")
        found |= {"metric_for_best_model": "reward", "greater_is_better": True, "eval_strategy": "steps"}
    return found
