import json
import logging

import pytest
import torch
from datasets import Dataset
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from hf_pretrain import CausalLMTrainer, CharTokenizer, InputError
from hf_pretrain.data.text import Corpus
from hf_pretrain.formats.byte_bpe import train_byte_bpe
from hf_pretrain.generation import generate_text
from hf_pretrain.runs.record import RunRecord
from hf_pretrain.runs.text import DecoderOptions, load_documents

CHARACTERS = CharTokenizer.from_text(["".join(map(chr, range(32, 127))) + "\n"])
CALL = {"type": "function", "function": {"name": "tide", "arguments": '{"port": "N"}'}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "When?"}, {"type": "image"}]},
    {"role": "assistant", "content": None, "reasoning_content": "Look.", "tool_calls": [CALL]},
    {"role": "tool", "content": "14:05"},
    {"role": "assistant", "content": "Soon", "reasoning_content": "Found."},
]
# It has no generation marks, knows no tools, and shows only the last turn's reasoning.
REWRITING = (
    "{% for m in messages %}{{ '<|' + m.role + '|>\n' }}"
    "{% if loop.last and m.role == 'assistant' %}[{{ m.reasoning_content }}]{% endif %}"
    "{{ m.content + eos_token + '\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}"
)


@pytest.fixture
def bpe():
    return train_byte_bpe(["When is the tide? Soon, the tables say."] * 9, 270)


@pytest.fixture
def said():
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("hf_pretrain").addHandler(handler)
    yield messages
    logging.getLogger("hf_pretrain").removeHandler(handler)


