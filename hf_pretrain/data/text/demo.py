"""English text that needs no download: the language reference that comes with Python."""

import sys
from pathlib import Path

from hf_pretrain.errors import notify_once
from hf_pretrain.files import cache


def demo_text() -> Path:
    """A file of its prose, a paragraph to a line."""
    notify_once("No --data was given, so this run trains on Python's language reference.")

    def write(entry: Path) -> cache.Summary:
        from pydoc_data.topics import topics

        paragraphs = (" ".join(part.split()) for topic in topics.values() for part in topic.split("\n\n"))
        # Topics overlap, and a repeated paragraph would leak into the held-out part.
        prose = dict.fromkeys(text for text in paragraphs if text[:1].isupper() and text.endswith((".", ":")))
        (entry / "python-reference.txt").write_text("\n".join(prose) + "\n", encoding="utf-8")
        return {}

    return cache.cached(["demo text", sys.version], write)[0] / "python-reference.txt"
