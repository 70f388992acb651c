"""Every reader of users' text files, against the ways in which people save them."""

import json

import pytest

from hf_pretrain import InputError
from hf_pretrain.data.prompts import read_prompts
from hf_pretrain.data.text import Corpus, LongText
from hf_pretrain.distributed.deepspeed_files import read_deepspeed
from hf_pretrain.files.settings import read_settings
from hf_pretrain.runs.legacy.open_llama import original_settings, read_model_config
from hf_pretrain.runs.legacy.trlx import read_trlx_keys
from hf_pretrain.runs.presets import lineage

TEXTS = ["Un café.", "中文"]
PROMPTS = [{"prompt": text} for text in TEXTS]
LINES = "".join(f"{text}\n" for text in TEXTS)
RECORDS = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS]
JSON_LINES, JSON_ARRAY = "\n".join(RECORDS) + "\n", "[\n" + ",\n".join(RECORDS) + "\n]\n"
SETTINGS = {"rate": 0.001, "steps": 10_000, "data": ["café.txt"]}
TRLX = {"optimizer.kwargs.lr": 0.001, "train.total_steps": 10_000}


def values(settings, *names):
    return {name: settings[name].value for name in names or settings}


def documents(path):
    return list(Corpus(path).texts())


def config(path):
    return values(next(lineage(str(path))).own)


def trlx(path):
    return values(read_trlx_keys(str(path)))


# The file's name, and its reader, its clean text and what that holds.
READERS = {
    "long.txt": (lambda path: set(LongText(path).characters()), LINES, set(LINES)),
    "documents.txt": (documents, LINES, TEXTS),
    "documents.jsonl": (documents, JSON_LINES, TEXTS),
    "documents.json": (documents, JSON_ARRAY, TEXTS),
    "prompts.txt": (read_prompts, LINES, PROMPTS),
    "prompts.jsonl": (read_prompts, JSON_LINES, PROMPTS),
    "prompts.json": (read_prompts, JSON_ARRAY, PROMPTS),
    "prompts.csv": (read_prompts, f"prompt\n{LINES}", PROMPTS),
    "config.yaml": (config, "rate: 1e-3\nsteps: 10_000\ndata:\n  - café.txt\n", SETTINGS),
    "config.json": (config, '{"rate": 1e-3,\n"steps": 10000, "data": ["café.txt"]}\n', SETTINGS),
    "trlx.yml": (trlx, "optimizer:\n  kwargs: {lr: 1e-3}\ntrain:\n  total_steps: 10_000\n", TRLX),
    "trlx.json": (trlx, '{"optimizer.kwargs.lr": 1e-3,\n"train": {"total_steps": 10000}}\n', TRLX),
    "deepspeed.json": (
        lambda path: read_deepspeed(path).arguments,
        '{"optimizer":\n{"params": {"lr": 1e-3}}}\n',
        {"learning_rate": 0.001},
    ),
    "open-llama.yaml": (
        lambda path: values(original_settings({"train_config": str(path)}), "learning_rate", "max_steps", "data"),
        "data:\n  data: {a: café.txt}\ntrain:\n  lr: 1e-3\n  num_training_steps: 10_000\n",
        {"learning_rate": 0.001, "max_steps": 10_000, "data": ["café.txt"]},
    ),
    "open-llama.json": (
        lambda path: read_model_config(str(path)),
        '{\n"rms_norm_eps": 1e-5}\n',
        {"rms_norm_eps": 1e-5},
    ),
}
WAYS = {
    "clean": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16 with CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n\n")).encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
}


@pytest.fixture
def save(tmp_path):
    def write(name, data):
        path = tmp_path / "mes données [1]" / f"résumé {name}"
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
        return path

    return write


@pytest.mark.parametrize("name", READERS)
def test_every_way_of_saving_gives_the_clean_files_result(name, save):
    read, text, expected = READERS[name]
    assert {way: read(save(name, encode(text))) for way, encode in WAYS.items()} == dict.fromkeys(WAYS, expected)


@pytest.mark.parametrize("name", READERS)
def test_another_encoding_is_named_with_a_cure_that_applies(name, save):
    read, text, _ = READERS[name]
    with pytest.raises(InputError, match=rf"résumé {name}, line 2: .*Save the file as UTF-8") as refusal:
        read(save(name, text.encode().replace(b"\n", b"\n\xe9", 1)))
    assert ("--encoding" in str(refusal.value)) == name.startswith(("long", "documents", "prompts"))


@pytest.mark.parametrize("name", ["config.yaml", "trlx.json", "deepspeed.json"])
def test_a_pasted_code_fence_is_left_out(name, save):
    read, text, expected = READERS[name]
    assert read(save(name, f"```json\n{text}```\n".encode())) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: [1e-3, 1E3, .5e3, -2.5e3, 1_000e1, 1e, e3]", [0.001, 1000, 500, -2500, 10_000, "1e", "e3"]),
        ("a:\n\xa0\xa0b:\xa0un\xa0café", {"b": "un\xa0café"}),
        ('// Mine\n{\n\t// A link\n\t"a": "https://a",\n}', "https://a"),
        ('{\n\t"a":\t"one\ttwo"}', "one\ttwo"),
        ("a: |\n  // Code\n  ```\n", "// Code\n```\n"),
    ],
    ids=["exponents", "no-break spaces", "JSON comments", "tab in a string", "both as text"],
)
def test_settings_as_people_type_and_paste_them(text, expected, save):
    assert values(read_settings(save("a.yaml", text.encode()))) == {"a": expected}


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.yaml", "```\na:\n\tb: 1\n```", "line 3: .*Use spaces"),
        ("config.yaml", 'data: "C:\\Users\\me"', "line 1: .*single quotes"),
        ("config.yaml", "a:1\nb: 2", "line 2: .*a space after each key's colon"),
        ("documents.jsonl", JSON_ARRAY, r"line 1: .*Call the file \.json"),
        ("documents.jsonl", '{"text": null, "id": 1}', "line 1: text is null"),
    ],
    ids=["tab", "Windows path", "no space", "array", "null"],
)
def test_a_slip_is_named(name, text, message, save):
    with pytest.raises(InputError, match=message):
        READERS[name][0](save(name, text.encode()))
