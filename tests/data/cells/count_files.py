"""A small study, written in each format by the format's own library or to its published layout."""

import gzip
import warnings

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.io
from datasets import load_from_disk
from scipy import sparse

from hf_pretrain.data.cells.tokenizing import tokenize_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary

_rng = np.random.default_rng(0)
COUNTS = _rng.integers(1, 30, (23, 12)) * (_rng.random((23, 12)) < 0.6)
IDS = [f"ENSG{number:011}" for number in _rng.permutation(12) + 1]
SYMBOLS = ["CD3E", "MS4A1", "NKX2-1", "MT-CO1", "C1orf112", "LYZ", "HLA-A", "GNLY", "PPBP", "CD14", "IL7R", "XIST"]
CELLS = [f"AAAC{number}-1" for number in range(23)]
NAMES = dict(zip(SYMBOLS, IDS, strict=True))
# The file's last two genes are not in the vocabulary, whose last gene is not in the file.
GENES = [*sorted(IDS[:10]), "ENSG00000000099"]
TOKEN_IDS = {token: number for number, token in enumerate(["<pad>", "<mask>", *GENES])}
MEDIANS = dict(zip(GENES, _rng.uniform(0.5, 5, 11).tolist(), strict=True))
VOCABULARY = GeneVocabulary.load(TOKEN_IDS, MEDIANS)


def ranked(counts, token_ids=TOKEN_IDS, medians=MEDIANS):
    """Geneformer's formula, one cell at a time."""
    cells = []
    for row in counts:
        detected = [(gene, count) for gene, count in zip(IDS, row, strict=True) if count and gene in token_ids]
        scores = [(-count / row.sum() * 10_000 / medians[gene], token_ids[gene]) for gene, count in detected]
        cells.append([token for _, token in sorted(scores)])
    return cells


EXPECTED = ranked(COUNTS)


def tokenize(inputs, output="out", vocabulary=VOCABULARY, **options):
    """The saved columns, and the report."""
    report = tokenize_cells(inputs, output, vocabulary=vocabulary, **options)
    return load_from_disk(str(output)).to_dict(), report


def h5ad(x=COUNTS, genes=IDS, *, path="cells.h5ad", var=None, obs=None, layers=None, raw=None, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Variable names are not unique")
        frames = {"obs": pd.DataFrame(obs, index=CELLS), "var": pd.DataFrame(var, index=genes)}
        cells = anndata.AnnData(x, layers=layers, **frames)
        if raw is not None:
            cells.raw = anndata.AnnData(raw, var=pd.DataFrame(index=IDS))
        with anndata.settings.override(allow_write_nullable_strings=True):
            cells.write_h5ad(path, **options)
    return path


def _compressed(group, matrix):
    group["data"], group["indices"], group["indptr"] = matrix.data, matrix.indices, matrix.indptr
    return group


def h5ad_0_6(path="cells.h5ad"):
    """Tables are arrays of records, categories lie in uns, and .raw is a prefix."""
    with h5py.File(path, "w") as file:
        for name, values in [("X", np.log1p(COUNTS)), ("raw.X", COUNTS)]:
            group = _compressed(file.create_group(name), sparse.csr_matrix(values))
            group.attrs.update(h5sparse_format="csr", h5sparse_shape=COUNTS.shape)
        file["obs"] = np.array([(cell, 0) for cell in CELLS], [("index", "S20"), ("donor", "i1")])
        file["uns/donor_categories"] = "Zoë"
        genes = np.array(list(NAMES.items()), [("index", "S20"), ("gene_ids", "S20")])
        file["var"], file["raw.var"] = genes, genes
    return path


def h5ad_0_7(path="cells.h5ad", wrap=str):
    """An attribute points to a column's categories. With `wrap`, text attributes are arrays, as R writes them."""
    with h5py.File(path, "w") as file:
        group = _compressed(file.create_group("X"), sparse.csc_matrix(COUNTS))
        group.attrs.update({"encoding-type": wrap("csc_matrix"), "shape": COUNTS.shape})
        file["obs/_index"], file["var/_index"] = CELLS, SYMBOLS
        for frame, name, codes, categories in [
            (file["obs"], "donor", np.zeros(23, np.int8), ["Zoë"]),
            (file["var"], "gene_ids", np.arange(12)[::-1], IDS[::-1]),
        ]:
            frame[name], frame[f"__categories/{name}"] = codes, categories
            frame[name].attrs["categories"] = frame[f"__categories/{name}"].ref
            frame.attrs.update({"_index": wrap("_index"), "column-order": name})
    return path


def loom(x=COUNTS, *, path="cells.loom", column="ensembl_id", chunks=(4, 4), layers=None):
    with h5py.File(path, "w") as file:
        file.create_dataset("matrix", data=x.T.astype(np.float32), chunks=chunks)
        file.create_group("layers").update({name: values.T for name, values in (layers or {}).items()})
        file["row_attrs/Gene"], file[f"row_attrs/{column}"] = np.array(SYMBOLS, "S"), IDS
        file["col_attrs/CellID"], file["col_attrs/donor"] = CELLS, np.array(["Zo&#235;"] * 23, "S")
        file["col_attrs/umap"] = np.zeros((23, 2))
    return path


WITH_ANTIBODY = np.column_stack([COUNTS, np.full(23, 900)])
FEATURES = [*((gene, symbol, "Gene Expression") for symbol, gene in NAMES.items()), ("CD4", "CD4", "Antibody Capture")]


def tenx_h5(path="cells.h5", genomes=()):
    """Cell Ranger 3's layout, or with `genomes` that of Cell Ranger 2."""
    with h5py.File(path, "w") as file:
        for name in genomes or ["matrix"]:
            counts = COUNTS if genomes else WITH_ANTIBODY
            group = _compressed(file.create_group(name), sparse.csc_matrix(counts.T))
            group["shape"], group["barcodes"] = counts.T.shape, np.array(CELLS, "S")
            if genomes:
                group["genes"], group["gene_names"] = np.array(IDS, "S"), np.array(SYMBOLS, "S")
            else:
                for key, values in zip(["id", "name", "feature_type"], np.array(FEATURES, "S").T, strict=True):
                    group[f"features/{key}"] = values
    return path


def mtx(folder, *, old=False, gz=False, prefix="", transpose=False, dtype=np.int64):
    folder.mkdir(parents=True, exist_ok=True)
    counts, genes = (COUNTS, [row[:2] for row in FEATURES[:-1]]) if old else (WITH_ANTIBODY, FEATURES)
    scipy.io.mmwrite(folder / f"{prefix}matrix.mtx", sparse.coo_matrix(counts if transpose else counts.T, dtype=dtype))
    (folder / f"{prefix}{'genes' if old else 'features'}.tsv").write_text("".join("\t".join(g) + "\n" for g in genes))
    (folder / f"{prefix}barcodes.tsv").write_text("\n".join(CELLS) + "\n")
    for path in [*folder.glob("*.mtx"), *folder.glob("*.tsv")] if gz else []:
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()
    return folder
