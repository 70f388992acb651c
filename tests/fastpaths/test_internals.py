"""The private names of transformers and torch still mean what `fastpaths` and `ops` rely on."""

import operator

import pytest
import torch
from torch import nn
from transformers import AttentionMaskInterface, LlamaConfig, LlamaForCausalLM, RwkvModel
from transformers.utils.output_capturing import _active_collector

from hf_pretrain.fastpaths import internals


@pytest.fixture
def model():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    return LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=2))


def test_the_attention_implementation(model):
    with internals.using_attention(model.config, "eager"):
        assert internals.attention_name(model.config) == "eager"
    assert internals.attention_name(model.config) == "sdpa"


def test_a_mask_function_is_unregistered():
    with internals.registered_mask_function("ours", print):
        assert AttentionMaskInterface()["ours"] is print
    assert "ours" not in AttentionMaskInterface()


def test_an_assigned_loss_function(model):
    assert not internals.has_assigned_loss_function(model)
    model.loss_function = print
    assert internals.has_assigned_loss_function(model)


def test_a_layers_checkpointing(model):
    layer, values, calls = model.train().model.layers[0], torch.ones(2, requires_grad=True), []
    assert callable(layer.forward.__wrapped__)
    assert internals.checkpoint_function(layer) is operator.call
    model.activation_checkpointing_enable()
    internals.checkpoint_function(layer)(lambda x: calls.append(1) or x.sin(), values).sum().backward()
    assert len(calls) == 2


def test_a_blocks_inner_outputs_reach_the_model_once():
    collected = {"router_logits": []}
    token = _active_collector.set(collected)
    try:
        block = internals.with_traceable_outputs(lambda value: _active_collector.get()["router_logits"].append(value))
        block("forward")
        block("recomputation")
    finally:
        _active_collector.reset(token)
    assert collected == {"router_logits": ["forward"]}


def test_rwkv_can_undo_its_rescaling():
    assert callable(RwkvModel._rescale_layers)


def test_forward_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    assert internals.forward_hooks(module) == [print, repr]


def test_both_ways_to_compile_a_module():
    module = nn.Identity()
    assert not internals.is_compiled(module)
    assert internals.is_compiled(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert internals.is_compiled(module)


def test_the_compilers_settings_and_errors():
    assert internals.call_compiled(lambda: torch._dynamo.config.recompile_limit) == 64
    assert internals.call_compiled(lambda: torch._functorch.config.force_non_lazy_backward_lowering)
    assert issubclass(torch._dynamo.exc.BackendCompilerFailed, internals.CompilerError)
    assert callable(torch._dynamo.maybe_mark_dynamic)
