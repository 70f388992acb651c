"""What a model card says about the run: its data, tokens, settings and results."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from hf_pretrain import __version__
from hf_pretrain.data.rows import Rows
from hf_pretrain.formats.adapters import is_on_hub
from hf_pretrain.hub.card import CUSTOM_CODE_TAG, Card, as_text, one_line, tables
from hf_pretrain.models.remote_code import ConfigWithCode
from hf_pretrain.optim.muon import Muon
from hf_pretrain.optim.schedules import scheduler_kwargs
from hf_pretrain.optim.settings import OptimizerSettings, describe_optimizer, innermost
from hf_pretrain.trainers.base.checks import optimizer_name

_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps")
_ARGUMENTS = ("max_grad_norm", "per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "seed")
_TIMINGS = ("_runtime", "_per_second", "_time")

Names = str | list[str] | None


@dataclasses.dataclass
class CardOptions:
    """The arguments of `Trainer.create_model_card`."""

    language: Names = None
    license: str | None = None
    tags: Names = None
    model_name: str | None = None
    finetuned_from: str | None = None
    tasks: Names = None
    dataset_tags: Names = None
    dataset: Names = None
    dataset_args: Names = None


def describe_run(trainer: Any, options: CardOptions, inputs: Mapping[str, Any]) -> Card:
    """Make the card of a trainer's run so far. `inputs` are the recipe's options that name files."""
    model = trainer._bare_model
    base = options.finetuned_from or getattr(model, "name_or_path", "")
    tags = [*_listed(options.tags), *_listed(getattr(model, "model_tags", None))]
    if isinstance(getattr(model, "config", None), ConfigWithCode):  # An adapter's folder does not show it.
        tags.append(CUSTOM_CODE_TAG)
    metadata = {
        "language": _listed(options.language),
        "license": options.license and one_line(options.license),
        "tags": tags,
        "datasets": [name for name in _listed(options.dataset_tags) if is_on_hub(name)],
        "base_model": base if is_on_hub(base) and base != trainer.hub_model_id else None,
    }
    if options.tasks:
        metadata["pipeline_tag"] = _listed(options.tasks)[0]
    sections = {
        "Data": _data(trainer, options, inputs),
        "Training": _training(trainer, base),
        "Settings": _settings(trainer),
        "Results": _results(trainer.state.log_history, trainer.figures.objective),
    }
    name = trainer.args.hub_model_id or Path(trainer.args.output_dir).absolute().name
    return Card(as_text(options.model_name or name.rpartition("/")[2]), metadata, tables(sections))


def _listed(names: Any) -> list[str]:
    return [one_line(name) for name in ([names] if isinstance(names, str | Path) else names or [])]


def _data(trainer: Any, options: CardOptions, inputs: Mapping[str, Any]) -> dict[str, Any]:
    dataset = trainer.train_dataset
    named = getattr(getattr(dataset, "info", None), "dataset_name", None)
    data: dict[str, Any] = {"Dataset": _listed(options.dataset or options.dataset_tags or named)}
    data["Configuration"] = _listed(options.dataset_args)
    data |= {f"--{name}": [_shortened(path) for path in _listed(paths)] for name, paths in inputs.items()}
    for role, examples in (("Training", dataset), ("Evaluation", trainer.eval_dataset)):
        if isinstance(examples, Rows) and hasattr(examples, "tokens"):  # Windows over one long text.
            data[f"{role} tokens"] = len(examples.tokens)
        elif hasattr(examples, "__len__") and not isinstance(examples, dict):
            data |= {f"{role} examples": len(examples), f"{role} tokens": getattr(examples, "num_tokens", None)}
    return data | trainer.card_data()


def _shortened(path: str) -> str:
    """Drop the folders of a path that leaves the working directory, since they describe this machine."""
    return Path(path).name if path.startswith("..") else path


def _training(trainer: Any, base: str) -> dict[str, Any]:
    state = trainer.state
    return {
        "Trainer": type(trainer).__name__,
        "Started from": _shortened(base),
        "Steps": f"{state.global_step:,} of {state.max_steps:,}" if state.max_steps else None,
        "Tokens seen": state.num_input_tokens_seen or None,
        "Software": f"hf_pretrain {__version__}, transformers {transformers.__version__}, torch {torch.__version__}",
    }


def _settings(trainer: Any) -> dict[str, Any]:
    """Return the settings that really applied, which for the optimizer and its schedule need not be the arguments'."""
    args, scheduler = trainer.args, trainer.lr_scheduler
    settings = dict(trainer.publisher.training_settings or _optimizer_before_training(trainer))
    if scheduler is not None and not trainer._created_lr_scheduler:
        settings["lr_scheduler"] = type(getattr(scheduler, "scheduler", scheduler)).__name__
    else:
        settings |= {name: getattr(args, name) for name in _SCHEDULE}
        settings["lr_scheduler_kwargs"] = scheduler_kwargs(args, trainer.state.max_steps)
        if trainer.final_learning_rate is not None:
            settings |= {"lr_scheduler_type": trainer.decay_type, "final_learning_rate": trainer.final_learning_rate}
    settings |= {name: getattr(args, name) for name in _ARGUMENTS}
    if args.bf16 or args.fp16:
        settings["precision"] = "bf16" if args.bf16 else "fp16"
    settings |= trainer.card_settings()
    return {name: getattr(value, "value", value) for name, value in settings.items()}


def describe_training(model: Any, optimizer: Any) -> dict[str, Any]:
    """Return the settings of the optimizer and of any LoRA. Merging an adapter discards both."""
    settings = describe_optimizer(optimizer)
    if isinstance(muon := innermost(optimizer), Muon):
        if any(group["muon"] for group in muon.param_groups):
            settings |= {f"muon_{name}": value for name, value in dataclasses.asdict(muon.config).items()}
        else:
            settings["optimizer"] = "AdamW"
    for config in getattr(model, "peft_config", {}).values():
        settings |= {"lora_rank": getattr(config, "r", None), "lora_alpha": getattr(config, "lora_alpha", None)}
    return settings


def _optimizer_before_training(trainer: Any) -> dict[str, Any]:
    if trainer.optimizer is not None:
        return describe_optimizer(trainer.optimizer)
    name = "Muon" if trainer.muon else optimizer_name(trainer).removeprefix("optim ")
    return {"optimizer": name} | OptimizerSettings.in_arguments(trainer.args)


def _results(history: list[dict[str, Any]], objective: str) -> dict[str, Any]:
    """Return the last value of the objective and of each evaluation figure, with its step if that is not the last."""
    latest = {}
    for entry in history:
        for name, value in entry.items():
            is_result = name in (objective, "train_loss") or (name.startswith("eval_") and not name.endswith(_TIMINGS))
            if is_result and isinstance(value, int | float) and math.isfinite(value):
                latest[name] = value, entry["step"]
    if objective in latest:  # The mean loss over the whole run says less.
        latest.pop("train_loss", None)
    return {
        name if step == history[-1]["step"] else f"{name} (step {step:,})": value
        for name, (value, step) in latest.items()
    }
