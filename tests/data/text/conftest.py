import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import TokenizersBackend

from hf_pretrain import CharTokenizer

SAMPLE = "The quick brown fox,  naïve as ever,\n\n  jumps over 12 lazy dogs. 中文没有空格。😀\n"


@pytest.fixture(params=["characters", "byte-level", "prefix space"])
def tokenizer(request):
    if request.param == "characters":
        return CharTokenizer.from_text(SAMPLE)
    backend = Tokenizer(models.BPE())
    if request.param == "byte-level":
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(vocab_size=290, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(split=False), decoders.Metaspace()
        trainer = trainers.BpeTrainer(vocab_size=80)
    backend.train_from_iterator([SAMPLE], trainer)
    return TokenizersBackend(tokenizer_object=backend, eos_token="<eos>")


@pytest.fixture
def sample():
    return SAMPLE
