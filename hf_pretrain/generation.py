"""Samples text from a causal language model."""

import inspect
from typing import Any

import torch
from transformers import LogitsProcessor, LogitsProcessorList, PreTrainedModel, PreTrainedTokenizerBase, TextStreamer

from hf_pretrain.data.prompt_encoding import PromptEncoder, end_tokens
from hf_pretrain.distributed.wrappers import without_peft_wrapper
from hf_pretrain.errors import InputError, check_range, notify_once
from hf_pretrain.formats.start_token import default_start, recorded_start
from hf_pretrain.models.tokenization_char import CharTokenizer
from hf_pretrain.ops.varlen_attention import without_cudnn_attention

__all__ = ["generate_text"]

DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


def generate_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompt: str = "",
    *,
    max_new_tokens: int = 500,
    temperature: float = 1.0,
    top_p: float = 0.9,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    stream: bool = False,
    chat: bool = False,
) -> str:
    """Return the prompt and its continuation, up to an EOS token.

    Args:
        max_new_tokens: Lowered, with a notice, to what a model with a fixed number of positions has room for.
        temperature: 0 always takes the likeliest token.
        top_p: Sample from the likeliest tokens that together have this much probability.
        repetition_penalty: Above 1, tokens that the text already has become less likely.
        seed: Makes the text repeatable. With None, it is drawn from torch's global generator.
        stream: Also print the text as it is made.
        chat: Send the prompt as a user's message through the chat template, and return only the assistant's turn.
    """
    check_sampling(
        max_new_tokens=max_new_tokens, temperature=temperature, top_p=top_p, repetition_penalty=repetition_penalty
    )
    if any("\ud800" <= character <= "\udfff" for character in prompt):
        raise InputError("The prompt has bytes that are not valid text. Set your terminal to UTF-8.")
    ids = _encode_message(tokenizer, prompt) if chat else encode_prompt(tokenizer, prompt, recorded_start(model))
    rows = model.config.get_text_config().vocab_size
    if max(ids) >= rows:
        raise InputError(f"The prompt has token {max(ids)}, but the model has {rows}. Use the model's own tokenizer.")
    if seed is not None and not 0 <= seed < 2**64:
        raise InputError(f"seed must be from 0 to 2**64 - 1, not {seed}.")
    if temperature < 1e-6:  # Dividing by less would overflow, and picks the likeliest token anyway.
        temperature = 0
    options: dict[str, Any] = {
        "max_new_tokens": fit_positions(model, len(ids), max_new_tokens),
        "use_cache": _takes_a_cache(model),  # Trainer turns the cache off in the config.
        "do_sample": temperature > 0,
        "repetition_penalty": float(repetition_penalty),
        "logits_processor": LogitsProcessorList([_RequireFiniteScores(temperature or 1.0)]),
    }
    if temperature > 0:
        options |= {"temperature": float(temperature), "top_p": top_p, "top_k": 0}
    if chat:
        options["eos_token_id"] = list(end_tokens(model, tokenizer, rows, end_of_turn=True)) or None
    if isinstance(tokenizer, CharTokenizer):  # Special tokens that the model was not trained to write.
        options["suppress_tokens"] = [tokenizer.pad_token_id, tokenizer.unk_token_id]
        if not chat and model.generation_config.eos_token_id is None:
            options["suppress_tokens"].append(tokenizer.eos_token_id)
    echoed = "" if chat else prompt
    if stream:
        options["streamer"] = ContinuationStreamer(tokenizer, echoed, ids)

    inputs, was_training = torch.tensor([ids], device=model.device), model.training
    devices = [] if inputs.is_cpu else [inputs.device]
    own_generator = torch.random.fork_rng(devices, enabled=seed is not None, device_type=inputs.device.type)
    try:
        with own_generator, without_cudnn_attention():
            if seed is not None:
                torch.manual_seed(seed)
            output = model.eval().generate(inputs, attention_mask=torch.ones_like(inputs), **options)
    finally:
        model.train(was_training)
    # Decoded in context, because some tokenizers drop a leading space.
    return echoed + tokenizer.decode(output[0], **DECODING)[len(tokenizer.decode(ids, **DECODING)) :]


