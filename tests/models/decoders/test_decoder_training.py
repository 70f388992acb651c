import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from hf_pretrain import OpenLlamaConfig, OpenLlamaForCausalLM


@pytest.fixture
def labels(ids):
    return ids.masked_fill(torch.arange(13) >= torch.tensor([[13], [3], [7]]), -100)


def test_z_loss_covers_the_labelled_positions(make_model, ids, labels):
    model = make_model("baichuan2_alibi")
    output, labelled = model(ids, labels=labels), labels[:, 1:] != -100
    logits = output.logits[:, :-1][labelled]
    expected = F.cross_entropy(logits, labels[:, 1:][labelled]) + 0.1 * logits.amax(-1).square().mean()
    assert_close(output.loss, expected)
    assert_close(model(ids, labels=ids, shift_labels=F.pad(labels[:, 1:], (0, 1), value=-100)).loss, expected)
    assert_close(model(ids, labels=labels, num_items_in_batch=2 * len(logits)).loss, expected / 2)


def test_accumulated_equals_one_batch_in_the_stock_trainer(model, ids, labels, gradients, tmp_path):
    trained = copy.deepcopy(model)
    args = TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        max_steps=1,
        optim="sgd",
        learning_rate=1.0,
        max_grad_norm=0,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
    )
    rows = [{"input_ids": row, "labels": targets} for row, targets in zip(ids, labels, strict=True)]
    Trainer(trained, args, train_dataset=rows).train()
    for name, gradient in gradients(model, model(ids, labels=labels).loss).items():
        assert_close(trained.get_parameter(name), model.get_parameter(name) - gradient)


def test_only_the_loss_function_reads_the_logits(model, ids):
    results, received = [], {}

    def head(hidden):
        results.append(object())
        return results[-1]

    model.get_output_embeddings().forward = head
    model.loss_function = lambda **options: received.update(options) or torch.ones(())
    assert model(ids, labels=ids).loss == 1
    assert [received["logits"]] == results
    assert received.get("z_loss_weight") == getattr(model.config, "z_loss_weight", None)


def test_lora_gradients_survive_checkpointing(model, ids, gradients):
    targets = ["W_pack"] if model.config.model_type == "baichuan" else ["q_proj", "v_proj"]
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=targets)).train()
    expected = gradients(model, model(ids, labels=ids).loss)
    model.activation_checkpointing_enable()
    assert all(layer.gradient_checkpointing for layer in model.get_base_model().model.layers)
    assert_close(gradients(model, model(ids, labels=ids).loss), expected)
    assert all(gradient.any() for name, gradient in expected.items() if "lora_B" in name)


def test_a_resized_model_keeps_its_head_and_goes_on_learning(model, ids):
    kind, before = type(model.lm_head), model(ids).logits.detach()
    model.resize_token_embeddings(24)
    assert type(model.lm_head) is kind
    assert_close(model(ids).logits[..., :19], before)

    weight, optimizer = model.lm_head.weight, torch.optim.SGD(model.parameters(), lr=0.1)
    assert (weight is model.model.embed_tokens.weight) == (model.config.model_type == "open-llama")
    for _ in range(2):
        earlier = weight.clone()
        model.train()(ids + 5, labels=ids + 5).loss.backward()
        optimizer.step()
        model.eval()(ids)
        assert model.lm_head.weight is weight and not torch.equal(weight, earlier)


def test_norm_head_ignores_the_length_of_its_rows(make_model):
    head, hidden = make_model("baichuan2_alibi").lm_head, torch.randn(5, 24)
    assert_close(head(hidden), hidden @ (head.weight / head.weight.norm(dim=1, keepdim=True)).T)
    assert torch.equal(head(hidden), F.linear(hidden, head.effective_weight()))


@pytest.mark.parametrize(
    ("options", "is_random"),
    [
        ({}, False),
        ({"hidden_dropout_prob": 0.5}, True),
        ({"attention_dropout_prob": 0.5}, True),
        ({"attention_dropout_prob": 0.5, "use_memory_efficient_attention": False}, False),
        ({"attention_dropout_prob": 0.5, "use_memorry_efficient_attention": False}, False),
    ],
)
def test_open_llamas_dropout(make_model, ids, options, is_random):
    model = make_model("open_llama", **options)
    assert torch.equal(model(ids).logits, model(ids).logits)
    assert torch.equal(model.train()(ids).logits, model(ids).logits) != is_random


@pytest.mark.parametrize(("stable", "spread"), [(True, (2 / 564) ** 0.5), (False, 0.01)])
def test_open_llamas_initialisation(stable, spread):
    torch.manual_seed(0)
    sizes = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 200, "num_hidden_layers": 1}
    config = OpenLlamaConfig(**sizes, initializer_range=0.01, pad_token_id=7, use_stable_embedding=stable)
    decoder = OpenLlamaForCausalLM(config).model
    assert decoder.embed_tokens.weight.std().item() == pytest.approx(spread, rel=0.03)
    assert decoder.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(0.01, rel=0.03)
    assert not decoder.embed_tokens.weight[7].any()


def test_the_stable_embedding_is_a_layer_norm_that_inputs_embeds_skip(make_model, ids):
    model = make_model("open_llama")
    norm = model.model.embed_layer_norm
    embedded = F.layer_norm(model.lm_head.weight[ids], [24], norm.weight, norm.bias, eps=1e-5)
    assert_close(model(inputs_embeds=embedded).logits, model(ids).logits)
