"""Whichever path a decoder takes, it trains as it would on separate documents."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DataCollatorWithFlattening, Trainer
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from transformers.pytorch_utils import Conv1D

from hf_pretrain import CausalLMTrainer, PackingCollator
from hf_pretrain.data.text import ConsecutiveWindows, TokenSequence
from hf_pretrain.data.text.documents import Documents
from tests.ops.onednn import force_onednn
from tests.sweeps import covering
from tests.trainers.decoders import (
    VOCAB,
    assert_same_weights,
    decoder,
    documents,
    logged,
    separate_loss,
    separate_nats,
    stepped,
)

ROW, LENGTHS = 23, [9, 2, 13, 5, 1, 7, 3]
ATTENTION, LOSS, SEPARATE = (
    "Attention takes the model's own path",
    "computed from full logits",
    "separate padded batches",
)
FAST = ["llama", "gpt2", "qwen2", "qwen3", "phi", "mixtral", "qwen2-moe", "open-llama", "rwkv", "rwkv-l2-wrap"]
FAST += ["mistral", "baichuan-7b", "baichuan-13b", "baichuan2-7b", "baichuan2-13b"]
FAST += ["rwkv-options", "rwkv7", "granite", "cohere"]
FALLBACKS = {
    "gemma2": {ATTENTION: "passes softcap"},
    "stablelm": {ATTENTION: "does not hand its keywords down"},
    "gpt-oss": {ATTENTION: "passes s_aux"},
    "bloom": {SEPARATE: "Bloom"},
    "mamba": {SEPARATE: "Mamba"},
    "hybrid": {SEPARATE: "Lfm2"},
    "stock-rwkv": {SEPARATE: "Rwkv"},
    "roberta": {SEPARATE: "Roberta"},
}


class Shapes(TorchDispatchMode):
    """The shapes of all tensors that are made."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not function.is_view:
            self.seen.update(tuple(leaf.shape) for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result

    @property
    def has_dense_mask(self):
        return any(shape[-2:] == (ROW, ROW) for shape in self.seen)

    @property
    def has_full_logits(self):
        return any(shape[-2:] == (ROW, VOCAB) for shape in self.seen)


def train(model, args, dataset, **options):
    trainer = CausalLMTrainer(model=model, args=args, train_dataset=dataset, max_length=ROW, **options)
    trainer.train()
    return trainer


def assert_stepped_on(trainer, expected, loss):
    assert logged(trainer, "loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_same_weights(trainer.model, stepped(expected, loss))


def notices(caplog):
    return [message for message in caplog.messages if any(kind in message for kind in (ATTENTION, LOSS, SEPARATE))]


@pytest.mark.parametrize("name", [*FAST, *FALLBACKS])
def test_packed_equals_separate_on_the_expected_path(name, arguments, caplog):
    examples, expected, fallbacks = documents(LENGTHS), decoder(name), FALLBACKS.get(name, {})
    args = arguments(max_steps=1, per_device_train_batch_size=2, use_cache=True)
    trainer = CausalLMTrainer(model=decoder(name), args=args, train_dataset=examples, max_length=ROW)
    with Shapes() as shapes:
        evaluated = trainer.evaluate(examples)["eval_loss"]
        trainer.train()

    assert evaluated == pytest.approx(separate_nats(expected, examples) / (sum(LENGTHS) - len(LENGTHS)), rel=1e-5)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
    assert len(notices(caplog)) == len(fallbacks)
    for kind, reason in fallbacks.items():
        assert any(kind in notice and reason in notice for notice in notices(caplog))
    assert shapes.has_full_logits == (LOSS in fallbacks)
    assert shapes.has_dense_mask == (ATTENTION in fallbacks or name == "rwkv-options")


@pytest.mark.parametrize("window", [1, 2, 5, 6, 13])
def test_a_sliding_window_is_applied_in_the_layers_that_have_it(window, arguments, caplog):
    changes = {"use_sliding_window": True, "sliding_window": window, "max_window_layers": 1}
    examples, expected = documents(LENGTHS), decoder("qwen2", **changes)
    assert expected.config.layer_types == ["full_attention", "sliding_attention"]
    trainer = train(decoder("qwen2", **changes), arguments(max_steps=1), examples)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
    assert not notices(caplog)


@pytest.mark.parametrize("window", [2, 6])
@pytest.mark.parametrize("name", ["qwen2-moe", "phimoe"])
def test_a_window_that_only_the_mask_expresses_is_applied_too(name, window, arguments, caplog):
    changes = {"use_sliding_window": True, "sliding_window": window}
    examples, expected = documents([9, 14]), decoder(name, **changes).eval()
    trainer = CausalLMTrainer(decoder(name, **changes), arguments(), max_length=ROW)
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(separate_loss(expected, examples).item(), rel=1e-5)
    assert not notices(caplog)


@pytest.mark.parametrize(("lengths", "fits"), [([6, 6, 6, 5], True), ([9, 14], False)])
def test_an_attention_chunk_is_a_limit(lengths, fits, arguments, caplog):
    examples, expected = documents(lengths), decoder("llama4", attention_chunk_size=6)
    args = arguments(max_steps=1, per_device_train_batch_size=1)
    trainer = train(decoder("llama4", attention_chunk_size=6), args, examples)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
    assert bool(notices(caplog)) != fits


def test_rope_that_rescales_with_the_length_follows_each_document(arguments, caplog):
    factors = {"short_factor": [1.0] * 2, "long_factor": [4.0] * 2, "original_max_position_embeddings": 6}
    changes = {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}}
    examples, expected = documents(LENGTHS), decoder("llama", **changes)
    trainer = train(decoder("llama", **changes), arguments(max_steps=1), examples)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
    assert SEPARATE in caplog.text


def test_packed_rows_with_left_padding_stay_apart(arguments):
    def collate(examples):
        batch = PackingCollator(13)(examples)
        padded = {name: F.pad(batch[name], (2, 0), value=-100 * (name == "labels")) for name in list(batch)[:3]}
        return padded | {"attention_mask": F.pad(torch.ones_like(batch["input_ids"]), (2, 0))}

    examples, expected = documents([8, 5]), decoder("llama")
    trainer = train(decoder("llama"), arguments(max_steps=1), examples, data_collator=collate)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))


