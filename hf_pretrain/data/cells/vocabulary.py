"""The gene vocabulary: each gene's token id, and the median that its counts are divided by.

Geneformer's dictionaries come as pickles or JSON. They are read without running any code in them.
"""

import codecs
import functools
import json
import math
import numbers
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from hf_pretrain.errors import InputError
from hf_pretrain.files.checksums import json_digest
from hf_pretrain.files.guesswork import guess_gene_file_encoding
from hf_pretrain.files.limits import LARGEST_DICTIONARY, check_file, check_nesting, parse_json
from hf_pretrain.files.text import read_chunks

PAD, MASK, CLS, EOS = "<pad>", "<mask>", "<cls>", "<eos>"
MEDIANS_FILE = "gene_medians.json"
_SPECIAL_TOKENS = {"pad_token": PAD, "mask_token": MASK, "cls_token": CLS, "eos_token": EOS}
_FORMAT_VERSION = 1
_PICKLE_START = b"\x80"
_HASHABLE_CONTAINERS = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3, pickle.FROZENSET)
_LFS_POINTER_START = b"version https://git-lfs"

DictionarySource = Mapping[Any, Any] | str | os.PathLike[str]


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
        return json_digest(self.token_ids)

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


def as_vocabulary(given: DictionarySource | GeneVocabulary) -> GeneVocabulary:
    """Return a `GeneVocabulary` as it is, and load a token dictionary."""
    return given if isinstance(given, GeneVocabulary) else GeneVocabulary.load(given)


def find_vocabulary(
    token_dictionary: DictionarySource | GeneVocabulary | None,
    gene_medians: DictionarySource | None,
    tokenizer: Any,
    dataset: Any,
    config: PreTrainedConfig,
) -> GeneVocabulary:
    """Return the given vocabulary, or else that of the tokenizer, the dataset's folder or the model's folder.

    The tokenizer's and the model's must agree with it. The medians are searched for in the same order.
    """
    given = None if token_dictionary is None else as_vocabulary(token_dictionary)
    of_tokenizer = GeneVocabulary.from_tokenizer(tokenizer) if isinstance(tokenizer, PreTrainedTokenizerBase) else None
    file = _first_file(dataset)
    of_dataset = GeneVocabulary.from_folder(file.parent) if file else None
    of_model = GeneVocabulary.from_folder(config.name_or_path) if config.name_or_path else None
    found = [each for each in (given, of_tokenizer, of_dataset, of_model) if each is not None]
    if not found:
        raise InputError("No gene vocabulary is saved with the dataset or the model. Pass token_dictionary.")
    vocabulary = found[0]
    for other, place in (of_tokenizer, "processing_class"), (of_model, config.name_or_path):
        if other is not None and other.token_ids != vocabulary.token_ids:
            raise InputError(f"{place}: has other gene ids than the token dictionary. Tokenize the cells with its own.")
    if gene_medians is not None:
        return GeneVocabulary.load(vocabulary.token_ids, gene_medians)
    medians = (each.medians for each in found if each.medians and each.token_ids == vocabulary.token_ids)
    return replace(vocabulary, medians=next(medians, None))


def check_folder(dataset: Any, vocabulary: GeneVocabulary) -> None:
    """Refuse a dataset whose folder holds another vocabulary."""
    file = _first_file(dataset)
    if file and file.name.startswith("data-"):  # What `map` wrote may hold other ids than the folder's own files.
        saved = GeneVocabulary.from_folder(file.parent)
        if saved is not None and saved.token_ids != vocabulary.token_ids:
            raise InputError(f"{file.parent}: was tokenized with other gene ids than the dictionary's. Give its own.")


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


