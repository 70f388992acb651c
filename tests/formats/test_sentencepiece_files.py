"""Training, finding and exporting sentencepiece tokenizers."""

import json

import pytest
from sentencepiece import SentencePieceTrainer
from transformers import AutoTokenizer, LlamaConfig

from hf_pretrain import InputError, OpenLlamaConfig, SentencePieceTokenizer
from hf_pretrain.formats import passages
from hf_pretrain.formats.passages import sample_passages
from hf_pretrain.formats.sentencepiece_file import NORMALIZER, fields_of
from hf_pretrain.formats.sentencepiece_to_json import to_stock_tokenizer
from hf_pretrain.formats.sentencepiece_training import train_sentencepiece
from hf_pretrain.formats.tokenizers import load_tokenizer

CORPUS = ["the cat sat on 1234 mats\n\n    and ate", "a bat or the rat 中文"] * 5
TEXTS = ["", " a  b\n中文12 ", "the <unk> and </s>", "\t\r\n😀\x00", "  the     cat<x>sat <x>"]


@pytest.fixture(scope="module")
def pieces():
    return train_sentencepiece(CORPUS, 300).sp_model.serialized_model_proto()


def test_a_trained_tokenizer_is_lossless_and_repeatable(pieces):
    tokenizer = train_sentencepiece(iter(CORPUS), 300)
    assert tokenizer.sp_model.serialized_model_proto() == pieces
    assert len(tokenizer) == 300 and tokenizer.pad_token == "<pad>"
    assert tokenizer.decode(tokenizer(TEXTS).input_ids) == TEXTS
    assert tokenizer.tokenize("1234")[-4:] == list("1234")


@pytest.mark.parametrize("word", ["word ", "中文"])
def test_a_long_document_is_learnt_from(word):
    assert len(train_sentencepiece([word * 40_000], 275).encode(word * 10)) <= 11


def test_the_sample_is_bounded_seeded_and_drawn_from_everywhere(monkeypatch, caplog):
    monkeypatch.setattr(passages, "SAMPLE_CHARACTERS", 5000)
    first, again, other = (sample_passages(map(str, range(10_000)), seed) for seed in (0, 0, 1))
    assert first == again != other and 50 < len(first) < 100
    assert min(map(int, first)) < 1000 and max(map(int, first)) > 9000
    assert "of the 38,890 characters" in caplog.text


def test_more_characters_than_pieces_fall_back_to_bytes(caplog):
    rare = "".join(map(chr, range(0x4E00, 0x4E00 + 2000)))
    tokenizer = train_sentencepiece([*CORPUS, *["the same old words"] * 300, rare], 600)
    assert "spelt in bytes" in caplog.text
    assert tokenizer.decode(tokenizer.encode(rare)) == rare
    assert len(tokenizer.encode("the same old words")) == 4


def test_too_little_text_gives_a_smaller_vocabulary(caplog):
    assert f"fills only {len(train_sentencepiece(CORPUS, 5000))} of the 5000" in caplog.text


@pytest.mark.parametrize(
    ("texts", "size", "message"),
    [(CORPUS, 100, "above 260"), (CORPUS, 262, "Give at least 2"), ([" "], 300, "no text")],
)
def test_impossible_training(texts, size, message):
    with pytest.raises(InputError, match=message):
        train_sentencepiece(texts, size)


@pytest.mark.parametrize("name", ["tokenizer.model", "mine.model", "pieces"])
def test_a_bare_file_and_its_folder(pieces, tmp_path, name):
    (tmp_path / name).write_bytes(pieces)
    (tmp_path / ".DS_Store").touch()
    for path in (tmp_path / name, tmp_path):
        assert load_tokenizer(path).sp_model.serialized_model_proto() == pieces


def test_a_folder_of_several(pieces, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.model").write_bytes(pieces)
    with pytest.raises(InputError, match="several tokenizers"):
        load_tokenizer(tmp_path)


def test_an_open_llama_folder_names_the_llama_tokenizer(pieces, tmp_path):
    OpenLlamaConfig().save_pretrained(tmp_path)
    (tmp_path / "tokenizer.model").write_bytes(pieces)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    assert isinstance(load_tokenizer(tmp_path), SentencePieceTokenizer)


def test_wrong_and_truncated_files(pieces, tmp_path):
    between_fields = pieces[: -len(fields_of(pieces)[NORMALIZER][0]) - 2]
    assert len(fields_of(between_fields)) == 2
    for content in (b"", b"some text\n", b"\xff" * 50, pieces[:1001], pieces[:-1], between_fields):
        (tmp_path / "tokenizer.model").write_bytes(content)
        with pytest.raises(InputError, match=r"tokenizer\.model: is not a sentencepiece model"):
            load_tokenizer(tmp_path / "tokenizer.model")


@pytest.fixture
def train(tmp_path):
    def with_options(corpus=CORPUS, **options):
        defaults = {"model_type": "bpe", "vocab_size": 320, "hard_vocab_limit": False, "minloglevel": 2}
        SentencePieceTrainer.train(sentence_iterator=iter(corpus), model_prefix=tmp_path / "m", **defaults | options)
        return SentencePieceTokenizer(tmp_path / "m.model", add_eos_token=True)

    return with_options


@pytest.mark.parametrize(
    "options",
    [
        {"byte_fallback": True, "remove_extra_whitespaces": False},
        {"byte_fallback": True, "add_dummy_prefix": False},
        {"byte_fallback": True, "user_defined_symbols": ["<x>", "|"]},
        {"byte_fallback": True, "model_type": "unigram", "corpus": CORPUS + ["u k < x / s > n"] * 5},
        {},
    ],
)
def test_the_stock_tokenizer_gives_the_same_ids(train, tmp_path, options):
    tokenizer = train(normalization_rule_name="identity", **options)
    LlamaConfig().save_pretrained(tmp_path / "stock")
    to_stock_tokenizer(tokenizer).save_pretrained(tmp_path / "stock")
    stock = AutoTokenizer.from_pretrained(tmp_path / "stock")
    assert type(stock).__module__.startswith("transformers.")
    assert (rows := stock(TEXTS, padding=True).input_ids) == tokenizer(TEXTS, padding=True).input_ids
    assert stock.decode(rows[1], skip_special_tokens=True) == tokenizer.decode(rows[1], skip_special_tokens=True)


@pytest.mark.parametrize(
    ("options", "notice"),
    [
        ({"byte_fallback": True}, "gives other ids than sentencepiece"),
        ({"byte_fallback": True, "model_type": "unigram"}, "such as '<s>'"),
        ({"model_type": "char"}, "cannot hold"),
    ],
)
def test_what_the_stock_tokenizer_cannot_match_is_said(train, caplog, options, notice):
    tokenizer = train(**options)
    assert to_stock_tokenizer(tokenizer).encode("Ａ，the  cat") == tokenizer.encode("Ａ，the  cat")
    assert notice in caplog.text
