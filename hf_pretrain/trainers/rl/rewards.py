"""Makes a reward function from any sequence classifier."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from accelerate import PartialState
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.distributed.shards import unsharded
from hf_pretrain.errors import InputError, did_you_mean, notify_once
from hf_pretrain.fastpaths.patching import faster_matmuls
from hf_pretrain.formats.loading import tokenizer_beside
from hf_pretrain.formats.reading import explained, is_hub_name, name_some
from hf_pretrain.ops.devices import upload
from hf_pretrain.ops.varlen_attention import without_cudnn_attention


def classifier_reward(
    model: str | os.PathLike[str] | PreTrainedModel,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    label: str | int | None = None,
    logits: bool = False,
    batch_size: int = 32,
    device: str | torch.device | None = None,
    dtype: torch.dtype = torch.float32,
    park: bool = False,
) -> Callable[..., list[float]]:
    """Return a `reward_fn` that gives each sample the probability of `label`, or a one-output model's score.

    Args:
        model: A folder or a Hub name, which each process loads unsharded, or a loaded model.
        tokenizer: The classifier's tokenizer. By default, the one that was saved with it.
        label: A name or an index. By default, the only label or the one called "positive".
        logits: Give the label's logit, not its probability.
        device: Where the model runs. By default, this process's device.
        dtype: The dtype to load the model in. A model that is already loaded keeps its own.
        park: Keep the model on the CPU between calls, which leaves the device's memory to the policy.
    """
    classifier = _load_classifier(os.fspath(model), dtype) if isinstance(model, str | os.PathLike) else model
    config, name = classifier.config, classifier.name_or_path or "The reward model"
    if tokenizer is None and classifier.name_or_path:
        tokenizer = tokenizer_beside(name)
    if tokenizer is None:
        raise InputError(f"{name}: has no tokenizer. Save the classifier's own in its folder.")
    index = _label_index(config, label, name)
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.truncation_side = "left"  # Keep the response, which is at the end.
    longest = _longest_input(classifier, tokenizer)
    text_config = config.get_text_config()
    if getattr(text_config, "pad_token_id", None) is None:  # Decoders use it to find a row's last token.
        text_config.pad_token_id = next(i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if i is not None)
    pad = text_config.pad_token_id
    classifier.eval()

    @torch.no_grad()
    def reward(samples: Sequence[str], **_: object) -> list[float]:
        rows = tokenizer(list(samples), truncation=longest is not None, max_length=longest)["input_ids"]
        if any(len(row) == longest for row in rows):
            notify_once(f"{name} reads {longest} tokens, so it scores only the end of a longer sample.")
        scores = []
        # Batching rows of similar length saves padding.
        by_length = torch.tensor([len(row) for row in rows]).argsort(stable=True)
        with moved_to(classifier, device, park), faster_matmuls(classifier), without_cudnn_attention():
            for batch in by_length.split(batch_size):
                inputs = padded([rows[row] or [pad] for row in batch.tolist()], pad, classifier.device)
                outputs = classifier(**inputs).logits.float()
                scores.append((outputs if logits else _probabilities(outputs, config))[:, index])
        return torch.cat(scores).cpu()[by_length.argsort()].tolist()

    return reward


@contextlib.contextmanager
def moved_to(model: torch.nn.Module, device: str | torch.device | None, park: bool) -> Iterator[None]:
    """Move the model to `device`, by default this process's. With `park`, move it to the CPU after the block."""
    model.to(PartialState().device if device is None else device)
    try:
        yield
    finally:
        if park:
            model.to("cpu")


def padded(rows: Sequence[Sequence[int]], pad: int, device: torch.device) -> dict[str, torch.Tensor]:
    """Return `input_ids` and `attention_mask`, both (rows, longest). Padding on the right shifts no positions."""
    input_ids = pad_sequence([torch.as_tensor(row) for row in rows], batch_first=True, padding_value=pad)
    mask = torch.arange(input_ids.shape[1]) < torch.tensor([len(row) for row in rows])[:, None]
    return {"input_ids": upload(input_ids, device), "attention_mask": upload(mask.long(), device)}


def _load_classifier(name: str, dtype: torch.dtype) -> PreTrainedModel:
    """Load a classifier unsharded, and refuse one with missing weights."""
    local = Path(name).expanduser()
    if not local.is_dir() and (local.exists() or not is_hub_name(name)):
        raise InputError(f"{local}: no such folder. Give a sequence classifier's folder or Hub name.")
    failure = "cannot read the classifier" if local.is_dir() else "no such folder, and the Hub gave no classifier"
    with unsharded(), explained(f"{name}: {failure}"):
        model, report = AutoModelForSequenceClassification.from_pretrained(
            str(local) if local.is_dir() else name,
            dtype=dtype,
            trust_remote_code=False,
            use_kernels=False,  # Otherwise transformers may download kernels from the Hub, and fail offline.
            output_loading_info=True,
        )
    if missing := report["missing_keys"]:
        absent = name_some(missing)
        raise InputError(f"{name}: has no {absent}, so its scores would be random. Give a trained classifier.")
    return model


def _label_index(config: PreTrainedConfig, label: str | int | None, name: str) -> int:
    """Return the index of `label`, which is a name in any case, an index, or None for the default."""
    labels = [str(config.id2label[index]) for index in range(config.num_labels)]
    if label is None and len(labels) == 1:
        return 0
    wanted, lowered = "positive" if label is None else str(label), [each.lower() for each in labels]
    if label is None and wanted not in lowered:
        raise InputError(f"{name}: choose the label to reward (--reward_label) from {', '.join(labels)}.")
    if label is None:
        notify_once(f"The reward is for the label {labels[lowered.index(wanted)]}.")
    if not isinstance(label, int) and wanted.lower() in lowered:
        return lowered.index(wanted.lower())
    if wanted.isdecimal() and int(wanted) < len(labels):
        return int(wanted)
    hint = did_you_mean(wanted.lower(), lowered)
    raise InputError(f"{name}: has no label {label}. It has {', '.join(labels)}.{hint}")


def _longest_input(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the most tokens that the model and its tokenizer accept, or None if neither has a limit."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if positions and (padding := getattr(table, "padding_idx", None)) is not None:
        positions -= padding + 1  # Models such as RoBERTa start counting positions after the padding index.
    return min((limit for limit in (positions, tokenizer.model_max_length) if limit and 0 < limit < 1e9), default=None)


def _probabilities(logits: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    """Convert logits (rows, labels) to probabilities. A regression's outputs are returned as they are."""
    if config.problem_type == "multi_label_classification":
        return logits.sigmoid()
    return logits if config.num_labels == 1 or config.problem_type == "regression" else logits.softmax(-1)
