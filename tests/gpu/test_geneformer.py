"""Pretraining, classifying and embedding cells on a CUDA device."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import BertForMaskedLM, BertForSequenceClassification

from hf_pretrain import CellClassifierTrainer, GeneformerTrainer
from hf_pretrain.cells.embeddings import embed_cells
from hf_pretrain.data.cells.vocabulary import GeneVocabulary
from hf_pretrain.ops.bidirectional_attention import (
    SequenceLayout,
    bidirectional_attention,
    plain_bidirectional_attention,
)
from tests.gpu.observer import observe
from tests.gpu.training import (
    COMPILE_BACKEND,
    NEGLIGIBLE_DROPOUT,
    arguments,
    assert_resume_is_exact,
    assert_update_matches_cpu,
    train,
)
from tests.trainers.cells.berts import DROPOUT, LENGTHS, V1, bert, cells, hide_thirds

LAYERS = 2
BF16, FP16 = {"bf16": True}, {"fp16": True}
CHECKPOINTING = {"activation_checkpointing": True}
COMPILED = {"torch_compile": True}
IN_ORDER = {"train_sampling_strategy": "sequential"}
BATCH = {"per_device_train_batch_size": 4, "learning_rate": 0.02}


def model_of(kind, dropout, lora, **changes):
    model = bert(kind, **dict.fromkeys(DROPOUT, dropout), **changes)
    if not lora:
        return model
    targets = ["query", "value", "output.dense"]
    return get_peft_model(model, LoraConfig(r=2, target_modules=targets, lora_dropout=dropout, init_lora_weights=False))


def pretrainer(
    dropout=NEGLIGIBLE_DROPOUT, lora=False, lengths=LENGTHS, layers=LAYERS, wrap=lambda model: model, **options
):
    def build(args):
        model = wrap(model_of(BertForMaskedLM, dropout, lora, num_hidden_layers=layers))
        return GeneformerTrainer(model, args, train_dataset=cells(lengths), token_dictionary=V1, **options)

    return build


def classifier(dropout=NEGLIGIBLE_DROPOUT, lora=False, wrap=lambda model: model):
    def build(args):
        model = wrap(model_of(BertForSequenceClassification, dropout, lora, num_labels=3))
        labelled = [cell | {"labels": row % 3} for row, cell in enumerate(cells())]
        return CellClassifierTrainer(model, args, train_dataset=labelled, token_dictionary=V1)

    return build


def hooked(model):
    model.bert.encoder.register_forward_hook(lambda *_: None)
    return model


def own_waits(seen):
    """All but those of Trainer and accelerate, and the one read of the loss and the gradient norm."""
    others = ("transformers/", "accelerate/", "utils/operations.py", "base/watchdog.py")
    return {place: count for place, count in seen.waits.items() if not place.startswith(others)}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)], ids=str)
@pytest.mark.parametrize("queries", [None, [2, 0, 0, 5]], ids=["all", "some"])
def test_attention_is_one_call_and_equals_the_reference(queries, dtype, tolerance):
    torch.manual_seed(0)
    layout = SequenceLayout([7, 4, 0, 33], queries)
    inputs = [torch.randn(sum(counts), 3, 8).to(dtype) for counts in (layout.queries, layout.keys, layout.keys)]
    upstream = torch.randn_like(inputs[0])

    def run(attention, **place):
        leaves = [tensor.to(**place).requires_grad_() for tensor in inputs]
        output = attention(*leaves, layout, scale=0.4)
        return output, *torch.autograd.grad(output, leaves, upstream.to(**place))

    with observe() as seen:
        results = run(bidirectional_attention, device="cuda")
    for result, expected in zip(results, run(plain_bidirectional_attention, dtype=torch.float64), strict=True):
        assert (result.cpu() - expected).norm() / expected.norm() < tolerance
    assert seen.attention_calls == seen.kernels["sdpa" if dtype == torch.float32 else "flash_forward"] == 1


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(pretrainer(), BF16, id="bf16"),
        pytest.param(pretrainer(lora=True), FP16 | CHECKPOINTING, id="fp16-lora-checkpointing"),
        pytest.param(classifier(), FP16, id="classifier-fp16"),
        pytest.param(classifier(lora=True), BF16 | CHECKPOINTING, id="classifier-bf16-lora-checkpointing"),
    ],
)
def test_the_update_is_the_cpus_in_one_flash_call_a_layer(build, settings, tmp_path):
    steps = assert_update_matches_cpu(build, tmp_path, max_steps=2, **BATCH, **settings).steps
    passes = 2 if settings.get("activation_checkpointing") else 1
    assert steps[1].kernels["flash_forward"] == steps[1].attention_calls == passes * LAYERS
    assert steps[1].kernels["flash_backward"] == LAYERS
    assert not own_waits(steps[1])
    assert steps[1].reads.total() <= 4


@pytest.mark.parametrize("build", [pretrainer(), classifier()], ids=["pretrainer", "classifier"])
def test_fp32_takes_one_padded_call_a_layer_and_says_so(build, tmp_path, caplog):
    steps = assert_update_matches_cpu(build, tmp_path, max_steps=2, **BATCH).steps
    assert steps[1].kernels["sdpa"] == steps[1].attention_calls == LAYERS
    assert not own_waits(steps[1])
    assert caplog.text.count("needs bf16 or fp16") == 1


def test_four_micro_batches_add_only_trainers_own_reads(tmp_path):
    steps = train(
        pretrainer(0.1, lengths=LENGTHS * 2), tmp_path, max_steps=2, gradient_accumulation_steps=4, **BF16
    ).steps
    assert steps[1].reads.total() <= 9
    assert not steps[1].uploads


@pytest.mark.parametrize(
    ("build", "settings"),
    [
        pytest.param(pretrainer(0.1), BF16 | CHECKPOINTING, id="bf16-checkpointing"),
        pytest.param(pretrainer(0.1, lora=True), {}, id="fp32-lora"),
        pytest.param(classifier(0.1), FP16, id="classifier-fp16"),
    ],
)
def test_a_resume_with_dropout_is_exact(build, settings, tmp_path):
    assert_resume_is_exact(build, tmp_path, **BATCH, **settings)


def test_attention_drops_scores_and_checkpointing_drops_the_same_again(tmp_path):
    def update(rate, **settings):
        def wrap(model):
            for layer in model.bert.encoder.layer:
                layer.attention.self.dropout.p = rate
            return model

        updates = train(pretrainer(0.0, wrap=wrap), tmp_path, **FP16, **BATCH, **settings).update
        return torch.cat([each.flatten() for each in updates.values()])

    dropped = update(0.5)
    assert (update(0.0) - dropped).norm() > 0.1 * dropped.norm()
    assert (update(0.5, **CHECKPOINTING) - dropped).norm() < 1e-3 * dropped.norm()


# In pairs. The first has as many tokens as the model is wide, and later ones have 0, 1 and 2 labels, or one cell.
AWKWARD_LENGTHS = [9, 7, 1, 1, 2, 1, 24, 17, 2, 2, 12]


@pytest.mark.parametrize(
    ("lora", "settings"),
    [
        pytest.param(False, FP16 | CHECKPOINTING, id="fp16-checkpointing"),
        pytest.param(True, CHECKPOINTING, id="fp32-lora-checkpointing"),
    ],
)
def test_compiled_pretraining_needs_no_new_graph_for_new_cells(lora, settings, tmp_path, caplog):
    build = pretrainer(lora=lora, lengths=AWKWARD_LENGTHS, layers=3, data_collator=hide_thirds)
    settings = settings | COMPILED | IN_ORDER | {"max_steps": 6, "learning_rate": 0.02}
    first, *later = assert_update_matches_cpu(build, tmp_path, **settings).steps
    assert first.graphs.total() == 2  # The last layer has its own.
    assert not first.graph_breaks + first.recompiles
    for step in later:
        assert not step.graphs + step.graph_breaks + step.recompiles
        assert not own_waits(step)
        assert step.attention_calls == first.attention_calls
    assert "torch_compile" not in caplog.text


def test_the_classifier_compiles_once_and_resumes_exactly(tmp_path):
    first, second = assert_resume_is_exact(classifier(0.1), tmp_path, **BF16, **COMPILED, **BATCH).steps
    assert not first.graph_breaks + second.graph_breaks
    assert not first.recompiles + second.recompiles
    assert second.kernels["flash_forward"] == LAYERS


def compiled_in_place(model):
    model.compile(backend=COMPILE_BACKEND)
    return model


@pytest.mark.parametrize("wrap", [lambda model: torch.compile(model, backend=COMPILE_BACKEND), compiled_in_place])
def test_a_model_that_the_user_compiled_still_trains(wrap, tmp_path, caplog):
    assert_update_matches_cpu(pretrainer(wrap=wrap), tmp_path, **BF16, **CHECKPOINTING, **BATCH)
    assert "own torch.compile is ignored" in caplog.text


@pytest.mark.parametrize("trainer", [pretrainer, classifier])
def test_the_padded_fallback_keeps_cudnn_out(trainer, tmp_path):
    trained = assert_update_matches_cpu(trainer(wrap=hooked), tmp_path, **FP16, **CHECKPOINTING, **BATCH)
    with observe() as evaluation:
        trained.trainer.evaluate(trained.trainer.train_dataset)
    for seen in trained.steps[0], evaluation:
        assert seen.sdpa
        assert not seen.cudnn_shapes


@pytest.mark.parametrize("build", [pretrainer(), classifier()], ids=["pretrainer", "classifier"])
def test_evaluation_is_the_cpus_and_reads_nothing_for_each_batch(build, tmp_path):
    def evaluate(batch_size, **settings):
        trainer = build(arguments(tmp_path, per_device_eval_batch_size=batch_size, **settings))
        with observe() as seen:
            metrics = trainer.evaluate(trainer.train_dataset)
        return {name: value for name, value in metrics.items() if name.endswith(("loss", "accuracy"))}, seen

    expected, _ = evaluate(2, use_cpu=True)
    (metrics, in_pairs), (_, at_once) = evaluate(2), evaluate(len(LENGTHS))
    assert metrics == pytest.approx(expected, rel=1e-4)
    assert {type(value) for value in metrics.values()} == {float}
    assert own_waits(in_pairs) == own_waits(at_once)


def test_embeddings_are_the_cpus_without_cudnn():
    dataset, vocabulary = Dataset.from_list(cells()), GeneVocabulary.load(V1)
    expected = embed_cells(bert(), dataset, vocabulary, layer=0).embeddings
    model = bert().to("cuda", torch.float16)
    with observe() as seen:
        embeddings = embed_cells(model, dataset, vocabulary, layer=0, tokens_per_batch=48).embeddings
    np.testing.assert_allclose(embeddings, expected, atol=2e-2)
    assert len(seen.sdpa) > 1
    assert not seen.cudnn_shapes


@pytest.mark.parametrize(("dropout", "kept"), [(0.0, True), (NEGLIGIBLE_DROPOUT, False)])
def test_a_chosen_flash_attention_is_kept_unless_it_would_lose_the_dropout(
    dropout, kept, tmp_path, monkeypatch, caplog
):
    def kernel(
        query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, is_causal, softmax_scale, **_
    ):
        boundaries = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *boundaries, 0.0, is_causal, False, scale=softmax_scale
        )[0]

    def choose(model):
        model.config._attn_implementation = "flash_attention_3"
        return model

    # transformers' own dispatch, with torch's kernel in place of a package that may not be installed.
    chosen = Mock(side_effect=kernel)
    loaded = (None, chosen, None, None, None), (lambda **options: options, None)
    monkeypatch.setattr("transformers.modeling_flash_attention_utils.lazy_import_flash_attention", lambda *_: loaded)
    trained = assert_update_matches_cpu(pretrainer(dropout, wrap=choose), tmp_path, max_steps=2, **BF16, **BATCH)
    assert chosen.call_count == 2 * LAYERS * kept
    assert not trained.steps[-1].uploads
    assert ("may leave out the model's attention dropout" in caplog.text) != kept
