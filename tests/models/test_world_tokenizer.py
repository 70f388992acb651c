import copy
import json
import pickle
import random
import re

import pytest
from transformers import AutoTokenizer

from hf_pretrain import InputError, Rwkv7Config, WorldTokenizer
from hf_pretrain.data.text.tokens import TokenBytes
from hf_pretrain.files.cache import tokenizer_stamp
from hf_pretrain.formats.tokenizers import load_tokenizer
from hf_pretrain.models.tokenization_world import END_OF_TEXT, VOCABULARY_NAME, write_vocabulary

BYTES = [bytes([byte]) for byte in range(256)]
WORDS = [
    b"\n\n",
    b"ab",
    b"abcab",
    b"bca",
    b' it\'s "so" ',
    b"\\n",
    "é".encode(),
    "中".encode()[:2],
    "\x85\u2028".encode(),
]
TOKENS = BYTES + WORDS
TEXT = f' abcabca é中\r\n\n\\n it\'s "so" \x85\u2028\0 {END_OF_TEXT} '


def longest_first(tokens, text):
    data, ids = text.encode(), []
    while data:
        token = max(filter(data.startswith, tokens), key=len)
        data = data[len(token) :]
        ids.append(tokens.index(token) + 1)
    return ids


@pytest.fixture
def path(tmp_path):
    write_vocabulary(TOKENS, tmp_path / "vocabulary.txt")
    return tmp_path / "vocabulary.txt"


def test_the_ids_are_the_originals(shared, tmp_path):
    vocabulary = shared / "data/tokenizers" / VOCABULARY_NAME
    tokenizer = load_tokenizer(vocabulary)
    assert len(tokenizer) == 65530
    for case in json.loads((shared / "reference/rwkv-world-ids.json").read_text()):
        assert tokenizer.encode(case["text"]) == case["ids"]
        assert tokenizer.decode(case["ids"]) == case["text"]
    assert len(tokenizer.encode((shared / "data/text/wikitext2_valid.txt").read_text(encoding="utf-8"))) == 260_639
    tokenizer.save_pretrained(tmp_path)
    assert (tmp_path / VOCABULARY_NAME).read_bytes().splitlines() == vocabulary.read_bytes().splitlines()


def test_the_longest_token_is_taken_however_far_a_longer_one_has_matched(tmp_path):
    rng = random.Random(0)
    for _ in range(20):
        words = {"".join(rng.choices("abc", k=rng.randint(2, 8))).encode() for _ in range(40)}
        write_vocabulary(tokens := BYTES + sorted(words), tmp_path / "v.txt")
        text = "".join(word[: rng.randint(1, 8)].decode() for word in rng.choices(sorted(words), k=80))
        assert WorldTokenizer(tmp_path / "v.txt").encode(text) == longest_first(tokens, text)


def test_every_route_gives_the_same_ids_and_the_text_back(path):
    tokenizer, ids = WorldTokenizer(path), longest_first(TOKENS, TEXT)
    assert tokenizer.encode(TEXT) == tokenizer.convert_tokens_to_ids(tokenizer.tokenize(TEXT)) == ids
    assert pickle.loads(pickle.dumps(tokenizer)).encode(TEXT) == copy.deepcopy(tokenizer).encode(TEXT) == ids
    assert tokenizer.decode(ids) == TEXT
    assert TokenBytes(tokenizer).total([*ids, 0]) == len(TEXT.encode())
    batch = tokenizer([TEXT, "", "ab"], padding=True, truncation=True, max_length=3, return_tensors="pt")
    assert batch["input_ids"].tolist() == [ids[:3], [0, 0, 0], [258, 0, 0]]
    assert batch["attention_mask"].sum(1).tolist() == [3, 0, 1]
    assert tokenizer.encode(f"a {END_OF_TEXT} ", split_special_tokens=False) == [98, 33, 0, 33]


def test_decoding_survives_id_0_spare_rows_and_half_a_character(path):
    tokenizer = WorldTokenizer(path)
    assert tokenizer.eos_token_id == tokenizer.bos_token_id == tokenizer.pad_token_id == 0
    assert tokenizer.decode([98, 0, 65535, 264, 99]) == f"a{END_OF_TEXT}\ufffdb"
    assert tokenizer.decode([98, 0, 99], skip_special_tokens=True) == "ab"


