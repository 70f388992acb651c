"""accelerate launch recipes/classify_genes.py --model_name_or_path MODEL --data COUNTS... --gene_classes FILE"""

from collections.abc import Sequence
from dataclasses import dataclass

from transformers import AutoModelForTokenClassification, TrainingArguments
from transformers.hf_argparser import HfArg

from hf_pretrain import GeneClassifierTrainer
from hf_pretrain.errors import exit_on_input_error
from hf_pretrain.runs import parse_arguments
from hf_pretrain.runs.classifiers import ClassifierOptions, Split, classifier_model, read_gene_task, train_and_score


@dataclass
class Options(ClassifierOptions):
    """Fine-tune Geneformer to tell classes of genes apart, and score it on held-out genes."""

    gene_classes: list[str] | None = HfArg(
        default=None, help="The genes of each class, by symbol or id: a table, a pickle, JSON, GMT, or a list for each."
    )
    label: str | None = HfArg(default=None, help="The column of classes, in a table that has several.")
    held_out: float = HfArg(default=0.2, help="Share of each class's genes to score on.")
    eval_data: list[str] | None = HfArg(default=None, help="Cells to score the held-out genes in. By default --data.")
    max_cells: int = HfArg(default=10_000, help="Use a random sample of at most this many cells.")

    positive = (*ClassifierOptions.positive, "max_cells")
    inputs = (*ClassifierOptions.inputs, "gene_classes")
    needs = {"gene_classes": ("label",)}  # noqa: RUF012
    holds_out_cells = False


@exit_on_input_error()
def main(argv: Sequence[str] | None = None) -> None:
    options, args = parse_arguments(Options, recipe="classify_genes", default_config="gene-classifier-tiny", argv=argv)
    task = read_gene_task(options, args, options.gene_classes, options.label, options.max_cells)

    def build_trainer(args: TrainingArguments, split: Split) -> GeneClassifierTrainer:
        return GeneClassifierTrainer(
            model=classifier_model(AutoModelForTokenClassification, options, task),
            args=args,
            train_dataset=split.train,
            eval_dataset=split.held_out,
            train_genes=split.train_genes,
            eval_genes=split.held_out_genes,
            svd_start=options.model_name_or_path is None,
            token_dictionary=task.vocabulary,
            muon=options.muon,
        )

    train_and_score(task, options, args, build_trainer)


if __name__ == "__main__":
    main()
