"""Reads Open-Llama's training YAML, model JSON and weight files. Every key is applied, or explained in a notice."""

import math
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError

from hf_pretrain.distributed.fsdp_building import built_in_shards
from hf_pretrain.errors import InputError, check_range, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.formats.reading import explained, require_fit
from hf_pretrain.models.configuration_open_llama import OpenLlamaConfig
from hf_pretrain.models.modeling_open_llama import OpenLlamaForCausalLM

MODEL_OPTIONS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "initializer_range"),
    *("rms_norm_eps", "hidden_dropout_prob", "attention_dropout_prob"),
    *("use_stable_embedding", "shared_input_output_embedding"),
)
_OLDER_MODEL_KEYS = {"torch_dtype", "use_memorry_efficient_attention", "rope_theta", "rope_scaling", "_name_or_path"}
_RENAMED = {
    "data.mode": "mode",
    "data.seq_length": "max_length",
    "data.tokenizer_model_path": "tokenizer_path",
    "train.train_batch_size": "per_device_train_batch_size",
    "train.lr": "learning_rate",
    "train.weight_decay": "weight_decay",
    "train.train_num_workers": "dataloader_num_workers",
    "train.gradient_accumulation_steps": "gradient_accumulation_steps",
    "train.train_and_eval": "generate_samples",
    "train.gradient_checkpointing_enable": "activation_checkpointing",
    "train.use_lora": "use_lora",
    "log_interval": "logging_steps",
    "eval_interval": "eval_steps",
    "save_interval": "save_steps",
    "work_dir": "output_dir",
}
_UNUSED_KEYS = {
    "data.num_sequences": "documents are packed a few hundred rows at a time, and no group is dropped",
    "data.split_by_shard": "the processes always get equal shares of the files, and no file is left out",
    "train.initializer_range": "the model's JSON decides it, as in the original",
    "train.prefetch_factor": "a worker reads ahead in blocks of hundreds of rows (see --dataloader_prefetch_factor)",
}
_TRANSLATED = (
    *("data.data", "data.pad_to_max", "data.sequence_sample_mode", "data.concat_multiple_sequence"),
    *("train.num_training_steps", "train.num_warmup_steps", "train.ckpt", "project_name"),
)
_FIXED_BY_THE_ORIGINAL = {
    "streaming": True,
    "dialogue_format": "paired",
    "lr_scheduler_type": "cosine",
    "adam_beta1": 0.9,
    "adam_beta2": 0.95,
}


def original_settings(chosen: Mapping[str, Any]) -> dict[str, Setting]:
    """Return the settings that `--train_config` and `--model_config` stand for."""
    settings = {}
    if path := chosen.get("model_config"):
        config = OpenLlamaConfig(**read_model_config(path))
        settings = {name: Setting(getattr(config, name), path) for name in (*MODEL_OPTIONS, "vocab_size")}
    if path := chosen.get("train_config"):
        if "model_config" not in chosen:
            notify_once("Without --model_config the sizes are the preset's. The original's is --config open-llama-7b.")
        settings |= _training_settings(Path(path))
    return settings


def read_model_config(path: str | None) -> dict[str, Any]:
    """Return the keywords for `OpenLlamaConfig` in the original's model JSON, or none if there is no path."""
    if path is None:
        return {}
    settings, known = read_settings(Path(path)), OpenLlamaConfig().to_dict().keys() | _OLDER_MODEL_KEYS
    for name in sorted(settings.keys() - known):
        if hint := did_you_mean(name, known):
            raise InputError(f"{settings[name].place}: {name} is not a key of the model.{hint}")
        notify_once(f"{settings.pop(name).place}: {name} is ignored, since the model has no such key.")
    values = {name: setting.value for name, setting in settings.items() if name not in ("model_type", "_name_or_path")}
    try:
        OpenLlamaConfig(**values)
    except (ValueError, TypeError, StrictDataclassError) as error:
        raise InputError(f"{path}: {error.__cause__ or error}") from None
    return values


