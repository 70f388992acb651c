"""Loads folders and Hub names in a process that cannot import the package, and saves what they compute."""

import contextlib
import re
import sys
from pathlib import Path

sys.modules["hf_pretrain"] = None

import torch  # noqa: E402
from huggingface_hub import constants, snapshot_download  # noqa: E402
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer  # noqa: E402


def use(name, text):
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=True)
    model, report = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values()), (name, report)
    ids = tokenizer(text, return_tensors="pt").input_ids
    return model, tokenizer, (ids, tokenizer.decode(ids[0]), model(ids).logits.detach())


def follow_the_card(name):
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns="README.md")).absolute()
    card = (folder / "README.md").read_text(encoding="utf-8") if (folder / "README.md").is_file() else ""
    if snippet := re.search(r"(?ms)^```python\n(.*?)^```$", card):
        with contextlib.chdir(folder):
            exec(snippet[1], {})
    return bool(snippet)


def main(text, *names):
    assert constants.ENDPOINT.startswith("http://127.0.0.1:")
    results = {}
    for name in names:
        model, tokenizer, outputs = use(name, text)
        results[name] = {"outputs": outputs, "has_card": follow_the_card(name)}
        if name.startswith("plain"):
            assert type(AutoModel.from_pretrained(name, trust_remote_code=True)) is type(model.base_model)
            model.save_pretrained(f"{name}-again")
            tokenizer.save_pretrained(f"{name}-again")
            torch.testing.assert_close(use(f"{name}-again", text)[2][2], outputs[2])
    torch.save(results, "results.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
