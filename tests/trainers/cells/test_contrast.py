"""The contrastive loss: its value, and the trainer's promises with it and the SVD start."""

import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import BertConfig, BertForMaskedLM, DataCollatorWithFlattening, set_seed

from hf_pretrain import InputError
from hf_pretrain.distributed.fsdp_building import built_in_shards
from hf_pretrain.trainers.cells.contrast import HALVES, TEMPERATURE
from tests.launch import launch, launched_arguments
from tests.trainers.cells.berts import (
    DROPOUT,
    LENGTHS,
    V2,
    bert,
    cells,
    epoch_of,
    hide_thirds,
    separate_loss,
    train,
    trainer_for,
)
from tests.trainers.decoders import assert_same_weights, logged

WEIGHT = 0.7


def halves_of(batch):
    """For each cell that is split: its two halves, as ids, their positions, and which of them are genes."""
    count = len(batch["input_ids"]) // 3
    for row in range(count, 2 * count):
        if batch[HALVES].averaged[row].any():
            seen = [(at, batch["attention_mask"][at] == 1) for at in (row, row + count)]
            yield [(batch["input_ids"][at][m], m.nonzero()[:, 0], batch[HALVES].averaged[at][m]) for at, m in seen]


def plain_loss(model, batch):
    """Stock BERT on each half alone, and torch's cross-entropy."""

    def embed(ids, positions, is_gene):
        mask = torch.ones_like(ids)[None]  # Without one, gaps in the positions would mark packed sequences.
        outputs = model.bert(ids[None], mask, position_ids=positions[None], output_hidden_states=True)
        return outputs.hidden_states[-2][0, is_gene].mean(0)

    states = torch.stack([torch.stack([embed(*half) for half in pair]) for pair in halves_of(batch)])
    first, second = F.normalize(states - states.mean((0, 1)), dim=-1).unbind(1)
    logits, partners = first @ second.T / TEMPERATURE, torch.arange(len(first))
    return (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2


def first_step(trainer):
    return trainer.get_batch_samples(iter(epoch_of(trainer)), 1, "cpu")[0][0]


def hooked(model):
    model.bert.encoder.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("wrap", "options"),
    [(None, {}), (hooked, {}), (None, {"token_dictionary": V2}), (None, {"data_collator": hide_thirds})],
    ids=["fast", "padded", "v2", "collator"],
)
def test_a_step_follows_the_plain_losses_of_each_cell_and_half(wrap, options, arguments):
    model, expected = wrap(bert()) if wrap else bert(), bert()
    args = arguments(max_steps=1, per_device_train_batch_size=len(LENGTHS) + 2, activation_checkpointing=True)
    options = options | {"dataset": cells(v2="token_dictionary" in options), "contrastive_weight": WEIGHT}
    twin = trainer_for(expected, args, **options)
    twin.state.max_steps = 1
    batch = first_step(twin)
    masked, contrastive = separate_loss(expected, [batch]), plain_loss(expected, batch)
    (masked + WEIGHT * contrastive).backward()
    torch.optim.SGD(expected.parameters(), args.learning_rate).step()

    trainer = train(model, args, **options)
    assert logged(trainer, "loss") == pytest.approx([masked.item()], rel=1e-5)
    assert logged(trainer, "contrastive_loss") == pytest.approx([contrastive.item()], rel=1e-5)
    assert_same_weights(model, expected, atol=5e-6)


def test_the_halves_share_out_each_cells_unmasked_genes_anew_in_each_step(arguments):
    dataset, args = cells(v2=True), arguments(per_device_train_batch_size=12, train_sampling_strategy="sequential")
    trainer = trainer_for(bert(), args, dataset, token_dictionary=V2, contrastive_weight=1, mlm_probability=0.5)
    trainer.state.max_steps = 2
    batch = first_step(trainer)
    splittable = [cell["input_ids"] for cell in dataset if len(cell["input_ids"]) > 3]
    for cell, pair in zip(splittable, halves_of(batch), strict=True):
        first, second = (ids[is_gene].tolist() for ids, _, is_gene in pair)
        assert sorted(first + second) == sorted(cell[1:-1]) and abs(len(first) - len(second)) <= 1
        for ids, positions, _ in pair:
            assert ids.tolist() == [cell[at] for at in positions] and (ids[0], ids[-1]) == (2, 3)
    trainer.state.global_step = 1
    assert not torch.equal(first_step(trainer)[HALVES].averaged, batch[HALVES].averaged)


