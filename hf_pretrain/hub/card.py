"""Writes the model card, README.md, with a usage snippet that follows from the files in the model's folder.

The card's last line holds a digest of the rest, which shows whether a person has edited it. An edited card is kept.
"""

import hashlib
import html
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from huggingface_hub import ModelCard, ModelCardData

from hf_pretrain.errors import notify_once
from hf_pretrain.files.run_files import CARD_NAME, CURVES_NAME, TOKENIZER_FILES
from hf_pretrain.files.settings import check_yaml
from hf_pretrain.files.writing import atomic_write
from hf_pretrain.formats.adapters import CONFIG_NAME, hub_base_of, is_adapter, saved_classes, saved_embedding_rows
from hf_pretrain.formats.model_folder import count_weights, has_code, read_config
from hf_pretrain.hub.scrubbing import without_paths

CUSTOM_CODE_TAG = "custom_code"
_DIGEST_LINE = "<!-- hf_pretrain card 1, {}: rewritten at each push, unless you change anything in this file. -->"
# The metadata, the title and the report of a card that was written here.
_PARTS = re.compile(r"---\n(.*?)\n---\n\n# ([^\n]*)\n(?:.*?\n```\n)?(.*)\n<!--", re.DOTALL)
_FILLED_IN_BY_LIBRARIES = re.compile(
    r"### Framework versions\s+(- PEFT \S+\s*)+$|This is the model card of a . transformers model .* generated\."
)
# These follow from the model, so a new card does not inherit them from the one that it replaces.
_DERIVED_METADATA = ("base_model", "datasets", "library_name", "pipeline_tag", "tags")
# Characters that would start Markdown, maths, a mention, an emoji or an automatic link.
_MARKUP = re.compile(r"[\\`*\[\]|#~$@{}]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.", re.IGNORECASE)
_CURVES = f"\n![Training curves]({CURVES_NAME})\n"
_NEW_TOKENS = 20
# The Auto class and the pipeline tag, by the end of the model's class name or by peft's name for the task.
_TASKS = {
    ("ForCausalLM", "LMHeadModel", "CAUSAL_LM"): ("AutoModelForCausalLM", "text-generation"),
    ("ForMaskedLM",): ("AutoModelForMaskedLM", "fill-mask"),
    ("ForSequenceClassification", "SEQ_CLS"): ("AutoModelForSequenceClassification", "text-classification"),
    ("ForTokenClassification", "TOKEN_CLS"): ("AutoModelForTokenClassification", "token-classification"),
}


@dataclass
class Card:
    """The parts of a card that cannot be read from the model's files.

    `title` and `report` are Markdown, so users' text must go through `as_text` first.
    """

    title: str
    metadata: dict[str, Any] = field(default_factory=dict)
    report: str = ""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Return the folder's card, which is empty if there is nothing to keep, or None if a person has edited it."""
        stored = (folder / CARD_NAME).read_bytes() if (folder / CARD_NAME).is_file() else b""
        if not is_replaceable(stored):
            return None
        parts = _PARTS.match(_decoded(stored))
        if not (parts and is_unedited(stored)):
            return cls("", chosen_metadata(stored))
        return cls(parts[2], yaml.safe_load(parts[1]), parts[3].removesuffix(_CURVES).strip())

    def write(self, folder: Path, repo_id: str | None = None, revision: str | None = None) -> None:
        """Write the card for the model in `folder`. Its snippet loads from `repo_id`, or else from that folder."""
        earlier = self.read(folder)
        if earlier is None:
            notify_once(f"The {CARD_NAME} beside the model is yours, and stays as it is. Delete it for a new card.")
            return
        kept = {key: value for key, value in earlier.metadata.items() if key not in _DERIVED_METADATA}
        metadata = kept | self._metadata(folder)
        text = f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n\n# {self.title}\n"
        if _holds_model(folder):
            snippet = usage_snippet(folder, repo_id or ".", revision, CUSTOM_CODE_TAG in metadata["tags"])
            text += f"\n{_summary(folder)}\n\n## Use\n\n```python\n{snippet}\n```\n"
        text += f"\n{self.report}\n" if self.report else ""
        text += _CURVES if (folder / CURVES_NAME).is_file() else ""
        with atomic_write(folder / CARD_NAME) as draft:
            draft.write_bytes(f"{text}\n{_digest_line(text)}\n".encode())

    def _metadata(self, folder: Path) -> dict[str, Any]:
        """Return the card's own metadata, with what follows from the model's files."""
        data_tags = ["biology", "single-cell"] if _genes_of(folder) else []
        code_tags = [CUSTOM_CODE_TAG] if has_code(folder) else []
        tags = dict.fromkeys(["hf_pretrain", *self.metadata.get("tags", []), *code_tags, *data_tags])
        metadata = self.metadata | {"library_name": "transformers", "tags": list(tags)}
        if _holds_model(folder) and not data_tags:  # The Hub's pipelines and widgets take only text.
            metadata.setdefault("pipeline_tag", task_of(folder)[1])
        if is_adapter(folder):
            metadata |= {"library_name": "peft", "base_model": hub_base_of(folder)}
        return {key: value for key, value in metadata.items() if value}


