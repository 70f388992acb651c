import pytest

from hf_pretrain.generation import encode_prompt
from tests.trainers.test_columns import word_tokenizer


@pytest.mark.parametrize("prompt", ["w5 w6", "<s> w5 w6", "<s> <s> w5 w6"])
def test_a_prompt_starts_with_one_bos(prompt):
    assert encode_prompt(word_tokenizer(), prompt) == [1, 5, 6]
