"""Small runs to publish, and what a stranger does with the result."""

import re

import torch
from huggingface_hub import snapshot_download
from transformers import TrainingArguments

from hf_pretrain import CausalLMTrainer, CharTokenizer
from tests.trainers.decoders import decoder

NAME = "ada/model"
TEXTS = [{"text": f"The {number} and {number} make {2 * number}."} for number in range(40)]
IDS = torch.tensor([[3, 1, 4, 1, 5, 9, 2, 6]])


def tokenizer():
    return CharTokenizer.from_text(row["text"] for row in TEXTS)


def arguments(folder, **changes):
    settings = {"use_cpu": True, "max_steps": 3, "save_steps": 1, "logging_steps": 1, "learning_rate": 0.01}
    settings |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "push_to_hub": True, "hub_model_id": NAME}
    return TrainingArguments(str(folder), **settings | changes)


def trainer_for(folder, model=None, dataset=TEXTS, callbacks=None, args=None, **changes):
    characters = tokenizer()
    return CausalLMTrainer(
        model=decoder("rwkv", vocab_size=len(characters)) if model is None else model,
        args=args or arguments(folder, **changes),
        train_dataset=dataset,
        eval_dataset=TEXTS[:2],
        processing_class=characters,
        callbacks=callbacks,
        max_length=32,
    )


def logits(model):
    with torch.no_grad():
        return model.eval()(input_ids=IDS).logits


def assert_same_logits(actual, expected, atol=0):
    torch.testing.assert_close(logits(actual), logits(expected), atol=atol, rtol=0)


def fetch(checkpoint):
    return f"{snapshot_download(NAME, allow_patterns=f'{checkpoint}/*')}/{checkpoint}"


def snippet_in(card):
    (snippet,) = re.findall(r"(?ms)^```python\n(.*?)^```$", card.decode())
    return snippet


def follow_the_card(hub, name=NAME, branch="main"):
    """The model that the card's snippet loads and uses."""
    variables = {}
    exec(snippet_in(hub.files(name, branch)["README.md"]), variables)
    assert "output" in variables
    return variables["model"]
