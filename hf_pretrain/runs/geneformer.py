"""What the recipe that pretrains Geneformer needs beyond `runs.cells`."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import TrainingArguments

from hf_pretrain.cells.components import log_count_matrix
from hf_pretrain.data.cells.checks import table_rows
from hf_pretrain.data.cells.corpus import CellAttributes, CellCorpus
from hf_pretrain.data.cells.inputs import find_count_files
from hf_pretrain.data.cells.tokenized import TokenizedCells, is_tokenized
from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.files.checkpoints import Manifest
from hf_pretrain.runs.cells import CellOptions
from hf_pretrain.runs.folder import has_saved_results
from hf_pretrain.runs.presets import lineage, presets
from hf_pretrain.runs.record import RunRecord, earlier_record
from hf_pretrain.trainers.cells.label_evaluation import LogCounts

__all__ = ["log_counts_reader", "settle_start_and_loss"]

_MARK = "began_with_masked_loss_alone"


def settle_start_and_loss(options: Any, args: TrainingArguments) -> dict[str, Any]:
    """Turn off the preset's `svd_start` and `contrastive_weight` where they do not apply, and return a fingerprint.

    A saved model has its own start. A run of release 0.1.0 had neither, and its record does not name them, so the
    fingerprint marks that run from then on. Give it to `Run`. Only a flag gives such a run the contrastive loss.
    """
    _require_model_to_continue(options)
    if options.model_name_or_path and "svd_start" not in options.chosen:
        options.svd_start = False
    if not _began_with_masked_loss_alone(options, args):
        return {}
    if options.svd_start and "svd_start" in options.flags:
        notify_once("svd_start is ignored: it is for a new model, and this run has begun.")
    options.svd_start = False
    if options.contrastive_weight and "contrastive_weight" in options.flags:
        notify_once("The run began without the contrastive loss, and goes on with it.")
    elif options.contrastive_weight:
        options.contrastive_weight = 0.0
        notify_once("The run goes on without the contrastive loss, as it began.")
    return {_MARK: True}


def _require_model_to_continue(options: CellOptions) -> None:
    """Refuse `geneformer-continue` without a model, which would train a tiny new one."""
    files = lineage(options.config) if options.config and not options.model_name_or_path else ()
    if any(file.path == presets()["geneformer-continue"] for file in files):
        raise InputError(f"--config {options.config} continues a saved model. Name it in --model_name_or_path.")


def _began_with_masked_loss_alone(options: CellOptions, args: TrainingArguments) -> bool:
    """Whether the command goes on with a run of release 0.1.0, or from a lone checkpoint without a contrastive loss."""
    record = earlier_record(options, args)
    if not (record and (options.cooldown_from or has_saved_results(Path(args.output_dir)))):
        if not (named := options.cooldown_from or args.resume_from_checkpoint):
            return False
        checkpoint = Path(named).expanduser()
        if not (record := RunRecord.read(checkpoint.parent)):  # It was copied without its run's record.
            settings = Manifest.read(checkpoint).settings
            return bool(settings) and not settings.get("contrastive_weight")
    return record.settings.get(_MARK, "svd_start" not in record.settings)


def log_counts_reader(options: CellOptions, cells: TokenizedCells, others: TokenizedCells | None) -> LogCounts | None:
    """Return the trainer's `log_counts` for what `read_cells` gave, or None unless all came from files of counts."""
    if not options.data or any(map(is_tokenized, [*options.data, *(options.eval_data or ())])):
        return None
    vocabulary = cells.vocabulary

    def read(dataset: Dataset, rows: np.ndarray) -> Any:
        paths = find_count_files((options.eval_data if others and dataset is others.dataset else options.data) or ())
        in_files = table_rows(dataset)
        with tempfile.TemporaryDirectory() as scratch:
            corpus = CellCorpus(paths, options, vocabulary.medians, Path(scratch))
            corpus.check(CellAttributes((), paths))
            return log_count_matrix(corpus, vocabulary, rows if in_files is None else in_files[rows].astype(np.int64))

    return read
