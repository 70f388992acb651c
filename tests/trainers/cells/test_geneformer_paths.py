"""Whatever the model, the collator or the settings, a step is stock BERT's: on the fast path, or with a notice."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import BertForMaskedLM, RobertaConfig, RobertaForMaskedLM
from transformers.trainer_utils import default_compute_objective

from tests.ops.onednn import force_onednn
from tests.trainers.cells.berts import DROPOUT, LENGTHS, bert, cells, hide_thirds, train, trainer_for
from tests.trainers.decoders import assert_same_weights, logged, stepped

WHOLE = {"max_steps": 1, "per_device_train_batch_size": len(LENGTHS), "train_sampling_strategy": "sequential"}


def check_step(model, args, collator=hide_thirds, **options):
    expected = copy.deepcopy(model)
    trainer = train(model, args, data_collator=collator, **options)
    loss = expected(**collator(cells())).loss
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_weights(model, stepped(expected, loss))


def with_lora(model, targets=("query", "value", "dense"), **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, **options))


def changed(**changes):
    def collator(examples):
        batch = hide_thirds(examples)
        batch |= {name: change(batch) for name, change in changes.items()}
        return {name: column for name, column in batch.items() if column is not None}

    return collator


class Named(BertForMaskedLM):
    pass


class Doubled(BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        outputs = super().forward(input_ids, attention_mask, labels=labels)
        outputs["loss"] = 2 * outputs.loss
        return outputs


def with_cooled_logits():
    model = bert()
    model.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits / 2)
    return model


def hooked():
    model = bert()
    model.bert.encoder.layer[0].attention.register_forward_hook(lambda _, __, outputs: (outputs[0] * 2, outputs[1]))
    return model


def roberta():
    config = RobertaConfig(**bert().config.to_diff_dict() | {"model_type": "roberta", "pad_token_id": 0})
    return RobertaForMaskedLM(config)


def test_only_real_tokens_are_computed_and_the_last_layer_only_at_labels(arguments, monkeypatch):
    model, rows, linear = bert(), {}, F.linear
    names = {weight: name for name, weight in model.named_parameters()}

    def counting(values, weight, bias):
        rows[names[weight].removeprefix("bert.encoder.layer.").removesuffix(".weight")] = values.shape[:-1].numel()
        return linear(values, weight, bias)

    monkeypatch.setattr(F, "linear", counting)
    train(model, arguments(**WHOLE), data_collator=hide_thirds)
    labels = int((hide_thirds(cells())["labels"] != -100).sum())
    assert rows["0.output.dense"] == rows["1.attention.self.key"] == sum(LENGTHS)
    assert rows["1.attention.self.query"] == rows["1.output.dense"] == rows["cls.predictions.transform.dense"] == labels
    assert "bert.embeddings.word_embeddings" not in rows  # The output layer's, which the loss takes in.


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        (partial(bert, Named), {}),
        (partial(bert, tie_word_embeddings=False, attn_implementation="eager", hidden_act="relu"), {}),
        (partial(bert, num_hidden_layers=1, chunk_size_feed_forward=1), {}),
        (bert, {"activation_checkpointing": True}),
        (lambda: with_lora(bert()), {}),
        (lambda: with_lora(bert(), use_dora=True), {"activation_checkpointing": True}),
    ],
)
def test_models_on_the_fast_path(model, settings, arguments, caplog):
    check_step(model(), arguments(**WHOLE, **settings))
    assert not caplog.messages


@pytest.mark.parametrize(
    "collator",
    [
        partial(hide_thirds, left=True),
        changed(attention_mask=lambda batch: None),
        changed(attention_mask=lambda batch: batch["attention_mask"].bool()),
        changed(token_type_ids=lambda batch: batch["input_ids"] % 2),
        changed(position_ids=lambda batch: torch.arange(24)[None] % 10),
        changed(position_ids=lambda batch: torch.arange(24).repeat(11, 1) % 10, attention_mask=lambda batch: None),
    ],
)
def test_batches_on_the_fast_path(collator, arguments, caplog):
    check_step(bert(), arguments(**WHOLE), collator)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("model", "collator", "notice"),
    [
        (partial(bert, Doubled), hide_thirds, "BertForMaskedLM's forward pass"),
        (roberta, hide_thirds, "BertForMaskedLM's forward pass"),
        (hooked, hide_thirds, "BertAttention has a forward hook"),
        (with_cooled_logits, hide_thirds, "It gets the masked positions"),
        (partial(bert, is_decoder=True), hide_thirds, "attention is causal"),
        (lambda: with_lora(bert(), ["query"], modules_to_save=["cls"]), hide_thirds, "stock BertOnlyMLMHead"),
        (lambda: with_lora(bert(tie_word_embeddings=False), ["decoder"]), hide_thirds, "not a plain linear one"),
        (bert, changed(labels=lambda batch: batch["input_ids"]), "labels on padding"),
    ],
)
def test_a_fallback_is_exact_and_said_once(model, collator, notice, arguments, caplog):
    check_step(model(), arguments(**WHOLE), collator)
    assert caplog.text.count(notice) == 1


@pytest.mark.parametrize("model", [bert, lambda: with_lora(bert())])
def test_products_through_onednn(model, arguments, monkeypatch):
    products = force_onednn(monkeypatch)
    check_step(model(), arguments(**WHOLE, activation_checkpointing=True))
    assert products.called


def test_gradients_arrive_in_one_order_whatever_the_batch(arguments, monkeypatch):
    """ZeRO-2 adds up the processes' gradients in the order in which they arrive."""
    trainer, arrived = trainer_for(bert(), arguments()), []
    for name, weight in trainer.model.named_parameters():
        weight.register_post_accumulate_grad_hook(lambda _, name=name: arrived.append(name))

    def order(batch):
        arrived.clear()
        trainer.compute_loss(trainer.model, batch).backward()
        return list(arrived)

    usual = order(hide_thirds(cells()))
    assert len(usual) == len(list(trainer.model.parameters()))
    assert order(hide_thirds(cells([1]))) == usual
    assert order(changed(labels=lambda batch: batch["input_ids"])(cells())) == usual
    force_onednn(monkeypatch)
    assert order(hide_thirds(cells())) == usual


