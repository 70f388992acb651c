import pytest
import torch

from hf_pretrain import CharTokenizer, Rwkv4Config, Rwkv4ForCausalLM


@pytest.fixture
def save_native(tmp_path):
    """Saves a small RWKV with every weight random, and its tokenizer."""

    def save(**options):
        torch.manual_seed(0)
        tokenizer = CharTokenizer.from_text('\t\n "\\<>abeknu中😀')
        sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2, "context_length": 8}
        model = Rwkv4ForCausalLM(Rwkv4Config(**sizes | options))
        for parameter in model.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        model.save_pretrained(tmp_path / "native")
        tokenizer.save_pretrained(tmp_path / "native")
        return tmp_path / "native"

    return save
