"""In-silico perturbation: deletes or overexpresses genes in ranked cells, and scores how far the model's states move.

It costs one pass through the encoder for each perturbed copy of a cell, and one for the original.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor, nn

from hf_pretrain.cells.edits import Copies, Editor, Edits, Perturbation
from hf_pretrain.cells.encoder import CellEncoder, sample_rows
from hf_pretrain.data.cells.report import progress_bar
from hf_pretrain.data.cells.tokenized import attribute_of
from hf_pretrain.data.cells.vocabulary import DictionarySource, GeneVocabulary
from hf_pretrain.errors import InputError, notify_once

SHIFT, CONTROL = "shift_to_", "control_"
"""The prefixes of the columns with a shift, and with a control's score."""
_UNSEEN_FREQUENCY = 1e-6  # A gene that no cell holds serves as a control only when the others run out.
_CELLS_JOINED_AT_ONCE = 1024


def perturb_cells(
    model: nn.Module,
    cells: Dataset,
    token_dictionary: DictionarySource | GeneVocabulary,
    *,
    perturbation: Perturbation = "delete",
    genes: Sequence[str] | Literal["all"] = "all",
    states: Mapping[Any, Any] | None = None,
    layer: int = -1,
    screen: bool = False,
    anchor: str | None = None,
    control: bool = False,
    gene_cosines: bool = False,
    max_cells: int | None = None,
    seed: int = 42,
    tokens_per_batch: int | None = None,
) -> pd.DataFrame:
    """Perturb `cells`, a dataset with `input_ids`, and return a row for each perturbation. Puts the model in eval mode.

    The columns are `cell`, which is its row, `cell_name` if the dataset has one, `gene` in a screen, and the scores.

    Args:
        genes: Gene ids to perturb together, or "all" to screen each gene of each cell in turn.
        states: Vectors by name, from `state_embeddings` with the same model and layer. The scores are then
            `shift_to_NAME`, the gain in cosine to each. Otherwise the score is `cosine`, where 1 is no effect.
        layer: 0 is the last layer's output, and -1 the one before it.
        screen: Screen the listed genes one at a time, which gives their rows of "all".
        anchor: A gene that is perturbed together with each gene of a screen, in the cells that hold it.
        control: For a list, also perturb as many random genes of like rank, and add their scores as `control_...`.
        gene_cosines: Add a column of that name, with a dict of each unperturbed gene's cosine to its former state.
        max_cells: The most cells to perturb, drawn by `seed` from those that the perturbation applies to.
        tokens_per_batch: Limits the memory used. By default 4,096 on a CPU and 65,536 on a GPU.
    """
    encoder = CellEncoder(model, token_dictionary, layer, tokens_per_batch)
    encoder.check(cells)
    experiment = Experiment(encoder, cells, perturbation, genes, screen=screen, anchor=anchor, seed=seed)
    scorer = Scorer(encoder, states, gene_cosines)
    plan = experiment.plan(np.arange(len(cells)), max_cells, control)
    with progress_bar("Perturbing", int(plan.tokens.sum()), "tokens") as progress:
        table = experiment.run(plan.rows, scorer, progress.update)
    frame = table.select([name for name in table.column_names if name not in ("affected", "gene_cosines")]).to_pandas()
    if "cell_name" in cells.column_names:
        frame.insert(1, "cell_name", attribute_of(cells, "cell_name").take(table["cell"]).to_pandas())
    if "gene" in frame:
        frame["gene"] = encoder.names[frame["gene"]]
    if gene_cosines:
        pairs = zip(table["affected"].to_numpy(), table["gene_cosines"].to_numpy(), strict=True)
        frame["gene_cosines"] = [dict(zip(encoder.names[ids], cosines.tolist(), strict=True)) for ids, cosines in pairs]
    return frame


class Scores(NamedTuple):
    """The results for the copies of one cell."""

    values: np.ndarray
    """(copies, `Scorer.columns`)."""
    affected: np.ndarray | None
    """(copies, genes): the tokens of the genes that were not perturbed, if gene cosines are wanted."""
    gene_cosines: np.ndarray | None


