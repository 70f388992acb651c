import json

import pytest
from transformers import AutoTokenizer, Qwen3Config
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from hf_pretrain import InputError
from hf_pretrain.cli import main
from hf_pretrain.formats import passages
from hf_pretrain.formats.byte_bpe import RESERVED_TOKENS, train_byte_bpe

TEXTS = [f"The {number}th river runs past {number * 7} stones, and isn't dry." for number in range(200)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    """What the command writes, loaded by plain transformers from beside a model's config."""
    folder = tmp_path_factory.mktemp("bpe")
    (folder / "text.txt").write_text("\n".join(TEXTS))
    main(f"train-tokenizer {folder}/text.txt --output {folder}/out --type byte_bpe --vocab_size 280".split())
    Qwen3Config().save_pretrained(folder / "out")
    return AutoTokenizer.from_pretrained(folder / "out")


@pytest.mark.parametrize("text", ["", "  two  spaces \r\n\t", "e\u0301 \u2581 ﬁ 山 🌊\0", "a , b . isn 't <|user|>"])
def test_any_text_comes_back(tokenizer, text):
    first, *ids = tokenizer(text)["input_ids"]
    assert first == tokenizer.bos_token_id
    assert tokenizer.decode(ids) == text


def test_it_splits_text_as_qwen2_does_and_has_three_roles(tokenizer):
    split = json.loads(tokenizer.backend_tokenizer.to_str())["pre_tokenizer"]["pretokenizers"][0]
    assert split["pattern"] == {"Regex": PRETOKENIZE_REGEX}
    assert (len(tokenizer), tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id) == (280, 0, 1, 2)
    assert set(tokenizer("river")) == {"input_ids", "attention_mask"}


def test_the_template_keeps_everything_and_marks_the_assistant(tokenizer):
    call = {"type": "function", "function": {"name": "depth", "arguments": {"river": "<Nile>"}}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "How "}, {"type": "text", "text": "deep?"}]},
        {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [call]},
        {"role": "tool", "content": "8"},
        {"role": "assistant", "content": "8 m."},
    ]
    chat = tokenizer.apply_chat_template(messages, tools=[{"name": "depth"}], return_assistant_tokens_mask=True)
    asks = '<think>Look.</think><tool_call>{"name": "depth", "arguments": {"river": "<Nile>"}}</tool_call><|endoftext|>'
    assert tokenizer.decode(chat["input_ids"]) == (
        '<|startoftext|><|system|>\n<tools>[{"name": "depth"}]</tools><|endoftext|><|user|>\nHow deep?<|endoftext|>'
        f"<|assistant|>\n{asks}<|tool|>\n8<|endoftext|><|assistant|>\n8 m.<|endoftext|>"
    )
    own = [token for token, marked in zip(chat["input_ids"], chat["assistant_masks"], strict=True) if marked]
    assert tokenizer.decode(own) == f"{asks}8 m.<|endoftext|>"
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, tokenize=False)
    assert prompt.endswith("deep?<|endoftext|><|assistant|>\n")


def test_the_text_and_seed_decide_the_tokenizer(monkeypatch):
    monkeypatch.setattr(passages, "SAMPLE_CHARACTERS", 500)
    texts = [f"{chr(97 + number % 26) * 3}{chr(97 + number % 7)}" for number in range(200)]
    first, again, other = (train_byte_bpe(iter(texts), 280, seed=seed).backend_tokenizer.to_str() for seed in (0, 0, 1))
    assert first == again != other


def test_sizes_that_cannot_be_met(caplog):
    assert len(train_byte_bpe(["ab"], 10**12)) == RESERVED_TOKENS + 1
    assert "fills only" in caplog.text
    with pytest.raises(InputError, match="at least 263"):
        train_byte_bpe(TEXTS, 100)
    with pytest.raises(InputError, match="no text"):
        train_byte_bpe([" "], 300)
