"""The reward for a known answer: it finds a completion's final answer, and compares it with the dataset's."""

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?(?:/\d+)?")
_MARKED = re.compile(
    r"""
    <answer> ((?:(?!<answer>).)*?) </answer>
    | \\boxed\{ ((?:[^{}] | \{(?:[^{}] | \{[^{}]*\})*\})*) \}
    | (?: (?<!\#) \#{4,} (?!\#) (?=[^\n]*\s*\Z | [ $-]*[\d,./]+[ \r]*\n)  # Otherwise it is a Markdown heading.
        | \banswer (?:[ ]is)? [ *]*:
        | \banswer[ ]is\b (?![ *]*:)
      ) [ \t*]* ([^\s*][^\n]*)
    """,
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_LATEX_TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}")
_SPELLINGS = {"\N{MINUS SIGN}": "-", "{,}": ",", r"\!": "", r"\%": "%", r"\$": "$", "-$": "-"}
_FORMULA = re.compile(r"\\(sqrt|pi|[dt]?frac)|\^[{\d]")
_DECORATION = " \t\r\n.*$`\"'()"


def answer_reward(
    completions: Sequence[Any], answer: Sequence[Any], log_extra: Callable[[str, list[Any]], None] | None = None
) -> list[float | None]:
    r"""Give 1 for a completion whose final answer is right, 0 for another, and None if the row has no answer.

    The final answer is the last one in `<answer>` tags, in `\boxed{}`, or after "####", "Answer:" or "answer is".
    Without such a mark it is the last number, or the last line if the right answer is not a number. Numbers are
    compared by value, and text without regard to case. If a row's answer is a list, any of its entries is right.
    """
    rewards, found = [], []
    for completion, right in zip(completions, answer, strict=True):
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        text = _without_markup(text.rpartition("</think>")[2])
        grades = [_graded(text, _without_markup(each)) for each in accepted_answers(right)]
        reward, given = max(grades, default=(None, None))
        rewards.append(reward)
        found.append(given)
    if log_extra:
        log_extra("given_answer", found)
    return rewards


def accepted_answers(cell: Any) -> list[str]:
    """Return the right answers in a cell of the answer column, as text. An empty cell, None and NaN hold none."""
    if isinstance(cell, list | tuple):
        return [text for each in cell for text in accepted_answers(each)]
    if isinstance(cell, float):
        return [] if math.isnan(cell) else [format(Decimal(str(cell)), "f")]
    return [str(cell)] if cell is not None and str(cell).strip() else []


def _without_markup(text: str) -> str:
    """Write LaTeX's fractions, text and signs in plain characters."""
    text = _LATEX_TEXT.sub(r"\1", _FRACTION.sub(r"\1/\2", text))
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return text


def _graded(text: str, right: str) -> tuple[float, str]:
    """Return the reward, and the answer that the text gives."""
    right, marked = (_marked(right) or right).strip(), _marked(text)  # A dataset's answer may be a worked solution.
    if (value := _value(right.lstrip("$").rstrip("%."))) is not None:
        result = marked and next(filter(_NUMBER.search, marked.split(". ")), marked).rpartition("=")[2]
        numbers = _NUMBER.findall(result or text)
        if result and (len({*map(_value, numbers)}) > 1 or _FORMULA.search(result)):
            return 0.0, result  # A list of guesses, or a formula, does not count for the number that it ends in.
        given = numbers[-1] if numbers else ""
        return float(_value(given) == value), given
    given = marked or text.strip().rpartition("\n")[2]
    return float(_plain(given) == _plain(right)), given


def _marked(text: str) -> str | None:
    """Return the last answer that the text marks as one, without any marks inside it."""
    marked = None
    while found := _MARKED.findall(text):
        marked = text = "".join(found[-1]).strip()
    return marked


def _value(text: str) -> Fraction | None:
    try:
        return Fraction(text.replace(",", "")) if _NUMBER.fullmatch(text) else None
    except (ValueError, ZeroDivisionError):
        return None


def _plain(text: str) -> str:
    return " ".join((text.strip(_DECORATION) or text).casefold().split())