class Scorer:
    """Compares the perturbed copies of a cell with its original.

    A shift is a difference of two cosines near 1, so all arithmetic after the model is in float64.
    """

    def __init__(self, encoder: CellEncoder, states: Mapping[Any, Any] | None, gene_cosines: bool) -> None:
        self.encoder, self.keeps_genes = encoder, gene_cosines
        self.columns = ["cosine"] if states is None else [f"{SHIFT}{name}" for name in states]
        self._targets = None if states is None else encoder.upload(_unit_vectors(states, encoder))
        self._compares_genes = gene_cosines or (states is None and not encoder.has_cls)
        self._cls_only = encoder.has_cls and not gene_cosines

    def __call__(self, edits: Edits, advance: Callable[[int], Any]) -> Scores:
        """Score every copy, and call `advance` with the number of tokens done after each batch."""
        encoder = self.encoder
        original = encoder.states(edits.original, cls_only=self._cls_only)
        start = F.normalize(encoder.vectors(edits.original, original), dim=-1)
        directions = F.normalize(original[0], dim=-1)
        values, affected, cosines = [], [], []
        step = encoder.rows_per_batch(edits.length)
        for first in range(0, len(edits), step):
            copies = edits.copies(slice(first, first + step))
            states = encoder.states(copies.input_ids, cls_only=self._cls_only)
            by_gene = self._gene_cosines(copies, states, directions) if self._compares_genes else None
            if by_gene is not None and self._targets is None and not encoder.has_cls:
                values.append(by_gene.mean(1, keepdim=True))
            else:
                vectors = F.normalize(encoder.vectors(copies.input_ids, states), dim=-1)
                values.append(vectors @ start.T if self._targets is None else (vectors - start) @ self._targets.T)
            if by_gene is not None and self.keeps_genes:
                affected.append(copies.input_ids[copies.compared].reshape(by_gene.shape))
                cosines.append(by_gene)
            advance(len(states) * edits.length)
        scores = torch.cat(values).cpu().numpy()
        if edits.spares_a_gene and not np.isfinite(scores).all():
            raise InputError("The model's hidden states are not finite. Check its weights, and run it in float32.")
        by_genes = (np.concatenate(affected), torch.cat(cosines).cpu().numpy()) if self.keeps_genes else (None, None)
        return Scores(scores, *by_genes)

    def _gene_cosines(self, copies: Copies, states: Tensor, directions: Tensor) -> Tensor:
        """Return (copies, compared genes), given the unit vectors of the original's states."""
        before = F.embedding(self.encoder.upload(copies.places), directions)
        cosines = before.mul_(states).sum(-1) / torch.linalg.vector_norm(states, dim=-1)
        return cosines.gather(1, self.encoder.upload(copies.compared.nonzero()[1].reshape(len(states), -1)))


class Plan(NamedTuple):
    """The cells that an experiment perturbs."""

    rows: np.ndarray
    tokens: np.ndarray
    """For each of them, its length times its number of copies."""