def is_unedited(card: bytes) -> bool:
    """Return whether the card was written here, and still matches its digest."""
    text, _, last_line = _decoded(card).rstrip().rpartition("\n")
    return last_line == _digest_line(text)


def is_replaceable(card: bytes) -> bool:
    """Return whether no person has written in the card: it is ours, has no text, or is a library's blank form."""
    if is_unedited(card):
        return True
    parsed = _parsed(card)
    if parsed is None:
        return False
    words = _FILLED_IN_BY_LIBRARIES.sub("", parsed.text).split()
    return not words or words == ModelCard.from_template(ModelCardData()).text.split()


def chosen_metadata(card: bytes) -> dict[str, Any]:
    """Return the metadata that a new card should keep from this one, such as a licence chosen on the Hub."""
    parsed = _parsed(card)
    metadata = parsed.data.to_dict() if parsed else {}
    return {key: without_paths(value) for key, value in metadata.items() if key not in _DERIVED_METADATA}


def one_line(value: Any) -> str:
    """Return `value` as a string without paths, line breaks or control characters."""
    text = str(without_paths(value))
    return " ".join("".join(character if character.isprintable() else " " for character in text).split())


def as_text(value: Any) -> str:
    """Return Markdown that shows `value` literally, with numbers formatted for reading."""
    if isinstance(value, list | tuple):
        return ", ".join(map(as_text, value))
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,}" if isinstance(value, int) else f"{value:.5g}"
    return _MARKUP.sub(r"\\\g<0>", html.escape(one_line(value), quote=False))


def tables(sections: Mapping[str, Mapping[str, Any]]) -> str:
    """Return a Markdown heading and table for each section, leaving out empty values and empty sections."""
    empty: tuple[Any, ...] = (None, "", {}, [], ())
    written = []
    for heading, values in sections.items():
        rows = [f"| {as_text(name)} | {as_text(value)} |" for name, value in values.items() if value not in empty]
        if rows:
            written.append("\n".join([f"## {heading}", "", "| | |", "|---|---|", *rows]))
    return "\n\n".join(written)


def task_of(folder: Path) -> tuple[str, str]:
    """Return the name of the Auto class that loads the folder, and the Hub's pipeline tag."""
    if is_adapter(folder):
        adapter = read_config(folder, CONFIG_NAME)
        name = adapter.get("task_type") or (adapter.get("auto_mapping") or {}).get("base_model_class", "")
    else:
        name = (read_config(folder).get("architectures") or [""])[0]
    return next((task for ends, task in _TASKS.items() if name.endswith(ends)), ("AutoModel", "feature-extraction"))


def usage_snippet(folder: Path, name: str, revision: str | None, trust_code: bool) -> str:
    """Return Python code that loads the model in `folder` under `name`, and runs it on an example."""
    auto_class, pipeline = task_of(folder)
    has_tokenizer = any((folder / file).is_file() for file in TOKENIZER_FILES)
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

    inputs = _example_input(folder) if has_tokenizer else ["input_ids = torch.tensor([[1, 2, 3]])"]
    return "\n".join([*lines, "", *inputs, *_run_model(folder, pipeline, has_tokenizer)])


def _parsed(card: bytes) -> ModelCard | None:
    """Parse a card that may lack its block of metadata. Return None if that block is invalid."""
    text = _decoded(card)
    try:
        if text.lstrip().startswith("---"):
            check_yaml(text.lstrip()[3:].partition("\n---")[0], Path(CARD_NAME))
        return ModelCard(text if text.lstrip().startswith("---") else f"---\n{{}}\n---\n{text}")
    except (ValueError, TypeError, yaml.YAMLError):
        return None


