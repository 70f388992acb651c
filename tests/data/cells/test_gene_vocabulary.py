import json
import pickle
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoTokenizer

from hf_pretrain import InputError
from hf_pretrain.data.cells import ranking
from hf_pretrain.data.cells.vocabulary import GeneVocabulary

V1 = {"<pad>": 0, "<mask>": 1, "ENSG01": 2, "ENSG02": 3}
V2 = {"<pad>": 0, "<mask>": 1, "<cls>": 2, "<eos>": 3, "ENSG01": 4, "ENSG02": 5}
MEDIANS = {"ENSG01": 2.5, "ENSG02": 0.5}
INVERTED = {number: token for token, number in V1.items()}
WITH_NUMPY = {np.str_(token): np.int16(number) for token, number in V1.items()}


@pytest.mark.parametrize(
    "saved",
    [
        pickle.dumps(WITH_NUMPY, 2),
        pickle.dumps(WITH_NUMPY, 3).replace(b"numpy._core", b"numpy.core"),
        pickle.dumps(WITH_NUMPY, 5),
        pickle.dumps(OrderedDict(reversed(V1.items()))),
        pickle.dumps(INVERTED),
        json.dumps(INVERTED).encode(),
        json.dumps(V1, indent=1).replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["protocol 2", "numpy 1", "protocol 5", "ordered", "inverted", "inverted JSON", "JSON from Windows"],
)
def test_a_dictionary_is_the_same_however_it_was_saved(saved, tmp_path):
    (tmp_path / "tokens").write_bytes(saved)
    (tmp_path / "medians").write_bytes(pickle.dumps({gene: np.float64(value) for gene, value in MEDIANS.items()}))
    vocabulary = GeneVocabulary.load(tmp_path / "tokens", tmp_path / "medians")
    assert (vocabulary.token_ids, vocabulary.medians) == (V1, MEDIANS)
    assert {type(number) for number in vocabulary.token_ids.values()} == {int}


@pytest.mark.parametrize(("token_ids", "encoded"), [(V1, [3, 2]), (V2, [2, 5, 4, 3])])
def test_a_saved_vocabulary_is_a_stock_tokenizer(token_ids, encoded, tmp_path):
    (vocabulary := GeneVocabulary.load(token_ids, MEDIANS)).save(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer("ENSG02 ENSG01").input_ids == encoded
    assert GeneVocabulary.from_folder(tmp_path) == GeneVocabulary.from_tokenizer(tokenizer) == vocabulary
    GeneVocabulary.load(token_ids).save(tmp_path)
    assert GeneVocabulary.from_folder(tmp_path).medians is None


def test_a_pickle_that_would_run_code_is_refused(tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    (tmp_path / "tokens.pkl").write_bytes(pickle.dumps({**V1, "ENSG03": Touches()}))
    with pytest.raises(InputError, match=r"tokens.pkl: .* only strings and numbers are loaded"):
        GeneVocabulary.load(tmp_path / "tokens.pkl")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        (pickle.dumps(V1)[:-9], "not a pickle of a plain dictionary"),
        (pickle.dumps({"a": np.zeros(1, "i4,i4")[0]}), "holds a numpy object"),
        (pickle.dumps([1, 2]), "holds a list"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{\n"<pad>": 0,\n', "line 3: neither a pickle nor valid JSON"),
    ],
    ids=["cut short", "record", "list", "pointer", "broken JSON"],
)
def test_a_wrong_file_is_named(saved, cause, tmp_path):
    (tmp_path / "tokens").write_bytes(saved)
    with pytest.raises(InputError, match=f"tokens.*{cause}"):
        GeneVocabulary.load(tmp_path / "tokens")


@pytest.mark.parametrize(
    ("token_ids", "gene_medians", "cause"),
    [
        (MEDIANS, V1, "not a token dictionary"),
        (V1, V1, "a token dictionary. Give the medians"),
        ({"<pad>": 0, "ENSG01": 1}, None, "has no <mask>"),
        ({**V1, "<cls>": 4}, None, "has no <eos>"),
        ({**V1, "ENSG03": 3}, None, "ENSG03 has id 3, where 4 was due"),
        (V1, {"ENSG01": 0}, "median of ENSG01 is 0"),
        (V1, {"CD3E": 1}, "a median for no gene"),
        (V1, {"format_version": 2}, "format version 2 is unknown"),
    ],
)
def test_a_wrong_dictionary_is_refused(token_ids, gene_medians, cause):
    with pytest.raises(InputError, match=cause):
        GeneVocabulary.load(token_ids, gene_medians)


@pytest.mark.parametrize(("exact_values", "tolerance"), [(10_000, 0), (500, 0.022)])
def test_medians_are_exact_at_first_then_close_and_never_depend_on_order(exact_values, tolerance, monkeypatch):
    monkeypatch.setattr(ranking, "EXACT_VALUES", exact_values)
    rng = np.random.default_rng(0)
    genes = np.repeat(np.arange(60), np.arange(60) + 1)
    values = rng.lognormal(1, 1.5, len(genes))
    results = []
    for pieces in (1, 9):
        estimate = ranking.GeneMedians(61)
        for piece in np.array_split(rng.permutation(len(genes)), pieces):
            estimate.add(genes[piece], values[piece])
        results.append(estimate.result())
    np.testing.assert_array_equal(*results)
    exact = [*(np.median(values[genes == gene]) for gene in range(60)), np.nan]
    np.testing.assert_allclose(results[0], exact, rtol=tolerance)
    assert bool(estimate._kept) == (tolerance == 0)