@pytest.fixture
def flash_on_the_cpu(monkeypatch):
    """transformers' own flash attention dispatch, with plain attention in place of the kernels."""

    def dense(query, key, value, window=None):
        distance = torch.arange(query.shape[1])[:, None] - torch.arange(query.shape[1])
        mask = (distance >= 0) & (distance < (window or query.shape[1]))
        heads_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
        return F.scaled_dot_product_attention(*heads_first, mask, enable_gqa=True).transpose(1, 2)

    def varlen(*tensors, cu_seqlens_q, cu_seqlens_k, window):
        pieces = (tensor[None].split(cu_seqlens_q.diff().tolist(), dim=1) for tensor in tensors)
        return torch.cat([dense(*document, window) for document in zip(*pieces, strict=True)], dim=1)[0]

    varlen = Mock(side_effect=varlen)
    loaded = (dense, varlen, None, None, None), (lambda **options: {"window": options.get("sliding_window")}, None)
    monkeypatch.setattr(
        "transformers.modeling_flash_attention_utils.lazy_import_flash_attention", lambda *_, **__: loaded
    )
    return varlen


@pytest.mark.parametrize(("name", "route"), [("mistral", "trainer"), ("llama", "collator"), ("baichuan-7b", "model")])
def test_flash_attention_keeps_several_rows_apart(name, route, arguments, flash_on_the_cpu, caplog):
    examples, model = documents(LENGTHS), decoder(name)
    expected = separate_loss(model, examples).item()
    model.config._attn_implementation = "flash_attention_2"
    if route == "trainer":
        loss = CausalLMTrainer(model=model, args=arguments(), max_length=ROW).evaluate(examples)["eval_loss"]
        assert SEPARATE not in caplog.text
    else:
        loss = model(**PackingCollator(ROW, return_flash_attn_kwargs=route == "collator")(examples)).loss.item()
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("dropout", "kept"), [(0.0, True), (0.1, False)])
def test_a_chosen_flash_attention_is_kept_unless_it_would_lose_the_dropout(
    dropout, kept, arguments, flash_on_the_cpu, caplog
):
    examples, model = documents(LENGTHS), decoder("llama", attention_dropout=dropout).eval()
    expected = separate_loss(model, examples).item()
    model.config._attn_implementation = "flash_attention_3"
    trainer = CausalLMTrainer(model=model, args=arguments(), max_length=ROW)
    assert trainer.evaluate(examples)["eval_loss"] == pytest.approx(expected, rel=1e-5)
    flash_on_the_cpu.reset_mock()
    trainer.evaluate(examples)
    assert flash_on_the_cpu.call_count == 2 * kept
    assert ("not flash_attention_3, which may leave out" in caplog.text) != kept
    assert not notices(caplog)


