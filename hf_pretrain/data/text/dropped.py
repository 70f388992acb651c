"""Everything that can be left out of a corpus, so that all of it is counted and named the same way."""

from collections.abc import Mapping

_WORDING = {
    "broken_lines": "broken lines",
    "damaged_files": "damaged files' ends",
    "escaped_newlines": "literal backslash-n pairs in instructions",
    "empty_documents": "empty documents",
    "unpaired_messages": "dialogue messages without a partner",
    "short_documents": "documents under min_tokens",
    "short_document_tokens": "tokens in those short documents",
    "cut_tokens": "tokens of documents longer than a row",
}
REASONS = tuple(_WORDING)


def describe_dropped(counts: Mapping[str, float]) -> str:
    return ", ".join(f"{counts[reason]:,.0f} {words}" for reason, words in _WORDING.items() if counts.get(reason))
