import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import Trainer, TrainingArguments

from hf_pretrain import Rwkv4Config, Rwkv4ForCausalLM

LAYOUT = {
    "attention_mask": (torch.arange(13) >= torch.tensor([[0], [2], [5]])).long(),
    "position_ids": torch.arange(13)[None] % 7,
}


def test_shift_labels_work_with_or_without_labels(model, ids):
    inputs, targets = ids[:, :-1], ids[:, 1:]
    expected = F.cross_entropy(model(inputs).logits.mT, targets)
    assert_close(model(inputs, shift_labels=targets).loss, expected)
    assert_close(model(inputs, labels=inputs, shift_labels=targets).loss, expected)
    assert_close(model(ids, labels=ids).loss, expected)


def test_l2_wrap_adds_its_gradient_and_leaves_the_loss(make_model, ids):
    targets = ids.masked_fill(ids % 3 == 0, -100)
    plain, wrapped = (make_model(l2_wrap=option).double()(ids, shift_labels=targets) for option in (False, True))
    before, after = (torch.autograd.grad(output.loss, output.logits)[0] for output in (plain, wrapped))
    largest, labelled = plain.logits.max(-1), targets != -100
    extra = F.one_hot(largest.indices, 19) * (1e-4 * largest.values * labelled / labelled.sum())[..., None]
    assert wrapped.loss == plain.loss
    assert_close(after - before, extra, rtol=1e-6, atol=1e-14)


def test_accumulated_equals_one_large_batch(make_model, ids, gradients, monkeypatch):
    monkeypatch.setattr("hf_pretrain.models.modeling_rwkv4.L2_WRAP_WEIGHT", 1.0)  # Large enough to see.
    model, labels = make_model(l2_wrap=True), ids.clone()
    labels[1, 4:] = labels[2] = -100
    count = (labels[:, 1:] != -100).sum()
    losses = [model(ids[[row]], labels=labels[[row]], num_items_in_batch=count).loss for row in range(3)]
    whole = model(ids, labels=labels).loss
    assert losses[2] == 0
    assert_close(sum(losses), whole)
    assert_close(gradients(model, sum(losses)), gradients(model, whole))


@pytest.mark.parametrize("num_items", [None, 0, torch.tensor(0), 5])
def test_no_labels_give_no_loss(make_model, ids, num_items):
    assert make_model(l2_wrap=True)(ids, labels=torch.full_like(ids, -100), num_items_in_batch=num_items).loss == 0


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("lora", [False, True])
def test_checkpointing_recomputes_the_same_gradients(model, ids, gradients, reentrant, lora):
    calls = []
    model.rwkv.blocks[1].ln1.register_forward_pre_hook(lambda *_: calls.append(1))
    if lora:
        model = get_peft_model(model, LoraConfig(target_modules=["key", "value"], init_lora_weights=False))

    def loss_after_a_prefix():
        return model(ids, labels=ids, cache=model(ids, use_cache=True, **LAYOUT).cache).loss

    model.train()
    expected = gradients(model, loss_after_a_prefix())
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, loss_after_a_prefix()), expected)
    assert len(calls) == 2 + 4
    assert all(gradient.any() for gradient in expected.values())


def test_lora_generates_and_merges(model, ids):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model, config).eval()
    logits, text = adapted(ids).logits, adapted.generate(input_ids=ids, max_new_tokens=4)
    merged = adapted.merge_and_unload()
    assert_close(merged(ids).logits, logits, atol=1e-4, rtol=0)
    assert_close(merged.generate(ids, max_new_tokens=4, use_cache=False), text)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [True, False])
def test_a_fresh_model_trains_in_half_precision(dtype, autocast):
    torch.manual_seed(0)
    model = Rwkv4ForCausalLM(Rwkv4Config(vocab_size=19, hidden_size=32, num_hidden_layers=2, head_qk_dim=8))
    model.to(torch.float32 if autocast else dtype)
    ids, optimizer = torch.randint(19, (32, 256)), torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        with torch.autocast("cpu", dtype, enabled=autocast):
            loss = model(ids, labels=ids).loss
        loss.backward()
        assert loss.isfinite() and all(weight.grad.isfinite().all() for weight in model.parameters())
        optimizer.step()


def test_a_batch_past_the_context_length_gives_the_sum_of_its_rows_gradients(make_model, gradients):
    model, ids = make_model(hidden_size=40, context_length=1024), torch.randint(19, (3, 1025))
    rows = sum(model(row, labels=row).loss for row in ids.split(1)) / 3
    assert_close(gradients(model, model(ids, labels=ids).loss), gradients(model, rows))


class ElementCounter(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.total += sum(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        return result


def test_work_is_linear_in_the_length(make_model, monkeypatch):
    monkeypatch.setattr("hf_pretrain.ops.rwkv_elementwise._ELEMENTS_PER_THREAD", 1)  # One path for both lengths.
    model, totals = make_model(head_qk_dim=6, context_length=32).train(), []
    for length in 320, 3200:
        ids = torch.randint(19, (1, length))
        with ElementCounter() as counter:
            model(ids, torch.ones_like(ids), torch.arange(length)[None] % 50, labels=ids).loss.backward()
        totals.append(counter.total)
    assert totals[1] < 10.5 * totals[0]


@pytest.mark.parametrize("layout", [{}, LAYOUT], ids=["plain", "padded_and_packed"])
def test_the_training_step_compiles_as_one_graph(make_model, ids, layout, gradients):
    model = make_model(head_qk_dim=6, l2_wrap=True, ffn_pre=True, context_length=8).train()
    inputs = {"input_ids": ids, "labels": ids, "num_items_in_batch": torch.tensor(30), **layout}
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, compiled(**inputs).loss), gradients(model, model(**inputs).loss))


def test_the_stock_trainer_trains_and_evaluates(make_model, ids, tmp_path):
    rows = [{"input_ids": row, "labels": row} for row in ids]
    args = TrainingArguments(
        tmp_path, max_steps=5, learning_rate=0.01, use_cpu=True, save_strategy="no", use_cache=True
    )
    trainer = Trainer(make_model(), args, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before
    assert trainer.predict(rows).predictions.shape == (3, 13, 19)


@pytest.mark.parametrize("padded", [False, True])
def test_a_long_batch_in_segments_equals_one_pass(model, padded, gradients, monkeypatch):
    ids = torch.randint(1, 19, (2, 150))
    positions = torch.cat([torch.arange(64), torch.arange(30), torch.arange(56)])[None]
    mask = torch.ones_like(ids)
    mask[0, 60:130] = mask[1, 63] = 0  # A whole segment of padding, and padding at a segment's edge.
    batch = {"input_ids": ids, "labels": ids, "position_ids": positions, "attention_mask": mask if padded else None}
    whole = gradients(model, model(**batch).loss)

    monkeypatch.setattr("hf_pretrain.models.rwkv4_layers.SEGMENT_ELEMENTS", 1)
    lengths = []
    model.rwkv.blocks[1].ln1.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    torch.testing.assert_close(gradients(model, model(**batch).loss), whole)
    assert lengths == [64, 64, 22]