def _takes_a_cache(model: PreTrainedModel) -> bool:
    """Return whether `forward` has a cache. With `use_cache`, a model without one would see only the last token."""
    parameters = inspect.signature(without_peft_wrapper(model).forward).parameters
    return any("cache" in name or name.startswith("past") or name in ("state", "mems") for name in parameters)


def check_sampling(*, max_new_tokens: int, temperature: float, top_p: float, repetition_penalty: float = 1.0) -> None:
    """Raise `InputError` for a sampling option that is out of range."""
    check_range("max_new_tokens", max_new_tokens, float, at_least=1)
    check_range("temperature", temperature, float, at_least=0)
    check_range("top_p", top_p, float, above=0, at_most=1)
    check_range("repetition_penalty", repetition_penalty, float, above=0)


def encode_prompt(tokenizer: PreTrainedTokenizerBase, prompt: str, start: int | None = None) -> list[int]:
    """Return the ids to continue from: at least one token, without a repeated BOS or the tokenizer's closing EOS.

    Args:
        start: The token that was put before the model's training documents, if any.
    """
    if isinstance(tokenizer, CharTokenizer):
        known = tokenizer.characters
        unknown = sorted(set(prompt) - set(known))
        if unknown:
            notify_once(f"The model does not know {', '.join(map(repr, unknown))} in the prompt, and skips them.")
        # The model never saw the unknown token in training, and perhaps not EOS, so an empty prompt is a newline.
        usable = prompt.translate(dict.fromkeys(map(ord, unknown)))
        if start is not None:
            return [start, *tokenizer.encode(usable, add_special_tokens=False)]
        return tokenizer.encode(usable or ("\n" if "\n" in known else known[0]))

    ids = tokenizer.encode(prompt)
    while ids[:2] == [tokenizer.bos_token_id] * 2:  # The prompt already had the BOS that the tokenizer adds.
        del ids[0]
    if ids and ids[-1] == tokenizer.eos_token_id:  # A tokenizer set up for training ends every text with EOS.
        ids.pop()
    if start is not None and ids[:1] != [start]:
        ids.insert(0, start)
    if not ids and default_start(tokenizer) is None:
        raise InputError("This tokenizer has no token to start a text with. Give a prompt.")
    return ids or [default_start(tokenizer)]


def _encode_message(tokenizer: PreTrainedTokenizerBase, message: str) -> list[int]:
    """Return the ids of a chat with one message from the user, up to where the assistant goes on."""
    if not tokenizer.chat_template:
        raise InputError("The tokenizer has no chat template. Leave out --chat, and write the turns in the prompt.")
    if not message:
        raise InputError("A chat needs the user's message. Give it in --prompt.")
    return PromptEncoder(tokenizer).encode([{"role": "user", "content": message}])


def fit_positions(model: PreTrainedModel, prompt_length: int, wanted: int) -> int:
    """Return `wanted`, lowered with a notice to the positions that the model has left after the prompt."""
    limit = getattr(model.config, "max_position_embeddings", None)
    if limit is None or prompt_length + wanted <= limit:
        return wanted
    if prompt_length >= limit:
        raise InputError(f"The prompt has {prompt_length} tokens, and the model reads at most {limit}. Shorten it.")
    notify_once(f"The model reads at most {limit} tokens, so it will write at most {limit - prompt_length}.")
    return limit - prompt_length


class _RequireFiniteScores(LogitsProcessor):
    """Raises `InputError` for non-finite scores. On a GPU, sampling from them would trip a fatal device assert."""

    def __init__(self, temperature: float) -> None:
        self.temperature = temperature

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        # Suppressed tokens have a score of minus infinity, so only the largest must be finite. A NaN spreads to it.
        if not (scores.amax(-1) / self.temperature).isfinite().all():
            raise InputError("The model's output is not finite. Use a checkpoint from before it diverged.")
        return scores


class ContinuationStreamer(TextStreamer):
    """Prints the prompt as it was typed, then the new text, decoded in the prompt's context."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: str, ids: list[int]) -> None:
        super().__init__(tokenizer, skip_prompt=True, **DECODING)
        self.token_cache, self.print_len = list(ids), len(tokenizer.decode(ids, **DECODING))
        self.on_finalized_text(prompt)
