import numpy as np
import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from transformers import BertForSequenceClassification, EvalPrediction

from hf_pretrain import CellClassifierTrainer, InputError
from hf_pretrain.trainers.cells.classifier import accuracy_and_macro_f1
from tests.cell_models import bert
from tests.data.cells.count_files import EXPECTED, VOCABULARY

LABELS = torch.arange(23) % 3


def classifier():
    return bert(BertForSequenceClassification, num_labels=3)


def trainer_for(args, labels=LABELS, model=None):
    cells = Dataset.from_dict({"input_ids": EXPECTED, "labels": labels})
    return CellClassifierTrainer(
        model or classifier(), args, train_dataset=cells, eval_dataset=cells, token_dictionary=VOCABULARY
    )


def one_by_one(model):
    return torch.cat([model(torch.tensor([cell])).logits for cell in EXPECTED])


@pytest.mark.parametrize("padded", [False, True])
def test_a_step_in_uneven_batches_equals_stock_bert_on_each_cell(arguments, caplog, padded):
    model = classifier()
    if padded:
        model.bert.encoder.register_forward_hook(lambda *_: None)
    settings = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 5, "label_smoothing_factor": 0.1}
    trainer_for(arguments(max_steps=1, **settings), model=model).train()
    expected = classifier()
    F.cross_entropy(one_by_one(expected), LABELS, label_smoothing=0.1).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert ("runs on padded batches" in caplog.text) == padded


def test_evaluation_scores_each_cell_once(arguments):
    scores = trainer_for(arguments(per_device_eval_batch_size=20)).evaluate()
    logits = one_by_one(classifier())
    assert scores["eval_loss"] == pytest.approx(F.cross_entropy(logits, LABELS).item(), rel=1e-5)
    assert scores["eval_accuracy"] == pytest.approx((logits.argmax(1) == LABELS).float().mean().item())


def test_cells_without_labels_are_predicted_but_not_evaluated(arguments):
    trainer, cells = trainer_for(arguments(per_device_eval_batch_size=5)), Dataset.from_dict({"input_ids": EXPECTED})
    output = trainer.predict(cells)
    torch.testing.assert_close(torch.from_numpy(output.predictions), one_by_one(classifier()))
    assert (output.label_ids == -100).all() and "test_accuracy" not in output.metrics
    with pytest.raises(InputError, match="class number from 0 to 2"):
        trainer.evaluate(cells)


def test_pretrainings_keywords_are_accepted_and_those_for_masking_get_a_notice(arguments, caplog):
    keywords = {"token_dictionary": VOCABULARY.token_ids, "gene_medians": VOCABULARY.medians, "mlm_probability": 0.3}
    trainer = CellClassifierTrainer(classifier(), arguments(), mlm=True, final_learning_rate=1e-3, **keywords)
    assert trainer.vocabulary == VOCABULARY and trainer.final_learning_rate == 1e-3
    assert "mlm is ignored" in caplog.text and "mlm_probability is ignored" in caplog.text
    with pytest.raises(InputError, match="Did you mean token_dictionary"):
        CellClassifierTrainer(classifier(), arguments(), token_dictionay=VOCABULARY)


def test_metrics_equal_values_worked_by_hand():
    # F1 is 4/5 for class 0, 1/2 for 1, and 0 for 3 and 4. Class 2 never occurs.
    labels, predictions = np.array([0, 0, 0, 1, 1, 3, -100]), [0, 0, 1, 1, 4, 4, 0]
    scores = accuracy_and_macro_f1(EvalPrediction(np.eye(5)[predictions], labels))
    assert scores == pytest.approx({"accuracy": 3 / 6, "macro_f1": (4 / 5 + 1 / 2) / 4})


@pytest.mark.parametrize("label", ["T", 3, None])
def test_labels_must_be_class_numbers(arguments, label):
    with pytest.raises(InputError, match="class number from 0 to 2"):
        trainer_for(arguments(), [label] * 23)
