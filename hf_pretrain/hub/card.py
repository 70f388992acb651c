"""README.md for a saved model. Its last line is a digest of the rest, which tells whether a person has edited it."""

import hashlib
import html
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import ModelCard, ModelCardData

from hf_pretrain.errors import notify_once
from hf_pretrain.files.run_files import CARD_NAME, CURVES_NAME, TOKENIZER_FILES
from hf_pretrain.files.writing import atomic_write
from hf_pretrain.formats.adapters import CONFIG_NAME as ADAPTER_CONFIG_NAME
from hf_pretrain.formats.adapters import hub_base_of, is_adapter, saved_classes, saved_embedding_rows
from hf_pretrain.formats.model_folder import count_weights, has_code, read_config
from hf_pretrain.hub.scrubbing import without_paths

CUSTOM_CODE_TAG = "custom_code"
_SEAL = "<!-- hf_pretrain card 1, {}: rewritten at each push, unless you change anything in this file. -->"
_PARTS = re.compile(r"---\n(.*?)\n---\n\n# ([^\n]*)\n(?:.*?\n```\n)?(.*)\n<!--", re.DOTALL)
_FILLED_IN_BY_LIBRARIES = re.compile(
    r"### Framework versions\s+(- PEFT \S+\s*)+$|This is the model card of a . transformers model .* generated\."
)
_DERIVED_METADATA = ("base_model", "datasets", "library_name", "pipeline_tag", "tags")
_MARKUP = re.compile(r"[\\`*\[\]|#~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_CURVES = f"\n![Training curves]({CURVES_NAME})\n"


@dataclass
class Card:
    """What the folder cannot tell. `title` and `report` are Markdown, so users' text goes through `as_text` first."""

    title: str
    metadata: dict[str, Any] = field(default_factory=dict)
    report: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None if a person has written in the folder's README.md. An empty card if there is nothing to keep."""
        stored = (folder / CARD_NAME).read_bytes() if (folder / CARD_NAME).is_file() else b""
        if not is_replaceable(stored):
            return None
        if not is_unedited(stored) or not (parts := _PARTS.match(_decoded(stored))):
            return cls("", chosen_metadata(stored))
        return cls(parts[2], yaml.safe_load(parts[1]), parts[3].removesuffix(_CURVES).strip())

    def write(self, folder: Path, repo_id: str | None = None, revision: str | None = None) -> None:
        """Describe the model in `folder`, for use from `repo_id` or else from that folder."""
        if (earlier := self.read(folder)) is None:
            notify_once(f"The {CARD_NAME} beside the model is yours, and stays as it is. Delete it for a new card.")
            return
        kept = {key: value for key, value in earlier.metadata.items() if key not in _DERIVED_METADATA}
        metadata = kept | self._metadata(folder)
        text = f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n# {self.title}\n"
        if is_adapter(folder) or (folder / "config.json").is_file():
            snippet = usage_snippet(folder, repo_id or ".", revision, CUSTOM_CODE_TAG in metadata["tags"])
            text += f"\n{_summary(folder)}\n\n## Use\n\n```python\n{snippet}\n```\n"
        text += f"\n{self.report}\n" if self.report else ""
        text += _CURVES if (folder / CURVES_NAME).is_file() else ""
        with atomic_write(folder / CARD_NAME) as draft:
            draft.write_bytes(f"{text}\n{_seal_of(text)}\n".encode())

    def _metadata(self, folder: Path) -> dict[str, Any]:
        tags = ["hf_pretrain", *self.metadata.get("tags", []), *([CUSTOM_CODE_TAG] if has_code(folder) else [])]
        metadata = self.metadata | {"library_name": "transformers", "tags": list(dict.fromkeys(tags))}
        if genes_in(folder):  # The Hub's pipelines and widgets take text.
            metadata["tags"] = list(dict.fromkeys([*tags, "biology", "single-cell"]))
        elif is_adapter(folder) or (folder / "config.json").is_file():
            metadata.setdefault("pipeline_tag", task_of(folder)[1])
        if is_adapter(folder):
            metadata |= {"library_name": "peft", "base_model": hub_base_of(folder)}
        return {key: value for key, value in metadata.items() if value}


def is_unedited(card: bytes) -> bool:
    text, _, seal = _decoded(card).rstrip().rpartition("\n")
    return seal == _seal_of(text)


def is_replaceable(card: bytes) -> bool:
    """Whether no person has written in it: it is ours, has no text, or is the blank form of peft or transformers."""
    if is_unedited(card):
        return True
    if (parsed := _parsed(card)) is None:
        return False
    words = _FILLED_IN_BY_LIBRARIES.sub("", parsed.text).split()
    return not words or words == ModelCard.from_template(ModelCardData()).text.split()


def chosen_metadata(card: bytes) -> dict[str, Any]:
    """What a new card should keep of the one that it replaces, such as a licence chosen on the Hub."""
    metadata = parsed.data.to_dict() if (parsed := _parsed(card)) else {}
    return {key: without_paths(value) for key, value in metadata.items() if key not in _DERIVED_METADATA}


def _parsed(card: bytes) -> ModelCard | None:
    text = _decoded(card)
    try:
        return ModelCard(text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}")
    except (ValueError, TypeError, yaml.YAMLError):
        return None


def _decoded(card: bytes) -> str:
    """git and editors may change line ends, or add a byte order mark, without anyone having edited."""
    return card.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _seal_of(text: str) -> str:
    return _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _summary(folder: Path) -> str:
    size = f" of {count:,} parameters" if (count := count_weights(folder)) else ""
    if is_adapter(folder):
        base = hub_base_of(folder)
        return f"An adapter{size} for {as_text(base) if base else 'a model that is not on the Hub'}."
    architectures = read_config(folder).get("architectures") or ["A model"]
    code = " Its code is in the files beside this one, so loading it needs `trust_remote_code=True`."
    return f"{as_text(architectures[0])}{size}." + (code if has_code(folder) else "")


def one_line(value: Any) -> str:
    """Without paths, line breaks or control characters."""
    text = str(without_paths(value))
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def as_text(value: Any) -> str:
    """Markdown that shows `value` and does nothing else."""
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line(value), quote=False))