def write(tmp_path, *records):
    (path := tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def first(documents, tokenizer):
    ids, labels = documents.read([0], [0], [10**6])[0]
    return tokenizer.decode(ids.tolist()), tokenizer.decode(labels[labels != -100].tolist())


def test_the_mask_is_the_templates_own_in_files_streams_and_datasets(tmp_path, bpe):
    corpus = Corpus(write(tmp_path, {"messages": MESSAGES}))
    text, labelled = first(corpus.tokenize(bpe, assistant_only=True), bpe)
    call = '<tool_call>{"name": "tide", "arguments": {"port": "N"}}</tool_call>'
    assert labelled == f"<think>Look.</think>{call}<|endoftext|><think>Found.</think>Soon<|endoftext|>"
    assert text.startswith("<|startoftext|><|user|>\nWhen?<|endoftext|>") and text.endswith("Soon<|endoftext|>")
    assert bpe.decode(next(iter(corpus.stream(bpe)))["input_ids"].tolist()) == text
    chats = Dataset.from_list([{"messages": [{"role": "user", "content": "When?"}, *MESSAGES[1:]]}])
    rows = trainer_for(tmp_path, bpe, chats, assistant_only=True).build_rows(chats, None, True)
    assert first(rows.documents, bpe) == (text, labelled)


def test_a_template_that_rewrites_turns_is_masked_and_its_omissions_are_counted(tmp_path, bpe, said):
    bpe.chat_template = REWRITING
    record = {"messages": MESSAGES, "tools": [{"name": "tide"}]}
    text, labelled = first(Corpus(write(tmp_path, record)).tokenize(bpe, assistant_only=True), bpe)
    assert labelled == "<|endoftext|>[Found.]Soon<|endoftext|>"
    assert text.count("<|startoftext|>") == 1 and text.endswith("Soon<|endoftext|>\n")
    for count in ("1 part of", "1 tool definition that", "1 tool call that", "1 passage of reasoning"):
        assert count in said[-1]


def test_a_turns_closing_text_is_trained_though_it_is_no_special_token(tmp_path, bpe):
    bpe.chat_template = (
        "{% for m in messages %}{{ m.role + ': ' + m.content + ' [end]' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "abcd", strict=True)]
    documents = Corpus(write(tmp_path, {"messages": turns})).tokenize(bpe, assistant_only=True)
    (document,) = documents.read([0], [0], documents.lengths)
    assert bpe.decode(document.labels[document.labels >= 0]) == f"b [end]d [end]{bpe.eos_token}"


def test_a_refused_chat_stops_the_run_or_is_counted(tmp_path, bpe, said):
    bpe.chat_template = "{{ raise_exception('No.') if messages[2] else messages[0].content }}"
    path = write(tmp_path, {"messages": MESSAGES}, {"prompt": "Q", "completion": "A"})
    with pytest.raises(InputError, match="refuses the chat that begins 'user:When"):
        Corpus(path).tokenize(bpe)
    assert len(Corpus(path, skip_broken_lines=True).tokenize(bpe)) == 1
    assert "1 chat that the chat template refuses" in said[-1]


@pytest.mark.parametrize("streaming", [False, True])
def test_only_an_older_run_keeps_pairs_and_goes_without_a_start_token(tmp_path, streaming):
    path = write(tmp_path, {"instruction": "\\nabla?", "output": "A"})
    options = DecoderOptions(data=[str(path)], streaming=streaming)
    args = TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True)

    def text(data):
        return CHARACTERS.decode(next(iter(data))["input_ids"].tolist()) if streaming else first(data, CHARACTERS)[0]

    assert text(load_documents(options, args, CHARACTERS).train) == "<eos>user:\\nabla?\nassistant:A<eos>"
    method = "stream" if streaming else "tokenize"
    digest = getattr(Corpus(path, dialogue_format="paired"), method)(CHARACTERS).digest
    (tmp_path / "run/checkpoint-1").mkdir(parents=True)
    (tmp_path / "run/model.safetensors").touch()
    RunRecord({"data": digest}, format_version=1).write(tmp_path / "run")
    by_a_program = getattr(Corpus(path), method)(CHARACTERS).as_recorded(digest)
    for older in (load_documents(options, args, CHARACTERS).train, by_a_program):
        assert (text(older), older.digest) == ("user:abla?\nsystem:A<eos>", digest)


def test_a_small_source_gives_one_held_out_document(tmp_path):
    corpus = Corpus(write(tmp_path, *({"text": f"line {number}"} for number in range(20))))
    assert corpus.hold_out()[1] is None
    assert len(list(corpus.hold_out(each_source=True)[1].texts())) == 1


def trainer_for(tmp_path, tokenizer, dataset, **options):
    torch.manual_seed(0)
    config = GPT2Config(vocab_size=len(tokenizer), n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    args = TrainingArguments(tmp_path / "run", max_steps=40, learning_rate=1e-2, use_cpu=True, save_strategy="no")
    model = GPT2LMHeadModel(config)
    return CausalLMTrainer(model, args, train_dataset=dataset, processing_class=tokenizer, max_length=200, **options)


def test_a_model_taught_once_upon_writes_once_upon(tmp_path):
    trainer = trainer_for(tmp_path, CHARACTERS, [{"text": "Once upon"}] * 8, start_token=True)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    model = GPT2LMHeadModel.from_pretrained(tmp_path / "saved")
    for prompt in ("", "On"):
        assert generate_text(model, CHARACTERS, prompt, max_new_tokens=12, temperature=0) == "Once upon"
    assert CHARACTERS.decode(model.generate(max_new_tokens=9)[0], skip_special_tokens=True) == "Once upon"


def test_a_model_without_a_cache_is_given_its_whole_context():
    class Counting(GPT2LMHeadModel):
        def forward(self, input_ids, **ignored):
            lengths.append(input_ids.shape[1])
            return super().forward(input_ids)

    lengths, size = [], len(CHARACTERS)
    config = GPT2Config(vocab_size=size, n_embd=8, n_layer=1, n_head=1, bos_token_id=None, eos_token_id=None)
    generate_text(Counting(config), CHARACTERS, "ab", max_new_tokens=3, temperature=0)
    assert lengths == [2, 3, 4]


@pytest.mark.parametrize("method", ["tokenize", "stream"])
def test_prompts_get_a_start_token_only_if_documents_did(tmp_path, method):
    for record, start in [({"text": "a"}, CHARACTERS.eos_token_id), ({"input_ids": [9, 8]}, None)]:
        assert getattr(Corpus(write(tmp_path, record)), method)(CHARACTERS, start_token=True).start_token_id == start
