"""Pretrains a small Geneformer on 3,774 blood cells, and asks how well its embeddings tell their ten populations apart.

python -m benchmarks.geneformer_pbmc FOLDER [recipe flags]

FOLDER holds pbmc_facs.h5ad, and Geneformer's V1 token_dictionary.pkl and gene_median_dictionary.pkl. Every set of
features gets the same logistic regression and the same five folds. Pretraining and PCA see no labels.
"""

import argparse
import json
import tempfile
from pathlib import Path

import anndata
import numpy as np
import torch
import torch.nn.functional as F
from datasets import load_from_disk
from transformers import BertForMaskedLM, set_seed

from benchmarks.timing import describe_machine, markdown_table
from hf_pretrain.cells.embeddings import embed_cells
from hf_pretrain.data.cells.tokenizing import tokenize_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.recipes import pretrain_geneformer

LABEL, FOLDS, COMPONENTS = "facs_population", 5, 50
# Over geneformer-tiny. Cells keep all of their 2,048 tokens, as the unigram loss assumes.
SETTINGS = "--max_length 2048 --per_device_train_batch_size 8 --max_steps 900 --eval_steps 0.25 --save_strategy no"


def fold_accuracies(features: np.ndarray, labels: np.ndarray) -> list[float]:
    """Logistic regression on standardized features, with a unit L2 penalty. The folds keep the classes' shares."""
    order = np.random.default_rng(0).permutation(len(labels))
    folds = np.empty(len(labels), int)
    folds[order[labels[order].argsort(kind="stable")]] = np.arange(len(labels)) % FOLDS
    x, y, accuracies = torch.tensor(features, dtype=torch.float64), torch.tensor(labels, dtype=torch.long), []
    for fold in range(FOLDS):
        tested = torch.from_numpy(folds == fold)
        scaled = (x - x[~tested].mean(0)) / x[~tested].std(0).clamp(min=1e-12)
        predictions = fit(scaled[~tested], y[~tested])(scaled[tested]).argmax(1)
        accuracies.append((predictions == y[tested]).double().mean().item())
    return accuracies


def fit(x: torch.Tensor, y: torch.Tensor) -> torch.nn.Linear:
    linear = torch.nn.Linear(x.shape[1], int(y.max()) + 1, dtype=x.dtype)
    for parameter in linear.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.LBFGS(linear.parameters(), max_iter=1000, history_size=20, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        value = F.cross_entropy(linear(x), y) + linear.weight.square().sum() / (2 * len(x))
        value.backward()
        return value

    optimizer.step(loss)
    return linear


def expression_components(cells: anndata.AnnData) -> np.ndarray:
    """The principal components of log(1 + counts per 10,000), over all genes."""
    counts = torch.tensor(cells.X.toarray(), dtype=torch.float32)
    logs = (counts / counts.sum(1, keepdim=True) * 10_000).log1p()
    left, singular, _ = torch.pca_lowrank(logs, q=2 * COMPONENTS, niter=10)
    return (left * singular)[:, :COMPONENTS].numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    options, flags = parser.parse_known_args()
    counts = options.folder / "pbmc_facs.h5ad"
    vocabulary = GeneVocabulary.load(*(options.folder / f"{name}_dictionary.pkl" for name in ("token", "gene_median")))
    cells = anndata.read_h5ad(counts)

    with tempfile.TemporaryDirectory() as folder:
        tokens, run = Path(folder, "tokens"), Path(folder, "run")
        tokenize_cells(counts, tokens, vocabulary=vocabulary)
        pretrain_geneformer.main([*SETTINGS.split(), "--data", str(tokens), "--output_dir", str(run), *flags])
        state = json.loads((run / "trainer_state.json").read_text(encoding="utf-8"))
        pretrained, dataset = BertForMaskedLM.from_pretrained(run), load_from_disk(str(tokens))
        set_seed(0)
        features = {
            "pretrained model": embed_cells(pretrained, dataset, vocabulary).embeddings,
            "untrained model": embed_cells(BertForMaskedLM(pretrained.config), dataset, vocabulary).embeddings,
            f"{COMPONENTS} principal components": expression_components(cells),
        }

    labels = np.unique(cells.obs[LABEL], return_inverse=True)[1]
    accuracies = {name: fold_accuracies(values, labels) for name, values in features.items()}
    last = [entry for entry in state["log_history"] if "eval_loss" in entry][-1]
    print(f"\n{describe_machine()}")
    print(f"{pretrained.num_parameters():,} parameters, {state['global_step']:,} steps, {state['epoch']:.1f} epochs")
    print(f"Held-out loss {last['eval_loss']:.3f}; unigram loss on the same genes {last['eval_unigram_loss']:.3f}\n")
    rows = [(name, f"{np.mean(each):.1%}", f"{min(each):.1%} to {max(each):.1%}") for name, each in accuracies.items()]
    print(markdown_table(["features", f"{labels.max() + 1}-class accuracy", "over the folds"], rows))


if __name__ == "__main__":
    main()
