"""The Python snippet in a model card, which follows from the files beside it."""

import json
from pathlib import Path

from hf_pretrain.formats.adapters import CONFIG_NAME as ADAPTER_CONFIG_NAME
from hf_pretrain.formats.adapters import hub_base_of, is_adapter, saved_classes, saved_embedding_rows
from hf_pretrain.formats.publishable import read_settings
from hf_pretrain.formats.tokenizers import TOKENIZER_FILES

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
        adapter = read_settings(folder / ADAPTER_CONFIG_NAME)
        name = adapter.get("task_type") or (adapter.get("auto_mapping") or {}).get("base_model_class", "")
    else:
        name = (read_settings(folder / "config.json").get("architectures") or [""])[0]
    return next((task for ends, task in _TASKS.items() if name.endswith(ends)), ("AutoModel", "feature-extraction"))


def has_code(folder: Path) -> bool:
    return any("auto_map" in read_settings(folder / name) for name in ("config.json", "tokenizer_config.json"))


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
    model = read_settings(folder / "tokenizer.json").get("model", {})
    if model.get("type") != "WordLevel" or "<mask>" not in model["vocab"] or model["unk_token"] in model["vocab"]:
        return []
    return [token for token in model["vocab"] if not token.startswith("<")]


def _prompt(folder: Path) -> str:
    """A small vocabulary may be unable to spell an English word."""
    model = read_settings(folder / "tokenizer.json").get("model", {})
    vocabulary = model.get("vocab")
    if not isinstance(vocabulary, dict) or "The" in vocabulary or set("The") <= vocabulary.keys():
        return "The"
    return next((token for token in vocabulary if token.isalnum()), "The")


def _use(folder: Path, pipeline: str, has_tokenizer: bool) -> list[str]:
    if pipeline == "text-generation":
        config = read_settings(folder / "config.json")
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
