"""Runs the default Geneformer recipe on 3,774 blood cells, and asks how useful its model is.

python -m benchmarks.geneformer_pbmc FOLDER [--output_dir RUN] [recipe flags]

FOLDER holds pbmc_facs.h5ad and Geneformer's gene_name_id_dict.pkl. Every set of features gets the same classifiers and
the same five folds. Pretraining and PCA see no labels. A finished run in RUN is scored without training again.
"""

import argparse
import json
import tempfile
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
from datasets import Dataset, load_from_disk
from scipy import sparse
from sklearn.preprocessing import normalize
from transformers import BertForMaskedLM, TrainingArguments, set_seed

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain import GeneformerTrainer
from hf_pretrain.cells import embed_cells, perturb_cells, state_embeddings
from hf_pretrain.cells.components import token_matrix
from hf_pretrain.cells.label_scores import baseline_features, label_accuracies
from hf_pretrain.data.cells.ranking import TARGET_SUM
from hf_pretrain.data.cells.splits import split_cells
from hf_pretrain.data.cells.tokenized import TokenizedCells
from hf_pretrain.data.cells.tokenizing import tokenize_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary, read_pickle
from hf_pretrain.recipes import pretrain_geneformer

FINE, COARSE = "facs_population", "cell_type"
B_MARKERS = "CD79A", "CD79B", "MS4A1", "CD74", "HLA-DRA", "CD37"
STATE_CELLS, PERTURBED_CELLS = 100, 40


def accuracies(features: np.ndarray, labels: pd.DataFrame) -> list[float]:
    """Return the probe's and the neighbours' on the ten populations, and the neighbours' on the five types."""
    fine, coarse = (label_accuracies(features, labels[name].to_numpy(str)) for name in (FINE, COARSE))
    return [fine["probe_accuracy"], fine["neighbour_accuracy"], coarse["neighbour_accuracy"]]


def controls(model: BertForMaskedLM, cells: Dataset, vocabulary: GeneVocabulary, markers: list[str]) -> list[float]:
    """Return the shares of cells in which B cells' markers shift them further towards the goal than random genes do.

    First the markers that a B cell has are deleted, with T cells as the goal. Then all are overexpressed in T cells,
    with B cells as the goal. The states come from other cells than those that are perturbed.
    """
    types = np.array(cells[COARSE])
    b_cells, t_cells = np.flatnonzero(types == "B cell"), np.flatnonzero(types == "T cell")
    first = cells.select([*b_cells[:STATE_CELLS], *t_cells[:STATE_CELLS]])
    states = state_embeddings(model, first, vocabulary, COARSE)
    later = slice(STATE_CELLS, STATE_CELLS + PERTURBED_CELLS)

    def wins(rows: list[int], goal: str, perturbation: str, genes: list[str]) -> list[bool]:
        if not genes:
            return [False]
        settings = {"perturbation": perturbation, "genes": genes, "states": states, "control": True, "seed": rows[0]}
        shifts = perturb_cells(model, cells.select(rows), vocabulary, **settings)  # type: ignore[arg-type]
        return list(shifts[f"shift_to_{goal}"] > shifts[f"control_shift_to_{goal}"])

    deleted = []
    for row in b_cells[later].tolist():
        present = [gene for gene in markers if vocabulary.token_ids[gene] in cells[row]["input_ids"]]
        deleted += wins([row], "T cell", "delete", present)
    return [float(np.mean(each)) for each in (deleted, wins(t_cells[later].tolist(), "B cell", "overexpress", markers))]


def new_model(like: BertForMaskedLM) -> BertForMaskedLM:
    set_seed(0)
    return BertForMaskedLM(type(like.config).from_dict(like.config.to_dict() | {"_name_or_path": ""}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--output_dir", type=Path)
    options, flags = parser.parse_known_args()
    path = options.folder / "pbmc_facs.h5ad"
    counts = anndata.read_h5ad(path)
    ids = read_pickle(options.folder / "gene_name_id_dict.pkl", "a pickled dictionary", "", dict)
    markers = [ids[name] for name in B_MARKERS]

    with tempfile.TemporaryDirectory() as scratch:
        run, tokens = options.output_dir or Path(scratch, "run"), Path(scratch, "tokens")
        pretrain_geneformer.main(["--data", str(path), "--output_dir", str(run), *flags])
        state = json.loads((run / "trainer_state.json").read_text(encoding="utf-8"))
        trained, vocabulary = BertForMaskedLM.from_pretrained(run), GeneVocabulary.from_folder(run)
        assert vocabulary is not None
        tokenize_cells(path, tokens, vocabulary=run, attributes=[COARSE])
        cells = load_from_disk(str(tokens), keep_in_memory=True)
        train = split_cells(TokenizedCells(cells, vocabulary, ""), None, pretrain_geneformer.Options.held_out)[0]
        started = GeneformerTrainer(
            new_model(trained),
            TrainingArguments(scratch),
            train_dataset=train,
            token_dictionary=vocabulary,
            svd_start=True,
        ).model

    rows = {}
    for name, model in (
        ("the recipe's model", trained),
        ("its SVD start", started),
        ("random weights", new_model(trained)),
    ):
        embeddings = embed_cells(model, cells, vocabulary).embeddings
        rows[name] = accuracies(embeddings, counts.obs) + controls(model, cells, vocabulary, markers)
    matrices = {
        "PCA of the tokens": token_matrix(cells["input_ids"], len(vocabulary), vocabulary.special_ids),
        "PCA of the log counts": (normalize(sparse.csr_array(counts.X, dtype=float), "l1") * TARGET_SUM).log1p(),
    }
    rows |= {name: accuracies(baseline_features(matrix), counts.obs) for name, matrix in matrices.items()}

    print(f"\n{describe_machine()}")
    print(f"{trained.num_parameters():,} parameters, {state['global_step']:,} steps, {state['epoch']:.1f} epochs")
    for last in [entry for entry in state["log_history"] if "eval_loss" in entry][-1:]:
        print(f"Held-out loss {last['eval_loss']:.3f}; unigram loss on the same genes {last['eval_unigram_loss']:.3f}")
    header = ["features", "10-class probe", "10-class neighbours", "5-type neighbours", "deletion", "overexpression"]
    table = [[name, *(f"{each:.1%}" for each in scores), "", ""][: len(header)] for name, scores in rows.items()]
    print(f"\n{markdown_table(header, table)}")


if __name__ == "__main__":
    main()
