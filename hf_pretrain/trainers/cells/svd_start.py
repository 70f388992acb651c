"""Starts a new model from an SVD of its corpus, so that genes which occur in the same cells begin alike.

With these gene embeddings and layers that pass them through, a cell's first embedding is close to its principal
components. On one dataset, the masked loss alone learns far less.
"""

from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import nn
from transformers import BertModel

from hf_pretrain.cells.components import fit_components, token_matrix
from hf_pretrain.data.cells.checks import cell_lengths, tokens_of
from hf_pretrain.data.cells.splits import fixed_sample
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.distributed.processes import ProcessGroup
from hf_pretrain.distributed.shards import editing_whole
from hf_pretrain.errors import InputError, notify_once

_MAX_CELLS, _MAX_TOKENS, _MAX_COMPONENTS = 10_000, 2**23, 128
_GENE_SCALE = 0.1  # The standard deviation of the gene embeddings.
_RANDOM_SCALE = 0.01  # That of what is added to them: their random start, and the embeddings of position and type.
_BERTS_SCALE = 0.02


@torch.no_grad()
def start_from_svd(model: Any, dataset: Any, vocabulary: GeneVocabulary, processes: ProcessGroup) -> bool:
    """Set the weights of a new BERT with any head, and return whether it has this start. Every process must call it."""
    if not isinstance(model.base_model, BertModel):
        raise InputError(f"svd_start needs a BERT, and the model is a {type(model).__name__}. Turn it off.")
    embeddings, layers = model.base_model.embeddings, model.base_model.encoder.layer
    projections = [part.dense for layer in layers for part in (layer.attention.output, layer.output)]
    # Training moves every bias away from zero, which shows however the weights got into the model.
    if model.name_or_path or not _is_zero(embeddings.LayerNorm, "bias"):
        notify_once("svd_start is ignored: it is for a new model, and this one is loaded or trained.")
        return False
    if _is_zero(projections[0], "weight"):  # An earlier trainer has done it.
        return True
    start = processes.once(lambda: _from_corpus(dataset, vocabulary, model.config))
    if start is None:
        notify_once("svd_start is ignored: the training cells are too few or too alike.")
        return False

    genes, log_frequencies = map(torch.from_numpy, start)
    tables = [embeddings.word_embeddings, embeddings.position_embeddings, embeddings.token_type_embeddings]
    with editing_whole(model, [table.weight for table in tables]):
        for table in tables:
            table.weight.mul_(_RANDOM_SCALE / model.config.initializer_range)
        tables[0].weight[:, : genes.shape[1]].add_(genes.to(tables[0].weight.device))
    for projection in projections:
        with editing_whole(projection, [projection.weight]):
            projection.weight.zero_()
    if model.get_output_embeddings() is not None:
        head = model.cls.predictions
        with editing_whole(head, [head.decoder.bias, head.transform.LayerNorm.weight]):
            head.decoder.bias.copy_(log_frequencies)
            # The output layer shares the gene embeddings, so this keeps the first logits as small as BERT's.
            head.transform.LayerNorm.weight.fill_(_BERTS_SCALE / _GENE_SCALE)
    return True


def _is_zero(module: nn.Module, name: str) -> bool:
    with editing_whole(module, [getattr(module, name)]):
        return not getattr(module, name).any()


def _from_corpus(dataset: Any, vocabulary: GeneVocabulary, config: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the gene embeddings as (vocab_size, components) and the genes' log frequencies, if there are any."""
    lengths = cell_lengths(dataset)
    count = min(_MAX_CELLS, int(_MAX_TOKENS / lengths.mean())) if lengths.any() else 0
    cells = [tokens_of(dataset[int(row)]) for row in fixed_sample(np.arange(len(lengths)), count)]
    if len({frozenset(cell.tolist()) for cell in cells}) < 3:
        return None
    matrix = token_matrix(cells, config.vocab_size, vocabulary.special_ids)
    genes = _gene_vectors(matrix, min(config.hidden_size, _MAX_COMPONENTS))
    if not genes.any():
        return None
    genes *= _GENE_SCALE / np.sqrt(np.square(genes).sum() / (config.vocab_size * config.hidden_size))
    counts = np.bincount(matrix.indices, minlength=config.vocab_size) + 0.5  # No gene is impossible.
    notify_once(f"The gene embeddings start from an SVD of {len(cells):,} cells.")
    return genes.astype(np.float32), np.log(counts / counts.sum()).astype(np.float32)


def _gene_vectors(matrix: sparse.csr_array, count: int) -> np.ndarray:
    """Return up to `count` right singular vectors as columns, each weighted by its share of signal.

    The first component that is left out stands for the noise. Unweighted, the many weak ones would drown the rest.
    """
    pca = fit_components(matrix, count + 1)
    variances = pca.explained_variance_.clip(min=1e-12)
    return pca.components_[:-1].T * (1 - variances[-1] / variances[:-1]).round(9)
