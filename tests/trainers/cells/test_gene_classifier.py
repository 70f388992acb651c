import numpy as np
import pytest
import torch
import torch.nn.functional as F
from transformers import BertForTokenClassification

from hf_pretrain import GeneClassifierTrainer, InputError
from tests.trainers.cells.berts import V1, V2, bert, cells

TRAIN = {f"gene{token}": token % 3 for token in range(4, 16)}
HELD_OUT = {f"gene{token}": token % 3 for token in range(16, 24)}


def classifier():
    return bert(BertForTokenClassification, num_labels=3)


def trainer_for(args, model=None, v2=False, **changes):
    data = {"train_dataset": cells(v2=v2), "eval_dataset": cells(v2=v2), "token_dictionary": V2 if v2 else V1}
    genes = {"train_genes": TRAIN, "eval_genes": HELD_OUT}
    return GeneClassifierTrainer(model or classifier(), args, **data | genes | changes)


def one_by_one(model, genes, v2=False):
    """Stock BERT's logits for each token of each cell alone, the tokens, and their labels."""
    rows = [torch.tensor(cell["input_ids"]) for cell in cells(v2=v2)]
    labels = torch.tensor([genes.get(f"gene{token}", -100) for token in torch.cat(rows).tolist()])
    return torch.cat([model(row[None]).logits[0] for row in rows]), torch.cat(rows), labels


# Alone in their batches, some cells have no label at all.
@pytest.mark.parametrize(("padded", "batch_size"), [(False, 1), (False, 4), (True, 4)])
def test_a_step_in_uneven_batches_equals_stock_bert_on_the_training_genes(arguments, caplog, padded, batch_size):
    model, expected = classifier(), classifier()
    if padded:
        model.bert.encoder.register_forward_hook(lambda *_: None)
    settings = {"per_device_train_batch_size": batch_size, "gradient_accumulation_steps": 12 // batch_size}
    trainer_for(arguments(max_steps=1, label_smoothing_factor=0.1, **settings), model).train()
    logits, _, labels = one_by_one(expected, TRAIN)
    F.cross_entropy(logits, labels, label_smoothing=0.1).backward()
    torch.optim.SGD(expected.parameters(), 0.1).step()
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert ("runs on padded batches" in caplog.text) == padded


@pytest.mark.parametrize("batch_size", [1, 5])  # The last batch has one cell.
@torch.no_grad()
def test_each_occurrence_is_scored_once_and_each_gene_gets_its_mean(arguments, batch_size):
    trainer = trainer_for(arguments(per_device_eval_batch_size=batch_size), v2=True)
    logits, tokens, labels = one_by_one(classifier(), HELD_OUT, v2=True)
    means = trainer.predict_genes(cells(v2=True))
    assert list(means.index) == [f"gene{token}" for token in tokens[tokens > 3].unique()]
    for gene, (count, *mean) in means.iterrows():
        found = logits[tokens == V2[gene]].softmax(1)
        assert count == len(found) and mean == pytest.approx(found.mean(0).tolist(), abs=1e-6)

    scores = trainer.evaluate()
    assert scores["eval_loss"] == pytest.approx(F.cross_entropy(logits, labels).item(), rel=1e-5)
    assert scores["eval_accuracy"] == pytest.approx((logits.argmax(1) == labels).sum() / (labels >= 0).sum())
    predicted = zip(trainer.predict(cells(v2=True)).predictions, cells(v2=True), strict=True)
    in_place = np.concatenate([row[: len(cell["input_ids"])] for row, cell in predicted])
    torch.testing.assert_close(torch.from_numpy(in_place), logits)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"eval_genes": TRAIN}, "in train_genes and in eval_genes"),
        ({"eval_genes": None}, "needs eval_genes"),
        ({"train_genes": {"CD3E": 0}}, "'CD3E' is not a gene"),
        ({"train_genes": {"gene4": 3}}, "class number from 0 to 2"),
    ],
)
def test_mistakes_in_the_genes_are_refused(arguments, changes, message):
    with pytest.raises(InputError, match=message):
        trainer_for(arguments(), **changes)
