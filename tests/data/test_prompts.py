import gzip
import json

import pytest
from datasets import Dataset, DatasetDict

from hf_pretrain import CharTokenizer, InputError
from hf_pretrain.data.prompts import read_prompts

ROWS = [{"prompt": "A café, twice", "topic": "food"}, {"prompt": 'He said "no"', "topic": "talk"}]
BARE = [{"prompt": row["prompt"]} for row in ROWS]
JSON_LINES = "".join(f"{json.dumps(row)}\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def write_and_read(name, contents, **options):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return read_prompts(tmp_path / name, **options)

    return write_and_read


@pytest.mark.parametrize(
    ("name", "contents", "expected"),
    [
        ("p.txt", 'A café, twice\nHe said "no"\n', BARE),
        ("p.txt", '\ufeffA café, twice \r\n\r\nHe said "no"', BARE),
        ("p.txt", 'A café, twice\rHe said "no"\r'.encode("utf-16"), BARE),
        ("p.jsonl", JSON_LINES, ROWS),
        ("p.jsonl.gz", gzip.compress(JSON_LINES.encode(), mtime=0), ROWS),
        ("p.jsonl", '"A café, twice"\n"He said \\"no\\""\n', BARE),
        ("p.json", json.dumps(ROWS, indent=2), ROWS),
        ("p.json", json.dumps([row["prompt"] for row in ROWS]), BARE),
        ("p.csv", 'prompt,topic\n"A café, twice",food\n"He said ""no""",talk\n', ROWS),
        ("p.csv", 'My prompts;;\n;;\ntopic;Prompt;\nfood;A café, twice;\n;;\ntalk;"He said ""no""";\n', ROWS),
        ("p.csv", 'prompt\n"A café, twice"\nHe said "no"\n', BARE),
        ("p.csv", '```csv\nprompt\n"A café, twice"\nHe said "no"\n```\n', BARE),
        ("p.tsv", 'prompt\ttopic\nA café, twice\tfood\nHe said "no"\ttalk\n', ROWS),
    ],
)
def test_files_as_people_save_them(read, name, contents, expected):
    assert read(name, contents) == expected


def test_datasets_and_several_sources(tmp_path):
    DatasetDict(train=Dataset.from_list(ROWS), test=Dataset.from_list(ROWS[:1])).save_to_disk(tmp_path / "saved")
    Dataset.from_list(ROWS).to_parquet(tmp_path / "p.parquet")
    (tmp_path / "p.txt").write_text("Third\n")
    found = read_prompts([tmp_path / name for name in ("saved", "p.parquet", "p.txt")])
    assert found == [*ROWS, *ROWS, {"prompt": "Third", "topic": None}]


def test_a_hub_dataset(monkeypatch):
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: Dataset.from_list(ROWS).to_iterable_dataset(2))
    assert read_prompts("someone/prompts") == ROWS


def test_json_keeps_the_spaces_and_types_that_it_was_given(read):
    row = {"prompt": " Q: 1 + 1?\nA: ", "answer": 2, "tags": ["sum"]}
    assert read("p.jsonl", json.dumps(row)) == [row]


def test_guesses_and_omissions_are_named(read, caplog):
    lines = '{"question": "Why?", "outputs": 1, "id": 7}\n{"question": " "}\n{"question": null}'
    assert read("p.jsonl", lines) == [{"prompt": "Why?", "id": 7}]
    for notice in ("from the field `question`", "`outputs` is not passed on", "2 of the 3 prompts are empty"):
        assert notice in caplog.text


def test_a_named_field_outranks_the_usual_ones(read):
    assert read("p.csv", "text,start\nlong,lo\n", field="start") == [{"prompt": "lo", "text": "long"}]


def test_messages_go_through_the_chat_template(read):
    tokenizer = CharTokenizer.from_text("abc")
    line = json.dumps({"prompt": [{"role": "user", "content": "Hi"}]})
    with pytest.raises(InputError, match=r"line 1: .* no chat template"):
        read("p.jsonl", line, tokenizer=tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{{m.role}}: {{m.content}}{% endfor %}{{'>' * add_generation_prompt}}"
    )
    assert read("p.jsonl", line, tokenizer=tokenizer) == [{"prompt": "user: Hi>"}]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("p.txt", "\n \n", "p.txt: holds no prompts"),
        ("p.txt", b"fine\ncaf\xe9\n", "line 2: undecodable bytes"),
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": "b"\n', "line 2: not JSON"),
        ("p.jsonl", '{"prompt": "a"}\n{"promt": "b"}\n', "line 2: no field `prompt` .* Did you mean promt"),
        ("p.jsonl", '{"start": "a"}\n', r"line 1: no field `prompt` among \['start'\].* --prompt_field"),
        ("p.jsonl", '{"prompt": 5}\n', "line 1: prompt is 5, but must be a string"),
        ("p.jsonl", '{"prompt": "\\ud800"}\n', "line 1: .* surrogate"),
        ("p.csv", "a,b\nc,d\n", "no header names a column `prompt`"),
        ("p.csv", "prompt,topic\nfine,x\nOne, two,x\n", "line 3: 3 cells under a header of 2"),
        ("p.csv", 'prompt,topic\n"never closed,x\nmore,y\n', "line 2: .* quotes"),
        ("p.csv", "prompt,topic,topic\na,b,c\n", "line 1: two columns are called topic"),
        ("p.csv", "prompt\na\n```\nb\n", "line 3: a code fence among the rows"),
    ],
)
def test_mistakes_name_their_place(read, name, contents, message):
    with pytest.raises(InputError, match=message):
        read(name, contents)


def test_the_film_prompts(shared):
    prompts = read_prompts(shared / "data/prompts/prompts_eval.txt")
    assert (len(prompts), prompts[2]) == (256, {"prompt": "As 'chick flicks' go,"})


def test_skipped_rows_of_a_table_are_counted(read, caplog):
    assert read("p.csv", "Mine\nof May\nprompt\na\nprompt\nb\n") == [{"prompt": "a"}, {"prompt": "b"}]
    assert "line 3 is taken for the header, and the rows above it (2) are skipped" in caplog.text
    assert "repeat the header (1) are skipped, from line 5" in caplog.text


def test_cells_under_no_name_are_not_left_out_silently(read, caplog):
    assert read("p.csv", ",prompt,\n0,One,\n") == [{"prompt": "One"}]
    assert "no name" not in caplog.text
    assert read("p.csv", ",prompt,\n0,One, two\n") == [{"prompt": "One"}]
    assert "cells in a column with no name are left out" in caplog.text


def test_a_jobs_own_files_hold_no_prompts(tmp_path):
    (tmp_path / "_temporary").mkdir()
    for name in ("part-0.json", "_temporary/part-0.json", "_committed_1"):
        (tmp_path / name).write_text(JSON_LINES)
    assert read_prompts(tmp_path) == read_prompts(sorted(tmp_path.iterdir())) == ROWS
