"""Loads a causal language model from a folder, the Hub, an adapter or a bare `.pth` file."""

import os
import warnings
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import has_file

from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.files.run_files import TOKENIZER_FILES
from hf_pretrain.formats.adapters import CONFIG_NAME, base_of, is_adapter
from hf_pretrain.formats.families import FAMILIES, ModelAndTokenizer, family_of
from hf_pretrain.formats.merging import merge_adapter
from hf_pretrain.formats.reading import explained, is_hub_name, name_some, refuse_bare_shards, require_fit
from hf_pretrain.formats.saved_weights import complete_loading_report
from hf_pretrain.formats.tokenizers import load_tokenizer

WHAT_TO_GIVE = "Give a saved model's folder, a Hub name or a .pth file."


def load_pretrained(
    path: str | os.PathLike[str], *, dtype: torch.dtype | None = torch.float32, allow_unmerged: bool = False
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase | None]:
    """Load a causal language model, in eval mode, and its tokenizer if it has one.

    Args:
        path: A saved model's folder, a Hub name, or a `.pth` file of a registered family. A stock model that a family
            has a reader for comes back as that family's class, and the folder of a LoRA adapter as its base model
            with the adapter merged in. No code from the files is run.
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
        refuse_bare_shards(local)
        return read_transformers(str(local), dtype)
    if local.is_dir():
        return read_pth(only_pth_in(local), dtype)
    if is_hub_name(name):
        adapter = download_adapter(name)
        return read_adapter(adapter, dtype, allow_unmerged) if adapter else read_transformers(name, dtype)
    siblings = [str(sibling) for sibling in local.parent.glob("*") if sibling.is_dir() or sibling.suffix == ".pth"]
    raise InputError(f"{local}: no such file or folder. {WHAT_TO_GIVE}{did_you_mean(str(local), siblings)}")


def read_pth(path: Path, dtype: torch.dtype | None) -> ModelAndTokenizer:
    """Load a bare file of named tensors with the first family that recognizes it."""
    readers = [family.pth_reader for family in FAMILIES.values() if family.pth_reader]
    advice = " ".join(reader.advice for reader in readers if reader.advice)
    tensors = load_tensors(path, advice)
    for reader in readers:
        if reader.recognizes(tensors):
            return reader.read(path, tensors, dtype)
    contents = name_some(tensors) if tensors else "no tensors"
    raise InputError(f"{path}: is not a checkpoint of a known model family (it has {contents}). {advice}")


def load_tensors(path: Path, advice: str = "") -> dict[str, torch.Tensor]:
    """Read a PyTorch file of named tensors without running its code. `advice` ends the error for other contents."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except PermissionError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}). Check its permissions.") from error
    except MemoryError:
        raise
    except Exception as error:  # Unpickling a damaged file can raise nearly anything.
        raise InputError(
            f"{path}: is cut short, or is not a PyTorch file of plain tensors. "
            "Copy it again, or give the folder of a saved model."
        ) from error
    if not isinstance(contents, dict) or not all(
        isinstance(key, str) and isinstance(value, torch.Tensor) for key, value in contents.items()
    ):
        raise InputError(f"{path}: holds something other than named tensors. {advice}")
    return contents


def only_pth_in(folder: Path) -> Path:
    """Return the one `.pth` file in a folder that has no config.json, or raise an error that suggests a path."""
    files = sorted(folder.glob("*.pth"))
    if len(files) == 1:
        return files[0]
    inside = files or sorted(config.parent for config in folder.glob("*/config.json"))
    cure = f"Give one of the models inside, such as {inside[-1]}." if inside else WHAT_TO_GIVE
    raise InputError(f"{folder}: has no config.json, so it is not a saved model. {cure}")


def read_transformers(name: str, dtype: torch.dtype | None) -> ModelAndTokenizer:
    """Load a folder or Hub repository that has a config.json, and check that its weights match the config."""
    problem = "cannot read config.json" if Path(name).is_dir() else "no such folder, and the Hub gave no model"
    failure = f"{name}: {problem}"
    with explained(failure):
        stored, _ = PreTrainedConfig.get_config_dict(name)
    if "auto_map" in stored and stored.get("model_type", "") not in transformers.CONFIG_MAPPING:
        failure = f"{name}: holds a model of the unknown type {stored.get('model_type')}"
    readers = [family.stock_reader for family in FAMILIES.values() if family.stock_reader]
    with explained(failure):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        stock_reader = next((reader for reader in readers if reader.model_type == config.model_type), None)
        if stock_reader:
            config = stock_reader.convert_config(config)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name}: holds a {config.model_type} model. Give a causal language model.")

    with explained(f"{name}: cannot read the weights"):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=dtype or "auto",
            trust_remote_code=False,
            use_kernels=False,  # On a GPU, transformers would download code from the Hub, and fail offline.
            ignore_mismatched_sizes=True,  # Reported below, with the missing and unexpected keys.
            output_loading_info=True,
        )
    complete_loading_report(report, model, name)
    unexpected = report["unexpected_keys"]
    require_fit(
        name,
        missing=report["missing_keys"],
        unexpected=unexpected if family_of(config).strict_loading else (),
        misshapen=report["mismatched_keys"],
        cure="Use the config.json that was saved with these weights, from a model with its output layer.",
    )
    if unexpected:
        notify_once(f"{name}: ignoring {name_some(unexpected)}, which {type(model).__name__} does not use.")

    tokenizer = tokenizer_beside(name)
    if stock_reader and tokenizer is not None:
        tokenizer = stock_reader.convert_tokenizer(model, tokenizer)
    return model, tokenizer


def read_adapter(folder: Path, dtype: torch.dtype | None, allow_unmerged: bool = False) -> ModelAndTokenizer:
    """Load an adapter's base model and merge the adapter in. A tokenizer saved with the adapter replaces the base's."""
    model, base_tokenizer = load_pretrained(base_of(folder), dtype=dtype)
    tokenizer = tokenizer_beside(str(folder))
    return merge_adapter(model, folder, allow_unmerged), base_tokenizer if tokenizer is None else tokenizer


def download_adapter(name: str) -> Path | None:
    """Download a Hub repository that holds only an adapter, and return its folder. Return None for any other."""
    try:
        if has_file(name, "config.json") or not has_file(name, CONFIG_NAME):
            return None
    except (OSError, ValueError):  # `read_transformers` reports a repository that cannot be reached.
        return None
    with explained(f"{name}: cannot download the adapter"):
        return Path(snapshot_download(name, ignore_patterns="*checkpoint*/*"))


def tokenizer_beside(name: str) -> PreTrainedTokenizerBase | None:
    """Load the tokenizer in a model's folder or Hub repository. Return None if it has no tokenizer files."""
    with explained(f"{name}: cannot read the tokenizer"):
        return load_tokenizer(name) if any(has_file(name, file) for file in TOKENIZER_FILES) else None
