import pickle

import numpy as np
import pytest
from datasets import Dataset, Features, LargeList, List, Value, concatenate_datasets

from hf_pretrain import InputError
from hf_pretrain.data.cells import checks as module
from hf_pretrain.data.cells.checks import cell_lengths, check_lengths_file, sample_cells

LENGTHS = [5, 50, 6, 49, 7, 48, 8, 47]
VIEWS = {
    "stored": lambda cells: cells,
    "shuffled": lambda cells: cells.shuffle(seed=0),
    "sliced": lambda cells: cells.select(range(2, 7)),
    "repeated": lambda cells: cells.select([7, 1, 1, 4]),
    "filtered": lambda cells: cells.shuffle(seed=0).filter(lambda cell: len(cell["input_ids"]) % 2),
    "joined": lambda cells: concatenate_datasets([cells.select([3, 0]), cells.shuffle(seed=1)]),
    "empty": lambda cells: cells.select([]),
    "torch": lambda cells: cells.with_format("torch"),
    "large": lambda cells: cells.cast_column("input_ids", LargeList(Value("uint16"))),
    "transformed": lambda cells: cells.with_transform(lambda rows: {"input_ids": [r[:7] for r in rows["input_ids"]]}),
    "list": list,
}


def dataset():
    """In two chunks, and with a `length` column that is wrong."""
    rows = [{"input_ids": list(range(length, 2 * length)), "length": 1} for length in LENGTHS]
    features = Features(input_ids=List(Value("int16")), length=Value("int64"))
    return concatenate_datasets([Dataset.from_list(part, features) for part in (rows[:3], rows[3:])])


def sampled(cells):
    pieces = sample_cells(cells, cell_lengths(cells))
    return sorted(cell.tolist() for piece in pieces for cell in np.split(piece.tokens, piece.lengths.cumsum()[:-1]))


@pytest.mark.parametrize("view", VIEWS)
def test_lengths_and_tokens_are_those_of_the_rows(view, monkeypatch):
    monkeypatch.setattr(module, "_CELLS_AT_ONCE", 2)
    cells = VIEWS[view](dataset())
    rows = [np.asarray(cell["input_ids"]).tolist() for cell in cells]
    if view not in ("transformed", "list"):
        monkeypatch.setattr(Dataset, "__getitem__", lambda *_: pytest.fail("A row was decoded."))
    assert cell_lengths(cells).tolist() == list(map(len, rows))
    assert sampled(cells) == sorted(rows)


def test_a_large_corpus_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr(module, "_MOST_TOKENS_READ", 80)
    assert [len(cell) for cell in sampled(dataset())] == [5, 8, 49]


@pytest.mark.parametrize(
    ("listed", "notice"),
    [
        (LENGTHS, None),
        (list(np.int64(LENGTHS)), None),
        (sorted(LENGTHS), "is sorted"),
        (sorted(LENGTHS, reverse=True), "is sorted"),
        (LENGTHS[:-1], "has 7 lengths for 8 cells"),
        ([5, 50, 9, *LENGTHS[3:]], "is wrong for 1 of 8 cells, first in row 2"),
    ],
)
def test_a_lengths_file_is_checked(listed, notice, tmp_path, caplog):
    (path := tmp_path / "lengths.pkl").write_bytes(pickle.dumps(listed))
    check_lengths_file(path, np.array(LENGTHS))
    assert notice in caplog.text if notice else not caplog.text


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (pickle.dumps([print]), "would call builtins.print"),
        (pickle.dumps({"gene": 1}), "not a pickled list"),
        (pickle.dumps(LENGTHS)[:-5], "not a pickled list"),
        (b"", "not a pickled list"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_any_other_file_is_refused(contents, cause, tmp_path):
    (path := tmp_path / "lengths.pkl").write_bytes(contents)
    with pytest.raises(InputError, match=cause):
        check_lengths_file(path, np.array(LENGTHS))
