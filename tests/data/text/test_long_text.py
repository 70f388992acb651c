import random
import tracemalloc

import pytest

from hf_pretrain import CharTokenizer, InputError
from hf_pretrain.data.text import LongText, long_text
from hf_pretrain.data.text.tokens import TokenBytes


def ids_of(tokens):
    return tokens.read(0, len(tokens)).tolist()


@pytest.mark.parametrize("spaces", [True, False])
def test_pieces_give_the_ids_of_a_single_call(spaces, tokenizer, sample, tmp_path, monkeypatch):
    monkeypatch.setattr("hf_pretrain.files.text._CHUNK_CHARACTERS", 2500)
    rng = random.Random(0)
    text = "".join(sample[rng.randrange(len(sample)) :][:20] for _ in range(1500))
    text = text if spaces else "".join(text.split())
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    tokens = LongText(tmp_path / "a.txt").tokenize(tokenizer)
    assert len(tokens.documents) > 5
    assert ids_of(tokens) == tokenizer.encode(text)


def test_token_bytes_add_up_to_the_text(tokenizer, sample):
    text = " " + sample + sample[::-1]
    assert TokenBytes(tokenizer).total([*tokenizer.encode(text), tokenizer.eos_token_id]) == len(text.encode())


def test_folders_and_globs_are_joined_in_order_without_clutter(tmp_path):
    (tmp_path / "b [1]").mkdir()
    for name, text in {"c.txt": "c", "a.txt": "a", "b [1]/b.txt": "b", ".DS_Store": "\0", "a.txt~": "x"}.items():
        (tmp_path / name).write_text(text)
    tokenizer = CharTokenizer.from_text("abc")
    assert ids_of(LongText(tmp_path).tokenize(tokenizer)) == [0, 1, 2]
    assert ids_of(LongText([tmp_path / "b [1]", tmp_path / "*.txt"]).tokenize(tokenizer)) == [1, 0, 2]


def test_text_is_read_once_until_it_or_the_tokenizer_changes(tmp_path, monkeypatch):
    reads, original = [], long_text.read_chunks
    monkeypatch.setattr(long_text, "read_chunks", lambda *given: reads.append(1) or original(*given))
    path = tmp_path / "a.txt"

    def load(extra=""):
        text = LongText(path)
        return text.tokenize(CharTokenizer.from_text(text.characters() + extra))

    path.write_text("bcb")
    assert ids_of(first := load()) == ids_of(load()) == [0, 1, 0]
    assert len(reads) == 2
    assert ids_of(load(extra="a")) == [1, 2, 1]
    path.write_text("cbb")
    assert ids_of(changed := load()) == [1, 0, 0]
    assert changed.digest != first.digest


def test_an_interrupted_cache_is_built_again(tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("abc")
    text, tokenizer = LongText(tmp_path / "a.txt"), CharTokenizer.from_text("abc")
    with monkeypatch.context() as patch, pytest.raises(InputError, match=r"No space left.*HF_PRETRAIN_CACHE"):
        patch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError(28, "No space left on device")))
        text.tokenize(tokenizer)
    assert ids_of(text.tokenize(tokenizer)) == [0, 1, 2]


def test_memory_does_not_grow_with_the_text(tmp_path):
    import pyarrow

    tokenizer, peaks = CharTokenizer.from_text("ab \n"), []
    for repeats in (1, 100_000, 1_000_000):
        (tmp_path / "a.txt").write_text("ab ba\n" * repeats)
        arrow_before = pyarrow.total_allocated_bytes()
        tracemalloc.start()
        tokens = LongText(tmp_path / "a.txt").tokenize(tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - arrow_before)
        tracemalloc.stop()
    assert len(tokens) == 6_000_000
    assert peaks[2] < 1.2 * peaks[1]


def test_unknown_characters_are_counted(tmp_path, caplog):
    (tmp_path / "a.txt").write_text("abxyb")
    assert len(LongText(tmp_path / "a.txt").tokenize(CharTokenizer.from_text("ab"))) == 5
    assert "2 tokens are the tokenizer's unknown token" in caplog.text
