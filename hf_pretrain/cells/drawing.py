"""What all pictures of cells share. Their labels are the user's text, which may be long or hold any character."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.legend import Legend

from hf_pretrain.errors import notify_once

_LONGEST_LABEL = 48


def plain_text() -> AbstractContextManager[None]:
    """Return a context to draw and save in. A dollar sign there starts no formula."""
    return rc_context({"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False})


def save_figure(figure: Figure, path: Path) -> None:
    """Save a figure, with one notice in place of a warning for each character that its font lacks."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        figure.savefig(path, dpi=130)
    if any("Glyph" in str(warning.message) for warning in caught):
        notify_once("The picture's font lacks some characters of the labels. Set font.family in a matplotlibrc file.")


def label_text(value: object) -> str:
    """Format a value as one line of limited length."""
    text = " ".join((f"{value:.0f}" if isinstance(value, float) and value.is_integer() else str(value)).split())
    return text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…"


def add_legend(owner: Any, entries: Sequence[tuple[Any, str]], **settings: Any) -> Legend:
    """Give a figure or a panel a legend, from pairs of an artist and its label."""
    legend = owner.legend([artist for artist, _ in entries], [""] * len(entries), frameon=False, **settings)
    for text, (_, label) in zip(legend.get_texts(), entries, strict=True):
        text.set_text(label)  # Given to `legend`, a label with a leading underscore may be hidden.
    return legend


def commonest(counts: np.ndarray, most: int) -> list[int]:
    """Return the indices of the `most` largest counts, in ascending order."""
    return sorted(np.argsort(-counts, kind="stable")[:most].tolist())
