"""A tiny BERT with random weights, cells for it, and the plainest statement of the loss on them."""

import numpy as np
import torch
from transformers import BertConfig, BertForMaskedLM

from hf_pretrain import GeneformerTrainer

VOCAB = 50
V1 = {"<pad>": 0, "<mask>": 1} | {f"gene{number}": number for number in range(2, VOCAB)}
V2 = {"<pad>": 0, "<mask>": 1, "<cls>": 2, "<eos>": 3} | {f"gene{number}": number for number in range(4, VOCAB)}
LENGTHS = [9, 2, 24, 5, 1, 17, 3, 12, 4, 21, 15]
DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}


def bert(kind=BertForMaskedLM, **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    settings = {"vocab_size": VOCAB, "max_position_embeddings": 32} | sizes | dict.fromkeys(DROPOUT, 0.0)
    torch.manual_seed(0)
    model = kind(BertConfig(**settings | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def cells(lengths=LENGTHS, seed=0, v2=False):
    rng = np.random.default_rng(seed)
    genes = [rng.permutation(np.arange(4, VOCAB))[:length].tolist() for length in lengths]
    return [{"input_ids": [2, *cell, 3] if v2 else cell} for cell in genes]


def hide_thirds(examples, left=False):
    """A user's collator without chance. A cell of one gene gets no label."""
    rows = [torch.as_tensor(example["input_ids"]).long() for example in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left" if left else "right")
    mask = (ids != 0).long()
    hidden = (mask.cumsum(1) % 3 == 2) & (ids != 0)
    return {"input_ids": ids.masked_fill(hidden, 1), "attention_mask": mask, "labels": ids.masked_fill(~hidden, -100)}


def separate_loss(model, batches):
    """Stock BERT's own loss on each cell alone and unpadded, averaged over all labels."""
    total, count = 0, 0
    for batch in batches:
        for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"] == 1, batch["labels"], strict=True):
            if num_labels := int((labels != -100).sum()):
                total = total + model(ids[mask][None], labels=labels[mask][None]).loss * num_labels
                count += num_labels
    return total / count


def trainer_for(model, args, dataset=None, **options):
    dataset = cells() if dataset is None else dataset
    return GeneformerTrainer(model=model, args=args, train_dataset=dataset, **{"token_dictionary": V1} | options)


def train(model, args, dataset=None, resume=None, **options):
    trainer = trainer_for(model, args, dataset, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def epoch_of(trainer, epoch=0):
    loader = trainer.get_train_dataloader()
    loader.set_epoch(epoch)
    return list(loader)


def masked_cells(batches):
    """Each real cell's inputs and labels, without padding."""
    return [
        (tuple(batch["input_ids"][row, :length].tolist()), tuple(batch["labels"][row, :length].tolist()))
        for batch in batches
        for row, length in enumerate(batch.lengths)
    ]


def unmasked(batches):
    return [
        [token if label == -100 else label for token, label in zip(*cell, strict=True)]
        for cell in masked_cells(batches)
    ]
