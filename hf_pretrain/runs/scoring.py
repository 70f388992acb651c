"""Scores a saved decoder on documents, for `hf-pretrain evaluate`."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from hf_pretrain.data.rows import IGNORED_LABEL, Batch
from hf_pretrain.data.text.packing import PackingCollator, PackingPlan
from hf_pretrain.data.text.stores import Document, DocumentStore
from hf_pretrain.data.text.tokens import TokenBytes
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.fastpaths.batches import targets_of
from hf_pretrain.fastpaths.decoder import Decoder, Objective
from hf_pretrain.fastpaths.probe import Probe
from hf_pretrain.ops.devices import upload
from hf_pretrain.trainers.base.checks import context_length, learns_positions
from hf_pretrain.trainers.callbacks.figures import perplexity

_LONGEST_DEFAULT_WINDOW = 4096


def window_length(model: PreTrainedModel, max_length: int | None) -> int:
    """Return `max_length` after checking it against the model's context, or else that context, up to 4,096."""
    context = context_length(model) or getattr(model.config, "context_length", None)
    if max_length is None:
        return min(context or _LONGEST_DEFAULT_WINDOW, _LONGEST_DEFAULT_WINDOW)
    if context and max_length > context:
        if learns_positions(model):
            raise InputError(f"max_length is {max_length}, but the model learns {context} positions. Lower it.")
        notify_once(f"max_length is {max_length:,}, above the {context:,} positions in the model's config.")
    return max_length


class Scorer:
    """Sums a model's cross-entropy over documents, by the paths that a trainer would take."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, max_length: int, batch_size: int
    ) -> None:
        self._model, self._batch_size = model, batch_size
        self._collator = PackingCollator(max_length)
        self._tokenizer, self._token_bytes = tokenizer, TokenBytes(tokenizer)
        self._vocab_size = model.config.get_text_config().vocab_size
        self._lacks_eos = (tokenizer.eos_token_id or 0) >= self._vocab_size  # As a .pth of characters does.
        if self._lacks_eos:
            notify_once("The model has no embedding for EOS, so documents are scored without it.")
        self._decoder = Decoder(Probe(model, model, model.device, model.dtype), lambda value: value, packed=True)

    @torch.no_grad()
    def sums(self, documents: DocumentStore) -> Counter[str]:
        """Return the number of `documents`, of scored `tokens` and of their `bytes`, and their loss in `nats`."""
        sums: Any = Counter(documents=len(documents))
        for batch in self._batches(documents):
            targets = targets_of(batch)
            predicted = targets[targets != IGNORED_LABEL].tolist()
            self._check_ids([*predicted, *map(int, batch["input_ids"].aminmax())])
            device = self._model.device
            inputs = {name: upload(column, device) for name, column in batch.items() if torch.is_tensor(column)}
            nats, _ = self._decoder.run(self._model, inputs, Objective(penalties=False, logits=False))
            sums["nats"] += nats.item()
            sums.update(tokens=len(predicted), bytes=self._token_bytes.total(predicted))
        return sums

    def _batches(self, documents: DocumentStore) -> Iterator[Batch]:
        """Pack the documents. A long one is cut into windows that overlap by one token, so that none goes unscored."""
        width = self._collator.max_length
        counts = -(-np.maximum(documents.lengths - 1, 0) // (width - 1))
        owners = np.repeat(np.arange(len(documents)), counts)
        starts = (np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]) * (width - 1)
        stops = np.minimum(starts + width, documents.lengths[owners])
        plan = PackingPlan(stops - starts, width)
        for first in tqdm(range(0, plan.num_rows, self._batch_size), desc="Scoring", leave=False, disable=None):
            rows = (plan.row(row).document for row in range(first, min(first + self._batch_size, plan.num_rows)))
            windows = [documents.read(owners[row], starts[row], stops[row]) for row in rows]
            if self._lacks_eos:
                windows = [[self._without_eos(window) for window in row] for row in windows]
            yield self._collator.lay_out(windows)

    def _without_eos(self, window: Document) -> Document:
        kept = window.input_ids != self._tokenizer.eos_token_id
        return Document(window.input_ids[kept], window.labels[kept])

    def _check_ids(self, ids: list[int]) -> None:
        if outside := [token_id for token_id in ids if not 0 <= token_id < self._vocab_size]:
            raise InputError(
                f"The data holds the token id {outside[0]}, but the model has {self._vocab_size} embeddings. Use the "
                "model's own tokenizer, on text that its vocabulary covers."
            )


def summarize(sums: Mapping[str, float]) -> dict[str, float | None]:
    """Return the counts with their loss, perplexity and bits per byte, which is None for tokens of no bytes."""
    loss = sums["nats"] / sums["tokens"]
    return {name: sums[name] for name in ("documents", "tokens", "bytes")} | {
        "loss": loss,
        "perplexity": perplexity(loss),
        "bits_per_byte": sums["nats"] / math.log(2) / sums["bytes"] if sums["bytes"] else None,
    }