def test_added_words_are_kept_whole(path):
    tokenizer = WorldTokenizer(path)
    tokenizer.add_tokens(["<基因 1>"])
    assert tokenizer.encode("a<基因 1>ab") == [98, len(TOKENS) + 1, 258]
    assert tokenizer.decode([98, len(TOKENS) + 1]) == "a<基因 1>"


def test_chats_are_laid_out_as_in_the_original(path):
    said = {"system": " Be\r\n\r\nbrief.\n", "assistant": "A\n\nB", "user": "1\n\n\n2 "}
    chat, render = (
        [{"role": role, "content": text} for role, text in said.items()],
        WorldTokenizer(path).apply_chat_template,
    )
    turns = "System: Be\nbrief.\n\nAssistant: A\n\nB\n\nUser: 1\n2\n\n"
    assert render(chat, tokenize=False) == turns
    assert render(chat, tokenize=False, add_generation_prompt=True) == f"{turns}Assistant:"
    assert render(chat, tokenize=False, add_generation_prompt=True, enable_thinking=True) == f"{turns}Assistant: <think"


def test_a_saved_folder_loads_through_autotokenizer(path, tmp_path):
    tokenizer = WorldTokenizer(path)
    path.unlink()
    tokenizer.save_pretrained(tmp_path / "saved")
    Rwkv7Config().save_pretrained(tmp_path / "saved")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert type(loaded) is WorldTokenizer and loaded.chat_template == tokenizer.chat_template
    assert loaded.encode(TEXT) == tokenizer.encode(TEXT) and len(loaded) == len(TOKENS) + 1


def test_a_hub_folder_loads_without_its_code_and_without_its_second_blank_line(tmp_path):
    write_vocabulary(TOKENS, tmp_path / VOCABULARY_NAME)
    (tmp_path / "config.json").write_text('{"model_type": "rwkv7"}')
    added = {0: END_OF_TEXT, len(TOKENS) + 1: "\n\n"}
    settings = {
        "tokenizer_class": "RwkvTokenizer",
        "auto_map": {"AutoTokenizer": ["hf_rwkv_tokenizer.RwkvTokenizer", None]},
        "added_tokens_decoder": {index: {"content": text, "special": True} for index, text in added.items()},
        "eos_token": "\n\n",
        "chat_template": END_OF_TEXT + "{{ messages[0].content }}{{ '\\n\\n' }}",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.eos_token_id == 0 and len(tokenizer) == len(TOKENS) + 1
    assert tokenizer.apply_chat_template([{"role": "user", "content": "ab"}])["input_ids"] == [0, 258, 257]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\r\n"), ("utf-8-sig", "\n"), ("utf-16", "\r\n")])
def test_a_vocabulary_is_read_however_it_was_saved(path, tmp_path, encoding, newline):
    clean = tokenizer_stamp(load_tokenizer(path))
    (tmp_path / VOCABULARY_NAME).write_text(path.read_text("utf-8") + "\n", encoding, newline=newline)
    assert (
        tokenizer_stamp(load_tokenizer(tmp_path / VOCABULARY_NAME))
        == tokenizer_stamp(load_tokenizer(tmp_path))
        == clean
    )


@pytest.mark.parametrize(
    ("line", "fault"),
    [
        ("257 open('ran', 'w').name 3", "not an id, a quoted token and a length"),
        ("257 'a' + 'b' 2", "not an id, a quoted token and a length"),
        ("257 'ab", "not an id, a quoted token and a length"),
        ("258 'ab' 2", "the id 258 where 257 is due"),
        ("257 '\\x80' 1", "has 2 bytes and not 1"),
        ("257 'a' 1", "repeats the token of line 98"),
        ("257 '' 0", "1 to 1024 bytes"),
        ("257 b'é' 2", "ASCII"),
    ],
)
def test_a_damaged_line_is_named_and_never_run(path, line, fault):
    write_vocabulary(BYTES, path)
    path.write_text(path.read_text("utf-8") + line, "utf-8")
    with pytest.raises(InputError, match=f"Line 257 .*{re.escape(fault)}"):
        load_tokenizer(path)


def test_a_vocabulary_needs_every_byte(path):
    write_vocabulary(BYTES[:200], path)
    with pytest.raises(InputError, match="no token for the byte 0xc8"):
        load_tokenizer(path)
