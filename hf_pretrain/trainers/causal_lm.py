"""Next-token pretraining for any decoder."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase, Trainer, TrainingArguments
from transformers.trainer_utils import PredictionOutput

from hf_pretrain.data.rows import IGNORED_LABEL, Batch, Rows
from hf_pretrain.data.text.document_rows import ExampleRows, example_rows_for, rows_for
from hf_pretrain.data.text.packing import PackingCollator
from hf_pretrain.data.text.shards import outside_vocabulary
from hf_pretrain.data.text.source_rows import SourceRows, documents_by_source
from hf_pretrain.data.text.stores import DocumentStore
from hf_pretrain.data.text.streams import CorpusStream
from hf_pretrain.data.text.tokenizing import Labeling, is_raw_text
from hf_pretrain.data.text.tokens import TokenBytes, notify_of_repeated_bos, special_ids
from hf_pretrain.errors import InputError, notify_once, use_notice_log
from hf_pretrain.fastpaths.batches import count_labels, targets_of
from hf_pretrain.fastpaths.decoder import Decoder, Objective
from hf_pretrain.fastpaths.fused_loss import next_labels
from hf_pretrain.fastpaths.kernels import liger_layers
from hf_pretrain.fastpaths.probe import Probe
from hf_pretrain.formats.families import uses_every_weight
from hf_pretrain.formats.start_token import missing_start, record_start
from hf_pretrain.ops.devices import host_copy, upload
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.checks import check_keywords, context_length, learns_positions
from hf_pretrain.trainers.callbacks.figures import perplexity

_LONGEST_DEFAULT_ROW = 4096
# Checkpoints record this. Version 1 ignored loss masks and the boundaries in packed rows, and kept a repeated BOS.
_READING_VERSION = 2
_MIXED_PRECISIONS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp8": torch.bfloat16}


class CausalLMTrainer(BaseTrainer):
    """Trains any decoder to predict the next token. Takes Trainer's arguments, and packs documents into rows.

    A dataset holds documents: `input_ids`, taken as they are and with optional `labels` or loss masks, or `text`
    or `messages` when `processing_class` is a tokenizer. Packed examples keep their boundaries. Batch sizes count rows.

    Args:
        max_length: Tokens in a row. By default the model's context, up to 4,096.
        isolate_documents: Whether documents that share a row are kept from seeing each other.
        final_learning_rate: Decay to this rate by `decay_type`, in place of `lr_scheduler_type`.
        start_token: Where the tokenizer adds no BOS, start each `text` with the token that generation starts from.
        assistant_only: In `messages`, train on the assistant's turns alone.
    """

    _compiles_itself = True

    def __init__(
        self,
        model: nn.Module | None = None,
        args: TrainingArguments | None = None,
        data_collator: Any = None,
        *trainer_args: Any,
        max_length: int | None = None,
        isolate_documents: bool = True,
        final_learning_rate: float | None = None,
        start_token: bool = False,
        assistant_only: bool = False,
        **trainer_kwargs: Any,
    ) -> None:
        check_keywords(trainer_kwargs, Trainer, BaseTrainer, CausalLMTrainer)
        if args is not None and args.ddp_find_unused_parameters is None and uses_every_weight(model):
            args.ddp_find_unused_parameters = False  # DDP would search the graph of every pass for them.
        super().__init__(
            model, args, data_collator, *trainer_args, final_learning_rate=final_learning_rate, **trainer_kwargs
        )
        self.max_length = max_length
        self.isolate_documents = isolate_documents
        self._labeling = Labeling(start_token, assistant_only)
        self._given_collator = data_collator
        is_tokenizer = isinstance(self.processing_class, PreTrainedTokenizerBase)
        self._tokenizer = self.processing_class if is_tokenizer else None
        self._token_bytes = TokenBytes(self._tokenizer) if is_tokenizer else None
        self._probed: Decoder | None = None
        self._probed_wrapper: Any = None
        self._reading_version = _READING_VERSION
        self._packs_in_blocks = True
        self._notify_of_overruled_options()

    def _notify_of_overruled_options(self) -> None:
        if (collator := self._given_collator) is None:
            return
        packs = isinstance(collator, PackingCollator)
        if self.max_length is not None and not (packs and collator.max_length == self.max_length):
            notify_once(f"max_length={self.max_length} is ignored: the data_collator decides how long rows are.")
        if not self.isolate_documents and not (packs and not collator.isolate_documents):
            notify_once("isolate_documents=False is ignored: the data_collator decides which tokens see each other.")

    def card_settings(self) -> dict[str, Any]:
        max_length = self.max_length or getattr(self.train_dataset, "max_length", None)
        return {"max_length": max_length, "isolate_documents": self.isolate_documents}

    # Data

    def get_train_dataloader(self) -> Any:
        """Read the data as the run began to, since other document lengths would pack into another order."""
        earlier = {} if self.args.ignore_data_skip else self._resumption.earlier
        version = earlier.get("reading_version", 1 if "data" in earlier else _READING_VERSION)
        if version != self._reading_version:
            self._reading_version = version
            self._loaders.forget_rows()
        if "data" in earlier and isinstance(self.train_dataset, DocumentStore | CorpusStream):
            self.train_dataset: Any = self.train_dataset.as_recorded(earlier["data"])
        is_other = isinstance(self.train_dataset, DocumentStore) and self.train_dataset.digest != earlier.get("data")
        in_blocks = earlier.get("packs_in_blocks", "data" not in earlier or is_other)
        if in_blocks != self._packs_in_blocks:
            self._packs_in_blocks = in_blocks
            self._loaders.forget_rows()
        began = Labeling(*earlier.get("labeling", ())) if "data" in earlier else self._labeling
        if began != self._labeling:
            notify_once(f"The run goes on as it began: start_token={began[0]}, assistant_only={began[1]}.")
            self._labeling = began
            self._loaders.forget_rows()
        if (start := self._start_token_id()) is not None:
            record_start(self._bare_model, start)  # Here, since Trainer resets the special ids as `train` begins.
        return super().get_train_dataloader()

    def _start_token_id(self) -> int | None:
        """Return the token that is put before the training texts. Say so if the options that label text are ignored."""
        dataset = self.train_dataset
        tokenizes = any(self._labeling) and isinstance(self._given_collator, PackingCollator | None)
        if tokenizes and not isinstance(dataset, DocumentStore | CorpusStream | Rows):
            first: Any = next(iter(dataset), None)
            if is_raw_text(first, self._tokenizer) and self._tokenizer is not None:
                is_plain = "text" in first or not self._tokenizer.chat_template
                return missing_start(self._tokenizer) if self._labeling.start_token and is_plain else None
        if any(self._labeling):
            notify_once(
                "start_token and assistant_only apply only to the `text` and `messages` that the trainer tokenizes "
                "and packs. For a Corpus, pass them to `tokenize` or `stream`."
            )
        return getattr(dataset, "start_token_id", None)

    def _settings_to_record(self) -> dict[str, Any]:
        reading = {"reading_version": self._reading_version, "labeling": [*self._labeling]}
        return super()._settings_to_record() | reading | {"packs_in_blocks": self._packs_in_blocks}

    def build_rows(self, dataset: Any, seed: int | None, training: bool) -> Any:
        if isinstance(dataset, CorpusStream):
            dataset = dataclasses.replace(dataset, vocab_size=self._vocab_size)
        elif isinstance(dataset, DocumentStore) and dataset.highest_id and dataset.highest_id[0] >= self._vocab_size:
            raise outside_vocabulary(*dataset.highest_id, self._vocab_size)
        if not training and (sources := documents_by_source(dataset)):
            return SourceRows({name: self.build_rows(part, seed, training) for name, part in sources.items()})
        eos, legacy = self._special_ids("eos_token_id"), training and self._reading_version == 1
        return rows_for(
            dataset,
            self._tokenizer,
            self._collator(),
            seed,
            training,
            eos_token_ids=eos,
            legacy=legacy,
            labeling=self._labeling,
            in_blocks=self._packs_in_blocks or not training,
        )

    def _special_ids(self, name: str) -> list[int]:
        collators_tokenizer = getattr(self._given_collator, "tokenizer", None)
        return special_ids(name, self._tokenizer, collators_tokenizer, self._bare_model.config.get_text_config())

    def _collator(self) -> Any:
        if isinstance(self._given_collator, PackingCollator):
            return self._given_collator
        if self._given_collator is not None:
            return self._without_unused_columns(self._given_collator)
        pad_token_id = getattr(self._tokenizer, "pad_token_id", None)
        if pad_token_id is not None and pad_token_id >= self._vocab_size:
            pad_token_id = None  # Nothing reads the padding, so any id will do.
        return PackingCollator(self._row_length(), pad_token_id, self.isolate_documents)

    def _row_length(self) -> int:
        """Return `max_length` after checking it against the model's context, or else a default."""
        config, context = self._bare_model.config, context_length(self._bare_model)
        if self._reading_version == 1:  # The run's data order depends on the length that it began with.
            context = getattr(config, "max_position_embeddings", None)
        context = context or getattr(config, "context_length", None)  # RWKV's training length, which is no limit.
        if self.max_length is None:
            length = min(context or _LONGEST_DEFAULT_ROW, _LONGEST_DEFAULT_ROW)
            notify_once(f"No max_length was given, so rows hold {length:,} tokens.")
            return length
        if context and self.max_length > context:
            if learns_positions(self._bare_model):
                raise InputError(
                    f"max_length is {self.max_length}, but the model learns {context} positions. Lower it."
                )
            notify_once(f"max_length is {self.max_length:,}, above the {context:,} positions in the model's config.")
        return self.max_length

    @property
    def _vocab_size(self) -> int:
        return self._bare_model.config.get_text_config().vocab_size

    def count_labels(self, batch: Batch) -> int:
        if self.compute_loss_func is not None:
            batch.pop("shift_labels", None)  # The user's function shifts `labels` itself.
            targets = next_labels(batch["labels"])
        else:
            targets = targets_of(batch)
        self._check_batch(batch, targets[targets != IGNORED_LABEL])
        return int((targets != IGNORED_LABEL).sum())

    def _check_held_out(self, batch: Batch) -> None:
        targets = targets_of(batch)
        self._check_ids(batch["input_ids"], targets[targets != IGNORED_LABEL])

    def _check_batch(self, batch: Batch, targets: torch.Tensor) -> None:
        self._check_ids(batch["input_ids"], targets)
        if isinstance(batch, Batch) and "shift_labels" not in batch:  # A window starts anywhere in a document.
            for bos_token_id in self._special_ids("bos_token_id"):
                notify_of_repeated_bos(batch, bos_token_id)

    def _check_ids(self, input_ids: torch.Tensor, targets: torch.Tensor) -> None:
        """Refuse an id outside the embedding, which would end a GPU run with an assertion that names nothing."""
        lowest, highest = map(int, torch.cat([host_copy(input_ids).flatten(), host_copy(targets)]).aminmax())
        if lowest < 0 or highest >= self._vocab_size:
            raise InputError(
                f"The data holds the token id {lowest if lowest < 0 else highest}, but the model has "
                f"{self._vocab_size} embeddings. Use the model's tokenizer, or call resize_token_embeddings."
            )

    # Loss

    def _decoder(self) -> Decoder:
        """Return the probed model. It is probed on first use, when it is ready to run, and again if it is replaced."""
        stale = self._probed_wrapper is not self._engine.wrapper  # Tensor parallelism puts layers of its own in.
        if self._probed is None or self._probed.bare is not self._bare_model or stale:
            self._probed_wrapper = self._engine.wrapper
            model = self._checkpointer.model
            dtype = _MIXED_PRECISIONS.get(self.accelerator.mixed_precision, torch.float32)
            with torch.inference_mode(False), self._engine.from_shards():
                probe = Probe(model, self._bare_model, self.args.device, dtype)
                packed = isinstance(self._given_collator, PackingCollator | None)
                whole_rows = packed and not getattr(self._given_collator or self, "isolate_documents", True)
                self._probed = Decoder(probe, self._engine.processes.largest, packed, whole_rows)
            if self._probed.has_router_loss:
                notify_once(
                    "The router loss is taken over each forward pass, so it varies with how a step is split up."
                )
        return self._probed

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()  # Before layers are switched: at a change of mode, the `kernels` package resets their forward.
        # A run that began with Trainer's own NEFTune noise keeps it.
        noise = nullcontext() if self._reading_version == 1 else self._noise_by_document(model, inputs)
        with self._decoder().through_backward(), self._fused_layers(), noise:
            return super().training_step(model, inputs, num_items_in_batch)

    @contextmanager
    def _fused_layers(self) -> Iterator[None]:
        model = self._bare_model
        with liger_layers(model, self.args), self._compiler.compiling_blocks(model):
            yield

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: float | None = None,
    ) -> Any:
        """Return the model's mean loss, weighted by this batch's share of the step's labels.

        Weighting outside the model keeps accumulation exact for one that ignores `num_items_in_batch`.
        """
        if self.compute_loss_func is not None:
            _, outputs = self._decoder().run(model, inputs, objective=None)
            loss = self.compute_loss_func(outputs, inputs["labels"], num_items_in_batch=num_items_in_batch)
            loss = loss * self._engine.processes.replicas
        else:
            smoothing = self.args.label_smoothing_factor
            objective = Objective(penalties=True, logits=return_outputs, label_smoothing=smoothing)
            total, outputs = self._decoder().run(model, inputs, objective)
            num_labels = count_labels(inputs)
            loss = total / max(num_labels, 1) * self.share_of_step(num_labels, num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._probed is not None:
            logs.update(self._probed.expert_load.report(self._engine.processes.gather))
        super().log(logs, start_time)

    # Evaluation

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(rows := self._loaders.rows(test_dataset, training=False), SourceRows):
            rows.batch_size = self.args.eval_batch_size
        return super().get_test_dataloader(test_dataset)

    def predict(
        self, test_dataset: Any, ignore_keys: list[str] | None = None, metric_key_prefix: str = "test"
    ) -> PredictionOutput:
        """Return the logits and labels of each example, in order: one row each, padded on the right with -100."""
        if not isinstance(test_dataset, Rows) and isinstance(self._given_collator, PackingCollator | None):
            use_notice_log(self._notice_log)
            test_dataset = example_rows_for(test_dataset, self._tokenizer, self._collator(), self._labeling)
        return super().predict(test_dataset, ignore_keys, metric_key_prefix)

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        """Score a batch by cross-entropy alone, without the penalties that a model adds in training."""
        targets = targets_of(inputs)
        predicted = targets[targets != IGNORED_LABEL]
        self._check_batch(inputs, predicted)
        batch, decoder = self.on_device(inputs), self._decoder()
        with torch.no_grad(), self.compute_loss_context_manager(), self._fused_layers():
            nats, outputs = decoder.run(model, batch, Objective(penalties=False, logits=not prediction_loss_only))
        num_bytes = self._token_bytes.total(predicted.tolist()) if self._token_bytes else 0
        self.add_to_evaluation(nats=nats.item(), labels=len(predicted), bytes=num_bytes)
        for name, owns in getattr(inputs, "sources", {}).items():  # Every process must add up the same names.
            self.add_to_evaluation(**{f"nats {name}": nats.item() * owns, f"labels {name}": len(predicted) * owns})
        loss = nats / max(len(predicted), 1)
        if prediction_loss_only:
            return loss, None, None
        if (slots := getattr(inputs, "example_slots", None)) is None:
            return loss, outputs.logits, batch["labels"]
        if "inputs" in self.args.include_for_metrics:  # Trainer takes them from the batch after this step.
            inputs["input_ids"] = by_example(inputs["input_ids"], slots)
        return loss, by_example(outputs.logits, slots), by_example(batch["labels"], slots)

    def summarize_evaluation(self, sums: dict[str, float]) -> dict[str, float]:
        if not sums["labels"]:
            if isinstance(self.callback_handler.eval_dataloader.dataset, ExampleRows):
                return {"loss": math.nan}  # Predictions need no labels.
            raise InputError("The evaluation dataset has no labels. A document needs two tokens to predict one.")
        loss = sums["nats"] / sums["labels"]
        metrics = {"loss": loss, "perplexity": perplexity(loss)}
        if sums["bytes"]:
            metrics["bits_per_byte"] = sums["nats"] / math.log(2) / sums["bytes"]
        for source in (name.removeprefix("labels ") for name in sums if name.startswith("labels ") and sums[name]):
            metrics[f"{source}_loss"] = sums[f"nats {source}"] / sums[f"labels {source}"]
        return metrics


def by_example(values: Tensor, example_slots: Sequence[np.ndarray]) -> Tensor:
    """Give each example a row, padded with -100: (rows, tokens, ...) -> (examples, longest example, ...).

    Args:
        example_slots: For each example, the indices of its tokens in the flattened rows.
    """
    index = pad_sequence([torch.from_numpy(slots) for slots in example_slots], batch_first=True, padding_value=-1)
    if not index.shape[1]:
        index = index.new_full((len(index), 1), -1)
    taken = values.flatten(0, 1)[upload(index.clamp(min=0), values.device)]
    padding = (index < 0).view(*index.shape, *[1] * (values.ndim - 2))
    return taken.masked_fill_(upload(padding, values.device), IGNORED_LABEL)