def test_accumulated_batches_equal_one_large_batch(arguments):
    def run(size, steps):
        args = arguments(per_device_train_batch_size=size, gradient_accumulation_steps=steps, num_train_epochs=1)
        return train(bert(), args, contrastive_weight=WEIGHT)

    large = run(4, 1)
    for accumulated in run(2, 2), run(1, 4):
        assert logged(accumulated, "contrastive_loss") == pytest.approx(logged(large, "contrastive_loss"), rel=1e-4)
        assert_same_weights(accumulated.model, large.model, atol=5e-6)


def new_bert(**changes):
    set_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return BertForMaskedLM(BertConfig(vocab_size=50, **sizes | dict.fromkeys(DROPOUT, 0.0) | changes))


def test_a_resumed_run_with_dropout_ends_on_the_same_weights(arguments, tmp_path):
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "adamw_torch"}
    args = arguments(max_steps=4, save_strategy="steps", save_steps=2, **settings)
    unbroken, resumed = (
        train(new_bert(**DROPOUT), args, resume=checkpoint, svd_start=True, contrastive_weight=WEIGHT)
        for checkpoint in (None, str(tmp_path / "run/checkpoint-2"))
    )
    torch.testing.assert_close(resumed.model.state_dict(), unbroken.model.state_dict(), rtol=0, atol=0)


def test_mistakes_are_refused(arguments):
    with pytest.raises(InputError, match="contrastive_weight must be a number"):
        trainer_for(bert(), arguments(), contrastive_weight=-1)
    with pytest.raises(InputError, match="one cell in each row"):
        train(bert(), arguments(), data_collator=DataCollatorWithFlattening(), contrastive_weight=1)


def run(folder, settings):
    """On two processes the first step accumulates, and the second is one short batch."""
    common = {"use_cpu": True, "optim": "sgd", "learning_rate": 0.01, "max_grad_norm": 0, "logging_steps": 1}
    args = launched_arguments(folder, num_train_epochs=1, per_device_eval_batch_size=6, **common | settings)
    with built_in_shards(args):
        model = new_bert()
    labelled = Dataset.from_list([cell | {"type": row % 2} for row, cell in enumerate(cells(LENGTHS * 3))])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("hf_pretrain.trainers.callbacks.curves.plot_log", lambda history, path, figures: None)
        trainer = train(model, args, svd_start=True, contrastive_weight=WEIGHT, label="type")
    metrics = trainer.evaluate(labelled)
    trainer.save_model()
    scores = [metrics["eval_neighbour_accuracy"], metrics["eval_probe_accuracy"]]
    return trainer._engine.name, [*logged(trainer, "contrastive_loss"), *scores]


def run_under_each(folder, engines):
    results, split = {}, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    for name, engine in engines.items():
        with mock.patch.dict(os.environ):  # The arguments leave their engine there.
            results[name] = run(folder / name, split | engine)
    return results


def test_two_processes_equal_one_under_each_engine(tmp_path):
    engines = {"plain": {}, "FSDP": {"fsdp": True}}
    if find_spec("deepspeed"):
        engines["ZeRO-3"] = {"deepspeed": "zero3"}  # Last, because it shards every model that is built after it.
    _, alone = run(tmp_path / "one", {"per_device_train_batch_size": 8})
    for results in launch(run_under_each, tmp_path, engines):
        assert results == {name: (name, pytest.approx(alone, rel=1e-4)) for name in engines}
    for name in engines:
        assert_same_weights(*(BertForMaskedLM.from_pretrained(tmp_path / each) for each in (name, "one")), atol=5e-6)
