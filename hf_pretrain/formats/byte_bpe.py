"""Trains a byte-level BPE, with a chat template, on a random sample of a corpus."""

from collections.abc import Iterable

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hf_pretrain.errors import InputError, notify_once
from hf_pretrain.formats.passages import sample_passages

__all__ = ["train_byte_bpe"]

EOS, BOS, PAD = "<|endoftext|>", "<|startoftext|>", "<|pad|>"
SPECIAL_TOKENS = [EOS, BOS, PAD, "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
RESERVED_TOKENS = len(SPECIAL_TOKENS) + 256

# Qwen2's way to split text into words and single digits, which llama.cpp has as its "qwen2" pre-tokenizer.
WORD_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# A turn ends in EOS, so that any program stops generating there with no further setting.
CHAT_TEMPLATE = r"""
{%- macro text_of(message) %}
    {%- if message.content is string %}
        {{- message.content }}
    {%- elif message.content %}
        {%- for part in message.content %}{{ part.text }}{% endfor %}
    {%- endif %}
{%- endmacro %}
{{- bos_token }}
{%- if tools %}
    {{- '<|system|>\n<tools>' + tools | tojson + '</tools>' + eos_token }}
{%- endif %}
{%- for message in messages %}
    {{- '<|' + message.role + '|>\n' }}
    {%- if message.role == 'assistant' %}
        {%- generation %}
            {%- if message.reasoning_content %}
                {{- '<think>' + message.reasoning_content + '</think>' }}
            {%- endif %}
            {{- text_of(message) }}
            {%- for call in message.tool_calls or [] %}
                {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
            {%- endfor %}
            {{- eos_token }}
        {%- endgeneration %}
    {%- else %}
        {{- text_of(message) + eos_token }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|assistant|>\n' }}
{%- endif %}
""".strip()


def train_byte_bpe(texts: Iterable[str], vocab_size: int, *, seed: int = 0) -> PreTrainedTokenizerFast:
    """Train a BPE over bytes, which encodes any text without loss. The tokenizer puts BOS before each text.

    Args:
        texts: Documents of any length, read once.
        vocab_size: The number of tokens. Text that cannot fill it gives fewer, with a notice.
        seed: Chooses the sample, if there are more than about 50 million characters.
    """
    if vocab_size < RESERVED_TOKENS:
        raise InputError(
            f"vocab_size must be at least {RESERVED_TOKENS}, which the bytes and special tokens take, not {vocab_size}."
        )
    sample = sample_passages(texts, seed)

    bpe = Tokenizer(models.BPE())
    to_words = pre_tokenizers.Split(Regex(WORD_PATTERN), behavior="isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.Sequence([to_words, to_bytes]), decoders.ByteLevel()
    most_merges = sum(len(passage.encode()) for passage in sample)
    trainer = trainers.BpeTrainer(
        vocab_size=min(vocab_size, RESERVED_TOKENS + most_merges),  # It allocates room for this many at the start.
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    bpe.train_from_iterator(sample, trainer)
    bpe.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {BOS} $B", special_tokens=[(BOS, bpe.token_to_id(BOS))]
    )

    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        bos_token=BOS,
        eos_token=EOS,
        pad_token=PAD,
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
        model_input_names=["input_ids", "attention_mask"],
    )
    if len(tokenizer) < vocab_size:
        notify_once(f"The text fills only {len(tokenizer)} of the {vocab_size} tokens, so the vocabulary is smaller.")
    return tokenizer
