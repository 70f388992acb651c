"""Turns a folder's saved scores into tables that name their cells and genes, and a plot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hf_pretrain.cells import statistics
from hf_pretrain.cells.drawing import label_text, plain_text, save_figure
from hf_pretrain.cells.perturbation import CONTROL, SHIFT, Experiment
from hf_pretrain.cells.score_folder import AFFECTED, CELLS, GENES, PLOT, SUMMARY, ScoreFolder
from hf_pretrain.data.cells.gene_names import GeneNames
from hf_pretrain.errors import counted, notify_once, reporting
from hf_pretrain.files.tables import write_csv
from hf_pretrain.files.writing import atomic_write

_GENES_DRAWN, _GENES_PRINTED = 20, 10
_PAIRS_NAMED_AT_ONCE = 2**16
_MARKED, _PLAIN = "tab:red", "0.6"


@dataclass
class Report:
    """The tables and the plot of one experiment.

    Args:
        cell_names: For each row of the experiment's dataset.
        null: The same screen of other cells, to test against.
    """

    folder: ScoreFolder
    experiment: Experiment
    cell_names: pa.Array
    gene_names: GeneNames
    goal: str | None
    alternatives: Sequence[str]
    null: ScoreFolder | None
    min_cells: int

    def __post_init__(self) -> None:
        self._ids = self.experiment.encoder.names
        self._symbols = np.array([self.gene_names.symbol(gene) for gene in self._ids], object)
        self._labels = np.where(self._symbols == "", self._ids, self._symbols)
        self._score = "cosine" if self.goal is None else f"{SHIFT}{self.goal}"

    def write(self, with_pairs: bool) -> str:
        """Write the files, and return the main results as text."""
        scores, path = self.folder.scores(), self.folder.path
        scores = scores.dropna(subset=self._score)  # A V1 cell of only overexpressed genes has no cosine.
        self.folder.delete_tables()
        text = self._write_screen(scores) if self.experiment.is_screen else self._write_list(scores)
        if with_pairs:
            write_csv(self._pairs(), path / AFFECTED)
        write_csv(map(self._named_cells, self.folder.tables()), path / CELLS)  # Last, as it marks the folder finished.
        return text

    def _write_screen(self, scores: pd.DataFrame) -> str:
        if self.goal is not None:
            table = statistics.goal_statistics(scores, self.goal, self.alternatives, min_cells=self.min_cells)
            effect, mark, axis = "Shift_to_goal_end", "Sig", f"Mean shift to {label_text(self.goal)}"
        elif self.null is not None:
            table = statistics.null_statistics(scores, self.null.scores(), min_cells=self.min_cells)
            effect, mark, axis = "Test_vs_null_avg_shift", "Sig", "Mean cosine, less that in the null cells"
        else:
            table = statistics.mixture_statistics(scores, min_cells=self.min_cells)
            effect, mark, axis = "Test_avg_shift", "Impact_component", "Mean cosine to the original cell"
        tokens = table.index.to_numpy(int)
        write_csv(pd.concat([self._genes(tokens), table.reset_index(drop=True)], axis=1), self.folder.path / GENES)
        if rare := scores["gene"].nunique() - len(table):
            notify_once(
                f"Genes left out of {GENES}, as they are in under {self.min_cells} cells (--min_cells): {rare:,}."
            )

        table.index = self._labels[tokens]
        table = table.dropna(subset=effect).sort_values(effect, ascending=self.goal is None)
        if table.empty:
            return ""
        counts = table.filter(like="N_Detections").iloc[:, 0]
        subject = "each gene" if self.experiment.anchor is None else f"{self._labels[self.experiment.anchor]} and each"
        legend = f"FDR < {statistics.SIGNIFICANT_FDR}" if mark == "Sig" else "impact component"
        with reporting("Drawing the results"), plain_text():
            figure = _screen_figure(table[effect], counts, table[mark] == 1, axis, legend, float(mark != "Sig"))
            self._save(figure, subject, scores)
        shown = [effect, *(name for name in ("Goal_end_FDR", "Test_vs_null_FDR") if name in table), counts.name, mark]
        return table[shown].head(_GENES_PRINTED).to_string(float_format="{:.6g}".format)

    def _write_list(self, scores: pd.DataFrame) -> str:
        table = statistics.list_statistics(scores, self.goal, self.alternatives)
        write_csv(pd.concat([self._listed_genes(1), table], axis=1), self.folder.path / SUMMARY)
        axis = "Cosine to the original cell" if self.goal is None else f"Shift to {label_text(self.goal)}"
        with reporting("Drawing the results"), plain_text():
            figure = _list_figure(scores[self._score], scores.get(CONTROL + self._score), axis)
            self._save(figure, ", ".join(self._labels[self.experiment.genes]), scores)
        return table.iloc[0].to_string(float_format="{:.6g}".format)

    def _save(self, figure: Figure, subject: str, scores: pd.DataFrame) -> None:
        action = "Deleting" if self.experiment.editor.perturbation == "delete" else "Overexpressing"
        figure.suptitle(f"{action} {label_text(subject)} in {counted(scores['cell'].nunique(), 'cell')}")
        for panel in figure.axes:
            panel.spines[["top", "right"]].set_visible(False)
            panel.xaxis.set_major_locator(MaxNLocator(5))
            panel.ticklabel_format(axis="x", useOffset=False)
        with atomic_write(self.folder.path / PLOT) as draft:
            save_figure(figure, draft)

    def _named_cells(self, part: pa.Table) -> pd.DataFrame:
        frame = part.to_pandas()
        frame.insert(1, "cell_name", self.cell_names.take(part["cell"]).to_pandas())
        if self.experiment.is_screen:
            frame.insert(3, "gene_name", self._symbols[frame["gene"]])
            frame["gene"] = self._ids[frame["gene"]]
        return frame

    def _pairs(self) -> Iterator[pd.DataFrame]:
        """Yield the table of affected genes in pieces, as names take several times the memory of its figures."""
        is_screen = self.experiment.is_screen

        def batches() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
            for part in self.folder.tables(["gene"] * is_screen + ["affected", "gene_cosines"]):
                perturbed = part["gene"].to_numpy() if is_screen else np.zeros(len(part), int)
                affected, cosines = (pc.list_flatten(part[name]).to_numpy() for name in ("affected", "gene_cosines"))
                yield perturbed.repeat(pc.list_value_length(part["affected"]).to_numpy()), affected, cosines

        table = statistics.pair_statistics(batches(), len(self._ids), min_cells=self.min_cells)
        if table.empty:
            notify_once(f"{AFFECTED} is empty, as no pair of genes is in enough cells (--min_cells {self.min_cells}).")
        for first in range(0, max(1, len(table)), _PAIRS_NAMED_AT_ONCE):
            yield self._named_pairs(table.iloc[first : first + _PAIRS_NAMED_AT_ONCE].reset_index(drop=True))

    def _named_pairs(self, table: pd.DataFrame) -> pd.DataFrame:
        tokens = table.pop("Perturbed").to_numpy()
        perturbed = self._genes(tokens) if self.experiment.is_screen else self._listed_genes(len(table))
        affected = self._genes(table.pop("Affected").to_numpy())
        affected.columns = ["Affected", "Affected_gene_name", "Affected_Ensembl_ID"]
        return pd.concat([perturbed.rename(columns={"Gene": "Perturbed"}), affected, table], axis=1)

    def _genes(self, tokens: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame({"Gene": tokens, "Gene_name": self._symbols[tokens], "Ensembl_ID": self._ids[tokens]})

    def _listed_genes(self, rows: int) -> pd.DataFrame:
        """Return the columns of `_genes` with the whole list in each row."""
        joined = {
            name: " ".join(map(str, values)).strip() for name, values in self._genes(self.experiment.genes).items()
        }
        return pd.DataFrame(joined, index=range(rows))


def _screen_figure(
    effects: pd.Series, counts: pd.Series, is_marked: pd.Series, axis: str, legend: str, no_effect: float
) -> Figure:
    """Draw the strongest genes by name, beside all genes by their number of cells. The strongest come first."""
    figure = Figure(figsize=(11, 6), layout="constrained")
    named, everything = figure.subplots(1, 2)
    top = effects.head(_GENES_DRAWN)
    colours = np.where(is_marked.head(_GENES_DRAWN), _MARKED, _PLAIN)
    named.barh(range(len(top)), top - no_effect, left=no_effect, color=colours)
    named.set_yticks(range(len(top)), map(label_text, top.index))
    named.set(title="The strongest genes", xlabel=axis, ylim=(len(top) - 0.4, -0.6))
    for chosen, colour, label in (~is_marked, _PLAIN, "others"), (is_marked, _MARKED, legend):
        everything.scatter(effects[chosen], counts[chosen], s=14, color=colour, linewidths=0, label=label)
    everything.axvline(no_effect, color="black", linewidth=0.6)
    everything.set(title=f"All {len(effects):,} tested genes", xlabel=axis, ylabel="Cells")
    everything.yaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside lower right", frameon=False, ncols=2)
    return figure


def _list_figure(values: pd.Series, controls: pd.Series | None, axis: str) -> Figure:
    """Draw a histogram of the cells' scores, beside each cell's against its control's."""
    figure = Figure(figsize=(6.5 if controls is None else 11, 5), layout="constrained")
    spread, *others = figure.subplots(1, 1 if controls is None else 2, squeeze=False)[0]
    # Scores that differ only in their last bits cannot be cut into bins.
    values, controls = values.round(12), None if controls is None else controls.round(12)
    bins = np.histogram_bin_edges(pd.concat([values, controls]).dropna(), 30)
    spread.hist(values, bins, color=_MARKED, alpha=0.8, label="the list")
    spread.set(xlabel=axis, ylabel="Cells")
    spread.yaxis.set_major_locator(MaxNLocator(integer=True))
    if controls is not None:
        spread.hist(controls.dropna(), bins, color=_PLAIN, alpha=0.7, label="random genes of like rank")
        spread.legend(frameon=False)
        others[0].scatter(controls, values, s=14, color=_MARKED, linewidths=0)
        others[0].plot(bins[[0, -1]], bins[[0, -1]], color="black", linewidth=0.6)
        others[0].set(title=axis, xlabel="Random genes", ylabel="The list")
    return figure
