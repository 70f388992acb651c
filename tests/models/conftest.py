import pytest
import torch

from hf_pretrain import Rwkv4Config, Rwkv4ForCausalLM

VARIANTS = {"plain": {}, "ffn_pre": {"ffn_pre": True}, "head_qk": {"head_qk_dim": 6}}


@pytest.fixture
def make_model():
    """Small models with every weight random. A fresh block is the identity, and would pass any comparison."""

    def make(**options):
        torch.manual_seed(0)
        sizes = {"vocab_size": 19, "hidden_size": 16, "num_hidden_layers": 2, "context_length": 5}
        model = Rwkv4ForCausalLM(Rwkv4Config(**sizes | options))
        for name, parameter in model.named_parameters():
            if "time_mix" in name:
                torch.nn.init.uniform_(parameter)
            else:
                torch.nn.init.normal_(parameter, std=0.3 if parameter.ndim == 2 else 1)
        return model.eval()

    return make


@pytest.fixture(params=VARIANTS)
def model(request, make_model):
    return make_model(**VARIANTS[request.param])


@pytest.fixture
def ids():
    """Longer than the models' context length, and not a multiple of it."""
    return torch.randint(1, 19, (3, 13), generator=torch.Generator().manual_seed(1))


@pytest.fixture
def gradients():
    def of(model, loss):
        model.zero_grad()
        loss.backward()
        return {name: weight.grad.clone() for name, weight in model.named_parameters() if weight.requires_grad}

    return of
