"""A preset or a saved model as a job to plan: its model on the meta device, where weights take no memory."""

import difflib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedConfig, PreTrainedModel

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.settings import Setting, read_settings
from hf_pretrain.formats.reading import explained, is_hub_name
from hf_pretrain.runs.presets import lineage, merge, presets

Settings = Mapping[str, Any]

_MODEL_TYPES = {
    "rwkv": "rwkv4",
    "baichuan": "baichuan",
    "open-llama": "open-llama",
    "geneformer": "bert",
    "cell-classifier": "bert",
    "ppo": "starcoder2",
}
# Where only the data decides the vocabulary: the Pile's tokenizer, a set of characters, and Geneformer's V2 and V1.
_PILE_TOKENS, _CHARACTERS, _V2_GENES, _V1_GENES = 50277, 256, 20275, 25426
_LONGEST_DEFAULT_ROW = 4096
_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_COUNTS = ("_size", "_length", "_heads", "hidden_layers", "accumulation_steps", "samples_per_epoch")


@dataclass(kw_only=True)
class Job:
    model: PreTrainedModel
    kind: Literal["causal", "masked", "ppo"]
    max_length: int
    batch_size: int = 1
    accumulation: int = 1
    half_precision: bool = False
    recomputing: bool = False
    on_cpu: bool = False
    devices: int = 1
    tensor_parallel_size: int = 1
    unfrozen_layers: int = -1
    chunk_size: int = 0
    """The responses that PPO samples at once."""

    @property
    def replicas(self) -> int:
        return self.devices // self.tensor_parallel_size

    @property
    def rows_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.replicas


def read_job(name: str, devices: int, flags: Settings) -> tuple[Job, Settings]:
    """The job, and all of its settings: the preset's, overridden by `flags`."""
    is_config = name in presets() or (Path(name).is_file() and Path(name).name != "config.json")
    family, settings = _preset(name, flags) if is_config else (None, {"model_name_or_path": name, **flags})
    if saved := settings.get("model_name_or_path"):
        config = _saved_config(str(saved))
    else:
        config = _new_config(name, str(family), settings)

    masked = config.model_type == "bert"
    with torch.device("meta"), explained(f"{name}: makes no language model"):
        model = (AutoModelForMaskedLM if masked else AutoModelForCausalLM).from_config(config)
    config = config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "context_length", math.inf)
    length = settings.get("max_length") or settings.get("seq_length") or min(context, _LONGEST_DEFAULT_ROW)
    half = settings.get("bf16") or settings.get("fp16") or (family is None and not settings.get("use_cpu"))
    job = Job(
        model=model,
        kind="masked" if masked else "ppo" if family == "ppo" else "causal",
        max_length=int(length),
        batch_size=settings.get("per_device_train_batch_size", 1),
        accumulation=settings.get("gradient_accumulation_steps", 1),
        half_precision=settings["precision"] != "fp32" if "precision" in settings else bool(half),
        recomputing=bool(settings.get("activation_checkpointing") or settings.get("gradient_checkpointing")),
        on_cpu=bool(settings.get("use_cpu")),
        devices=devices,
        tensor_parallel_size=settings.get("tensor_parallel_size", 1),
        unfrozen_layers=settings.get("num_layers_unfrozen", -1),
        chunk_size=settings.get("chunk_size", 0),
    )
    if devices % job.tensor_parallel_size:
        raise InputError(f"{name} splits each layer over {job.tensor_parallel_size} devices. Give a multiple of that.")
    return job, settings


def _preset(name: str, flags: Settings) -> tuple[str, Settings]:
    chosen = list(lineage(name))
    family = next((family for family in _MODEL_TYPES if chosen[0].path.stem.startswith(family)), None)
    if family is None:
        raise InputError(f"{name}: does not say which recipe it is for. Let it extend a preset.")
    layers = []
    for file in [*lineage(f"{family}-tiny"), *chosen]:
        layers += [file.own] if flags.get("use_cpu") else [file.own, file.on_gpu]
    _refuse_misspellings(layers)
    return family, merge(
        [*({key: _checked(key, given) for key, given in layer.items()} for layer in layers), {**flags}]
    )


def _refuse_misspellings(layers: list[dict[str, Setting]]) -> None:
    """Only the recipe knows all of its options, but a near miss of a size would give the plan of another model."""
    sizes = {key for name in presets() for key in read_settings(presets()[name], sections=["on_gpu"])}
    sizes = {key for key in sizes if key.endswith(_COUNTS)}
    for key, setting in (item for layer in layers for item in layer.items()):
        if key not in sizes and (close := difflib.get_close_matches(key, sizes, n=1, cutoff=0.9)):
            raise InputError(f"{setting.place}: {key} is not a setting. Did you mean {close[0]}?")


def _checked(name: str, setting: Setting) -> Any:
    if not name.endswith(_COUNTS) or setting.value is None:
        return setting.value
    if not (str(setting.value).removesuffix(".0").isdigit() and setting.value):
        raise InputError(f"{setting.place}: {name} is {setting.value!r}, but must be a whole number above 0.")
    return int(setting.value)


def _saved_config(name: str) -> PreTrainedConfig:
    path = Path(name).expanduser()
    if not path.exists() and ((hint := did_you_mean(name, presets())) or not is_hub_name(name)):
        raise InputError(f"{name}: neither a preset nor a saved model.{hint}")
    with explained(f"{name}: neither a preset nor a model whose config can be read"):
        return AutoConfig.from_pretrained(path if path.exists() else name, trust_remote_code=False)


def _new_config(name: str, family: str, settings: Settings) -> PreTrainedConfig:
    if "hidden_size" not in settings:
        raise InputError(f"{name}: does not set a model's size. Give a saved model, or another preset.")
    config = AutoConfig.for_model(_MODEL_TYPES[family], **_NO_SPECIAL_TOKENS)
    sizes = {key: value for key, value in settings.items() if key in vars(config) and key != "max_length"}
    if "vocab_size" not in sizes:
        if family == "rwkv":
            sizes["vocab_size"] = _PILE_TOKENS if settings["hidden_size"] > 512 else _CHARACTERS
        else:
            sizes["vocab_size"] = _V2_GENES if settings.get("cls_and_eos") else _V1_GENES
        notify_once(f"Assuming a vocabulary of {sizes['vocab_size']:,}. Give yours in --vocab_size.")
    if family == "ppo":
        sizes |= {"intermediate_size": 4 * sizes["hidden_size"], "num_key_value_heads": sizes["num_attention_heads"]}
    elif family != "rwkv":
        sizes["max_position_embeddings"] = settings["max_length"]
    with explained(f"{name}: its settings make no model"):
        return type(config)(**sizes | _NO_SPECIAL_TOKENS)
