"""accelerate launch recipes/classify_cells.py --model_name_or_path MODEL --data COUNTS_OR_DATASET... --label NAME"""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import AutoModelForSequenceClassification, TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain import CellClassifierTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.cells import CellOptions
from hf_pretrain.runs.classifiers import ClassifierOptions, Split, classifier_model, read_cell_task, train_and_score


@dataclass
class LabelOptions(CellOptions):
    """A base of its own, so that these come before `freeze_layers` when `Options` is built by position."""

    label: str = HfArg(default="cell_type", help="The attribute that holds each cell's class.")
    split_by: str | None = HfArg(default=None, help="Hold out complete groups by this attribute, such as donor.")


@dataclass
class Options(ClassifierOptions, LabelOptions):
    """Fine-tune Geneformer to tell classes of cells apart, and score it on held-out cells."""

    freeze_layers: int = HfArg(default=0, help="Freeze this many of the lowest layers, and the embeddings with them.")


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="classify_cells", default_config="cell-classifier-tiny", argv=argv)
    task = read_cell_task(options, args, options.label, options.split_by)

    def build_trainer(args: TrainingArguments, split: Split) -> CellClassifierTrainer:
        return CellClassifierTrainer(
            model=classifier_model(AutoModelForSequenceClassification, options, task),
            args=args,
            train_dataset=split.train,
            eval_dataset=split.held_out,
            token_dictionary=task.vocabulary,
            muon=options.muon,
        )

    train_and_score(task, options, args, build_trainer)


if __name__ == "__main__":
    main()
