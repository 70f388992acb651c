"""The order of packed rows: in blocks, for weighted sources, and for runs that packed everything together."""

import hashlib
import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from hf_pretrain import CausalLMTrainer, CharTokenizer, PackingCollator
from hf_pretrain.data.text import Corpus, block_packing
from hf_pretrain.data.text.block_packing import BlockPlan
from hf_pretrain.data.text.document_rows import rows_for
from hf_pretrain.data.text.mixture import Interleaving, Mixture
from hf_pretrain.data.text.stores import Document, DocumentStore, offsets_of
from hf_pretrain.runs.budget import steps_for


class Numbered(DocumentStore):
    """Documents whose tokens count up from `first`, so that each token tells where it is from."""

    def __init__(self, lengths, first=1, digest=None):
        self._offsets, self._first, self.digest = offsets_of(lengths), first, digest

    def __len__(self):
        return len(self._offsets) - 1

    def offsets(self, start, stop):
        return self._offsets[start : stop + 1]

    def read(self, indices, starts, stops):
        ids = [self._first + self._offsets[n] + np.arange(a, b) for n, a, b in zip(indices, starts, stops, strict=True)]
        return [Document(each, each) for each in ids]


def natural_lengths(count, mean=3.0):
    return np.random.default_rng(count).lognormal(mean, 1, count).astype(np.int64)


def tokens_of(plan, seed, position):
    return np.concatenate([piece.input_ids for piece in plan.read(seed, position)])


def epoch_of(rows, epoch):
    return [row[row > 0] for row in rows.batch(epoch, range(len(rows)))["input_ids"].numpy()]


@pytest.mark.parametrize("lengths", [natural_lengths(6000), [0, 40_000, 3, 0, 25_000]])
def test_blocks_hold_every_token_once_in_full_rows(lengths):
    documents = Numbered(lengths)
    plan = BlockPlan(documents, 128, block_size=1500 if len(lengths) > 5 else 100)
    epochs = [[tokens_of(plan, (0, epoch), at) for at in range(plan.num_rows)] for epoch in range(2)]
    for rows in epochs:
        assert np.array_equal(np.sort(np.concatenate(rows)), 1 + np.arange(documents.num_tokens))
    assert documents.num_tokens / (plan.num_rows * 128) > 0.99
    assert sum(np.array_equal(*pair) for pair in zip(*epochs, strict=True)) < 10
    assert plan.num_empty_documents == list(lengths).count(0)
    for position in np.random.default_rng(0).integers(plan.num_rows, size=10).tolist():  # In any order of asking.
        assert np.array_equal(tokens_of(plan, (0, 1), position), epochs[1][position])
        assert plan.tokens_before((0, 0), position) == sum(map(len, epochs[0][:position]))


