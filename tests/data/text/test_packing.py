import numpy as np
import pytest
from datasets import Dataset

from hf_pretrain import PackingCollator
from hf_pretrain.data.text.documents import Documents
from hf_pretrain.data.text.packing import PackingPlan


@pytest.mark.parametrize("seed", range(25))
def test_plans_lose_nothing_and_split_only_what_must_be(seed):
    rng = np.random.default_rng(seed)
    max_length = int(rng.integers(2, 40))
    lengths = rng.integers(0, rng.integers(1, 3 * max_length), rng.integers(0, 200))
    plan = PackingPlan(lengths, max_length)
    plan.arrange(rng)
    rows = [plan.row(index) for index in range(plan.num_rows)]
    assert all(0 < (row.stop - row.start).sum() <= max_length for row in rows)
    assert sorted(piece for row in rows for piece in zip(*row, strict=True)) == [
        (document, start, min(start + max_length, length))
        for document, length in enumerate(lengths)
        for start in range(0, length, max_length)
    ]


def test_rows_are_full_and_change_their_company():
    lengths = np.random.default_rng(0).lognormal(5.5, 1.2, 5000).astype(int)
    plan = PackingPlan(lengths, 4096)
    assert lengths.sum() / (plan.num_rows * 4096) > 0.997
    company = []
    for epoch in range(2):
        plan.arrange(np.random.default_rng(epoch))
        company.append({frozenset(plan.row(index).document) for index in range(plan.num_rows)})
    assert len(company[0] & company[1]) < plan.num_rows / 2


def test_collator_layout():
    examples = [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5], "labels": [4, -100]}, {"input_ids": [6] * 9}]
    batch = PackingCollator(max_length=8, pad_token_id=9)(examples)
    assert batch["input_ids"].tolist() == [[6] * 8, [1, 2, 3, 4, 5, 6, 9, 9]]
    assert batch["labels"].tolist() == [[-100] + [6] * 7, [-100, 2, 3] + [-100] * 5]
    assert batch["position_ids"].tolist() == [list(range(8)), [0, 1, 2, 0, 1, 0, 0, 1]]
    assert "attention_mask" not in batch


@pytest.mark.parametrize("wrap", [list, Dataset.from_list, lambda rows: Dataset.from_list(rows).with_format("torch")])
def test_padding_under_an_attention_mask_is_left_out(wrap):
    rows = [{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1]}, {"input_ids": [7, 0], "attention_mask": [1, 0]}]
    documents = Documents(wrap(rows))
    assert documents.lengths.tolist() == [2, 1]
    assert [piece.input_ids.tolist() for piece in documents.read([1, 0], [0, 1], [1, 2])] == [[7], [6]]


def test_lengths_follow_a_shuffled_or_transformed_dataset():
    dataset = Dataset.from_dict({"input_ids": [[1] * length for length in range(1, 6)]}).select([4, 0, 2])
    assert Documents(dataset).lengths.tolist() == [5, 1, 3]
    doubled = dataset.with_transform(lambda rows: {"input_ids": [ids * 2 for ids in rows["input_ids"]]})
    assert Documents(doubled).lengths.tolist() == [10, 2, 6]
