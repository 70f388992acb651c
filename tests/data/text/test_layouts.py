from collections import Counter

import pytest

from hf_pretrain.data.text.layouts import document_parts
from hf_pretrain.data.text.records import BrokenRecord

TURN = "user:Q\nsystem:A"


def said(*pairs, keys=("from", "value")):
    return [dict(zip(keys, pair, strict=True)) for pair in pairs]


@pytest.mark.parametrize(
    ("record", "parts", "unpaired"),
    [
        ({"text": " a\n", "meta": {}}, [" a\n"], 0),
        ({"title": "T", "content": "C", "text": "no"}, ["T\nC"], 0),
        ({"title": None, "content": None, "text": "a"}, ["a"], 0),
        ({"prompt": " Q\nOutput:", "completion": " A "}, [TURN], 0),
        ({"instruction": "Q\\n ", "output": "\nA"}, ["user:Q \nsystem:\nA"], 0),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "no"}, ["user:Q\nI\nsystem:A"], 0),
        ({"instruction": "Q", "input": "", "output": "A"}, [TURN], 0),
        ({"instruction": "Human: Q Assistant: A Human: lost Human: Q Assistant:", "output": "A"}, [TURN, TURN], 1),
        ({"instruction": "Human:?", "output": "A"}, ["user:Human:?\nsystem:A"], 0),
        ({"instruction": "Q", "answer": "A\\n"}, [TURN], 0),
        (
            {"conversations": said(("system", "S"), ("human", " Q"), ("gpt", "A "), ("gpt", "x"), ("gpt", "y"))},
            [TURN],
            3,
        ),
        ({"inputs": " Q", "targets": "A "}, [TURN], 0),
        ({"message_1": " Q", "message_2": "A "}, [TURN], 0),
        ({"INSTRUCTION": " Q", "RESPONSE": "A [multiturn_sep]"}, [TURN + " [multiturn_sep]"], 0),
        (
            {
                "messages": said(
                    *[
                        ("system", "S"),
                        ("user", "Q"),
                        ("assistant", "A"),
                        ("user", "Q"),
                        ("assistant", "A"),
                        ("user", "?"),
                    ],
                    keys=("role", "content"),
                )
            },
            ["user:S\nQ\nsystem:A", TURN],
            1,
        ),
    ],
)
def test_layouts(record, parts, unpaired):
    dropped = Counter()
    assert document_parts(record, "auto", None, dropped, paired=True) == parts
    assert dropped["unpaired_messages"] == unpaired
    assert dropped["escaped_newlines"] == sum(
        str(value).count("\\n") for value in record.values() if isinstance(value, str)
    )


def test_mode_and_field_choose_among_layouts():
    record = {"instruction": "Q", "output": "A", "text": "T", "body": "B"}
    assert document_parts(record, "pretrain", None, Counter()) == ["T"]
    assert document_parts(record, "auto", "body", Counter()) == ["B"]
    with pytest.raises(BrokenRecord, match="no known layout"):
        document_parts({"text": "T"}, "instruct", None, Counter())
    with pytest.raises(BrokenRecord, match="Did you mean body"):
        document_parts(record, "auto", "bodyy", Counter())
