"""What the policy reads for a text or a chat."""

import string

import pytest
from datasets import Dataset
from tokenizers import processors

from hf_pretrain import CharTokenizer, InputError
from hf_pretrain.data.prompt_encoding import end_tokens
from hf_pretrain.trainers.rl.prompts import KEYWORDS, PromptSet
from tests.trainers.rl.plain import policy

TEMPLATE = (
    "{{ start }}{% for m in messages %}{{ m.role[0] }}{{ '!' if 'name' in m }}:{{ m.content }}<end>{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)


def new_tokenizer(adds_bos=True):
    """Like the package's other tokenizers, it splits a special token that a text spells."""
    tokenizer = CharTokenizer.from_text(string.ascii_lowercase + "<>/|:! ")
    tokenizer.add_special_tokens({"bos_token": "<s>", "extra_special_tokens": ["<end>"]})
    tokenizer.chat_template = TEMPLATE
    if adds_bos:
        bos = [("<s>", tokenizer.bos_token_id)]
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=bos)
    return tokenizer


def prompt_set(dataset, tokenizer, longest=None, **options):
    return PromptSet(dataset, "rows", tokenizer, seed=None, longest=longest, start_token=0, vocab_size=99, **options)


def read(dataset, tokenizer, **options):
    prompts = prompt_set(dataset, tokenizer, **options)
    return [" ".join(tokenizer.convert_ids_to_tokens(prompts.at(index).ids)) for index in range(len(prompts))]


def chat(text):
    return [{"role": "user", "content": text}]


def test_special_tokens_stay_tokens_with_exactly_one_bos():
    tokenizer, texts = new_tokenizer(), ["x<end>", "<s>x<end>", "<s><s>x<end>"]
    assert read(texts, tokenizer) == ["<s> x <end>"] * 3
    assert read(texts, new_tokenizer(adds_bos=False)) == ["x <end>", "<s> x <end>", "<s> x <end>"]
    for start in ("", "<s>"):
        assert read([chat("x")], tokenizer, chat_template_kwargs={"start": start}) == ["<s> u : x <end> a :"]
    assert read([{"input_ids": tokenizer.convert_tokens_to_ids(["x"])}], tokenizer) == ["x"]


def test_a_misspelt_role_gets_a_notice(caplog):
    prompt_set([chat("x"), [{"role": "User", "content": "x"}]], new_tokenizer())
    assert caplog.text.count("has the role") == 1 and "role 'User'" in caplog.text


def test_a_table_adds_no_keys_to_messages():
    rows = Dataset.from_list([{"prompt": chat("x")}, {"prompt": [{"role": "user", "content": "x", "name": "n"}]}])
    assert read(rows, new_tokenizer(adds_bos=False)) == ["u : x <end> a :", "u ! : x <end> a :"]


@pytest.mark.parametrize("long_chat", [chat("abcdefgh"), "u:abcdefgh<end>a:"])
def test_a_long_chat_keeps_its_header_or_is_skipped(long_chat, caplog):
    tokenizer, rows = new_tokenizer(), [long_chat, "abcdefghij", chat("x")]
    assert read(rows, tokenizer, longest=7) == ["<s> a b c d e f", "<s> u : x <end> a :"]
    assert "1 of the 3 prompts in rows have more than 7 tokens, and are skipped" in caplog.text
    never_cut = prompt_set(rows, tokenizer, longest=7, cut=False)
    assert (never_cut.dropped(), never_cut.at(0).index, never_cut.at(0).given) == ({"long_prompts": 2}, 2, chat("x"))
    tokenizer.truncation_side = "left"
    assert read(rows[:2], tokenizer, longest=7) == ["<s> f g h <end> a :", "<s> e f g h i j"]
    with pytest.raises(InputError, match=r"Every prompt in rows has more than the 3 tokens .* seq_length"):
        read(rows[:1], tokenizer, longest=3)


def test_a_released_run_keeps_its_prompts():
    rows = [{"prompt": prompt, "finished": 1} for prompt in ("<s>x", chat("abcdefgh"))]
    assert read(rows, new_tokenizer(), longest=5, as_released=True) == ["< s > x", "u : a b c"]


def test_the_end_of_turn_ends_a_response():
    tokenizer = new_tokenizer()
    model, eos, end = policy(eos_token_id=None), tokenizer.eos_token_id, tokenizer.convert_tokens_to_ids("<end>")
    assert (end_tokens(model, tokenizer, 99), end_tokens(model, tokenizer, 99, True)) == ((eos,), (eos, end))
    for template in (TEMPLATE.replace("<end>", " x"), None):
        tokenizer.chat_template = template
        assert end_tokens(model, tokenizer, 99, end_of_turn=True) == (eos,)


def test_mistakes():
    tokenizer = new_tokenizer()
    for keyword in KEYWORDS:
        with pytest.raises(InputError, match=f"has a column {keyword}, "):
            read([{"prompt": "a", keyword: 1}], tokenizer)
    with pytest.raises(InputError, match=r"rows\[0\]: the prompt must be a string or a list of messages"):
        read([[{"from": "human"}]], tokenizer)
    for template, message in [("{{ raise_exception('no') }}", "refuses these messages"), (None, "no chat template")]:
        tokenizer.chat_template = template
        with pytest.raises(InputError, match=rf"rows\[1\]: .*{message}"):
            read(["a", chat("x")], tokenizer)
