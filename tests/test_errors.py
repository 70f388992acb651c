import logging
import math

import pytest

from hf_pretrain.errors import InputError, check_range, counted, hiding_log


@pytest.mark.parametrize(
    ("value", "limits", "message"),
    [
        (0, {"above": 0}, "x is 0, but must be above 0."),
        (1, {"at_least": 0, "below": 1}, "x is 1, but must be at least 0 and below 1."),
        (math.inf, {"above": 0}, "x is inf, but must be a finite number."),
        (math.nan, {"kind": float}, "x must be a number, not nan."),
        ("high", {"kind": float, "at_least": 0, "at_most": 1}, "x must be a number from 0 to 1, not 'high'."),
        (1.5, {"kind": int, "at_least": 1}, "x must be a whole number of at least 1, not 1.5."),
        (True, {"kind": int}, "x must be a whole number, not True."),
    ],
)
def test_a_value_out_of_range_is_named_with_its_bounds(value, limits, message):
    with pytest.raises(InputError) as error:
        check_range("x", value, **limits)
    assert str(error.value) == message


def test_words_agree_with_their_count():
    assert [counted(count, "row") for count in (0, 1, 1.0, 2048)] == ["0 rows", "1 row", "1 row", "2,048 rows"]
    assert [counted(count, "epoch") for count in (0.25, 1e12)] == ["0.25 epochs", "1,000,000,000,000 epochs"]
    assert [counted(count, "entry is", "entries are") for count in (1, 2)] == ["1 entry is", "2 entries are"]


def test_a_hidden_log_loses_only_that_phrase_and_only_in_the_block(caplog):
    warn = logging.getLogger("library").warning
    with hiding_log("library", "do not match"):
        warn("these %s", "do not match")
        warn("the disk is full")
    warn("those do not match")
    assert caplog.messages == ["the disk is full", "those do not match"]
