import json
import shutil
import warnings
from pathlib import Path

import anndata
import h5py
import numpy as np
import pytest
import zarr
from scipy import sparse

from hf_pretrain import InputError
from hf_pretrain.data.cells import count_file
from hf_pretrain.data.cells.inputs import find_count_files, open_counts, stored_files
from hf_pretrain.files.cache import file_stamps
from tests.data.cells.count_files import CELLS, COUNTS, EXPECTED, IDS, SYMBOLS, h5ad, tenx_h5, tokenize

DONORS = (["Zoë", None, "Al"] * 8)[:23]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def store(x=COUNTS, path="cells.zarr", version=3, chunks=None, **parts):
    cells = anndata.read_h5ad(h5ad(x, path="source.h5ad", obs={"donor": DONORS}, **parts))
    with warnings.catch_warnings(action="ignore"), anndata.settings.override(zarr_write_format=version):
        cells.write_zarr(path, chunks=chunks)
    return Path(path)


@pytest.mark.parametrize(
    ("version", "layout"), [(2, sparse.csr_matrix), (3, sparse.csr_matrix), (3, sparse.csc_matrix), (2, np.array)]
)
def test_zarr_gives_the_cells_of_the_h5ad_in_small_blocks(version, layout, monkeypatch):
    monkeypatch.setattr(count_file, "BLOCK_ENTRIES", 12)
    path = store(layout(COUNTS), version=version, chunks=(4, 12))
    cells, _ = tokenize(path, attributes=["donor"])
    assert (cells["input_ids"], cells["cell_name"], cells["donor"]) == (EXPECTED, CELLS, DONORS)
    with open_counts(path, None, False) as file:
        assert max(block.stop - block.start for block in file.blocks(Path(), False)) <= 8


@pytest.mark.parametrize("part", [{"layers": {"counts": COUNTS}}, {"raw": COUNTS}])
def test_zarr_counts_are_found_in_a_layer_or_in_raw(part):
    assert tokenize(store(np.log1p(COUNTS), **part))[0]["input_ids"] == EXPECTED


def test_a_store_counts_as_one_file_but_its_stamp_covers_all_inside():
    path = store(path="study/a.zarr")
    shutil.copytree(path, "study/b.zarr")
    shutil.copytree(path, "study/slide.zarr/tables/table")
    shutil.copy("source.h5ad", "study/b.h5ad")
    assert [*map(str, find_count_files("study"))] == ["study/a.zarr", "study/b.h5ad", "study/slide.zarr/tables/table"]
    before = file_stamps(stored_files([path]))
    (path / "X/c/0/0").write_bytes(b"other")
    assert file_stamps(stored_files([path])) != before


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("X/data/0", None, "X/data lacks some of its chunks"),
        ("X/indices/0", lambda data: data[:20], "cannot be read"),
        ("var/.zgroup", None, "lacks obs or var"),
        (
            "X/data/.zarray",
            lambda data: json.dumps(json.loads(data) | {"filters": [{"id": "pickle"}]}).encode(),
            "pickle",
        ),
    ],
)
def test_a_damaged_store_is_refused(file, change, message):
    path = store(sparse.csr_matrix(COUNTS), version=2) / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(InputError, match=f"cells.zarr: .*{message}"):
        tokenize("cells.zarr")


def test_a_store_in_shards_needs_each_of_them():
    path = store(sparse.csr_matrix(COUNTS))
    counts = zarr.open_array(path / "X/data")[:]
    zarr.create_array(path / "X/data", data=counts, chunks=(4,), shards=(32,), overwrite=True)
    assert tokenize(path)[0]["input_ids"] == EXPECTED
    (path / f"X/data/c/{(len(counts) - 1) // 32}").unlink()
    with pytest.raises(InputError, match="X/data lacks some of its chunks"), open_counts(path, None, False):
        pass


def probe_matrix(path):
    """Each gene's counts are spread over two probes, and the first gene has a deprecated one too."""
    counts = np.column_stack([COUNTS // 2, COUNTS - COUNTS // 2, np.full(23, 900)])
    genes, symbols = [*IDS, *IDS, f"DEPRECATED_{IDS[0]}"], [*SYMBOLS, *SYMBOLS, SYMBOLS[0]]
    probes = [f"{gene}|{symbol}|{n:07x}" for n, (gene, symbol) in enumerate(zip(genes, symbols, strict=True))]
    matrix = sparse.csc_matrix(counts.T)
    with h5py.File(path, "w") as file:
        group = file.create_group("matrix")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr, shape=matrix.shape, barcodes=CELLS)
        features = {"id": probes, "name": probes, "gene_id": genes, "gene_name": symbols}
        group.create_group("features").update(features, feature_type=["Gene Expression"] * 25)
    return path


def test_probes_are_added_up_by_gene_and_skipped_beside_cell_rangers_own_sums(caplog):
    Path("outs").mkdir()
    probe_matrix("outs/raw_probe_bc_matrix.h5")
    cells, report = tokenize("outs")
    assert cells["input_ids"] == EXPECTED and (report.other_features, report.repeated_columns) == (1, 12)
    assert "begins with DEPRECATED: 1." in caplog.text and "empty droplets" in caplog.text
    assert find_count_files(["outs", path := tenx_h5("outs/filtered_feature_bc_matrix.h5")]) == [Path(path)]
