"""Loads a saved Geneformer model, which is a BERT, with its config and its gene vocabulary."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, BertConfig, PreTrainedModel

from hf_pretrain.data.cells.vocabulary import MEDIANS_FILE, GeneVocabulary, given_vocabulary
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.formats.reading import explained, is_hub_name, require_fit
from hf_pretrain.formats.saved_weights import complete_loading_report

_HEADS = ("cls.", "classifier.", "bert.pooler.")


def read_cell_config(name: str) -> BertConfig:
    """Return the config of the model in the folder or Hub repository `name`, which must be a BERT."""
    folder = Path(name).expanduser()
    if folder.exists() and not (folder / "config.json").is_file():
        inside = sorted(config.parent for config in folder.glob("*/config.json"))
        cure = f"Give one of the models inside, such as {inside[-1]}." if inside else "Give a saved model's folder."
        raise InputError(f"{folder}: not a folder with a config.json. {cure}")
    if not folder.exists() and not is_hub_name(name):
        raise InputError(f"{folder}: no such folder.{did_you_mean(str(folder), map(str, folder.parent.glob('*/')))}")
    failure = "cannot read config.json" if folder.exists() else "no such folder, and the Hub gave no model"
    with explained(f"{name}: {failure}"):
        config = AutoConfig.from_pretrained(_path_or_hub_name(name), trust_remote_code=False)
    if not isinstance(config, BertConfig):
        raise InputError(f"{name}: holds a {config.model_type} model. Give a Geneformer model, which is a BERT.")
    return config


def read_cell_vocabulary(
    name: str | None, token_dictionary: str | None, gene_medians: str | None
) -> GeneVocabulary | None:
    """Return the vocabulary saved with the model `name`, completed from the two files where they are given.

    Without a model it comes from the files alone, and is None if there are none.
    """
    if name is None:
        return given_vocabulary(token_dictionary, gene_medians)

    size, folder = read_cell_config(name).vocab_size, _path_or_hub_name(name)
    if not Path(folder).is_dir():
        with explained(f"{name}: cannot fetch the vocabulary"):
            folder = snapshot_download(name, allow_patterns=["tokenizer.json", MEDIANS_FILE])
    saved = GeneVocabulary.from_folder(folder)
    vocabulary = GeneVocabulary.load(token_dictionary) if token_dictionary else saved
    if vocabulary is None:
        raise InputError(f"{name}: was saved without its genes. Give its --token_dictionary and --gene_medians.")
    if saved is not None and saved.digest != vocabulary.digest:
        raise InputError(f"{token_dictionary}: is not the vocabulary that {name} was saved with. Leave it out.")
    if len(vocabulary) > size or (saved is None and len(vocabulary) != size):
        raise InputError(
            f"{token_dictionary or name}: has {len(vocabulary):,} tokens, but the model has {size:,}. "
            "Give the dictionary that the model was trained with."
        )
    return GeneVocabulary.load(vocabulary.token_ids, gene_medians) if gene_medians else saved or vocabulary


def load_cell_model(
    name: str, model_class: Any, config: BertConfig, new_head: bool = False, **keywords: Any
) -> PreTrainedModel:
    """Load the weights in float32, and raise if any is missing or has another shape.

    With `new_head`, that is allowed for the parts above the encoder, which are then initialised afresh.
    """
    location = _path_or_hub_name(name)
    # With `use_kernels`, transformers would download code from the Hub on a GPU, and fail offline.
    # Mismatched sizes are reported below, with the other mismatches.
    keywords |= {"use_kernels": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with explained(f"{name}: cannot read the weights"):
        model, report = model_class.from_pretrained(location, config=config, dtype=torch.float32, **keywords)
    # After a sharded load, transformers would save the norms under their legacy names, gamma and beta.
    vars(model).pop("_weight_conversions", None)
    complete_loading_report(report, model, location)
    heads = _HEADS if new_head else ()
    require_fit(
        name,
        missing=[key for key in report["missing_keys"] if not key.startswith(heads)],
        unexpected=[key for key in report["unexpected_keys"] if "encoder." in key],
        misshapen=[fault for fault in report["mismatched_keys"] if not fault[0].startswith(heads)],
        cure="Use the config.json that was saved with these weights.",
    )
    if report["missing_keys"] or report["mismatched_keys"]:
        notify_once(f"The encoder is that of {name}, and the output layer is new.")
    return model


def _path_or_hub_name(name: str) -> str:
    """Return `name` with `~` expanded if it is a local path, and unchanged otherwise."""
    folder = Path(name).expanduser()
    return str(folder) if folder.exists() else name
