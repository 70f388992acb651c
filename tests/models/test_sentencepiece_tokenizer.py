import json
import pickle

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoTokenizer, GPT2Config, LlamaConfig, Qwen2Config

from hf_pretrain import BaichuanConfig, SentencePieceTokenizer

TEXTS = [" a  b\n中文12", "", "  ", "the <unk> and </s> or <pad>", "<s>", "Ａﬁ，😀\t\r\n", "the cat sat "]
KINDS = {
    "lossless": {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
    "nfkc": {"byte_fallback": True, "pad_id": 3, "add_dummy_prefix": False},
    "unigram": {"model_type": "unigram"},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    for kind, options in KINDS.items():
        SentencePieceTrainer.train(
            sentence_iterator=iter(["the cat sat and ate", "a bat or the rat 中"] * 5),
            model_prefix=folder / kind,
            **{"model_type": "bpe", "vocab_size": 300, "hard_vocab_limit": False, "minloglevel": 2} | options,
        )
    return {kind: folder / f"{kind}.model" for kind in KINDS}


def assert_exact(tokenizer, file, texts=TEXTS):
    library = SentencePieceProcessor(model_file=str(file))
    expected = library.encode(texts)
    assert type(tokenizer) is SentencePieceTokenizer and len(tokenizer) == len(library)
    assert tokenizer(texts).input_ids == expected
    assert tokenizer(texts, truncation=True, max_length=10**6).input_ids == expected
    for text, ids in zip(texts, expected, strict=True):
        assert tokenizer.encode(text) == ids
        assert tokenizer.decode(ids) == tokenizer.convert_tokens_to_string(tokenizer.tokenize(text))
        assert tokenizer.decode(ids) == library.decode(ids)


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_are_sentencepieces(files, kind):
    assert_exact(pickle.loads(pickle.dumps(SentencePieceTokenizer(files[kind]))), files[kind])


def test_a_published_file_on_real_text(shared):
    file = shared / "data/tokenizers/4w_cn_vocab_wudao15.model"
    lines = (shared / "data/text/wikitext2_valid.txt").read_text(encoding="utf-8").splitlines()
    assert_exact(SentencePieceTokenizer(file), file, TEXTS + lines[:100])


@pytest.mark.parametrize(("kind", "pad"), [("lossless", 0), ("nfkc", 3)])
def test_padding_uses_the_pad_piece_or_else_the_unknown_one(files, kind, pad):
    tokenizer = SentencePieceTokenizer(files[kind])
    batch = tokenizer(["a", "the cat sat"], padding=True, padding_side="left", return_tensors="pt")
    assert batch.input_ids[0, 0] == pad and batch.attention_mask[:, 0].tolist() == [0, 1]
    assert tokenizer.decode(batch.input_ids, skip_special_tokens=True) == ["a", "the cat sat"]


@pytest.mark.parametrize(
    "options",
    [{}, {"add_special_tokens": False}, {"return_attention_mask": False}, {"padding": "max_length", "max_length": 50}],
)
@pytest.mark.parametrize("text", [TEXTS, TEXTS[0]])
def test_the_short_route_equals_the_general_one_and_makes_no_tokens(files, monkeypatch, text, options):
    tokenizer = SentencePieceTokenizer(files["lossless"], add_bos_token=True, add_eos_token=True)
    expected = dict(tokenizer(text, **options, return_length=True))
    del expected["length"]
    monkeypatch.delattr(SentencePieceTokenizer, "_tokenize")
    assert dict(tokenizer(text, **options)) == expected


def test_bos_and_eos_are_added_shown_and_saved(files, tmp_path):
    SentencePieceTokenizer(files["lossless"], add_bos_token=True, add_eos_token=True).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    pair = tokenizer("the", " cat", return_special_tokens_mask=True)
    assert tokenizer.decode(pair.input_ids) == "<s>the</s><s> cat</s>"
    assert pair.special_tokens_mask == [int(index in (1, 2)) for index in pair.input_ids]
    assert tokenizer.decode([*tokenizer.encode("the"), 9999], skip_special_tokens=True) == "the"


def test_added_tokens(files, tmp_path):
    tokenizer = SentencePieceTokenizer(files["lossless"])
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.add_tokens(["[x]"])
    size = tokenizer.vocab_size
    assert tokenizer.pad_token_id == size and size not in tokenizer.encode("<pad>")
    assert tokenizer.encode("<pad></s>", split_special_tokens=False) == [size, 2]
    assert size + 1 in (ids := tokenizer.encode("a[x] b")) and tokenizer.decode(ids) == "a[x] b"


@pytest.mark.parametrize("config", [LlamaConfig, GPT2Config, Qwen2Config, BaichuanConfig])
def test_it_reloads_beside_any_config(files, tmp_path, config):
    config().save_pretrained(tmp_path)
    SentencePieceTokenizer(files["nfkc"]).save_pretrained(tmp_path)
    assert_exact(AutoTokenizer.from_pretrained(tmp_path), files["nfkc"])


@pytest.mark.parametrize("name", ["BaichuanTokenizer", "BaiChuanTokenizer"])
@pytest.mark.parametrize("pad", ["<unk>", "<pad>"])
def test_an_original_baichuan_folder(files, tmp_path, name, pad):
    file = files["lossless"]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": pad}
    tokens = {role: {"content": text, "normalized": True, "single_word": True} for role, text in roles.items()}
    contents = {
        "config": {"model_type": "baichuan", "tokenizer_class": name, "auto_map": {"AutoConfig": "gone.Config"}},
        "tokenizer_config": {role: token | {"__type": "AddedToken"} for role, token in tokens.items()}
        | {"tokenizer_class": name, "auto_map": {"AutoTokenizer": [f"gone.{name}", None]}, "sp_model_kwargs": {}},
        "special_tokens_map": tokens,
        "added_tokens": {"<pad>": len(SentencePieceTokenizer(file))},
    }
    for stem, content in contents.items():
        (tmp_path / f"{stem}.json").write_text(json.dumps(content))
    (tmp_path / "tokenizer.model").write_bytes(file.read_bytes())

    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert_exact(tokenizer, file)
    assert tokenizer.pad_token_id == 0
    tokenizer.save_pretrained(tmp_path / "again")
    code, _ = json.loads((tmp_path / "again/tokenizer_config.json").read_text())["auto_map"]["AutoTokenizer"]
    assert (tmp_path / "again" / code).with_suffix(".py").is_file()
    assert_exact(AutoTokenizer.from_pretrained(tmp_path / "again"), file)