def read_dictionary(source: DictionarySource, argument: str) -> tuple[Mapping[Any, Any], str]:
    """Return the dictionary, and its name for error messages: the file's path, or else `argument`."""
    if isinstance(source, Mapping):
        return source, argument
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"{argument}: a {type(source).__name__}. Give a dict, or the path of a pickle or JSON file.")
    path = Path(source).expanduser()
    advice = "Copy it again, or save it as JSON."
    if is_pickle(path):
        dictionary = read_pickle(path, "a pickle of a plain dictionary", advice, unpickler=_FlatUnpickler)
        check_nesting(dictionary, path)
    else:
        dictionary = _read_json(path)
    if not isinstance(dictionary, dict):
        raise InputError(f"{path}: holds a {type(dictionary).__name__}, but {argument} must be a dictionary.")
    return dictionary, str(path)


def is_pickle(path: Path, largest: int = LARGEST_DICTIONARY) -> bool:
    """Whether a file is a pickle, by its first byte or its suffix. Raises if it cannot hold a dictionary at all."""
    try:
        with path.open("rb") as file:
            head = file.read(len(_LFS_POINTER_START))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    if head == _LFS_POINTER_START:
        raise InputError(f"{path}: a Git LFS pointer, not the file itself. Fetch it with `git lfs pull`.")
    check_file(path, largest, "a dictionary of genes")
    return head.startswith(_PICKLE_START) or path.suffix.lower() in (".pkl", ".pickle")


def read_pickle(
    path: Path, expected: str, advice: str, convert: Callable[[Any], Any] = lambda data: data, unpickler: Any = None
) -> Any:
    """Load a pickle of plain data and `convert` it. If either fails, the error says that it is not `expected`."""
    with path.open("rb") as file:
        try:
            return convert((unpickler or DataUnpickler)(file).load())
        except Exception as error:  # A damaged pickle can raise nearly anything.
            raise InputError(f"{path}: not {expected}: {error}. {advice}") from None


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


def _first_file(dataset: Any) -> Path | None:
    """Return the first Arrow file behind a `datasets.Dataset`, or None for a dataset in memory."""
    files = getattr(dataset, "cache_files", None)
    return Path(files[0]["filename"]) if files and isinstance(files, list) else None


def _numpy_scalar(dtype: np.dtype, stored: bytes) -> Any:
    """Rebuild a pickled numpy scalar as a Python number or string, and refuse any other kind."""
    if dtype.kind not in "biufU" or dtype.fields or dtype.subdtype:
        raise pickle.UnpicklingError("it holds a numpy object, and only strings and numbers are loaded")
    return np.frombuffer(stored, dtype.str)[0].item()


class DataUnpickler(pickle.Unpickler):
    """A restricted unpickler that builds only containers of strings and numbers."""

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "numpy", "dtype":
                return np.dtype
            case "numpy.core.multiarray" | "numpy._core.multiarray", "scalar":
                return _numpy_scalar
            case "collections", "OrderedDict":
                return dict
            case "_codecs", "encode":  # Pickle protocol 2 stores bytes as a call to this.
                return lambda text, _: codecs.encode(text, "latin-1")
        raise pickle.UnpicklingError(f"it would call {module}.{name}, and only strings and numbers are loaded")


def _refusing_nested(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Wrap the loader of an opcode that builds a tuple or a frozen set."""

    def load_flat(unpickler: Any) -> None:
        load(unpickler)
        if any(isinstance(item, tuple | frozenset) for item in unpickler.stack[-1]):
            raise pickle.UnpicklingError("it holds a numpy object or nested tuples, which are not loaded")

    return load_flat


class _FlatUnpickler(pickle._Unpickler):
    """`DataUnpickler` in Python, whose opcodes can be restricted.

    Hashing a key of nested tuples can overflow the C stack, or take forever if they are shared. The C unpickler also
    allocates its memo up to whatever index the file names.
    """

    find_class = DataUnpickler.find_class
    dispatch: ClassVar[Any] = {
        code: _refusing_nested(load) if bytes([code]) in _HASHABLE_CONTAINERS else load
        for code, load in pickle._Unpickler.dispatch.items()
        if bytes([code]) != pickle.BYTEARRAY8  # It allocates before it reads.
    }


def _read_json(path: Path) -> Any:
    try:
        return parse_json("".join(read_chunks(path, guess_gene_file_encoding(path))), path)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: neither a pickle nor valid JSON: {error.msg}.") from None
