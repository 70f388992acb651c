"""One way in for every saved causal language model."""

import os
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    RwkvConfig,
)
from transformers.utils import has_file

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.run_files import TOKENIZER_FILES
from hf_pretrain.formats.adapters import CONFIG_NAME as ADAPTER_CONFIG_NAME
from hf_pretrain.formats.adapters import base_of, is_adapter, merge_adapter
from hf_pretrain.formats.reading import explained, is_hub_name, name_some, require_fit
from hf_pretrain.formats.rwkv_pth import read_pth, stand_ins_for
from hf_pretrain.formats.rwkv_stock import config_from_stock, tokenizer_from_stock
from hf_pretrain.formats.saved_weights import complete_loading_report
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.models.configuration_decoder import DecoderConfig
from hf_pretrain.models.configuration_rwkv4 import Rwkv4Config
from hf_pretrain.models.tokenization_char import CharTokenizer

WHAT_TO_GIVE = "Give a saved model's folder, a Hub name or an RWKV .pth file."


def load_pretrained(
    path: str | os.PathLike[str], *, dtype: torch.dtype | None = torch.float32, allow_unmerged: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """Load a causal language model, in eval mode, and its tokenizer if it has one.

    Args:
        path: A saved model's folder, a Hub name, or an original RWKV-4 `.pth` with `vocab.json` beside it.
            transformers' `rwkv` models come back as `Rwkv4ForCausalLM`, and the folder of a LoRA adapter as its
            base model with the adapter merged in. No code from the files is run.
        dtype: The dtype of the weights. None keeps the stored one.
        allow_unmerged: Return peft's wrapper for an adapter that cannot be merged, such as a tuned prompt.

    Raises:
        InputError: The files are missing or damaged, or do not belong together.
    """
    name, local = os.fspath(path), Path(path).expanduser()
    if local.is_file():
        if local.with_name("config.json").is_file() and local.suffix in (".json", ".safetensors", ".bin"):
            raise InputError(f"{local}: is one file of a saved model. Give its folder, {local.parent}.")
        return read_pth(local, dtype)
    if is_adapter(local):
        return read_adapter(local, dtype, allow_unmerged)
    if (local / "config.json").is_file():
        return read_transformers(str(local), dtype)
    if local.is_dir():
        return read_pth(only_pth_in(local), dtype)
    if is_hub_name(name):
        adapter = download_adapter(name)
        return read_adapter(adapter, dtype, allow_unmerged) if adapter else read_transformers(name, dtype)
    siblings = [str(sibling) for sibling in local.parent.glob("*") if sibling.is_dir() or sibling.suffix == ".pth"]
    raise InputError(f"{local}: no such file or folder. {WHAT_TO_GIVE}{did_you_mean(str(local), siblings)}")


def only_pth_in(folder: Path) -> Path:
    files = sorted(folder.glob("*.pth"))
    if len(files) == 1:
        return files[0]
    inside = files or sorted(config.parent for config in folder.glob("*/config.json"))
    cure = f"Give one of the models inside, such as {inside[-1]}." if inside else WHAT_TO_GIVE
    raise InputError(f"{folder}: has no config.json, so it is not a saved model. {cure}")


def read_transformers(name: str, dtype: torch.dtype | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    if Path(name).is_dir():
        failure = f"{name}: cannot read config.json"
    else:
        failure = f"{name}: no such folder, and the Hub gave no model"
    with explained(failure):
        stored, _ = PreTrainedConfig.get_config_dict(name)
    if "auto_map" in stored and stored.get("model_type", "") not in CONFIG_MAPPING:
        failure = f"{name}: holds a model of the unknown type {stored.get('model_type')}"
    with explained(failure):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        if is_stock_rwkv := isinstance(config, RwkvConfig):
            config = config_from_stock(config)
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name}: holds a {config.model_type} model. Give a causal language model.")

    with explained(f"{name}: cannot read the weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            use_kernels=False,  # On a GPU, transformers would download code from the Hub, and fail offline.
            ignore_mismatched_sizes=True,  # Reported below, with the other faults.
            output_loading_info=True,
        )
    complete_loading_report(report, model, name)
    unexpected = report["unexpected_keys"]
    require_fit(
        name,
        missing=report["missing_keys"],
        unexpected=unexpected if isinstance(config, Rwkv4Config | DecoderConfig) else (),
        misshapen=report["mismatched_keys"],
        cure="Use the config.json that was saved with these weights, from a model with its output layer.",
    )
    if unexpected:  # Published models often carry old buffers and extra heads.
        notify_once(f"{name}: ignoring {name_some(unexpected)}, which {type(model).__name__} does not use.")

    tokenizer = tokenizer_beside(name)
    if is_stock_rwkv and tokenizer is not None:
        tokenizer = tokenizer_from_stock(tokenizer)
        if isinstance(tokenizer, CharTokenizer) and len(tokenizer) > model.config.vocab_size:
            model.config.stand_ins = stand_ins_for(tokenizer)
    return model, tokenizer


def read_adapter(
    folder: Path, dtype: torch.dtype | None, allow_unmerged: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    model, base_tokenizer = load_pretrained(base_of(folder), dtype=dtype)
    tokenizer = tokenizer_beside(str(folder))
    return merge_adapter(model, folder, allow_unmerged), base_tokenizer if tokenizer is None else tokenizer


def download_adapter(name: str) -> Path | None:
    """None if the repository holds anything else. `read_transformers` explains a name that leads nowhere."""
    try:
        if has_file(name, "config.json") or not has_file(name, ADAPTER_CONFIG_NAME):
            return None
    except (OSError, ValueError):
        return None
    with explained(f"{name}: cannot download the adapter"):
        return Path(snapshot_download(name, ignore_patterns="*checkpoint*/*"))


def tokenizer_beside(name: str) -> PreTrainedTokenizerBase | None:
    with explained(f"{name}: cannot read the tokenizer"):
        return load_tokenizer(name) if any(has_file(name, file) for file in TOKENIZER_FILES) else None
