"""The fused loss follows a model's logit scale, cap and sparse term, and nothing that only resembles them."""

import pytest
import torch
from torch import nn
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

from hf_pretrain import CausalLMTrainer, PackingCollator
from hf_pretrain.models.rwkv4_head_qk import SparseLogits
from tests.distributed.test_sharding import assert_like_one_process, start, train_and_resume
from tests.trainers.decoders import decoder, documents, separate_loss

EXAMPLES = documents([9, 5, 2])


class Transforming(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, shift_labels=None, **kwargs):
        logits = self.transform(self, self.lm_head(self.model(input_ids, **kwargs).last_hidden_state))
        if labels is None:
            return CausalLMOutput(logits=logits)
        loss = self.loss_function(logits, labels, self.config.vocab_size, shift_labels=shift_labels)
        return CausalLMOutput(loss=loss, logits=logits)


def llama_with(transform):
    model = Transforming(decoder("llama", initializer_range=0.5).config)
    model.lm_head = nn.Linear(16, 50)  # With a bias, scaling the hidden states is not scaling the logits.
    model.transform, model.temperature = transform, nn.Parameter(torch.ones(()))
    return model


def is_fused(model, arguments, caplog, examples=EXAMPLES):
    """Whichever path runs, it must give the model's own loss and gradients."""
    trainer = CausalLMTrainer(model.train(), arguments(), train_dataset=examples, max_length=64)
    losses = trainer.compute_loss(model, PackingCollator(64)(examples)), separate_loss(model, examples)
    results = [(loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)) for loss in losses]
    torch.testing.assert_close(*results)
    return "full logits" not in caplog.text


FOLLOWED = {
    "scale": lambda model, logits: logits / 3,
    "scale in place": lambda model, logits: logits.mul_(0.3),
    "cap": lambda model, logits: 0.7 * torch.tanh(logits.float() / 0.7),
    "distant cap": lambda model, logits: 5000 * torch.tanh(logits / 5000),
    "scale on both sides of a cap": lambda model, logits: 2.3 * torch.tanh(logits / 0.75),
}
REFUSED = {
    "learned scale": lambda model, logits: logits * model.temperature,
    "scale for each token": lambda model, logits: logits * torch.linspace(1, 1.01, 50),
    "scale in training": lambda model, logits: logits * (2 if model.training else 1),
    "scale in evaluation": lambda model, logits: logits * (1 if model.training else 2),
    "shift": lambda model, logits: logits + 1e-3,
    "hard cap": lambda model, logits: logits.clamp(-30, 30),
    "another soft cap": lambda model, logits: logits / (1 + (logits / 30).square()).sqrt(),
    "cap without its gradient": lambda model, logits: (
        (30 * torch.tanh(logits / 30)).detach() + (logits - logits.detach())
    ),
    "gradient alone": lambda model, logits: logits.detach() + 2 * (logits - logits.detach()),
}


@pytest.mark.parametrize("name", FOLLOWED | REFUSED)
def test_only_a_constant_scale_and_a_tanh_cap_are_fused(name, arguments, caplog):
    assert is_fused(llama_with((FOLLOWED | REFUSED)[name]), arguments, caplog) == (name in FOLLOWED)


def test_gemmas_cap_is_fused_where_it_bites(arguments, caplog):
    assert is_fused(decoder("gemma2", final_logit_softcapping=0.5), arguments, caplog)


@pytest.mark.parametrize("context_length", [4, 49, 50, 1024])  # The window on both sides of the vocabulary's size.
def test_head_qk_is_fused_with_its_share_of_l2_wrap(context_length, arguments, caplog, monkeypatch):
    monkeypatch.setattr("hf_pretrain.models.modeling_rwkv4.L2_WRAP_WEIGHT", 0.05)
    model = decoder("rwkv-options", context_length=context_length)
    assert is_fused(model, arguments, caplog, documents([55, 7]))


def test_head_qk_makes_no_dense_term(arguments, monkeypatch):
    model, batch = decoder("rwkv-options"), PackingCollator(16)(EXAMPLES)
    trainer = CausalLMTrainer(model, arguments(), train_dataset=EXAMPLES, max_length=16)
    expected = trainer.compute_loss(model, batch)
    monkeypatch.delattr(SparseLogits, "dense")
    assert trainer.compute_loss(model, batch) == expected


def test_a_sparse_term_that_is_added_in_another_way_is_not_fused(arguments, caplog):
    model = decoder("rwkv-options")
    model.add_sparse_logits = lambda logits, term: logits + 1.001 * term.dense(logits.shape[-1])
    assert not is_fused(model, arguments, caplog)


def test_a_scaled_head_is_gathered_under_zero3(tmp_path):
    start("cohere", tmp_path)
    assert_like_one_process(train_and_resume, tmp_path, "zero3")
