"""The genes that a model knows: each one's token id, and the median that its counts are divided by."""

import functools
import hashlib
import json
import math
import numbers
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_pretrain.data.cells.dictionary_files import DictionarySource, read_dictionary
from hf_pretrain.errors import InputError

PAD, MASK, CLS, EOS = "<pad>", "<mask>", "<cls>", "<eos>"
MEDIANS_FILE = "gene_medians.json"
_SPECIAL_TOKENS = {"pad_token": PAD, "mask_token": MASK, "cls_token": CLS, "eos_token": EOS}
_FORMAT_VERSION = 1


@dataclass(frozen=True, repr=False)
class GeneVocabulary:
    """A token dictionary, including special tokens, and the gene medians if known. Build one with `load`.

    V1 has `<pad>` and `<mask>`. V2 also has `<cls>` and `<eos>`, which begin and end every cell.
    """

    token_ids: dict[str, int]
    medians: dict[str, float] | None = None

    @classmethod
    def load(cls, token_dictionary: DictionarySource, gene_medians: DictionarySource | None = None) -> Self:
        """Read and validate a vocabulary. Each argument is a dict, or the path of a pickle or JSON file."""
        token_ids = _check_token_ids(*read_dictionary(token_dictionary, "token_dictionary"))
        if gene_medians is None:
            return cls(token_ids)
        return cls(token_ids, _check_medians(*read_dictionary(gene_medians, "gene_medians"), token_ids))

    @classmethod
    def from_folder(cls, folder: str | os.PathLike[str]) -> Self | None:
        """Return the vocabulary saved with a model or a tokenized dataset, or None if there is none."""
        path = Path(folder).expanduser() / "tokenizer.json"
        if not path.is_file():
            return None
        tokenizer, place = read_dictionary(path, "a tokenizer")
        model = tokenizer.get("model", {})
        if model.get("type") != "WordLevel" or not {PAD, MASK} <= model["vocab"].keys():
            return None
        return cls.load(_check_token_ids(model["vocab"], place), _saved_medians(path.parent))

    @classmethod
    def from_tokenizer(cls, tokenizer: PreTrainedTokenizerBase) -> Self:
        """Return the tokenizer's vocabulary, with any medians in the folder that it was loaded from."""
        token_ids = _check_token_ids(tokenizer.get_vocab(), "the tokenizer")
        return cls.load(token_ids, _saved_medians(Path(tokenizer.name_or_path)) if tokenizer.name_or_path else None)

    def __len__(self) -> int:
        return len(self.token_ids)

    def __repr__(self) -> str:
        return f"GeneVocabulary({len(self):,} tokens, {len(self.medians or ()):,} medians)"

    @property
    def pad_id(self) -> int:
        return self.token_ids[PAD]

    @property
    def mask_id(self) -> int:
        return self.token_ids[MASK]

    @property
    def cls_id(self) -> int | None:
        return self.token_ids.get(CLS)

    @property
    def eos_id(self) -> int | None:
        return self.token_ids.get(EOS)

    @functools.cached_property
    def special_ids(self) -> tuple[int, ...]:
        return tuple(sorted(token_id for token, token_id in self.token_ids.items() if is_special(token)))

    @functools.cached_property
    def digest(self) -> str:
        """A short hash of the token ids. It does not depend on the medians."""
        return hashlib.sha256(json.dumps(self.token_ids, sort_keys=True).encode()).hexdigest()[:16]

    def tokenizer(self) -> PreTrainedTokenizerFast:
        """Return a stock tokenizer for gene ids separated by spaces, which loads without this package."""
        backend = Tokenizer(models.WordLevel(self.token_ids))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        if self.cls_id is not None:
            ends = [(CLS, self.cls_id), (EOS, self.eos_id)]
            backend.post_processor = processors.TemplateProcessing(single=f"{CLS} $A {EOS}", special_tokens=ends)
        specials = {role: token for role, token in _SPECIAL_TOKENS.items() if token in self.token_ids}
        return PreTrainedTokenizerFast(
            tokenizer_object=backend, model_input_names=["input_ids", "attention_mask"], **specials
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the tokenizer's files, and the medians where there are any."""
        self.tokenizer().save_pretrained(os.fspath(folder))
        path = Path(folder, MEDIANS_FILE)
        if self.medians is None:
            path.unlink(missing_ok=True)  # An older file would be loaded as this vocabulary's.
        else:
            path.write_text(json.dumps({"format_version": _FORMAT_VERSION, "medians": self.medians}), encoding="utf-8")


def is_special(token: str) -> bool:
    """Whether a token is in angle brackets. Besides Geneformer's four, a lab may add `<unk>` or tissue tokens."""
    return token.startswith("<") and token.endswith(">")


def number_tokens(genes: Iterable[str], cls_and_eos: bool) -> dict[str, int]:
    """Return a new token dictionary: the special tokens of V1, or of V2 with `cls_and_eos`, and then `genes`."""
    specials = [PAD, MASK, CLS, EOS] if cls_and_eos else [PAD, MASK]
    return {token: token_id for token_id, token in enumerate([*specials, *genes])}


def given_vocabulary(token_dictionary: str | None, gene_medians: str | None) -> GeneVocabulary | None:
    """Load the vocabulary that the flags `--token_dictionary` and `--gene_medians` name, if any."""
    if gene_medians and not token_dictionary:
        raise InputError("--gene_medians needs the --token_dictionary that it was made for.")
    return GeneVocabulary.load(token_dictionary, gene_medians) if token_dictionary else None


def require_medians(vocabulary: GeneVocabulary) -> None:
    """Refuse to tokenize counts for a trained model whose medians are unknown."""
    if vocabulary.medians is None:
        raise InputError("Counts are ranked by the medians that the model was trained with. Give --gene_medians.")


def _saved_medians(folder: Path) -> Path | None:
    return folder / MEDIANS_FILE if (folder / MEDIANS_FILE).is_file() else None


def _check_token_ids(dictionary: Mapping[Any, Any], place: str) -> dict[str, int]:
    """Validate a token dictionary, and return it as token -> id in order of id. Errors name it as `place`."""
    pairs = list(dictionary.items())
    if PAD in dictionary.values():  # Geneformer's first releases stored id -> name.
        pairs = [(token, int(key) if str(key).isdecimal() else key) for key, token in pairs]
    for token, token_id in pairs:
        if not isinstance(token, str) or not isinstance(token_id, numbers.Integral):
            raise InputError(
                f"{place}: not a token dictionary, since {token!r:.40} maps to {token_id!r:.40}. "
                "Give the one that maps genes to integers, such as token_dictionary.pkl."
            )
    token_ids = {str(token): int(token_id) for token, token_id in sorted(pairs, key=lambda pair: pair[1])}
    for token in number_tokens([], cls_and_eos=CLS in token_ids or EOS in token_ids):
        if token not in token_ids:
            raise InputError(
                f"{place}: has no {token}. A gene vocabulary has {PAD}, {MASK} and, in V2, {CLS} and {EOS}."
            )
    for expected, (token, token_id) in enumerate(token_ids.items()):
        if token_id != expected:
            raise InputError(
                f"{place}: {token} has id {token_id}, where {expected} was due. "
                "Number the tokens from 0, with no gap and no repeat."
            )
    return token_ids


def _check_medians(dictionary: Mapping[Any, Any], place: str, token_ids: dict[str, int]) -> dict[str, float]:
    """Validate the medians, and return those of the vocabulary's genes. NaN marks a gene never detected."""
    if "format_version" in dictionary:
        if dictionary["format_version"] != _FORMAT_VERSION:
            raise InputError(f"{place}: format version {dictionary['format_version']} is unknown. Upgrade hf_pretrain.")
        dictionary = dictionary.get("medians", {})
    if PAD in dictionary:
        raise InputError(f"{place}: a token dictionary. Give the medians, such as gene_median_dictionary.pkl.")
    medians = {gene: dictionary[gene] for gene in token_ids if gene in dictionary}
    for gene, median in medians.items():
        if not isinstance(median, numbers.Real) or median <= 0 or math.isinf(median):
            raise InputError(f"{place}: the median of {gene} is {median!r:.40}, but must be a number above zero.")
    medians = {gene: float(median) for gene, median in medians.items() if not math.isnan(median)}
    if not medians:
        raise InputError(f"{place}: has a median for no gene of the token dictionary. Give the pair made together.")
    return medians