def test_a_mixture_keeps_a_chosen_flash_attention_and_its_router_ignores_padding(arguments, flash_on_the_cpu):
    examples, model = documents([9, 5]), decoder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    expected = CausalLMTrainer(model, arguments()).compute_loss(model, PackingCollator(14)(examples))
    model.config._attn_implementation = "flash_attention_2"
    trainer, batch = CausalLMTrainer(model, arguments()), PackingCollator(ROW)(examples)
    trainer.compute_loss(model, batch)
    flash_on_the_cpu.reset_mock()
    torch.testing.assert_close(trainer.compute_loss(model, batch), expected)
    assert flash_on_the_cpu.call_count == 2


def test_a_kernel_that_fails_in_the_probe_is_an_error(arguments, monkeypatch):
    monkeypatch.setattr(F, "scaled_dot_product_attention", Mock(side_effect=RuntimeError("illegal instruction")))
    model = decoder("llama")
    model.set_attn_implementation("eager")
    with pytest.raises(RuntimeError, match="illegal instruction"):
        train(model, arguments(max_steps=1), documents(LENGTHS))


def test_a_router_loss_is_kept_in_training_and_left_out_of_evaluation(arguments, caplog):
    examples = documents([9, 14])
    model, expected = (decoder("mixtral", output_router_logits=True, router_aux_loss_coef=0.5) for _ in range(2))
    args = arguments(max_steps=1, per_device_train_batch_size=3, eval_on_start=True)  # Two rows are padding.
    trainer = train(model, args, examples, eval_dataset=examples)
    assert "varies with how a step is split" in caplog.text
    assert logged(trainer, "eval_loss") == pytest.approx([separate_nats(expected, examples) / 21], rel=1e-5)

    rows = [torch.tensor([example["input_ids"]]) for example in examples]
    outputs = [expected(ids) for ids in rows]
    nats = sum(
        F.cross_entropy(o.logits[0, :-1], ids[0, 1:], reduction="sum") for o, ids in zip(outputs, rows, strict=True)
    )
    routed = tuple(map(torch.cat, zip(*(output.router_logits for output in outputs), strict=True)))
    assert_stepped_on(trainer, expected, nats / 21 + 0.5 * load_balancing_loss_func(routed, 4))
    assert not notices(caplog)


@pytest.mark.parametrize("name", ["baichuan2-7b", "gemma2", "mamba"])
def test_label_smoothing_keeps_the_models_penalty(name, arguments):
    examples, expected = documents([9, 12]), decoder(name)
    trainer = train(decoder(name), arguments(max_steps=1, label_smoothing_factor=0.2), examples)
    loss = separate_loss(expected, examples)
    for ids in (torch.tensor(example["input_ids"]) for example in examples):
        pair = expected(ids[None]).logits[0, :-1], ids[1:]
        loss = (
            loss
            + (F.cross_entropy(*pair, reduction="sum", label_smoothing=0.2) - F.cross_entropy(*pair, reduction="sum"))
            / 19
        )
    assert_stepped_on(trainer, expected, loss)


