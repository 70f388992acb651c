import math

import pytest

from hf_pretrain.errors import InputError, check_range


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
