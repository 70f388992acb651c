"""Makes a reward function from any sequence classifier."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.data.chat_prompts import render_chat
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
    classifier = _Classifier(model, tokenizer, dtype, device, batch_size, park)
    index = _label_index(classifier.model.config, label, classifier.name)

    def reward(samples: Sequence[str], **_: object) -> list[float]:
        outputs = classifier.logits([classifier.encode(sample) for sample in samples])
        return (outputs if logits else _probabilities(outputs, classifier.model.config))[:, index].tolist()

    reward.__name__ = Path(classifier.model.name_or_path).name or "reward_model"  # Its rewards are logged under this.
    return reward


def reward_model_function(
    model: str | os.PathLike[str] | PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase | None,
    template_kwargs: Mapping[str, Any],
    device: torch.device | None,
) -> Callable[..., list[float]]:
    """Return the function that a classifier among the rewards stands for: its first logit for prompt and completion.

    A chat is written by the classifier's own template.
    """
    classifier = _Classifier(model, tokenizer, torch.float32, device)
    config, options = classifier.model.config, {**template_kwargs, "add_generation_prompt": False}
    options.pop("continue_final_message", None)
    if config.num_labels > 1:
        notify_once(f"{classifier.name} rewards the logit of {config.id2label[0]}. classifier_reward takes a label.")

    def encode(prompt: Any, completion: Any) -> list[int]:
        if isinstance(prompt, str):
            return classifier.encode(prompt + completion)
        if not classifier.tokenizer.chat_template:
            notify_once(f"{classifier.name} has no chat template, so it reads the messages' texts, one on each line.")
            return classifier.encode("\n".join(str(turn.get("content", "")) for turn in prompt + completion))
        text = render_chat(prompt + completion, classifier.tokenizer, **options)
        return classifier.encode(text, add_special_tokens=False, split_special_tokens=False)

    def reward(prompts: Sequence[Any], completions: Sequence[Any]) -> list[float]:
        return classifier.logits(list(map(encode, prompts, completions)))[:, 0].tolist()

    return reward


class _Classifier:
    """A sequence classifier with its tokenizer. It gives each text in a batch the logits that it would get alone."""

    def __init__(
        self,
        model: str | os.PathLike[str] | PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        dtype: torch.dtype,
        device: str | torch.device | None,
        batch_size: int = 32,
        park: bool = False,
    ) -> None:
        self.model = _load_classifier(os.fspath(model), dtype) if isinstance(model, str | os.PathLike) else model
        self.name = self.model.name_or_path or "The reward model"
        if tokenizer is None and self.model.name_or_path:
            tokenizer = tokenizer_beside(self.name)
        if tokenizer is None:
            raise InputError(f"{self.name}: has no tokenizer. Save the classifier's own in its folder.")
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.truncation_side = "left"  # Keep the response, which is at the end.
        self._longest, self._config = _longest_input(self.model, tokenizer), self.model.config.get_text_config()
        self._device, self._park = device, park
        self._batch_size = min(batch_size, len(tokenizer) - 1)  # So that some token ends no row of a batch.
        if getattr(self._config, "summary_type", None) in ("last", "mean"):  # Such a head, as XLNet's, reads padding.
            self._batch_size = 1
        self.model.eval()

    def encode(self, text: str, **options: bool) -> list[int]:
        """Tokenize a text. The model cannot read nothing, so an empty one becomes a special token."""
        tokenizer, longest = self.tokenizer, self._longest
        ids = tokenizer(text, truncation=longest is not None, max_length=longest, **options)["input_ids"]
        if len(ids) == longest:
            notify_once(f"{self.name} reads {longest} tokens, so it scores only the end of a longer sample.")
        fillers = getattr(self._config, "pad_token_id", None), tokenizer.pad_token_id, tokenizer.eos_token_id, 0
        return ids or [next(token for token in fillers if token is not None)]

    @torch.no_grad()
    def logits(self, rows: Sequence[list[int]]) -> torch.Tensor:
        """Return the logits of each row of tokens: (rows, labels), in fp32 on the CPU."""
        # Batching rows of similar length saves padding.
        by_length = torch.tensor([len(row) for row in rows]).argsort(stable=True)
        with moved_to(self.model, self._device, self._park), faster_matmuls(self.model), without_cudnn_attention():
            logits = [self._run([rows[row] for row in batch.tolist()]) for batch in by_length.split(self._batch_size)]
        return torch.cat(logits).cpu()[by_length.argsort()]

    def _run(self, rows: Sequence[list[int]]) -> torch.Tensor:
        # A decoder scores the last token that is not its pad token. One that has none borrows a token that ends no row.
        pad = own = getattr(self._config, "pad_token_id", None)
        if pad is None or pad < 0:
            pad = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        self._config.pad_token_id = pad
        try:
            return self.model(**padded(rows, pad, self.model.device)).logits.float()
        finally:
            self._config.pad_token_id = own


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