@pytest.mark.parametrize("name", ["llama", "granite", "bloom"])
def test_a_model_that_ignores_shift_labels_predicts_every_position(name, arguments):
    model, expected, (example,) = decoder(name), decoder(name), documents([ROW + 2])
    forward = model.forward
    model.forward = lambda shift_labels=None, **inputs: forward(**inputs)
    windows = ConsecutiveWindows(TokenSequence(Documents([example])), ROW)
    trainer = train(
        model, arguments(max_steps=1, per_device_train_batch_size=1, gradient_accumulation_steps=2), windows
    )
    pieces = [{"input_ids": example["input_ids"][: ROW + 1]}, {"input_ids": example["input_ids"][ROW:]}]
    assert_stepped_on(trainer, expected, separate_loss(expected, pieces))


@pytest.mark.parametrize("name", ["llama", "baichuan2-13b", "mamba"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_recompute_the_same_attention(name, reentrant, arguments):
    examples, model, expected = documents(LENGTHS), decoder(name), decoder(name)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_stepped_on(train(model, arguments(max_steps=1), examples), expected, separate_loss(expected, examples))


def test_a_backward_pass_outside_the_trainer_is_right_with_checkpointing(arguments):
    examples, model, expected = documents(LENGTHS), decoder("llama"), decoder("llama")
    model.activation_checkpointing_enable()
    loss = CausalLMTrainer(model=model, args=arguments()).compute_loss(model, PackingCollator(ROW)(examples))
    assert_same_weights(stepped(model, loss), stepped(expected, separate_loss(expected, examples)))


@pytest.mark.parametrize(("targets", "count"), [(["q_proj", "v_proj"], 0), (["v_proj", "lm_head"], 1)])
def test_lora_is_fused_unless_it_adapts_the_head(targets, count, arguments, caplog):
    config = LoraConfig(target_modules=targets, r=2, init_lora_weights=False)
    examples, (model, expected) = documents(LENGTHS), (get_peft_model(decoder("llama"), config) for _ in range(2))
    assert_stepped_on(train(model, arguments(max_steps=1), examples), expected, separate_loss(expected, examples))
    assert len(notices(caplog)) == caplog.text.count("not a plain linear") == count


@pytest.mark.parametrize("name", ["llama", "baichuan2-13b", "rwkv"])
def test_bf16_takes_the_fast_paths_and_stays_close(name, arguments, caplog):
    examples, expected = documents(LENGTHS), decoder(name)
    trainer = train(decoder(name), arguments(max_steps=1, bf16=True), examples)
    start, actual = (torch.nn.utils.parameters_to_vector(model.parameters()) for model in (expected, trainer.model))
    exact = torch.nn.utils.parameters_to_vector(stepped(expected, separate_loss(expected, examples)).parameters())
    assert 0 < (actual - exact).norm() < 0.03 * (exact - start).norm()
    assert not notices(caplog)


@pytest.mark.parametrize(
    ("name", "onednn"), [("llama", True), ("rwkv", False), ("rwkv7", False), ("baichuan2-13b", False)]
)
def test_compiled_equals_eager_in_one_graph_for_all_layouts(name, onednn, arguments, caplog, monkeypatch):
    if onednn:
        force_onednn(monkeypatch)
    torch.compiler.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    examples, settings = documents(LENGTHS * 3), {"max_steps": 5, "per_device_train_batch_size": 1}
    compiled = train(
        decoder(name), arguments(torch_compile=True, torch_compile_backend="aot_eager", **settings), examples
    )
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1
    assert_same_weights(compiled.model, train(decoder(name), arguments(**settings), examples).model)
    assert not notices(caplog)


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    covering(["llama", "gpt2", "phi", "rwkv-l2-wrap", "baichuan2-13b", "bloom"], [None, {"use_reentrant": False}]),
)
def test_onednn_takes_every_linear_layer_and_gives_the_same_step(name, checkpointing, arguments, monkeypatch):
    matmuls = force_onednn(monkeypatch)
    examples, model, expected = documents(LENGTHS), decoder(name), decoder(name)
    if checkpointing:
        model.activation_checkpointing_enable(checkpointing)
    trainer = train(model, arguments(max_steps=1), examples)
    assert matmuls.call_count >= 3 * sum(isinstance(module, nn.Linear | Conv1D) for module in model.modules())
    assert not any("forward" in vars(module) for module in model.modules())
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))