def tables(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """A heading and a table for each section that has a value."""
    return "\n\n".join(
        "\n".join([f"## {heading}", "", "| | |", "|---|---|", *rows])
        for heading, values in sections.items()
        if (rows := list(_rows(values)))
    )


def _rows(values: Mapping[str, Any]) -> Iterable[str]:
    empty: tuple[Any, ...] = (None, "", {}, [], ())
    return (f"| {as_text(name)} | {as_text(value)} |" for name, value in values.items() if value not in empty)


# The Python snippet in a model card, which follows from the files beside it.


_NEW_TOKENS = 20
# The end of a class's name, or peft's name for the task, and the Auto class and pipeline that go with it.
_TASKS = {
    ("ForCausalLM", "LMHeadModel", "CAUSAL_LM"): ("AutoModelForCausalLM", "text-generation"),
    ("ForMaskedLM",): ("AutoModelForMaskedLM", "fill-mask"),
    ("ForSequenceClassification", "SEQ_CLS"): ("AutoModelForSequenceClassification", "text-classification"),
    ("ForTokenClassification", "TOKEN_CLS"): ("AutoModelForTokenClassification", "token-classification"),
}


def task_of(folder: Path) -> tuple[str, str]:
    """The Auto class that loads the folder, and the Hub's pipeline tag."""
    if is_adapter(folder):
        adapter = read_config(folder, ADAPTER_CONFIG_NAME)
        name = adapter.get("task_type") or (adapter.get("auto_mapping") or {}).get("base_model_class", "")
    else:
        name = (read_config(folder).get("architectures") or [""])[0]
    return next((task for ends, task in _TASKS.items() if name.endswith(ends)), ("AutoModel", "feature-extraction"))


def usage_snippet(folder: Path, name: str, revision: str | None, trust_code: bool) -> str:
    auto_class, pipeline = task_of(folder)
    has_tokenizer = any((folder / file).is_file() for file in TOKENIZER_FILES)
    genes = genes_in(folder)
    trust = ", trust_remote_code=True" if trust_code else ""
    place = "name" + (f", revision={_literal(revision)}" if revision else "")

    lines = [] if has_tokenizer else ["import torch"]
    lines += ["from peft import PeftModel"] if is_adapter(folder) else []
    lines += [f"from transformers import {auto_class}{', AutoTokenizer' if has_tokenizer else ''}", ""]
    lines += [f"name = {_literal(name)}" + ("  # This folder." if name == "." else "")]
    lines += [f"tokenizer = AutoTokenizer.from_pretrained({place}{trust})"] if has_tokenizer else []
    if is_adapter(folder):
        lines += [*_load_base(folder, auto_class, trust), f"model = PeftModel.from_pretrained(base, {place})"]
    else:
        lines += [f"model = {auto_class}.from_pretrained({place}{trust})"]

    if genes:
        lines += ["", f"cell = {_literal(' '.join(genes[:3]))}  # Its genes, by falling rank value."]
        lines += ['input_ids = tokenizer(cell, return_tensors="pt").input_ids']
    elif has_tokenizer:
        lines += ["", f'input_ids = tokenizer({_literal(_prompt(folder))}, return_tensors="pt").input_ids']
    else:
        lines += ["", "input_ids = torch.tensor([[1, 2, 3]])"]
    return "\n".join([*lines, *_use(folder, pipeline, has_tokenizer)])


def _load_base(adapter: Path, auto_class: str, trust: str) -> list[str]:
    name, classes, rows = hub_base_of(adapter), saved_classes(adapter), saved_embedding_rows(adapter)
    options = trust + (f", num_labels={classes}" if classes else "")
    line = f"base = {auto_class}.from_pretrained({_literal(name or 'BASE_MODEL')}{options})"
    line += "" if name else "  # Its folder: it is not on the Hub."
    return [line, f"base.resize_token_embeddings({rows})"] if rows else [line]


def genes_in(folder: Path) -> list[str]:
    """A gene tokenizer looks whole words up and, unlike one for text, has no token for the unknown."""
    model = read_config(folder, "tokenizer.json").get("model", {})
    if model.get("type") != "WordLevel" or "<mask>" not in model["vocab"] or model["unk_token"] in model["vocab"]:
        return []
    return [token for token in model["vocab"] if not token.startswith("<")]


def _prompt(folder: Path) -> str:
    """A small vocabulary may be unable to spell an English word."""
    model = read_config(folder, "tokenizer.json").get("model", {})
    vocabulary = model.get("vocab")
    if not isinstance(vocabulary, dict) or "The" in vocabulary or set("The") <= vocabulary.keys():
        return "The"
    return next((token for token in vocabulary if token.isalnum()), "The")


def _use(folder: Path, pipeline: str, has_tokenizer: bool) -> list[str]:
    if pipeline == "text-generation":
        config = read_config(folder)
        positions = config.get("max_position_embeddings") or config.get("n_positions") or 2 * _NEW_TOKENS
        generate = f"output = model.generate(input_ids=input_ids, max_new_tokens={min(_NEW_TOKENS, positions // 2)})"
        return [generate, "print(tokenizer.decode(output[0]))" if has_tokenizer else "print(output[0])"]
    if pipeline == "text-classification":
        return ["output = model(input_ids=input_ids)", "print(model.config.id2label[output.logits.argmax().item()])"]
    return [
        "output = model(input_ids=input_ids, output_hidden_states=True)",
        "print(output.hidden_states[-1].mean(dim=1))  # One embedding for each input.",
    ]


def _literal(text: str) -> str:
    """One line of Python that cannot end its fenced block."""
    return json.dumps(text, ensure_ascii=not text.isprintable()).replace("`", r"\x60")
