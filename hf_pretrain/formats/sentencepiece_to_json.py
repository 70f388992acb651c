"""Converts a sentencepiece tokenizer to a `tokenizer.json`, which loads without this package."""

import random

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from hf_pretrain.errors import notify_once
from hf_pretrain.formats.sentencepiece_file import NORMAL, USER_DEFINED, SentencePieceSettings
from hf_pretrain.models.tokenization_sentencepiece import SentencePieceTokenizer

SPACE = "\u2581"  # How sentencepiece writes a space.
# Texts on which other implementations tend to differ from sentencepiece.
PROBES = (
    *("", " ", " lead and trail ", "a  b   c" + " " * 21 + "d", "line\n\n\tindented\r\n"),
    *("<s>", "text <unk> </s><pad> <0x41>"),
    "1234567 3.14",
    "中文\uff0c全角\uff21\u3000\U0001f600",
    "\ufb01 \u2460 caf\u00e9 cafe\u0301 \u00a0\u200b",
    "\uff21\u0301 \uff76\uff9e \u1112\u1161\u11ab",
)


def to_stock_tokenizer(tokenizer: SentencePieceTokenizer) -> PreTrainedTokenizerBase:
    """Return an equivalent stock tokenizer. The two are compared on probe texts, and a difference gets a notice."""
    settings = SentencePieceSettings.parse(tokenizer.sp_model.serialized_model_proto())
    if settings.algorithm not in ("bpe", "unigram"):
        notify_once(
            f"tokenizer.json cannot hold a sentencepiece {settings.algorithm} model, so the tokenizer stays a "
            "SentencePieceTokenizer. Without hf_pretrain, load it with trust_remote_code=True."
        )
        return tokenizer

    backend = build_backend(tokenizer, settings)
    backend.add_tokens(list(tokenizer.added_tokens_decoder.values()))
    stock = TokenizersBackend(
        tokenizer_object=backend,
        split_special_tokens=tokenizer.split_special_tokens,
        clean_up_tokenization_spaces=False,
        model_max_length=tokenizer.model_max_length,
        padding_side=tokenizer.padding_side,
        chat_template=tokenizer.chat_template,
        extra_special_tokens=tokenizer.extra_special_tokens,
        **tokenizer.special_tokens_map,
    )
    stock.backend_tokenizer.post_processor = framing(tokenizer)

    probes = probes_for(tokenizer)
    differing = [text for text in probes if stock.encode(text) != tokenizer.encode(text)]
    if differing:
        notify_once(
            f"The written tokenizer.json gives other ids than sentencepiece on {len(differing)} of {len(probes)} probe "
            f"texts, such as {min(differing, key=len)!a}. For sentencepiece's own ids, use the source's tokenizer."
        )
    return stock


def build_backend(tokenizer: SentencePieceTokenizer, settings: SentencePieceSettings) -> Tokenizer:
    """Build a BPE or unigram `Tokenizer` with the same pieces, normalization and decoding."""
    pieces = tokenizer.sp_model.id_to_piece(list(range(tokenizer.vocab_size)))
    scores = [tokenizer.sp_model.get_score(index) for index in range(len(pieces))]
    typed = list(zip(pieces, scores, settings.piece_types, strict=True))
    symbols = sorted((piece for piece, _, kind in typed if kind == USER_DEFINED), key=len, reverse=True)
    unknown = tokenizer.sp_model.unk_id()
    model: models.Model
    if settings.algorithm == "bpe":
        model = models.BPE(
            {piece: index for index, piece in enumerate(pieces)},
            merges_of({piece: score for piece, score, kind in typed if kind == NORMAL}),
            unk_token=pieces[unknown],
            fuse_unk=True,
            byte_fallback=settings.byte_fallback,
            ignore_merges=bool(symbols),  # No merge leads to a user-defined symbol.
        )
    else:
        # Special and byte pieces get the lowest score, so text that spells one matches it only as a last resort.
        lowest = min(scores) - 1e3
        vocabulary = [(piece, score if kind in (NORMAL, USER_DEFINED) else lowest) for piece, score, kind in typed]
        model = models.Unigram(vocabulary, unknown, settings.byte_fallback)

    backend = Tokenizer(model)
    backend.normalizer = normalizer_for(settings)
    if symbols:
        escaped = ("".join(f"\\x{{{ord(character):x}}}" for character in symbol) for symbol in symbols)
        backend.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(escaped)), "isolated")
    strip = [decoders.Strip(" ", left=1)] if settings.add_dummy_prefix else []
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    backend.decoder = decoders.Sequence(steps)
    return backend


def merges_of(scores: dict[str, float]) -> list[tuple[str, str]]:
    """Derive BPE merges from piece scores: any two pieces that spell a third, the best-scoring result first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in reversed(range(1, len(piece)))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def normalizer_for(settings: SentencePieceSettings) -> normalizers.Normalizer:
    """Reproduce sentencepiece's normalization: its character map, whitespace handling and leading space."""
    steps: list[normalizers.Normalizer] = []
    if settings.character_map:
        steps.append(normalizers.Precompiled(settings.character_map))
    if settings.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    if settings.add_dummy_prefix:
        steps.append(normalizers.Prepend(SPACE))
    return normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])


def framing(tokenizer: SentencePieceTokenizer) -> processors.TemplateProcessing:
    """Return a post-processor that adds BOS and EOS where `tokenizer` does."""
    before = [tokenizer.bos_token] if tokenizer.add_bos_token else []
    after = [tokenizer.eos_token] if tokenizer.add_eos_token else []
    return processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[(token, tokenizer.convert_tokens_to_ids(token)) for token in before + after],
    )


def probes_for(tokenizer: SentencePieceTokenizer) -> list[str]:
    """Return the texts to compare on: `PROBES`, each added token in context, and random runs of pieces."""
    draws = random.Random(0)
    runs = [draws.choices(range(tokenizer.vocab_size), k=20) for _ in range(200)]
    added = [f"a{token}b {token} c" for token in tokenizer.get_added_vocab()]
    return [*PROBES, *added, *tokenizer.decode(runs, skip_special_tokens=True)]
