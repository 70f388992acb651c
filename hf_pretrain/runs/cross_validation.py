"""Trains a classifier and scores it: on one held-out part, or by cross-validation.

Cross-validation first trains on everything, as the output folder's own run, so the folder is resumed, refused, replaced
and pushed like any other. Each fold is then a run in a folder inside it, and their scores are added to its card.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from accelerate.utils import release_memory
from transformers import EvalPrediction, TrainerCallback, TrainingArguments, set_seed

from hf_pretrain.all_processes import from_each_process
from hf_pretrain.cells.class_reports import PREDICTIONS_NAME, scores_of, summary_of, write_all_genes, write_report
from hf_pretrain.cells.class_scores import Predictions
from hf_pretrain.data.cells.tasks import Split, Task
from hf_pretrain.errors import reporting
from hf_pretrain.fastpaths.patching import swapped
from hf_pretrain.files.checkpoints import explaining_a_failed_write
from hf_pretrain.files.locking import locked
from hf_pretrain.files.writing import write_json
from hf_pretrain.hub.card import Card, tables
from hf_pretrain.runs.arguments import RecipeOptions
from hf_pretrain.runs.run import Run
from hf_pretrain.trainers.base import BaseTrainer
from hf_pretrain.trainers.base.publisher import push_finished_run

_FOLDS_FOLDER = "held_out_folds"
_STORED_NAME = "held_out_probabilities.arrow"
_CARD_HEADING = "Cross-validation"

BuildTrainer = Callable[[TrainingArguments, Split], BaseTrainer]


def train_and_score(task: Task, options: RecipeOptions, args: TrainingArguments, build_trainer: BuildTrainer) -> None:
    """Train or resume the task's model and those of its folds, and write and print how they score.

    Args:
        build_trainer: Returns a trainer with a new model, given the arguments and the data of one training.
    """
    folder = Path(args.output_dir)

    def say(text: str) -> None:
        if args.process_index == 0:
            print(text)

    def train(args: TrainingArguments, split: Split, fold: int = 0) -> Predictions | None:
        fingerprints = {**task.fingerprints, "model_config": {"classes": task.classes}}
        if fold:
            fingerprints["fold"] = {"train": len(split.train), "held_out": split.digest}
        run = Run(args, options, fingerprints)
        if run.finished:
            return None
        trainer = build_trainer(args, split)
        report = _Report(trainer, task, split, fold)
        trainer.add_callback(report)
        run.train(trainer)
        return report.predictions

    if not task.folds:
        if predictions := train(args, task.split):
            say(f"{summary_of(task, predictions)}\nPredictions: {folder / PREDICTIONS_NAME}")
        return

    # A trainer writes into its arguments, so each gets a copy.
    say(f"Training on all {task.unit}s, and then {len(task.folds)} folds. What is finished is skipped.")
    train(dataclasses.replace(args, eval_strategy="no", eval_on_start=False), task.split)
    folders = [folder / _FOLDS_FOLDER / f"fold-{number + 1}" for number in range(len(task.folds))]
    with locked(folder, dist.group.WORLD):
        for number, (split, inside) in enumerate(zip(task.folds, folders, strict=True), 1):
            say(f"Fold {number} of {len(folders)}")
            release_memory()
            set_seed(args.seed)  # A fold starts from the same weights, whether or not this process trained the others.
            train(dataclasses.replace(args, output_dir=str(inside), push_to_hub=False), split, number)
        from_each_process(lambda: _pool(folder, folders, task) if args.should_save else None, dist.group.WORLD)
    push_finished_run(args)  # Again, now with the scores.


class _Report(TrainerCallback):
    """Scores the model as training ends, so that the report is there before the run counts as finished or is pushed."""

    def __init__(self, trainer: Any, task: Task, split: Split, fold: int) -> None:
        self.trainer, self.task, self.split, self.fold = trainer, task, split, fold
        self.predictions: Predictions | None = None

    def on_train_end(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        trainer, folder = self.trainer, Path(args.output_dir)
        if self.task.cells_for_all_genes is not None and not self.fold:
            means = trainer.predict_genes(self.task.cells_for_all_genes)
            if args.should_save:
                write_all_genes(folder, self.task, means)
        if self.split.held_out is None:
            return
        own_metrics = trainer.compute_metrics

        def score(evaluation: EvalPrediction) -> dict[str, float]:
            self.predictions = Predictions.of(evaluation, self.split.items, self.fold)
            return scores_of(self.task, self.predictions) | own_metrics(evaluation)

        with swapped(trainer, "compute_metrics", score), swapped(args, "prediction_loss_only", False):
            trainer.save_metrics("eval", trainer.evaluate(), combined=False)
        if args.should_save and self.predictions:
            if self.fold:
                self.predictions.save(folder / _STORED_NAME)
            else:
                write_report(folder, self.task, self.predictions)


def _pool(folder: Path, fold_folders: list[Path], task: Task) -> None:
    """Write and print the report on the predictions of all folds together, with the spread of the folds' scores."""
    parts = [Predictions.load(inside / _STORED_NAME) for inside in fold_folders]
    pooled, by_fold = Predictions.pooled(parts), [scores_of(task, part) for part in parts]
    results: dict[str, Any] = {}
    for name, score in scores_of(task, pooled).items():
        results[f"eval_{name}"] = score
        results[f"eval_{name}_by_fold"] = [scores.get(name) for scores in by_fold]
    with explaining_a_failed_write(folder, lambda: None):
        write_report(folder, task, pooled)
        write_json(folder / "eval_results.json", results)
    _add_to_card(folder, {"Folds": len(parts)} | results)
    accuracies = ", ".join(f"{part.by_item().scores()['accuracy']:.1%}" for part in parts)
    print(f"{summary_of(task, pooled)}\nAccuracy by fold: {accuracies}\nPredictions: {folder / PREDICTIONS_NAME}")


@reporting("The model card")
def _add_to_card(folder: Path, results: dict[str, Any]) -> None:
    """End the folder's card with the scores of the folds, unless a person has edited it."""
    if card := Card.read(folder):
        of_training = card.report.partition(f"\n\n## {_CARD_HEADING}\n")[0]
        card.report = f"{of_training}\n\n{tables({_CARD_HEADING: results})}"
        card.write(folder)
