"""Trains a Shakespeare preset on the first 90% of a text, and reports the loss on the rest.

python -m benchmarks.rwkv_shakespeare tinyshakespeare.txt [--config rwkv7-shakespeare] [recipe flags]

The figure is computed here from the saved model, in consecutive windows that each start from an empty state.
"""

import argparse
import importlib
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.timing import describe_machine
from hf_pretrain.formats import load_pretrained
from hf_pretrain.runs.presets import recipe_of

WINDOW = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("text", type=Path)
    parser.add_argument("--config", default="rwkv-shakespeare")
    options, flags = parser.parse_known_args()
    recipe = importlib.import_module(f"hf_pretrain.recipes.{recipe_of(options.config)}")
    text = options.text.read_text(encoding="utf-8")
    cut = len(text) * 9 // 10
    with tempfile.TemporaryDirectory() as folder:
        (train := Path(folder, "train.txt")).write_text(text[:cut], encoding="utf-8")
        recipe.main(["--config", options.config, "--data", str(train), "--output_dir", folder, *flags])
        model, tokenizer = load_pretrained(folder)
    assert tokenizer is not None

    windows = torch.tensor(tokenizer.encode(text[cut:])).unfold(0, WINDOW + 1, WINDOW)
    with torch.no_grad():
        logits = torch.cat([model(batch[:, :-1]).logits for batch in windows.split(128)])
    loss = F.cross_entropy(logits.transpose(1, 2), windows[:, 1:])
    print(f"\n{describe_machine()}\n{model.num_parameters():,} parameters, {loss:.3f} nats on the last 10%")


if __name__ == "__main__":
    main()
