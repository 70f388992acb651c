"""Rewrite a saved model in another format."""

import filecmp
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.errors import InputError
from hf_pretrain.files.run_files import STALE_FILES
from hf_pretrain.files.writing import check_destination, move_into_place, staging_for
from hf_pretrain.formats.llama_stock import why_not_llama, write_llama
from hf_pretrain.formats.loading import load_pretrained
from hf_pretrain.formats.merging import merge_in_place
from hf_pretrain.formats.rwkv_pth import VOCAB_NAME, why_not_pth, write_pth
from hf_pretrain.formats.rwkv_stock import why_not_stock, write_stock
from hf_pretrain.formats.saved_adapters import has_adapter
from hf_pretrain.models.modeling_decoder import DecoderForCausalLM
from hf_pretrain.models.modeling_rwkv4 import Rwkv4ForCausalLM


def convert(source: str, destination: Path, to: str, *, overwrite: bool = False) -> Path:
    """Write the model at `source` as "native", "transformers" or "pth", and return where it is."""
    if to == "pth" and destination.suffix != ".pth":
        destination = destination / "trained-1.pth"
    check_destination(destination, is_file=to == "pth", overwrite=overwrite)
    model, tokenizer = load_pretrained(source, dtype=None)
    if has_adapter(model):  # It lay beside a whole model. `save_pretrained` would write the adapter alone.
        model = merge_in_place(model)
    if reason := why_not(to, model, tokenizer):
        raise InputError(f"{source}: cannot be written as {to}: {reason}. Only --to native holds this model.")

    folder = destination.parent if to == "pth" else destination
    with staging_for(folder) as staged:
        if to == "pth":
            write_pth(model, tokenizer, staged / destination.name)
            protect_other_vocab(staged / VOCAB_NAME, destination, overwrite)
        elif to == "transformers" and isinstance(model, Rwkv4ForCausalLM):
            write_stock(model, tokenizer, staged)
        elif to == "transformers" and isinstance(model, DecoderForCausalLM):
            write_llama(model, tokenizer, staged)
        else:
            model.save_pretrained(staged)
            if tokenizer is not None:
                tokenizer.save_pretrained(staged)
        move_into_place(staged, folder, stale=() if to == "pth" else STALE_FILES)
    return destination


def why_not(to: str, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> str | None:
    if to == "transformers" and isinstance(model, DecoderForCausalLM):
        return why_not_llama(model.config)
    if not isinstance(model, Rwkv4ForCausalLM):
        return f"that format is for RWKV, and this is a {model.config.model_type} model" if to == "pth" else None
    if to == "pth":
        return why_not_pth(model.config, tokenizer)
    return why_not_stock(model.config) if to == "transformers" else None


def protect_other_vocab(new: Path, destination: Path, overwrite: bool) -> None:
    """Checkpoints of one run share their vocab.json, so an equal one is no obstacle."""
    old = destination.with_name(VOCAB_NAME)
    if not (new.exists() and old.exists()) or filecmp.cmp(new, old, shallow=False):
        return
    if others := sorted(set(old.parent.glob("*.pth")) - {destination}):
        raise InputError(f"{old}: already exists, and {others[0].name} needs it as it is. Choose another folder.")
    if not overwrite:
        raise InputError(f"{old}: already exists, with other contents. Choose another folder, or pass --overwrite.")