def test_onednn_under_lora(arguments, monkeypatch):
    matmuls = force_onednn(monkeypatch)
    config = LoraConfig(target_modules=["c_attn"], r=2, init_lora_weights=False, fan_in_fan_out=True)
    examples, (model, expected) = documents(LENGTHS), (get_peft_model(decoder("gpt2"), config) for _ in range(2))
    assert_stepped_on(train(model, arguments(max_steps=1), examples), expected, separate_loss(expected, examples))
    assert matmuls.called


def test_onednn_leaves_autocast_alone(arguments, monkeypatch):
    expected = train(decoder("gpt2"), arguments(max_steps=1, bf16=True), documents(LENGTHS)).model
    force_onednn(monkeypatch)
    assert_same_weights(
        train(decoder("gpt2"), arguments(max_steps=1, bf16=True), documents(LENGTHS)).model, expected, 0
    )


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom"])
def test_real_logits_are_given_where_they_are_asked_for(name, arguments):
    examples, model = documents([12, 7, 1]), decoder(name)
    trainer = CausalLMTrainer(model=model, args=arguments(), max_length=ROW)
    expected = torch.cat([model(torch.tensor([example["input_ids"]])).logits[0] for example in examples])
    rows = torch.tensor(trainer.predict(examples).predictions)
    torch.testing.assert_close(torch.cat([rows[0, :12], rows[1, :7], rows[2, :1]]), expected)
    loss, outputs = trainer.compute_loss(model, PackingCollator(ROW)(examples), return_outputs=True)
    torch.testing.assert_close((loss, outputs.logits[0, :20]), (separate_loss(model, examples), expected))


@pytest.mark.parametrize("name", ["llama", "gemma2", "bloom"])
@pytest.mark.parametrize("with_mask", [False, True])
def test_a_users_packing_collator_is_isolated_even_with_a_mask(name, with_mask, arguments):
    def collate(examples):
        batch = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(examples)
        return batch | ({"attention_mask": torch.ones_like(batch["input_ids"])} if with_mask else {})

    examples, expected = documents(LENGTHS), decoder(name)
    trainer = train(decoder(name), arguments(max_steps=1), examples, data_collator=collate)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))


@pytest.mark.parametrize("name", ["llama", "gpt2", "rwkv"])
def test_left_padding_is_honoured(name, arguments, caplog):
    def collate(examples):
        ids = torch.tensor([[0] * (ROW - len(example["input_ids"])) + example["input_ids"] for example in examples])
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill((ids != 0).cumsum(1) < 2, -100)}

    examples, expected = documents([9, 4]), decoder(name)
    trainer = train(decoder(name), arguments(max_steps=1), examples, data_collator=collate)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
    assert not notices(caplog)


@pytest.mark.parametrize("name", ["llama", "gemma2", "rwkv"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_neither_predicts_nor_is_predicted(name, side, arguments, caplog):
    def collate(examples):
        rows = [torch.tensor(example["input_ids"]) for example in examples]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids}

    examples, expected = documents([9, 4]), decoder(name)
    trainer = train(decoder(name), arguments(max_steps=1), examples, data_collator=collate)
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
    assert "labels on its padding" in caplog.text


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2", "baichuan-13b", "open-llama", "rwkv"])
@pytest.mark.parametrize("use_cache", [False, True])
def test_the_collator_isolates_under_the_stock_trainer(name, use_cache, arguments):
    examples, expected = documents(LENGTHS), decoder(name)
    trainer = Trainer(decoder(name), arguments(max_steps=1, use_cache=use_cache), PackingCollator(ROW), examples)
    trainer.train()
    assert_stepped_on(trainer, expected, separate_loss(expected, examples))