def load_weights(path: str, config: OpenLlamaConfig) -> OpenLlamaForCausalLM:
    """Load a model from a file with a state dict, either bare or under DeepSpeed's `module` key."""
    if not Path(path).is_file():
        raise InputError(f"{path}: no such file. Give a file of weights, or none for random ones.")
    with explained(f"{path}: cannot read the weights"), built_in_shards():
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        model, report = OpenLlamaForCausalLM.from_pretrained(
            None,
            config=config,
            state_dict=tensors.get("module", tensors),
            use_kernels=False,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,  # Reported below, with the other faults.
            output_loading_info=True,
        )
    require_fit(
        path,
        missing=report["missing_keys"],
        unexpected=report["unexpected_keys"],
        misshapen=report["mismatched_keys"],
        cure="Use the model JSON and the tokenizer that these weights were trained with.",
    )
    model.name_or_path = model.config.name_or_path = ""  # It would be "None", which peft looks up on the Hub.
    return model


def _training_settings(path: Path) -> dict[str, Setting]:
    """Translate the original's training YAML into our settings."""
    keys = _read_keys(path)
    values = {key: setting.value for key, setting in keys.items()}
    settings = {name: Setting(value, str(path)) for name, value in _FIXED_BY_THE_ORIGINAL.items()}
    settings |= {_RENAMED[key]: setting for key, setting in keys.items() if key in _RENAMED}
    for key in keys.keys() & _UNUSED_KEYS.keys():
        notify_once(f"{path}: {key} is not needed: {_UNUSED_KEYS[key]}.")

    if not isinstance(values.get("data.data"), dict) or not values["data.data"]:
        raise InputError(f"{path}: data.data must map names to globs, as in `pile: data/part-pile*.jsonl.zst`.")
    found: dict[str, Any] = {
        "data": list(values["data.data"].values()),
        "long_documents": _long_documents(values, path),
    }
    for key, name in [("train.num_training_steps", "max_steps"), ("train.num_warmup_steps", "warmup_steps")]:
        if key in keys:  # The original counts micro-batches.
            accumulation = values.get("train.gradient_accumulation_steps", 1)
            check_range(f"{path}: train.gradient_accumulation_steps", accumulation, float, at_least=1)
            check_range(f"{keys[key].place}: {key}", values[key], float, at_least=0)
            found[name] = math.ceil(values[key] / accumulation)
    if ckpt := values.get("train.ckpt"):
        found["ckpt" if Path(str(ckpt)).suffix in (".pth", ".pt", ".bin") else "model_name_or_path"] = ckpt
    if values.get("train.use_lora") and values.get("train.weight_decay"):
        notify_once(f"{path}: train.weight_decay is ignored under LoRA, as in the original.")
        found["weight_decay"] = 0
    if project := values.get("project_name"):
        found["project"] = os.environ.setdefault("WANDB_PROJECT", str(project))
        notify_once(f"{path}: project_name takes effect with --report_to wandb.")
    return settings | {name: Setting(value, str(path)) for name, value in found.items()}


def _read_keys(path: Path) -> dict[str, Setting]:
    """Read the training YAML, and refuse any key that the original does not have."""
    keys = read_settings(path, sections=("data", "train"))
    known = [*_RENAMED, *_UNUSED_KEYS, *_TRANSLATED]
    for key, setting in keys.items():
        if key not in known:
            raise InputError(f"{setting.place}: {key} is not a key of Open-Llama's.{did_you_mean(key, known)}")
    return keys


def _long_documents(values: Mapping[str, Any], path: Path) -> str:
    """Return the `--long_documents` that matches the original's sampling keys, with notices for what differs."""
    mode, padded = values.get("data.sequence_sample_mode", "truncation"), values.get("data.pad_to_max", True)
    if mode not in ("none", None, "truncation", "sample", "split"):
        raise InputError(f"{path}: data.sequence_sample_mode is {mode!r}. Use none, truncation, sample or split.")
    if padded or not values.get("data.concat_multiple_sequence"):
        notify_once(
            f"{path}: whatever pad_to_max and concat_multiple_sequence say, documents are packed and kept apart. "
            "That gives the loss of padded ones, with more documents in a batch."
        )
    else:
        notify_once(
            f"{path}: packed documents are kept apart. For the original's rows, pass --isolate_documents false."
        )
    if mode == "split":
        notify_once(f"{path}: sequence_sample_mode split keeps each document's last piece, which the original drops.")
    if mode == "truncation" and not padded:
        notify_once(f"{path}: sequence_sample_mode truncation cuts nothing without pad_to_max, as in the original.")
    if mode == "truncation" and padded:
        return "truncate"
    return "sample" if mode == "sample" else "keep"