class Experiment:
    """One perturbation of a dataset, with the arguments of `perturb_cells`. Call `plan`, and `run` on any of its rows.

    A cell's results depend on no other cell in the same call, so the rows can be divided in any way.
    """

    def __init__(
        self,
        encoder: CellEncoder,
        cells: Dataset,
        perturbation: Perturbation,
        genes: Sequence[str] | Literal["all"],
        *,
        screen: bool = False,
        anchor: str | None = None,
        seed: int = 42,
    ) -> None:
        if perturbation not in ("delete", "overexpress"):
            raise InputError(f"The perturbation is {perturbation!r}, but must be delete or overexpress.")
        is_all = isinstance(genes, str) and genes == "all"
        if not is_all and (isinstance(genes, str) or not isinstance(genes, Collection) or not len(genes)):
            raise InputError(f'The genes are {genes!r}, but must be a list of gene ids, or "all".')
        self.encoder, self.cells, self.seed, self.is_screen = encoder, cells, seed, screen or is_all
        self.editor = Editor(perturbation, encoder.is_gene, encoder.max_length, encoder.has_cls)
        self.genes = np.flatnonzero(encoder.is_gene) if is_all else encoder.tokens_of(list(genes))
        if anchor is not None and not self.is_screen:
            raise InputError("An anchor is paired with each gene of a screen. To perturb a list, add it to the list.")
        self.anchor = None if anchor is None else int(encoder.tokens_of([anchor])[0])
        self._candidates = np.isin(np.arange(len(encoder.names)), self.genes)
        self._is_chosen = not is_all
        self._frequencies: np.ndarray | None = None

    def plan(self, rows: np.ndarray, max_cells: int | None, control: bool) -> Plan:
        """Choose among `rows` the cells that the perturbation applies to, and prepare to draw any controls."""
        if control and self.is_screen:
            raise InputError("A control is for a list of genes. In a screen, the other genes are each gene's control.")
        tokens, is_untried = np.zeros(len(self.cells), np.int64), self._candidates.copy()
        for row, cell in self.encoder.read(self.cells, rows):
            if edits := self._edit(cell):
                tokens[row] = edits.length * (len(edits) + control)
                is_untried[edits.tokens[edits.moved]] = False
        usable = np.flatnonzero(tokens)
        if self._is_chosen and len(usable) and len(untried := self.encoder.names[is_untried]):
            notify_once(f"Genes left out, as no cell has them to perturb: {len(untried):,}, such as {untried[0]}.")
        if len(usable) < len(rows):
            notify_once(f"Cells left out, as they {self.why_unusable()}: {len(rows) - len(usable):,} of {len(rows):,}.")
        if control:
            self._frequencies = self.encoder.count_cells(self.cells, rows) + _UNSEEN_FREQUENCY * self.encoder.is_gene
        chosen = sample_rows(usable, max_cells, self.seed)
        return Plan(chosen, tokens[chosen])

    def run(self, rows: np.ndarray, scorer: Scorer, advance: Callable[[int], Any]) -> pa.Table:
        """Return the columns of `perturb_cells` for some rows of the plan, with genes as tokens and no cell names."""
        schema = self._schema(scorer)
        joined, waiting = [], []
        for columns in self._results(rows, scorer, advance):
            waiting.append(pa.record_batch(columns, schema))
            if len(waiting) == _CELLS_JOINED_AT_ONCE:  # A batch of one row takes far more memory than its values.
                joined.append(pa.Table.from_batches(waiting).combine_chunks())
                waiting = []
        return pa.concat_tables([*joined, pa.Table.from_batches(waiting, schema)])

    def _results(self, rows: np.ndarray, scorer: Scorer, advance: Callable[[int], Any]) -> Iterator[list[Any]]:
        """Yield the columns for each cell, in the order of `_schema`."""
        for row, cell in self.encoder.read(self.cells, rows):
            edits = self._edit(cell)
            assert edits is not None
            count = len(edits)
            if self._frequencies is not None:
                frequencies = self._frequencies.copy()
                frequencies[cell] = 0  # Also those that overflow has taken out.
                edits = self.editor.with_control(edits, frequencies, np.random.default_rng([self.seed, row]))
            values, affected, gene_cosines = scorer(edits, advance)
            columns = [np.full(count, row), *([edits.tokens[edits.moved[:, -1]]] * self.is_screen), *values[:count].T]
            if self._frequencies is not None:
                columns += list(values[count:].T if len(edits) > count else np.full_like(values.T, np.nan))
            if affected is not None and gene_cosines is not None:
                columns += [list(affected[:count]), list(gene_cosines[:count])]
            yield columns

    def _schema(self, scorer: Scorer) -> pa.Schema:
        fields = {"cell": pa.int64(), "gene": pa.int32()} if self.is_screen else {"cell": pa.int64()}
        fields |= dict.fromkeys(scorer.columns, pa.float64())
        if self._frequencies is not None:
            fields |= {CONTROL + name: pa.float64() for name in scorer.columns}
        if scorer.keeps_genes:
            fields |= {"affected": pa.list_(pa.int32()), "gene_cosines": pa.list_(pa.float64())}
        return pa.schema(fields)

    def _edit(self, cell: np.ndarray) -> Edits | None:
        if self.is_screen:
            return self.editor.screen(cell, self._candidates, self.anchor)
        return self.editor.joint(cell, self.genes)

    def why_unusable(self) -> str:
        """Complete a sentence about the cells that `plan` leaves out."""
        if self.is_screen:
            return "have no gene to screen" if self.anchor is None else "lack the anchor, or a gene to pair it with"
        if self.editor.perturbation == "delete":
            return "lack a listed gene" if self.encoder.has_cls else "lack a listed gene, or have no other"
        return "have no gene that the list leaves room for"


def _unit_vectors(states: Mapping[Any, Any], encoder: CellEncoder) -> np.ndarray:
    """Check the states' vectors, and return them at length 1, as (states, width)."""
    width = encoder.bert.config.hidden_size
    if not isinstance(states, Mapping) or not states:
        raise InputError("Give the states as a dict of vectors by name, as state_embeddings returns them, or None.")
    vectors = []
    for name, state in states.items():
        vector = np.asarray(state.detach().cpu().double() if isinstance(state, Tensor) else state, np.float64).ravel()
        if len(vector) != width or not np.isfinite(vector).all() or not vector.any():
            raise InputError(
                f"The state {name} must be {width:,} finite numbers that are not all zero, and it has {len(vector):,}. "
                "Compute it with state_embeddings, from the same model."
            )
        vectors.append(vector / np.linalg.norm(vector))
    return np.stack(vectors)