def _decoded(card: bytes) -> str:
    """Decode a card, ignoring the line endings and byte-order mark that git or an editor may have changed."""
    return card.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _digest_line(text: str) -> str:
    return _DIGEST_LINE.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _holds_model(folder: Path) -> bool:
    return is_adapter(folder) or (folder / "config.json").is_file()


def _summary(folder: Path) -> str:
    """Return the card's first paragraph: the kind of model and its size."""
    count = count_weights(folder)
    size = f" of {count:,} parameters" if count else ""
    if is_adapter(folder):
        base = hub_base_of(folder)
        return f"An adapter{size} for {as_text(base) if base else 'a model that is not on the Hub'}."
    architectures = read_config(folder).get("architectures") or ["A model"]
    code = " Its code is in the files beside this one, so loading it needs `trust_remote_code=True`."
    return f"{as_text(architectures[0])}{size}." + (code if has_code(folder) else "")


def _load_base(adapter: Path, auto_class: str, trust: str) -> list[str]:
    """Return the snippet's lines that load an adapter's base model."""
    name, classes, rows = hub_base_of(adapter), saved_classes(adapter), saved_embedding_rows(adapter)
    options = trust + (f", num_labels={classes}" if classes else "")
    line = f"base = {auto_class}.from_pretrained({_literal(name or 'BASE_MODEL')}{options})"
    line += "" if name else "  # Its folder: it is not on the Hub."
    return [line, f"base.resize_token_embeddings({rows})"] if rows else [line]


def _genes_of(folder: Path) -> list[str]:
    """Return the genes of the folder's tokenizer, or nothing if it reads text.

    The files must tell, since a folder can be pushed that no trainer has described.
    """
    model = read_config(folder, "tokenizer.json").get("model", {})
    vocabulary = model.get("vocab")
    # A vocabulary of genes has an entry for each complete word and, unlike one for text, none for unknown words.
    if model.get("type") == "WordLevel" and "<mask>" in vocabulary and model["unk_token"] not in vocabulary:
        return [token for token in vocabulary if not token.startswith("<")]
    return []


def _example_input(folder: Path) -> list[str]:
    """Return the snippet's lines that set `input_ids` to something that the folder's tokenizer can read."""
    if genes := _genes_of(folder):
        cell = f"cell = {_literal(' '.join(genes[:3]))}  # Its genes, by falling rank value."
        return [cell, 'input_ids = tokenizer(cell, return_tensors="pt").input_ids']
    prompt, vocabulary = "The", read_config(folder, "tokenizer.json").get("model", {}).get("vocab")
    if isinstance(vocabulary, dict) and prompt not in vocabulary and not set(prompt) <= vocabulary.keys():
        prompt = next((token for token in vocabulary if token.isalnum()), prompt)  # It cannot spell the word.
    return [f'input_ids = tokenizer({_literal(prompt)}, return_tensors="pt").input_ids']


def _run_model(folder: Path, pipeline: str, has_tokenizer: bool) -> list[str]:
    """Return the snippet's lines that run the model on `input_ids` and print a result."""
    if pipeline == "text-generation":
        config = read_config(folder)
        positions = config.get("max_position_embeddings") or config.get("n_positions") or 2 * _NEW_TOKENS
        generate = f"output = model.generate(input_ids=input_ids, max_new_tokens={min(_NEW_TOKENS, positions // 2)})"
        return [generate, "print(tokenizer.decode(output[0]))" if has_tokenizer else "print(output[0])"]
    if pipeline == "text-classification":
        return ["output = model(input_ids=input_ids)", "print(model.config.id2label[output.logits.argmax().item()])"]
    if pipeline == "token-classification":
        classes = "print([model.config.id2label[number] for number in output.logits[0].argmax(-1).tolist()])"
        return ["output = model(input_ids=input_ids)", f"{classes}  # One for each token."]
    layer = -2 if _genes_of(folder) else -1  # Geneformer embeds with the layer before the last.
    embed = f"print(output.hidden_states[{layer}].mean(dim=1))  # One embedding for each input."
    return ["output = model(input_ids=input_ids, output_hidden_states=True)", embed]


def _literal(text: str) -> str:
    """Return `text` as a Python literal on one line, with no backtick that could end the fenced block."""
    return json.dumps(text, ensure_ascii=not text.isprintable()).replace("`", r"\x60")
