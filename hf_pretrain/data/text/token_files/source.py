"""`TokenSource`: the token files of one source of data, which a tokenizer turns into a store of documents."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from tqdm.auto import tqdm
from transformers import PreTrainedTokenizerBase

from hf_pretrain.data.text.manifest import Manifest
from hf_pretrain.data.text.stores import DocumentStore
from hf_pretrain.data.text.token_files.finding import Finder, are_siblings, follows
from hf_pretrain.data.text.token_files.layouts import TokenFile
from hf_pretrain.data.text.token_files.store import JoinedFiles, MappedDocuments, Vocabulary, open_each
from hf_pretrain.data.text.token_files.views import split_held_out, tokens_to_hold_out
from hf_pretrain.errors import InputError
from hf_pretrain.files import cache
from hf_pretrain.files.finding import PathLike


@dataclass(frozen=True)
class TokenSource:
    """Token files in order, or the part of their documents that `hold_out` gave to training or to evaluation."""

    files: Sequence[TokenFile]
    manifests: Sequence[Manifest] = ()
    part: Literal["all", "training", "held out"] = "all"
    held_out_tokens: int = 0

    @property
    def paths(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def tokenizer_path(self) -> Path | None:
        """The tokenizer that `hf-pretrain tokenize` saved with the files, if it wrote them."""
        return self.manifests[0].tokenizer_path if self.manifests else None

    def stamp(self) -> object:
        """Return a cache key that changes with the files and the part."""
        return cache.file_stamps(path for file in self.files for path in file.paths), self.part, self.held_out_tokens

    def refuse_as_text(self) -> InputError:
        """Return the error for a caller that needs text, as to train a tokenizer."""
        cure = f"--tokenizer_path {self.tokenizer_path or 'PATH'}"
        return InputError(f"{self.files[0].path}: holds token ids, not text. Give the tokenizer that made them: {cure}")

    def hold_out(self, at_least_some: bool = False) -> tuple[Self, Self]:
        """Return the part to train on, and a sample to evaluate on, which has no files if the source is too small."""
        budget = tokens_to_hold_out(sum(file.ids.size for file in self.files), at_least_some)
        if not budget:
            return self, type(self)([])
        both = dataclasses.replace(self, held_out_tokens=budget)
        return dataclasses.replace(both, part="training"), dataclasses.replace(both, part="held out")

    def _series(self) -> list[list[TokenFile]]:
        """Group the files that documents may straddle."""
        series: list[list[TokenFile]] = []
        for file in self.files:
            if series and follows(series[-1][-1], file):
                series[-1].append(file)
            elif file.ids.size:
                series.append([file])
        return series

    def _join(self, opened: list[MappedDocuments]) -> DocumentStore:
        store: DocumentStore = JoinedFiles(opened)
        if self.part != "all":
            training, held_out = split_held_out(store, self.held_out_tokens)
            store = training if self.part == "training" else held_out
        store.start_token_id = self.manifests[0].start_token_id if self.manifests else None
        store.highest_id = max(filter(None, (each.highest_id for each in opened)), default=None)
        return store


def find_sources(
    patterns: Sequence[PathLike], bare_dtype: str | None = None, prefer_text: bool = False
) -> list[TokenSource | None]:
    """Return the token files that each prefix, file, folder or glob names, or None where it names other data."""
    finder, sources = Finder(bare_dtype, prefer_text), list[TokenSource | None]()
    for files in map(finder.find, patterns):
        folders = dict.fromkeys(file.path.parent for file in files if file.digest)
        sources.append(TokenSource(files, [*filter(None, map(finder.manifest_of, folders))]) if files else None)
    return sources


def open_sources(
    sources: Sequence[TokenSource], tokenizer: PreTrainedTokenizerBase, assistant_only: bool = False
) -> list[DocumentStore]:
    """Return each source's documents, checked against the tokenizer."""
    if not sources:
        return []
    for manifest in {manifest.folder: manifest for source in sources for manifest in source.manifests}.values():
        manifest.check(tokenizer, assistant_only)
    vocabulary = Vocabulary.of(tokenizer)
    series = [source._series() for source in sources]
    with tqdm(desc="Checking token files", unit=" tokens", unit_scale=True, delay=2, disable=None) as progress:
        opened = iter(open_each([*itertools.chain(*series)], vocabulary, progress.update))
    return [source._join([next(opened) for _ in own]) for source, own in zip(sources, series, strict=True)]


def without_repeats(sources: Sequence[TokenSource]) -> list[TokenSource]:
    """Leave each file in the first source that names it.

    A shard joins the previous source if that ends with its sibling, since a shell turns `*.ds` into a source a shard.
    Each would otherwise hold out a sample of its own.
    """
    seen, kept = set[Path](), list[list[TokenFile]]()
    latest: list[TokenFile] = []
    for source in sources:
        new = [file for file in source.files if file.real_path not in seen]
        seen.update(file.real_path for file in new)
        if source.part != "all":  # Which documents are in the part depends on all of its files.
            kept.append([*source.files] if new else [])
        elif len(new) == 1 and latest and are_siblings(latest[-1], new[0]):
            latest += new
            kept.append([])
        else:
            kept.append(new)
            latest = new or latest
    return [dataclasses.replace(source, files=files) for source, files in zip(sources, kept, strict=True)]