def test_the_first_rows_come_from_all_over_sorted_data():
    plan = BlockPlan(Numbered(np.full(100_000, 10)), 100, block_size=5000)
    tenths = Counter(np.concatenate([tokens_of(plan, (0, 0), at) for at in range(100)])[::10] // 100_000)
    assert len(tenths) == 10 and max(tenths.values()) < 150


def test_another_order_of_the_same_documents_is_counted_anew():
    documents = Numbered(natural_lengths(2000), digest="d")
    BlockPlan(documents, 128, block_size=500)
    plan = BlockPlan(documents.select(np.random.default_rng(0).permutation(2000)), 128, block_size=500)
    assert sum(len(tokens_of(plan, None, row)) for row in range(plan.num_rows)) == documents.num_tokens


def test_a_second_start_packs_one_block_and_keeps_nothing_for_each_document(monkeypatch):
    documents = Numbered(natural_lengths(400_000), digest="d")
    first = BlockPlan(documents, 128, block_size=4000)
    monkeypatch.setattr(block_packing, "_count", None)
    tracemalloc.start()
    row = tokens_of(BlockPlan(documents, 128, block_size=4000), (0, 0), 77_777)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(row, tokens_of(first, (0, 0), 77_777))
    assert peak < 2 * len(documents)


@pytest.mark.parametrize("sizes", [[1, 1], [9000, 3, 1, 500]])
def test_sources_are_interleaved_evenly_and_each_in_its_order(sizes):
    order = Interleaving(sizes, [0])
    rows = [order.row_at(position) for position in range(sum(sizes))]
    for source, size in enumerate(sizes):
        assert [number for owner, number in rows if owner == source] == list(range(size))
        seen = np.cumsum([owner == source for owner, _ in rows])
        assert np.abs(seen - np.arange(1, len(rows) + 1) * size / len(rows)).max() < 4
        assert order.rows_before(len(rows) // 2)[source] == seen[len(rows) // 2 - 1]


@pytest.mark.parametrize(
    ("lengths", "weight"), [([2, 5, 1], 0.1), (natural_lengths(40), 0.3), (natural_lengths(2500), 1.1)]
)
def test_a_weighted_source_is_covered_before_it_repeats_in_every_prefix(lengths, weight):
    large, small = Numbered(natural_lengths(3000)), Numbered(lengths, first=10**6)
    rows = rows_for(Mixture([large, small], [1, weight]), None, PackingCollator(128), 0, training=True)
    run = [row for epoch in range(3) for row in epoch_of(rows, epoch)]
    tokens = np.concatenate(run)
    for source, own in ((large, tokens[tokens < 10**6]), (small, tokens[tokens >= 10**6])):
        passes = np.split(own, range(source.num_tokens, len(own), source.num_tokens))
        assert len(passes) >= 3 and all(len(np.unique(each)) == len(each) for each in passes)
    assert (tokens >= 10**6).sum() / (tokens < 10**6).sum() == pytest.approx(weight, rel=0.01)
    assert len(tokens) / (len(run) * 128) > 0.99

    by_step = [
        sum(map(len, run[e * len(rows) : (e + 1) * len(rows)][at : at + 7]))
        for e in range(3)
        for at in range(0, len(rows), 7)
    ]
    for budget in (1, 5000, len(tokens) // 2, len(tokens) - 5000):
        assert steps_for(budget, rows, len(rows), 7, 2) == np.searchsorted(np.cumsum(by_step[2:]), budget) + 1


@pytest.mark.parametrize(("weights", "rows", "sample"), [(None, 330, "e93081efaae9"), ([3, 1], 427, "ef8071a27ca8")])
def test_a_run_that_packed_all_together_keeps_its_order(weights, rows, sample, tmp_path, sources, monkeypatch):
    """The digest, the rows and the sample are those that the first release gave."""
    monkeypatch.setattr("hf_pretrain.data.text.document_rows.PIECES_IN_A_BLOCK", 300)

    def trainer():
        config = LlamaConfig(
            vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
        )
        args = TrainingArguments(tmp_path, use_cpu=True, max_steps=3, save_steps=1, per_device_train_batch_size=2)
        data = Corpus(sources, weights=weights).tokenize(CharTokenizer.from_text("abc"), workers=1)
        return CausalLMTrainer(LlamaForCausalLM(config), args, train_dataset=data, max_length=32)

    def order_of(trainer):
        rows = trainer.get_train_dataloader().dataset
        ids = rows.batch(1, [0, 5, len(rows) - 1])["input_ids"].numpy()
        return len(rows), hashlib.sha256(ids.tobytes()).hexdigest()[:12]

    (new := trainer()).train()
    manifest = json.loads((path := tmp_path / "checkpoint-1/checkpoint.json").read_text())
    settings = manifest["settings"]
    del settings["packs_in_blocks"], settings["reading_version"], settings["labeling"]
    settings.update(data="284ef29c3f6f39c0", steps_per_epoch=-(-rows // 2))
    path.write_text(json.dumps(manifest))
    assert order_of(new) != (rows, sample)
    for step in (1, 2):  # The second is a checkpoint that the resumed run wrote.
        (resumed := trainer()).train(resume_from_checkpoint=tmp_path / f"checkpoint-{step}")
        assert order_of(resumed) == (rows, sample)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    for name, numbers in (("a", range(1000)), ("b", range(1000, 1030))):
        lines = (json.dumps({"input_ids": [n % 50] * (2 + n * n % 23)}) + "\n" for n in numbers)
        (folder / f"{name}.jsonl").write_text("".join(lines))
    return [folder / "a.jsonl", folder / "b.jsonl"]
