import pickle

import pytest
from transformers import AutoTokenizer

from hf_pretrain import CharTokenizer, Rwkv4Config
from hf_pretrain.models.tokenization_char import LONG_TEXT

TEXT = "  two  spaces , n't\r\n\t\x00\x1b\ufeff e\u0301 é ▁Ġ 中 😀 <unk><eos><pad> "


@pytest.fixture(params=["new", "reloaded", "pickled"])
def tokenizer(request, tmp_path):
    tokenizer = CharTokenizer.from_text(TEXT)
    if request.param == "reloaded":
        tokenizer.save_pretrained(tmp_path)
        Rwkv4Config().save_pretrained(tmp_path)
        return AutoTokenizer.from_pretrained(tmp_path)
    return pickle.loads(pickle.dumps(tokenizer)) if request.param == "pickled" else tokenizer


def test_ids_are_code_point_ranks_and_special_tokens_follow(tokenizer):
    characters = "".join(sorted(set(TEXT)))
    count = len(characters)
    assert isinstance(tokenizer, CharTokenizer)
    assert tokenizer.characters == characters
    assert tokenizer(TEXT).input_ids == [characters.index(character) for character in TEXT]
    assert (tokenizer.pad_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id) == (count, count + 1, count + 2)
    assert len(tokenizer) == count + 3


def test_decoding_is_exact(tokenizer):
    assert tokenizer.decode(tokenizer.encode(TEXT)) == TEXT
    assert tokenizer.decode([*tokenizer.encode(TEXT), tokenizer.eos_token_id], skip_special_tokens=True) == TEXT


def test_each_unknown_character_is_one_token(tokenizer):
    assert tokenizer.encode("ZZ") == [tokenizer.unk_token_id] * 2


def test_padding():
    batch = CharTokenizer.from_text("ab")(["a", "bab"], padding=True, padding_side="left")
    assert dict(batch) == {"input_ids": [[2, 2, 0], [1, 0, 1]], "attention_mask": [[0, 0, 1], [1, 1, 1]]}


def test_chunks_equal_the_whole_text():
    assert CharTokenizer.from_text(iter([TEXT[:9], "", TEXT[9:]])).characters == "".join(sorted(set(TEXT)))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"return_attention_mask": False},
        {"return_offsets_mapping": True},
        {"truncation": True, "max_length": 9},
        {"padding": True},
        {"split_special_tokens": False},
    ],
)
def test_long_texts_are_encoded_like_short_ones(options, monkeypatch):
    tokenizer = CharTokenizer.from_text(TEXT)
    inputs = [TEXT + "Z", [TEXT, "", "Z"]]
    expected = [dict(tokenizer(text, **options)) for text in inputs]
    monkeypatch.setattr("hf_pretrain.models.tokenization_char.LONG_TEXT", 1)
    assert [dict(tokenizer(text, **options)) for text in inputs] == expected


def test_long_texts_take_the_table_unless_tokens_were_added():
    tokenizer, text = CharTokenizer.from_text("ab"), "ab" * LONG_TEXT
    encoded = tokenizer(text, return_tensors="pt")
    assert encoded.encodings is None and encoded.input_ids.tolist() == [[0, 1] * LONG_TEXT]
    tokenizer.add_tokens(["ab"])
    assert tokenizer.encode(text) == [5] * LONG_TEXT
    assert tokenizer.characters == "ab"


@pytest.mark.parametrize("characters", [[], ["a", "a"], ["ab"], ["\ud800"]], ids=ascii)
def test_impossible_vocabularies_are_refused(characters):
    with pytest.raises(ValueError, match="character"):
        CharTokenizer.from_characters(characters)
