"""What must hold for any input, tried on seeded random ones."""

import itertools

import numpy as np
import pytest
import torch

from hf_pretrain import CharTokenizer, LengthGroupedSampler, PackingCollator
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.ops import wkv
from tests.ops.wkv.definition import assert_matches_definition

# Not U+2581, which is how sentencepiece spells a space.
FRAGMENTS = [*" \t\r\n\0\xa0\ufeff\u0301abé1中😀", "  ", " the", "<s>", "</s>", "<unk>", "<pad>", "<eos>", "<0x41>"]


@pytest.fixture(params=range(20))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture(scope="module")
def pieces():
    return train_sentencepiece(["the cat  sat 12 中文", "a bat or the rat é"] * 5, 290)


def random_texts(rng):
    """Troublesome fragments, among characters from anywhere in Unicode."""

    def part():
        point = int(rng.integers(2 ** rng.choice([8, 16, 20])))
        usable = not 0xD800 <= point < 0xE000 and point != 0x2581
        return chr(point) if usable and rng.random() < 0.3 else FRAGMENTS[rng.integers(len(FRAGMENTS))]

    return ["".join(part() for _ in range(length)) for length in rng.integers(0, 40, 25)]


def test_a_packed_batch_holds_every_token_once_with_its_label_and_position(rng):
    max_length = int(rng.integers(2, 30))
    lengths = rng.integers(0, rng.integers(1, 3 * max_length), rng.integers(1, 40))
    documents = np.split(np.arange(1, lengths.sum() + 1), lengths.cumsum()[:-1])
    labels = [np.where(rng.random(len(ids)) < 0.2, -100, ids) for ids in documents]
    examples = [{"input_ids": a.tolist(), "labels": b.tolist()} for a, b in zip(documents, labels, strict=True)]
    batch = PackingCollator(max_length=max_length, pad_token_id=0)(examples)

    columns = np.stack([batch[name] for name in ("input_ids", "labels", "position_ids")], axis=-1)
    real = columns[..., 0] > 0
    assert sorted(columns[real].tolist()) == [
        [token, label if place % max_length else -100, place % max_length]
        for example in examples
        for place, (token, label) in enumerate(zip(*example.values(), strict=True))
    ]
    assert (columns[~real][:, 1] == -100).all()
    continues = real[:, 1:] & (columns[:, 1:, 2] > 0)
    assert (np.diff(columns[..., 0])[continues] == 1).all() and not columns[:, 0, 2].any()
    assert all(a + b > max_length for a, b in itertools.combinations(real.sum(1), 2)), "two rows would fit in one"


def test_the_sampler_gives_each_row_once_in_batches_of_falling_length(rng):
    size, world_size, seed, epoch = map(int, rng.integers(1, [9, 5, 1000, 9]))
    batch = size * world_size
    count = batch * int(rng.integers(1, 300))
    lengths = rng.integers(0, 2 ** rng.integers(1, 20), count + batch - 1)
    for rows in (count + int(rng.integers(batch)), count):
        sampler = LengthGroupedSampler(lengths[:rows], size, world_size=world_size, seed=seed)
        sampler.set_epoch(epoch)
        order = list(sampler)
        assert sorted(order) == list(range(rows))
        assert lengths[order[0]] == lengths[:rows].max()
        assert order == LengthGroupedSampler(lengths[:rows].tolist(), batch, seed=seed).order(epoch).tolist()
    assert (np.diff(lengths[order].reshape(-1, batch)) <= 0).all()


@pytest.mark.parametrize("long_text", [1, 10**6], ids=["table", "library"])
def test_characters_round_trip(rng, long_text, monkeypatch):
    monkeypatch.setattr("hf_pretrain.models.tokenization_char.LONG_TEXT", long_text)
    texts = random_texts(rng)
    tokenizer = CharTokenizer.from_text(texts)
    encoded = tokenizer(texts).input_ids
    assert list(map(len, encoded)) == list(map(len, texts))
    assert [tokenizer.decode(ids, skip_special_tokens=True) for ids in encoded] == texts


def test_trained_pieces_round_trip_on_unseen_text(rng, pieces):
    texts = random_texts(rng)
    assert [pieces.decode(ids, skip_special_tokens=True) for ids in pieces(texts).input_ids] == texts


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_wkv_in_any_chunks_with_masks_and_resets_is_the_whole_definition(rng, backend):
    batch, time, channels = map(int, rng.integers(1, [4, 50, 20]))
    cuts = sorted(rng.integers(0, time + 1, rng.integers(1, 5)).tolist())
    inputs = {
        "time_decay": rng.uniform(-5, 3, channels).astype(np.float32),
        "time_first": rng.standard_normal(channels, np.float32),
        "key": 2 * rng.standard_normal((batch, time, channels), np.float32),
        "value": rng.standard_normal((batch, time, channels), np.float32),
        "mask": rng.random((batch, time)) < rng.uniform(0.3, 1.2),
        "reset": rng.random((batch, time)) < rng.uniform(0, 0.3),
    }

    def in_chunks(time_decay, time_first, **tokens):
        outputs, state = [], None
        for start, stop in itertools.pairwise([0, *cuts, time]):
            chunk = {name: tensor[:, start:stop] for name, tensor in tokens.items()}
            output, state = wkv(time_decay, time_first, state=state, backend=backend, **chunk)
            outputs.append(output)
        return torch.cat(outputs, 1), state

    assert_matches_definition(in_chunks, {name: torch.from_numpy(array) for name, array in inputs.items()})