def test_compiling_is_left_out_with_a_notice(arguments, caplog, monkeypatch):
    for name in "BACKEND", "MODE":  # TrainingArguments sets these for the whole process.
        monkeypatch.setenv(f"ACCELERATE_DYNAMO_{name}", "no" if name == "BACKEND" else "default")
    check_step(bert(), arguments(**WHOLE, torch_compile=True, torch_compile_backend="eager"))
    assert caplog.text.count("torch_compile is ignored") == 1


def test_an_attention_that_is_not_used_is_named(arguments, caplog):
    train(bert(attn_implementation="flex_attention"), arguments(**WHOLE))
    assert caplog.text.count("flex_attention is ignored") == 1


def test_neftunes_noise_follows_each_cells_own_length(arguments):
    model, seen = bert(), []
    table = model.get_input_embeddings().weight.detach().clone()
    model.bert.embeddings.LayerNorm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    for embedding in model.bert.embeddings.position_embeddings, model.bert.embeddings.token_type_embeddings:
        torch.nn.init.zeros_(embedding.weight)
    train(model, arguments(**WHOLE, neftune_noise_alpha=5), data_collator=hide_thirds)
    noise = seen[0] - table[hide_thirds(cells())["input_ids"]]
    for row, length in zip(noise, LENGTHS, strict=True):
        assert 0.7 < row[:length].abs().max() / (5 / math.sqrt(length * 16)) < 1.001


def test_a_run_with_neftune_resumes_exactly(arguments, tmp_path):
    settings = {"max_steps": 2, "neftune_noise_alpha": 5, "save_strategy": "steps", "save_steps": 1}
    unbroken = train(bert(), arguments(**settings))
    resumed = train(bert(), arguments(**settings), resume=str(tmp_path / "run" / "checkpoint-1"))
    assert_same_weights(resumed.model, unbroken.model, atol=0)


def test_trainers_default_objective_prefers_the_lower_loss(arguments):
    results = [train(bert(), arguments(**WHOLE | {"max_steps": steps})).evaluate(cells()) for steps in (1, 12)]
    untrained, trained = ({name: value for name, value in each.items() if "tokens" not in name} for each in results)
    assert trained["eval_perplexity"] == pytest.approx(math.exp(trained["eval_loss"]))
    assert trained["eval_loss"] < untrained["eval_loss"]
    assert default_compute_objective(trained) < default_compute_objective(untrained)


def test_a_users_loss_function_gets_logits_at_every_position(arguments):
    def loss(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="sum") / num_items_in_batch

    check_step(bert(), arguments(**WHOLE), compute_loss_func=loss)


@pytest.mark.parametrize("model", [bert, hooked])
def test_a_step_without_labels_changes_nothing(model, arguments):
    trainer = train(model(), arguments(max_steps=1), cells([1, 1, 0]), data_collator=hide_thirds)
    assert logged(trainer, "loss") == [0]
    assert_same_weights(trainer.model, model(), atol=0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_drops_the_same_values_again(reentrant, arguments):
    plain = train(bert(**DROPOUT), arguments(**WHOLE))
    assert logged(plain, "loss") != pytest.approx(logged(train(bert(), arguments(**WHOLE)), "loss"), rel=1e-3)
    settings = {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": reentrant}}
    assert_same_weights(train(bert(**DROPOUT), arguments(**WHOLE, **settings)).model, plain.model)


@pytest.mark.parametrize("dropout", [{}, DROPOUT])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_is_close_to_full_precision(dtype, dropout, arguments):
    trainer, gradients = train(bert(**dropout), arguments(**WHOLE)), []
    for enabled in False, True:
        torch.manual_seed(0)
        with torch.autocast("cpu", dtype, enabled):
            loss = trainer.compute_loss(trainer.model, hide_thirds(cells()))
        gradients.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, trainer.model.parameters())]))
    assert 0 < (gradients[1] - gradients[0]).norm() / gradients[0].norm() < 4 * torch.finfo(dtype).eps
